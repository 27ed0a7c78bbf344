"""Times a training step of `FusedMoE` and of `MoELayer` on the CPU, in float32."""

from __future__ import annotations

import argparse
import os

import timing

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import paddle


def step_ms(layer: pmd.MoELayer, x: paddle.Tensor, repeats: int) -> float:
    def step(_: int) -> None:
        paddle.grad([layer(x)], [x, *layer.parameters()], [x.detach()])

    return timing.wall_us(step, repeats) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=3, default=[1024, 256, 512], metavar=("T", "H", "I")
    )
    parser.add_argument("--experts", type=int, nargs="+", default=[8, 256])
    parser.add_argument("--top-k", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    paddle.set_device("cpu")
    tokens, hidden, inner = options.shape
    x = paddle.randn([tokens, hidden])
    x.stop_gradient = False
    print(f"T {tokens}, H {hidden}, I {inner}, K {options.top_k}; {os.cpu_count()} cores")
    for experts in options.experts:
        looped, fused = (
            step_ms(kind(hidden, inner, experts, options.top_k), x, options.repeats)
            for kind in (pmd.MoELayer, pmd.FusedMoE)
        )
        print(f"E {experts}: MoELayer {looped:.1f} ms, FusedMoE {fused:.1f} ms")


if __name__ == "__main__":
    main()
