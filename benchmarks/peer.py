"""Time the peer transport's dispatch and combine, on the DeepSeek-V3 shape.

    python benchmarks/peer.py      eight ranks in one process share one GPU, a stream each
    python -m paddle.distributed.launch --gpus 0,1,2,3,4,5,6,7 benchmarks/peer.py

On one GPU the time is that of all eight ranks, and copies stand in for the collective's link.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # a hardware queue for each stream

import numpy as np
import timing
from shapes import TRAINING, Shape, draw_bfloat16, draw_ids

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._native import exchange, ops
from paddle_moe_dispatch._native.tensors import empty
from paddle_moe_dispatch._paddle import paddle
from paddle_moe_dispatch.dispatch.header import Headers
from paddle_moe_dispatch.dispatch.placement import even_placement
from paddle_moe_dispatch.dispatch.request import Request
from paddle_moe_dispatch.dispatch.transports.peer_channel import InProcessGroup
from paddle_moe_dispatch.ops.permutation import sum_rows

RANKS = 8
Inputs = tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor]


def inputs_of(shape: Shape, rank: int) -> Inputs:
    weights = np.random.default_rng(rank).random((shape.tokens, shape.top_k), np.float32)
    x, ids = draw_bfloat16(shape.tokens, shape.hidden), draw_ids(shape, rank)
    return paddle.to_tensor(x), paddle.to_tensor(ids), paddle.to_tensor(weights)


def options_for(shape: Shape) -> dict[str, Any]:
    return {
        "max_tokens": shape.tokens,
        "max_rows": shape.tokens * shape.top_k * 5 // 4,
        "timeout": 20,
    }


def time_graphs(steps: list[Callable[[], Any]], streams: list[Any]) -> tuple[float, list[Any]]:
    """Capture each step on its stream, and replay them side by side."""
    graphs, results = [], []
    for step, stream in zip(steps, streams):
        with paddle.device.stream_guard(stream):
            graph, result = timing.capture(step)
        graphs.append(graph)
        results.append(result)
    _graphs.extend(graphs)
    return timing.wall_us(lambda _: [graph.replay() for graph in graphs], 9, calls=10), results


_graphs: list[Any] = []  # their memory holds the results


def time_peer(shape: Shape, inputs: list[Inputs]) -> tuple[float, float, list[paddle.Tensor]]:
    groups = InProcessGroup.create(RANKS, **options_for(shape))
    ranks = [pmd.Dispatcher(shape.experts, group, transport="peer") for group in groups]
    streams = [paddle.device.Stream() for _ in ranks]
    out_us, sent = time_graphs(
        [partial(rank.dispatch, *one) for rank, one in zip(ranks, inputs)], streams
    )
    combines = [partial(rank.combine, one.tokens, one.handle) for rank, one in zip(ranks, sent)]
    home_us, outs = time_graphs(list(combines), streams)
    for rank, one in zip(ranks, sent):
        one.check()
        rank.close()
    return out_us, home_us, outs


def copy_across(parts: list[paddle.Tensor], counts: Any) -> list[paddle.Tensor]:
    """An all-to-all in which rank s sends `counts[s, d]` rows to rank d."""
    starts = [[0, *accumulate(row)] for row in counts.tolist()]
    arrived = []
    for d, column in enumerate(counts.T.tolist()):
        arrived.append(empty([sum(column), parts[0].shape[1]], parts[0].dtype, parts[0].place))
        for s, end in enumerate(accumulate(column)):
            arrived[d][end - column[s] : end].copy_(
                parts[s][starts[s][d] : starts[s][d + 1]], False
            )
    return arrived


def time_collective(
    shape: Shape, inputs: list[Inputs]
) -> tuple[float, float, list[paddle.Tensor], int]:
    """Its kernels on one stream, without the all-gather and the host's read."""
    placement = even_placement(shape.experts, RANKS)

    def plans() -> list[tuple[exchange.Plan, exchange.Payload]]:
        requests = (Request(x, None, ids, placement, weights) for x, ids, weights in inputs)
        return [one.plan(one.x.place, r, host_reads=False) for r, one in enumerate(requests)]

    words = np.concatenate([plan.header.numpy() for plan, _ in plans()])
    headers, gathered = Headers(words, placement), paddle.to_tensor(words)

    def dispatch() -> Any:
        planned, payloads = zip(*plans())
        sent = headers.tokens.sum(axis=1).tolist()
        buffers = [exchange.pack(payloads[r], planned[r].send_map, sent[r]) for r in range(RANKS)]
        return planned, [
            exchange.unpack(
                *(received, payloads[rank], gathered, None),
                num_experts=shape.experts,
                num_ranks=RANKS,
                rank=rank,
                num_local_experts=shape.experts // RANKS,
                padding_alignment=1,
                num_rows=int(headers.rows[rank]),
            )
            for rank, received in enumerate(copy_across(buffers, headers.tokens))
        ]

    streams = [paddle.device.Stream()]
    out_us, [(planned, arrived)] = time_graphs([dispatch], streams)

    def combine() -> Any:
        sums = [
            sum_rows(one.rows, None, one.weights, "", one.row_map, one.expert_indices)
            for one in arrived
        ]
        return [
            ops.sum_rows(part, one.send_map, one.send_ranks[: part.shape[0]])
            for part, one in zip(copy_across(sums, headers.tokens.T), planned)
        ]

    home_us, [outs] = time_graphs([combine], streams)
    return out_us, home_us, outs, int(headers.tokens.sum())


