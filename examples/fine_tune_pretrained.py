"""Load an MoE block of a Hugging Face model on two ranks, fine-tune it, and write the model back.

The task is a toy: on random tokens, the block learns to halve its output.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import paddle
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.testing.local_ranks import num_gpus, run_local_ranks

RANKS, TOKENS = 2, 128
TINY_QWEN3 = Path(__file__).parents[1] / "tests/pretrained/cases/transformers4/qwen3_moe"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new folder for the tuned model")
    parser.add_argument("--model", type=Path, default=TINY_QWEN3, help="by default a tiny Qwen3")
    parser.add_argument("--layer", type=int, default=1)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--learning-rate", type=float, default=5e-3)
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists already")
    if not (config := arguments.model / "config.json").is_file():
        parser.error(f"{config} does not exist")
    if json.loads(config.read_bytes()).get("quantization_config"):
        parser.error("the tuned block would be unquantised, unlike the rest of this model")
    return arguments


def fine_tune(layer: pmd.FusedMoE, steps: int, learning_rate: float) -> None:
    rank = paddle.distributed.get_rank()
    paddle.seed(rank)  # each rank has its own tokens
    x = paddle.randn([TOKENS, layer.hidden_size])
    with paddle.no_grad():
        target = layer(x) / 2
    model = paddle.DataParallel(layer)
    optimizer = paddle.optimizer.AdamW(learning_rate, parameters=model.parameters())
    optimizer = pmd.distributed_optimizer(optimizer, model)
    for step in range(1, steps + 1):
        error = model(x) - target
        loss = (error * error).mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if rank == 0 and (step in (1, steps) or step % 10 == 0):
            print(f"step {step}: loss {float(loss):.3g}", flush=True)


def write_model(source: Path, output: Path, block: dict[str, Any]) -> None:
    """Copy the model. Names, shapes and dtypes are the source's, so its index still holds."""
    output.mkdir(parents=True)
    for path in filter(Path.is_file, source.iterdir()):
        names: list[str] = []
        if path.suffix == ".safetensors":
            with safe_open(path, "np") as file:  # type: ignore[no-untyped-call, unused-ignore]
                names = [name for name in file.keys() if name in block]  # noqa: SIM118
        if names:
            tensors = load_file(path) | {name: block[name] for name in names}
            save_file(tensors, output / path.name, {"format": "pt"})
        else:
            shutil.copyfile(path, output / path.name)


def run_rank(arguments: argparse.Namespace) -> None:
    paddle.distributed.init_parallel_env()
    layer = pmd.FusedMoE.from_pretrained(arguments.model, arguments.layer, dtype="float32")
    rank, held = paddle.distributed.get_rank(), layer.experts.expert_ids
    print(f"rank {rank} holds experts {held[0]} to {held[-1]}\n", end="", flush=True)
    fine_tune(layer, arguments.steps, arguments.learning_rate)
    block = layer.to_pretrained()  # every rank calls it
    if rank == 0:
        write_model(arguments.model, arguments.output, block)
        print(f"wrote {arguments.output}, with {len(block)} tuned tensors")


if __name__ == "__main__":
    if "PADDLE_TRAINER_ID" in os.environ:
        run_rank(parse_arguments())
    else:
        parse_arguments()
        run_local_ranks(sys.argv, RANKS, on_gpu=num_gpus() > 0, timeout=float("inf"), quiet=True)
