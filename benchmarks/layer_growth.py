"""How `FusedMoE`'s time and peak memory grow, from a usual shape to ten times its T, E or K.

The work is counted twice: in the products' operations, and in the bytes of the tokens, logits, rows
and weights. On the CPU the time is that of all this process's threads, and of no other program's.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import timing
from memory import peak_bytes
from shapes import LayerShape

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import paddle

Work = Callable[[], object]
ON_THE_CPU = LayerShape("usual", 1024, 256, 128, 64, 4)
ON_A_GPU = LayerShape("usual", 8192, 1024, 512, 128, 8)
BALANCED: dict[str, Any] = {
    "aux_loss_weight": 0.01,
    "z_loss_weight": 0.001,
    "capacity_factor": 1.25,
}


def operations(shape: LayerShape) -> int:
    """Of a forward pass."""
    _, tokens, hidden, inner, experts, top_k = shape
    return 2 * tokens * hidden * (experts + 3 * top_k * inner)


def size_of(shape: LayerShape, item_bytes: int, with_weights: bool) -> int:
    """The bytes of the tokens, of their logits, and of each row before and after each product."""
    _, tokens, hidden, inner, experts, top_k = shape
    items = tokens * (hidden + top_k * (hidden + 3 * inner))
    weights = experts * hidden * (3 * inner + 1)
    return item_bytes * (items + with_weights * weights) + 4 * tokens * experts


def calls(shape: LayerShape, dtype: str) -> dict[str, Work]:
    _, tokens, hidden, inner, experts, top_k = shape
    paddle.seed(0)
    x = paddle.randn([1, tokens, hidden]).astype(dtype)
    x.stop_gradient = False
    layer = pmd.FusedMoE(hidden, inner, experts, top_k).to(dtype=dtype)
    balanced = pmd.FusedMoE(hidden, inner, experts, top_k, **BALANCED).to(dtype=dtype)

    def infer() -> object:
        layer.eval()
        with paddle.no_grad():
            return layer(x)

    def step(model: pmd.FusedMoE, *lengths: Any) -> object:
        model.train()
        return paddle.grad([model(x, *lengths)], [x, *model.parameters()], [x.detach()])

    return {
        "inference": infer,
        "step": lambda: step(layer),
        "step, balanced": lambda: step(balanced, [tokens - tokens // 16]),
    }


def median_us(work: Work, repeats: int) -> float:
    if timing.on_gpu():
        return timing.wall_us(lambda _: work(), repeats)
    times = []
    for _ in range(1 + repeats):
        start = time.process_time()
        work()
        times.append((time.process_time() - start) * 1e6)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--shape", type=int, nargs=5, metavar=("T", "H", "I", "E", "K"))
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    usual, dtype = (ON_A_GPU, "bfloat16") if timing.on_gpu() else (ON_THE_CPU, "float32")
    usual = LayerShape("usual", *(options.shape or usual[1:]))
    if not 10 * usual.top_k <= usual.experts <= 409:
        parser.error("--shape needs 10 K <= E <= 409, so that ten times either is valid")
    shapes = [
        usual,
        usual._replace(name="10 T", tokens=10 * usual.tokens),
        usual._replace(name="10 E", experts=10 * usual.experts),
        usual._replace(name="10 K", top_k=10 * usual.top_k),
    ]
    item_bytes, times, peaks = 2 if timing.on_gpu() else 4, {}, {}
    for shape in shapes:
        for name, work in calls(shape, dtype).items():
            times[name, shape] = median_us(work, options.repeats)
            peaks[name, shape] = peak_bytes(work) / size_of(shape, item_bytes, name != "inference")

    def line(name: str, cells: list[str]) -> None:
        print(f"{name:<26}" + "".join(f"{cell:>10}" for cell in cells))

    def growth(name: str, values: list[float]) -> None:
        line(name, [f"{one / values[0]:.1f} x" for one in values])

    names = list(dict.fromkeys(name for name, _ in times))
    print(f"{timing.device_name()}, {dtype}, T H I E K = {usual[1:]}")
    line("", [shape.name for shape in shapes])
    growth("operations", [operations(shape) for shape in shapes])
    growth("bytes, with the weights", [size_of(shape, item_bytes, True) for shape in shapes])
    for name in names:
        growth(f"time: {name}", [times[name, shape] for shape in shapes])
    for name in names:
        line(f"peak/bytes: {name}", [f"{peaks[name, shape]:.2f}" for shape in shapes])
    print("usual times, ms:", *(f"{times[name, usual] / 1e3:.2f}" for name in names))


if __name__ == "__main__":
    main()
