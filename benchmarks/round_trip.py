"""Time dispatch and combine, forward and backward, split into kernels, collectives and Python.

    python benchmarks/round_trip.py               one rank; on a GPU, beside the floor
    python benchmarks/round_trip.py --ranks 2     on the CPU, beside Paddle's own operators
    python -m paddle.distributed.launch --gpus 0,1 benchmarks/round_trip.py

Collectives are timed around their calls. Python is a step of eight short tokens, less its
collectives. Kernels are the rest; on one GPU, where Python runs beside them, they are timed from a
CUDA graph instead.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import timing
from one_device import Feed
from shapes import TRAINING, Shape, draw_bfloat16, draw_ids

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import paddle
from paddle_moe_dispatch.comm import collectives
from paddle_moe_dispatch.testing.local_ranks import num_gpus, run_local_ranks

Trip = Callable[[paddle.Tensor, paddle.Tensor, paddle.Tensor], paddle.Tensor]
dist = paddle.distributed


class Crossing(paddle.autograd.PyLayer):
    """Gloo has no all-to-all, so the composed way borrows this package's."""

    @staticmethod
    def forward(
        ctx: Any, rows: paddle.Tensor, send: list[int], receive: list[int]
    ) -> paddle.Tensor:
        ctx.counts = receive, send
        return collectives.all_to_all(dist.get_group(), rows, send, receive)

    @staticmethod
    def backward(ctx: Any, grad: paddle.Tensor) -> paddle.Tensor:
        return collectives.all_to_all(dist.get_group(), grad, *ctx.counts)


