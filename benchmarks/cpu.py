"""Time the CPU kernels beside the same work composed from Paddle's own operators."""

from __future__ import annotations

import os
from collections.abc import Callable

import numpy as np
import timing
from shapes import Shape, draw_ids

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import paddle

SHAPE = Shape("cpu", 4096, 1024, 8, 64)


def median_us(work: Callable[[], object]) -> float:
    return timing.wall_us(lambda _: work(), 30)


def main() -> None:
    paddle.set_device("cpu")
    cores = len(os.sched_getaffinity(0))
    paddle.base.core.set_num_threads(cores)
    _, tokens, hidden, top_k, experts = SHAPE
    rng = np.random.default_rng(0)
    x = paddle.to_tensor(rng.standard_normal((tokens, hidden), np.float32))
    weights = paddle.to_tensor(rng.random((tokens, top_k), np.float32))
    ids = paddle.to_tensor(draw_ids(SHAPE, 0))
    route = pmd.routemap_digest(ids, experts)
    y, rows = pmd.permute(x, route), route.row_map.flatten()

    def composed_permute() -> paddle.Tensor:
        order = paddle.argsort(ids.flatten(), stable=True)
        paddle.bincount(ids.flatten(), minlength=experts)
        return paddle.gather(x, order // top_k)

    def composed_unpermute() -> paddle.Tensor:
        slots = paddle.gather(y, rows).reshape([tokens, top_k, hidden])
        return paddle.bmm(weights.unsqueeze(1), slots).squeeze(1)

    works: dict[str, tuple[Callable[[], paddle.Tensor], ...]] = {
        "digest + permute": (
            lambda: pmd.permute(x, pmd.routemap_digest(ids, experts)),
            composed_permute,
        ),
        "weighted unpermute": (lambda: pmd.unpermute(y, route, weights), composed_unpermute),
    }
    print(f"{cores} cores, float32, T H K E = {SHAPE[1:]}, median of 30")
    print(" " * 20 + "".join(f"{one:>11}" for one in ("ms", "GB/s", "Paddle ms", "speed-up")))
    for name, pair in works.items():
        np.testing.assert_allclose(pair[0]().numpy(), pair[1]().numpy(), atol=1e-5)
        ours, theirs = map(median_us, pair)
        speed = SHAPE.floor_bytes(item_bytes=4) / ours / 1e3
        figures = (ours / 1e3, speed, theirs / 1e3, theirs / ours)
        print(f"{name:<20}" + "".join(f"{one:>11.2f}" for one in figures))


if __name__ == "__main__":
    main()
