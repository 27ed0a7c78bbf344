"""Time small eager calls, in which the host takes longer than the kernels, beside Paddle's own.

Each figure is the median over rounds, of 50 calls in a row. Within a round the calls take turns, so
that a change in the host's speed reaches them all. They are timed again after 300 more custom
operators have been registered.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timing
from numpy.typing import NDArray
from shapes import Shape, draw_bfloat16, draw_ids

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import load_operators, paddle

Step = Callable[[int], object]
ADD, SQUARE = "x + x", "(x * x).backward(grad)"
BESIDE = {
    "digest + permute": ADD,
    "the same with max_rows": ADD,
    "dispatch + combine": ADD,
    "the same with backward": SQUARE,
}


def steps_for(shape: Shape) -> dict[str, Step]:
    rng = np.random.default_rng(0)
    values: NDArray[Any] = draw_bfloat16(shape.tokens, shape.hidden)
    if not timing.on_gpu():
        values = rng.random(values.shape, np.float32)
    scores = rng.random((shape.tokens, shape.top_k), np.float32)
    x, grad, weights, ids = map(paddle.to_tensor, (values, values, scores, draw_ids(shape, 0)))
    leaves = [paddle.to_tensor(one, stop_gradient=False) for one in (values, scores)]
    dispatcher, experts, slots = pmd.Dispatcher(shape.experts), shape.experts, scores.size

    def round_trip(x: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
        sent = dispatcher.dispatch(x, ids, weights)
        return dispatcher.combine(sent.tokens, sent.handle)

    ours: list[Step] = [
        lambda _: pmd.permute(x, pmd.routemap_digest(ids, experts)),
        lambda _: pmd.permute(x, pmd.routemap_digest(ids, experts, max_rows=slots)),
        lambda _: round_trip(x, weights),
        lambda _: round_trip(*leaves).backward(grad),
    ]
    return {
        ADD: lambda _: x + x,
        SQUARE: lambda _: (leaves[0] * leaves[0]).backward(grad),
        **dict(zip(BESIDE, ours)),
    }


def measure(steps: dict[str, Step], rounds: int) -> dict[str, float]:
    samples = [
        {name: timing.wall_us(step, 1, calls=50) for name, step in steps.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(one[name] for one in samples) for name in steps}


def register_operators(count: int) -> None:
    """Operators that nothing calls, as another library's would be."""
    lines = [
        '#include "paddle/phi/api/ext/op_meta_info.h"',
        "std::vector<paddle::Tensor> Same(const paddle::Tensor& x) { return {x}; }",
        "static const bool registered = [] {",
        f"  for (int i = 0; i < {count}; ++i)",
        '    paddle::OpMetaInfoBuilder("unused_" + std::to_string(i), 0)',
        '        .Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(Same));',
        "  return true;",
        "}();",
    ]
    include = Path(paddle.sysconfig.get_include())
    flags = [
        f"-I{one}" for one in (include, include / "third_party", sysconfig.get_path("include"))
    ]
    flags += [f"-L{include.parent / 'base'}", "-Wl,--no-as-needed", "-l:libpaddle.so"]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/unused.so"
        command = [os.environ.get("CXX", "g++"), "-std=c++17", "-w", "-shared", "-fPIC"]
        command += ["-DPADDLE_WITH_CUSTOM_KERNEL", "-xc++", "-", *flags, "-o", library]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)
        load_operators(library)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=4, metavar=("T", "H", "K", "E"))
    parser.add_argument("--rounds", type=int, default=31, help="default: %(default)s")
    options = parser.parse_args()
    usual = (128, 7168, 8, 256) if timing.on_gpu() else (8, 64, 2, 8)
    shape = Shape("given", *(options.shape or usual))
    steps = steps_for(shape)
    tables = [measure(steps, options.rounds)]
    register_operators(300)
    tables.append(measure(steps, options.rounds))

    print(f"{timing.device_name()}, T H K E = {shape[1:]}")
    print(f"{'':<26}{'us':>8}{'x':>7}   with 300 more operators")
    for name in steps:
        cells = (
            f"{one[name]:>8.1f}{one[name] / one[BESIDE.get(name, name)]:>7.2f}" for one in tables
        )
        print(f"{name:<26}{''.join(cells)}")


if __name__ == "__main__":
    main()