def composed(shape: Shape) -> Trip:
    """Sort, gather and exchange, from Paddle's operators."""
    rank, num_ranks = dist.get_rank(), dist.get_world_size()

    def trip(x: paddle.Tensor, ids: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
        order = paddle.argsort(ids.flatten(), stable=True)
        mine = paddle.bincount(ids.flatten(), minlength=shape.experts)
        counts = (
            collectives.all_gather(dist.get_group(), mine).numpy().reshape(num_ranks, num_ranks, -1)
        )
        send, receive = counts[rank].sum(axis=1).tolist(), counts[:, rank].sum(axis=1).tolist()
        experts = np.repeat(np.tile(np.arange(counts.shape[2]), num_ranks), counts[:, rank].ravel())
        regroup = paddle.argsort(paddle.to_tensor(experts), stable=True)
        rows = paddle.gather(
            Crossing.apply(paddle.gather(x, order // shape.top_k), send, receive), regroup
        )
        back = Crossing.apply(paddle.gather(rows, paddle.argsort(regroup)), receive, send)
        slots = paddle.gather(back, paddle.argsort(order)).reshape([shape.tokens, shape.top_k, -1])
        return paddle.bmm(weights.unsqueeze(1), slots).squeeze(1)

    return trip


def make_step(trip: Trip, shape: Shape) -> Callable[[int], list[paddle.Tensor]]:
    rng = np.random.default_rng(dist.get_rank())
    values = (
        draw_bfloat16(shape.tokens, shape.hidden)
        if timing.on_gpu()
        else rng.random((shape.tokens, shape.hidden), np.float32)
    )
    x, grad, seed = paddle.to_tensor(values), paddle.to_tensor(values), paddle.to_tensor([1.0])
    ids = paddle.to_tensor(draw_ids(shape, dist.get_rank()))
    weights = paddle.to_tensor(rng.random((shape.tokens, shape.top_k), np.float32))

    def step(_: int) -> list[paddle.Tensor]:
        leaves = [x.detach(), weights.detach()]
        leaves[0].stop_gradient = leaves[1].stop_gradient = False
        out = trip(leaves[0], ids, leaves[1])
        Feed.apply(lambda: (grad,), out).backward(seed)
        return [out, *leaves]

    return step


def split_us(step: Callable[[int], object], repeats: int) -> dict[str, float]:
    """The time inside the collectives, and outside them."""
    spent: Counter[str] = Counter()

    def timed(name: str) -> Any:
        original = getattr(collectives, name)

        def wrapper(*arguments: Any) -> Any:
            timing.synchronize()
            start = time.perf_counter()
            result = original(*arguments)
            timing.synchronize()
            spent["collectives"] += round((time.perf_counter() - start) * 1e6)
            return result

        return mock.patch.object(collectives, name, wrapper)

    with timed("all_gather"), timed("all_to_all"):
        samples = []
        for i in range(repeats):
            spent.clear()
            timing.synchronize()
            start = time.perf_counter()
            step(i)
            timing.synchronize()
            samples.append(((time.perf_counter() - start) * 1e6, spent["collectives"]))
    return {
        "collectives": statistics.median(inside for _, inside in samples),
        "rest": statistics.median(whole - inside for whole, inside in samples),
    }


def kernels_us(shape: Shape) -> float:
    """One rank's launches, replayed from a CUDA graph."""

    def trip(x: paddle.Tensor, ids: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
        route = pmd.routemap_digest(ids, shape.experts, max_rows=shape.tokens * shape.top_k)
        return pmd.unpermute(pmd.permute(x, route), route, weights)

    step = make_step(trip, shape)
    return timing.graph_us(lambda: [step(i) for i in range(4)], 4)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=1, help="start this many ranks here")
    parser.add_argument("--shape", type=int, nargs=4, metavar=("T", "H", "K", "E"))
    options = parser.parse_args()
    num_ranks = dist.get_world_size()
    if options.ranks > num_ranks:
        return run_local_ranks(sys.argv, options.ranks, on_gpu=num_gpus() > 0, timeout=900)
    if num_ranks > 1:
        dist.init_parallel_env()
    shape = TRAINING[0] if timing.on_gpu() else Shape("cpu", 2048, 1024, 8, 64)
    shape = Shape("given", *options.shape) if options.shape else shape
    dispatcher, repeats = pmd.Dispatcher(shape.experts), 20 if timing.on_gpu() else 7

    def ours(x: paddle.Tensor, ids: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
        sent = dispatcher.dispatch(x, ids, weights)
        return dispatcher.combine(sent.tokens, sent.handle)

    step = make_step(ours, shape)
    total = timing.wall_us(step, repeats, calls=10 if timing.on_gpu() else 1)
    whole = split_us(step, repeats)
    tiny = make_step(ours, shape._replace(tokens=8, hidden=8))
    python = split_us(tiny, 5 * repeats)["rest"]
    kernels = kernels_us(shape) if timing.on_gpu() and num_ranks == 1 else whole["rest"] - python
    lines = [
        f"round trip {total:.0f} us: kernels {kernels:.0f},"
        f" collectives {whole['collectives']:.0f}, Python {python:.0f}"
    ]
    if timing.on_gpu():
        floor = (3 * shape.floor_bytes() + shape.floor_bytes(passes=2)) / timing.copy_bytes_per_us()
        lines.append(f"floor {floor:.0f} us: {total / floor:.3f} x")
    elif num_ranks > 1:
        other = make_step(composed(shape), shape)
        (out, *leaves), (other_out, *other_leaves) = step(0), other(0)
        for one, two in zip(
            [out, *(leaf.grad for leaf in leaves)],
            [other_out, *(leaf.grad for leaf in other_leaves)],
        ):
            np.testing.assert_allclose(one.numpy(), two.numpy(), rtol=1e-4)
        theirs = timing.wall_us(other, repeats)
        lines.append(
            f"composed from Paddle's operators {theirs:.0f} us: {theirs / total:.2f} x ours"
        )
    if dist.get_rank() == 0:
        print(
            f"{timing.device_name()}, {num_ranks} rank(s), T H K E = {shape[1:]}", *lines, sep="\n"
        )


if __name__ == "__main__":
    main()