def on_one_gpu(shape: Shape) -> None:
    inputs = [inputs_of(shape, rank) for rank in range(RANKS)]
    *collective, expected, crossings = time_collective(shape, inputs)
    *peer, outs = time_peer(shape, inputs)
    for out, other in zip(outs, expected):
        np.testing.assert_array_equal(out.numpy(), other.numpy())
    plain = RANKS * shape.floor_bytes() / timing.copy_bytes_per_us()
    counted = plain + 2 * crossings * 2 * shape.hidden / timing.copy_bytes_per_us()
    for name, ours, theirs in zip(("dispatch", "combine"), peer, collective):
        figures = (ours, counted, ours / counted, plain, ours / plain, theirs)
        print(
            f"{name + ', T = ' + str(shape.tokens):<20}"
            + "".join(f"{one:>12.2f}" for one in figures)
        )


def across_gpus(shape: Shape) -> None:
    inputs = inputs_of(shape, paddle.distributed.get_rank())
    for transport, options in [("peer", options_for(shape)), ("collective", {})]:
        dispatcher = pmd.Dispatcher(shape.experts, transport=transport, **options)
        sent = dispatcher.dispatch(*inputs)
        steps = (
            partial(dispatcher.dispatch, *inputs),
            partial(dispatcher.combine, sent.tokens, sent.handle),
        )
        times = [timing.wall_us(partial(_ignoring_index, step), 9, calls=10) for step in steps]
        sent.check()
        dispatcher.close()
        if dispatcher.rank == 0:
            print(
                f"T = {shape.tokens}, {transport}: dispatch {times[0]:.0f} us,",
                f"combine {times[1]:.0f} us",
            )


def _ignoring_index(step: Callable[[], object], _: int) -> None:
    step()


def main() -> None:
    launched = paddle.distributed.get_world_size() > 1
    if launched:
        paddle.distributed.init_parallel_env()
    else:
        print(
            f"{timing.device_name()}, {RANKS} ranks,",
            f"copy {timing.copy_bytes_per_us() / 1e3:.0f} GB/s",
        )
        names = ("us", "inbox floor", "x", "plain floor", "x", "collective")
        print(" " * 20 + "".join(f"{name:>12}" for name in names))
    with paddle.no_grad():
        for tokens in (4096, 128):
            (across_gpus if launched else on_one_gpu)(TRAINING[0]._replace(tokens=tokens))


if __name__ == "__main__":
    main()
