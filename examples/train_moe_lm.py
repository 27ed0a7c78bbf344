"""Train a small MoE language model with fleet, then plot, export and sample it.

    PADDLE_DISTRI_BACKEND=gloo python -m paddle.distributed.launch --nproc_per_node 2 \\
        examples/train_moe_lm.py

On GPUs, leave the variable out and give `--gpus 0,1`. Plain `python` runs one rank. Run it again,
on any number of ranks and in any layout, to go on from its last checkpoint.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import time
import warnings
from pathlib import Path
from typing import Any

import fleet_layout
import moe_lm
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.distributed import fleet

import paddle_moe_dispatch as pmd

dist = paddle.distributed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, help="a file to learn; by default Python's own documentation")
    add("--output", type=Path, default=Path("build/moe_lm"), help="default: %(default)s")
    add("--steps", type=int, default=600, help="the step to stop at; default: %(default)s")
    add("--batch", type=int, default=32, help="sequences over all ranks; default: %(default)s")
    add("--save-every", type=int, default=100, help="steps; default: %(default)s")
    add("--float8", action="store_true", help="multiply the experts in float8")
    fleet_layout.add_flags(parser)
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.save_every) < 1:
        parser.error("--steps, --batch and --save-every must be at least 1")
    if problem := fleet_layout.problem_with(arguments, most_stages=moe_lm.BLOCKS + 2):
        parser.error(problem)
    try:
        arguments.text = moe_lm.read_text(arguments.text)
    except (OSError, ValueError) as error:
        parser.error(f"--text: {error}")
    return arguments


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def build(arguments: argparse.Namespace) -> tuple[Any, Any]:
    """The model and its optimizer, in fleet's wrappers."""
    group, _ = pmd.expert_groups(arguments.expert_parallel)
    paddle.seed(1)
    model = moe_lm.LanguageModel(
        group=group, sequence_parallel=arguments.sequence_parallel, float8_experts=arguments.float8
    )
    pmd.set_aux_loss_scale(model, 1 / arguments.accumulate)
    if arguments.pipeline > 1:
        model = moe_lm.pipeline_stage(model)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), grad_clip=clip)
    if dist.get_world_size() > 1:
        model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
    return model, pmd.distributed_optimizer(optimizer, model)


def take_step(
    model: Any, optimizer: Any, batch: NDArray[np.int64], arguments: argparse.Namespace
) -> paddle.Tensor:
    """Train on this rank's sequences, and give their mean loss."""
    if arguments.pipeline > 1:
        data = [paddle.to_tensor(batch[:, :-1]), paddle.to_tensor(batch[:, 1:])]
        return model.train_batch(data, optimizer).reshape([1])
    total = paddle.zeros([1])
    for part in np.split(batch, arguments.accumulate):
        logits = model(paddle.to_tensor(part[:, :-1]))
        loss = paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(part[:, 1:]))
        (loss / arguments.accumulate).backward()
        total += loss.detach() / arguments.accumulate
    optimizer.step()
    optimizer.clear_grad()
    return total


def train(arguments: argparse.Namespace) -> tuple[list[float], dict[str, pmd.ExpertLoad]]:
    """Every step's loss, earlier runs included, and this run's load on this rank's layers."""
    size = dist.get_world_size()
    share, shares = fleet_layout.start(arguments)
    model, optimizer = build(arguments)

    checkpoint = arguments.output / "checkpoint"
    losses: list[float] = []
    if (checkpoint / "checkpoint.json").exists():
        # Each step sets the rate itself.
        warnings.filterwarnings("ignore", "the checkpoint was saved at a learning rate")
        losses = pmd.load_checkpoint(checkpoint, model, optimizer)["losses"]
        say(f"resumed at step {len(losses)} from {checkpoint}")
    layers = pmd.moe_layers(model)
    loads = {path: pmd.ExpertLoad() for path in layers}
    started = time.monotonic()
    for step in range(len(losses) + 1, arguments.steps + 1):
        batch = np.split(moe_lm.draw_batch(arguments.text, step, arguments.batch), shares)[share]
        optimizer.set_lr(6e-3 * min(step / 30, 1) * math.cos(1.5 * step / arguments.steps))
        total = take_step(model, optimizer, batch, arguments)
        if size > 1:
            dist.all_reduce(total)
        losses.append(total.item() / size)
        for path, layer in layers.items():
            loads[path].record(layer.counts)
        if step in (1, arguments.steps) or step % 50 == 0:
            latest = [load.imbalance_history[-1][0] for load in loads.values()]
            busiest = f"  busiest expert {max(latest):.2f} x mean" if latest else ""
            say(
                f"step {step:>5}/{arguments.steps}  loss {np.mean(losses[-10:]):.3f}"
                f"{busiest}  {time.monotonic() - started:.0f} s"
            )
        if step == arguments.steps or step % arguments.save_every == 0:
            pmd.save_checkpoint(checkpoint, model, optimizer, extra={"losses": losses})
    return losses, {path: load for path, load in loads.items() if load.num_records}


def report(losses: list[float], loads: dict[str, pmd.ExpertLoad], picture: Path) -> None:
    for path, load in loads.items():
        print(f"\n{path}\n{load.table()}\nbalanced placement: {pmd.balanced_placement(load)}")
    if not loads:
        print("no load to show: no steps were left (raise --steps), or stage 0 has no MoE layer")
    elif importlib.util.find_spec("matplotlib") is None:
        print("\nfor a plot: pip install matplotlib")
    else:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(12, 3 * (1 + len(loads))), layout="constrained")
        top, *rows = figure.subfigures(1 + len(loads), squeeze=False).flat
        axes = top.subplots()
        axes.plot(range(1, len(losses) + 1), losses)
        axes.set(xlabel="step", ylabel="loss, nats per byte")
        for row, (path, load) in zip(rows, loads.items()):
            load.plot(figure=row).suptitle(path)
        figure.savefig(picture, dpi=100)
        print(f"\nplotted {picture}")


def export(output: Path, prompt: NDArray[np.uint8]) -> None:
    """Gather the experts onto this rank, save the model, and sample it by `paddle.inference`."""
    model, prefix = moe_lm.LanguageModel(expert_parallel=False), output / "model"
    pmd.load_checkpoint(output / "checkpoint", model)
    model.eval()
    paddle.jit.save(model, str(prefix), [paddle.static.InputSpec([None, None], "int64", "tokens")])
    program = prefix.with_suffix(".pdmodel" if paddle.__version__.startswith("2.") else ".json")
    config = paddle.inference.Config(str(program), f"{prefix}.pdiparams")
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    text, rng = prompt.tolist(), np.random.default_rng(0)
    for _ in range(200):
        window = np.array([text[-moe_lm.CONTEXT :]], np.int64)
        predictor.get_input_handle("tokens").copy_from_cpu(window)
        predictor.run()
        logits = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()[0, -1]
        text.append(int(np.argmax(logits / 0.6 + rng.gumbel(size=logits.shape))))
    # After few steps the model writes control characters, which a terminal would obey.
    sample = bytes(text).decode(errors="replace")
    shown = "".join(one if one.isprintable() or one in "\n\t" else "?" for one in sample)
    print(f"exported {program}, which writes:\n\n{shown}")


def main() -> None:
    arguments = parse_arguments()
    losses, loads = train(arguments)
    if dist.get_rank() == 0:
        report(losses, loads, arguments.output / "training.png")
        export(arguments.output, arguments.text[:16])


if __name__ == "__main__":
    main()
