"""Collectives that work alike on NCCL and on gloo.

On NCCL they run on the current stream. On the group's own stream, Paddle 2.6 would leak a CUDA
event for each.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native.tensors import empty, plain, read, upload
from .._paddle import current_place, paddle, without_amp
from .._paddle.groups import ALL_TO_ALL_TAKES_EMPTY_SPLITS, nccl_batch
from .._paddle.tensors import row_view
from .groups import Group, dist

_SENDABLE = (
    paddle.uint8,
    paddle.int32,
    paddle.float16,
    paddle.bfloat16,
    paddle.float32,
    paddle.float64,
)


def place_of(group: Group) -> Any:
    """Where the tensors that cross this group must lie."""
    if group.backend == "GLOO":
        return paddle.CPUPlace()
    if group.backend != "NCCL":
        raise ValueError(f"the group's backend is {group.backend}; expected NCCL or GLOO")
    current = current_place()
    if isinstance(current, paddle.CUDAPlace):
        return current
    return paddle.CUDAPlace(dist.ParallelEnv().device_id)


def all_gather(group: Group, part: paddle.Tensor) -> paddle.Tensor:
    """Every rank's vector, end to end."""
    whole = empty([group.nranks * part.shape[0]], part.dtype, part.place)
    dist.stream.all_gather(whole, part, group=group, use_calc_stream=group.backend == "NCCL")
    return whole


def all_reduce(group: Group, values: paddle.Tensor, op: Any = dist.ReduceOp.SUM) -> None:
    """In place."""
    dist.stream.all_reduce(values, op, group, use_calc_stream=group.backend == "NCCL")


def broadcast(group: Group, values: paddle.Tensor, source: int = 0) -> None:
    """In place, from the group's rank `source`."""
    dist.stream.broadcast(
        values, group.ranks[source], group, use_calc_stream=group.backend == "NCCL"
    )


def broadcast_bytes(group: Group, data: NDArray[np.uint8], source: int) -> NDArray[np.uint8]:
    """The `data` of the group's rank `source`. The other ranks' give only its length."""
    if not data.size:
        return data
    place = place_of(group)
    buffer = (
        upload(data, place) if group.rank == source else empty([data.size], paddle.uint8, place)
    )
    broadcast(group, buffer, source)
    return read(buffer)


def all_to_all(
    group: Group, rows: paddle.Tensor, send_counts: Sequence[int], recv_counts: Sequence[int]
) -> paddle.Tensor:
    """Send each rank its run of `rows`, and return what they send, in rank order."""
    received = empty([sum(recv_counts), rows.shape[1]], rows.dtype, rows.place)
    outgoing, incoming = _sendable(plain(rows)), _sendable(received)
    if group.backend == "NCCL" and (
        ALL_TO_ALL_TAKES_EMPTY_SPLITS or 0 not in [*send_counts, *recv_counts]
    ):
        dist.stream.alltoall_single(
            incoming, outgoing, list(recv_counts), list(send_counts), group, use_calc_stream=True
        )
        return received
    sends, receives = _runs(outgoing, send_counts), _runs(incoming, recv_counts)
    mine = receives.pop(group.rank, None)
    if mine is not None:
        mine.copy_(sends.pop(group.rank), False)
    (_nccl_pairs if group.backend == "NCCL" else _gloo_pairs)(group, sends, receives)
    return received


def _sendable(rows: paddle.Tensor) -> paddle.Tensor:
    """Gloo ends the process on a dtype that it does not know, so rare ones go as bytes. The rest
    do not, since there is no such view where FLAGS_use_stride_kernel is off."""
    if rows.dtype in _SENDABLE or rows.shape[0] == 0:
        return rows
    with without_amp():
        return rows.view("uint8")


def _runs(rows: paddle.Tensor, counts: Sequence[int]) -> dict[int, paddle.Tensor]:
    """Each rank's rows, for the ranks that have any."""
    return {
        rank: row_view(rows, end - count, end)
        for rank, (count, end) in enumerate(zip(counts, accumulate(counts)))
        if count
    }


def _nccl_pairs(
    group: Group, sends: dict[int, paddle.Tensor], receives: dict[int, paddle.Tensor]
) -> None:
    """Paddle 2.6's all-to-all refuses an empty split. It is one NCCL group of sends and receives,
    so a rank can make that group itself, less the empty ones, and still match the other ranks."""
    with nccl_batch(group):
        for rank, rows in sends.items():
            group.process_group.send_on_calc_stream(rows, rank)
        for rank, rows in receives.items():
            group.process_group.recv_on_calc_stream(rows, rank)


def _gloo_pairs(
    group: Group, sends: dict[int, paddle.Tensor], receives: dict[int, paddle.Tensor]
) -> None:
    """Gloo has no all-to-all, and tags a message with its rank's count of calls on the group. So
    the ranks meet in pairs, round by round, and each makes exactly two calls in every round."""
    process_group, me = group.process_group, group.rank
    filler = empty([1], paddle.uint8, paddle.CPUPlace())
    for other in partners(me, group.nranks):
        if other is None:
            _skip_gloo_call(group)
            _skip_gloo_call(group)
        elif me < other:
            process_group.send(sends.get(other, filler), other, True)
            process_group.recv(receives.get(other, filler), other, True)
        else:
            process_group.recv(receives.get(other, filler), other, True)
            process_group.send(sends.get(other, filler), other, True)


def partners(rank: int, num_ranks: int) -> list[int | None]:
    """A round robin: whom `rank` meets in each round, or None when it sits one out."""
    rounds = num_ranks if num_ranks % 2 else num_ranks - 1
    if rank == rounds:  # with an even number of ranks, the last meets whoever would sit out
        return [number * (num_ranks // 2) % rounds for number in range(rounds)]
    spare = None if num_ranks % 2 else rounds
    others = ((number - rank) % rounds for number in range(rounds))
    return [spare if other == rank else other for other in others]


def _skip_gloo_call(group: Group) -> None:
    """Paddle counts an empty all-reduce as a call, and gloo refuses it before it sends anything."""
    try:
        dist.all_reduce(paddle.to_tensor([], place=paddle.CPUPlace()), group=group)
    except RuntimeError as error:
        if "opts.elements > 0" not in str(error):
            raise
