"""Write one layer of Qwen3-30B-A3B's size, with random bfloat16 weights, for pretrained.py.

Beside the shards goes what the block computes in float32. Transformers writes and runs the model
where it is installed. Elsewhere PyTorch alone writes the same names, and runs the same formula.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

BLOCK, TOKENS = "model.layers.0.mlp", 256
HIDDEN, INNER, EXPERTS, TOP_K = 2048, 768, 128, 8
CONFIG = {
    **{"model_type": "qwen3_moe", "num_hidden_layers": 1, "vocab_size": 1024},
    **{"hidden_size": HIDDEN, "moe_intermediate_size": INNER},
    **{"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "norm_topk_prob": True},
}
Block = Callable[[torch.Tensor], torch.Tensor]


def by_transformers(folder: Path) -> Block:
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(**CONFIG)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="500MB")
    block = model.get_submodule(BLOCK).float().requires_grad_(False)
    print(f"written by transformers {transformers.__version__}")
    return lambda x: block(x[None])[0].reshape(x.shape)  # version 4 gives the logits too


def by_pytorch(folder: Path) -> Block:
    shapes = {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}
    names = {f"experts.{e}.{one}_proj": shapes[one] for e in range(EXPERTS) for one in shapes}
    weights = {
        f"{BLOCK}.{name}.weight": (torch.randn(shape) * 0.02).bfloat16()
        for name, shape in {"gate": (EXPERTS, HIDDEN), **names}.items()
    }
    files = {
        name: f"model-0000{1 + i // 129}-of-00003.safetensors" for i, name in enumerate(weights)
    }
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(CONFIG))

    def linear(x: torch.Tensor, name: str) -> torch.Tensor:
        return x @ weights[f"{BLOCK}.{name}.weight"].float().T

    def block(x: torch.Tensor) -> torch.Tensor:
        scores, ids = linear(x, "gate").softmax(-1).topk(TOP_K)
        scores, out = scores / scores.sum(-1, keepdim=True), torch.zeros_like(x)
        for e in range(EXPERTS):
            tokens, slots = torch.where(ids == e)
            gate, up = (linear(x[tokens], f"experts.{e}.{one}_proj") for one in ("gate", "up"))
            rows = linear(torch.nn.functional.silu(gate) * up, f"experts.{e}.down_proj")
            out = out.index_add(0, tokens, rows * scores[tokens, slots, None])
        return out

    print(f"written by PyTorch {torch.__version__}")
    return block


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-transformers", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    torch.manual_seed(0)
    is_plain = arguments.no_transformers or not importlib.util.find_spec("transformers")
    block = (by_pytorch if is_plain else by_transformers)(arguments.folder)
    x, grad = (torch.randn(TOKENS, HIDDEN).bfloat16().float() for _ in range(2))
    out = block(x.requires_grad_())
    out.backward(grad)
    results = {"x": x.detach(), "out": out.detach(), "out_grad": grad, "x_grad": x.grad}
    save_file(results, arguments.folder / "expected.safetensors")


if __name__ == "__main__":
    main()
