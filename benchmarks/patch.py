"""Times one MoE block of each PaddleFormers family before and after `compat.patch`, in float32.

On the CPU it gives processor time, so run it on one core: taskset -c 0 python benchmarks/patch.py
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import statistics
import sys
import time
import timeit
from types import SimpleNamespace
from typing import Any

import timing

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import paddle

BLOCKS = {
    "qwen2_moe": ("Qwen2MoeConfig", "Qwen2MoeSparseMoeBlock"),
    "qwen3_moe": ("Qwen3MoeConfig", "Qwen3MoeSparseMoeBlock"),
    "glm4_moe": ("Glm4MoeConfig", "Glm4MoeMoE"),
    "deepseek_v3": ("DeepseekV3Config", "DeepseekV3MoE"),
    "gpt_oss": ("GptOssConfig", "GptOssMLP"),
    "ernie4_5_moe": ("Ernie4_5_MoeConfig", "Ernie4_5_MoeSparseMoeBlock"),
}


def stand_in_for_paddlefleet() -> None:
    """The models' modules import it, but these blocks do not use it."""
    if importlib.util.find_spec("paddlefleet") is None:
        provider = type("GPTModelProvider", (), {"transform_rules": {}})
        modules: dict[str, Any] = {
            "paddlefleet_ops": SimpleNamespace(is_deep_ep_available=lambda: False),
            "paddleformers.transformers.gpt_provider": SimpleNamespace(GPTModelProvider=provider),
        }
        sys.modules.update(modules)


def make_block(family: str, hidden: int, inner: int, experts: int, top_k: int) -> paddle.nn.Layer:
    module = importlib.import_module(f"paddleformers.transformers.{family}.modeling")
    make_config, make = (getattr(module, name) for name in BLOCKS[family])
    sizes = {
        "hidden_size": hidden,
        **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], inner),
        **dict.fromkeys(["num_local_experts", "n_routed_experts", "moe_num_experts"], experts),
        **dict.fromkeys(["num_experts_per_tok", "moe_k"], top_k),
        **dict.fromkeys(["n_shared_experts", "moe_num_shared_experts", "n_group", "topk_group"], 1),
    }
    config = make_config(**sizes, num_experts=experts, shared_expert_intermediate_size=inner)
    if family == "ernie4_5_moe":
        config.moe_group, config.moe_rank = module._parse_moe_group("dummy"), 0
    block = make(config, 0) if family == "ernie4_5_moe" else make(config)
    for parameter in block.parameters():
        parameter.set_value(paddle.randn(parameter.shape) * 0.02)
    return block


def step_ms(block: paddle.nn.Layer, x: paddle.Tensor, is_training: bool, repeats: int) -> float:
    def step(_: int) -> None:
        with paddle.set_grad_enabled(is_training):
            out = block(x)
        if is_training:
            (out[0] if isinstance(out, tuple) else out).sum().backward()
            block.clear_gradients(set_to_zero=False)

    block.train() if is_training else block.eval()
    if timing.on_gpu():
        return timing.wall_us(step, repeats) / 1e3
    times = timeit.repeat(lambda: step(0), timer=time.process_time, repeat=repeats + 1, number=1)
    return statistics.median(times[1:]) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=5, default=[512, 512, 192, 128, 8], metavar=tuple("THIEK")
    )
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    stand_in_for_paddlefleet()
    tokens, *sizes = options.shape
    x = paddle.randn([1, tokens, sizes[0]])
    x.stop_gradient = False
    jobs = {"training": (x, True), "inference": (x, False), "one token": (x[:, :1], False)}
    print(f"T, H, I, E, K = {options.shape} on {timing.device_name()}; ms before and after")
    for family in BLOCKS:
        if family == "ernie4_5_moe" and not timing.on_gpu():
            continue  # its own forward pass needs a GPU
        block = make_block(family, *sizes)
        before = [step_ms(block, *job, options.repeats) for job in jobs.values()]
        pmd.compat.patch(block)
        after = [step_ms(block, *job, options.repeats) for job in jobs.values()]
        cells = [f"{job} {a:.1f} {b:.1f} ({a / b:.1f}x)" for job, a, b in zip(jobs, before, after)]
        print(f"{family}: {', '.join(cells)}")


if __name__ == "__main__":
    main()
