"""Time and peak memory per byte moved, at a usual shape and at ten times its T, E or K."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import numpy as np
import timing
from memory import peak_bytes
from shapes import Shape, draw_ids

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import paddle
from paddle_moe_dispatch.compat import moe_permute, moe_unpermute

Work = Callable[[], object]


def round_trips(shape: Shape) -> dict[str, Work]:
    """Each moves the tokens to their rows and back."""
    _, tokens, hidden, top_k, experts = shape
    rng = np.random.default_rng(0)
    x = paddle.to_tensor(rng.random((tokens, hidden), np.float32))
    weights = paddle.to_tensor(rng.random((tokens, top_k), np.float32))
    drawn = draw_ids(shape, 0)
    ids, counts = paddle.to_tensor(drawn), np.bincount(drawn.ravel(), minlength=experts).tolist()
    dispatcher = pmd.Dispatcher(experts)

    def permute(capacity: int | None = None) -> object:
        priority = None if capacity is None else weights
        route = pmd.routemap_digest(ids, experts, capacity=capacity, priority=priority)
        return pmd.unpermute(pmd.permute(x, route), route, weights)

    def dispatch() -> object:
        sent = dispatcher.dispatch(x, ids, weights)
        return dispatcher.combine(sent.tokens, sent.handle)

    def drop_in() -> object:
        y, row_map, probs, _ = moe_permute(x, None, ids, weights, experts, counts, 1)
        return moe_unpermute(y, row_map, ids, probs, tokens, experts)

    return {
        "permute, unpermute": permute,
        "with priority": lambda: permute(tokens * top_k // experts),
        "Dispatcher": dispatch,
        "compat": drop_in,
    }


def median_us(work: Work) -> float:
    return timing.wall_us(lambda _: work(), 9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=4, default=[2048, 1024, 8, 256], metavar=("T", "H", "K", "E")
    )
    usual = Shape("usual", *parser.parse_args().shape)
    if not 10 * usual.top_k <= usual.experts <= 409:
        parser.error("--shape needs 10 K <= E <= 409, so that ten times either is valid")
    shapes = [
        usual,
        usual._replace(name="10 T", tokens=10 * usual.tokens),
        usual._replace(name="10 E", experts=10 * usual.experts),
        usual._replace(name="10 K", top_k=10 * usual.top_k),
    ]
    table: dict[str, list[str]] = {}
    for shape in shapes:
        moved = 2 * shape.floor_bytes(item_bytes=4)
        for name, work in round_trips(shape).items():
            us = median_us(work)
            table.setdefault(name, []).append(
                f"{us * 1e6 / moved:.2f}, {peak_bytes(work) / moved:.2f}"
            )
    print(f"{timing.device_name()}, float32, T H K E = {usual[1:]}")
    print("per byte moved: picoseconds, and bytes of peak memory")
    for name, cells in {"": [shape.name for shape in shapes], **table}.items():
        print(f"{name:<20}" + "".join(f"{cell:>14}" for cell in cells))


if __name__ == "__main__":
    main()
