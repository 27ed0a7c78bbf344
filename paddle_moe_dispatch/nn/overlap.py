"""A layer's exchange, overlapped with its shared expert and with its other chunks of tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from .._native.autograd import record
from .._native.ops import MaybeTensor
from .._native.tensors import join_rows, plain, read, split_rows
from .._paddle import paddle
from .._paddle.tensors import filled
from .._paddle.tracing import eager_only
from ..dispatch.autograd import one_backward_pass
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.handle import Counts, Dispatched, add_counts
from ..ops.route import routemap_digest

MAX_CHUNKS = 64


class Work(NamedTuple):
    """What a layer does around its exchange."""

    ready: Callable[[paddle.Tensor], paddle.Tensor]  # gives the rows to send
    experts: Callable[[Dispatched], paddle.Tensor]
    shared: Callable[[paddle.Tensor], paddle.Tensor] | None
    is_weighted: bool
    limit: dict[str, Any]  # the dispatch's capacity and priority, if any


@eager_only
def mix_in_chunks(
    dispatcher: Dispatcher,
    work: Work,
    rows: paddle.Tensor,
    expert_idx: paddle.Tensor,
    weights: paddle.Tensor,
) -> tuple[paddle.Tensor, paddle.Tensor | None, Callable[[], Counts]]:
    """The routed experts' sums, the shared expert's output, and a function that reads the counts.

    While the experts compute chunk i, chunk i + 1 is on its way out and chunk i - 1 on its way
    back. A dispatch makes the host wait for the transfers before it, so it is started first.
    """
    count, limit, dropped = dispatcher.num_parts, work.limit, None
    with dispatcher.guard():
        if limit and count > 1:  # a capacity is for the whole batch
            expert_idx, dropped = _within(limit, expert_idx, dispatcher.num_experts)
            limit = {}
        chunks = list(zip(*(_split(one, count) for one in (work.ready(rows), expert_idx, weights))))
    going, coming, counts, shared, sum_back = [], [], [], None, None
    with one_backward_pass():
        going.append(dispatcher.dispatch_async(*chunks[0], **limit))
        if work.shared:
            with dispatcher.guard(None if count > 1 else going[0]):
                shared = going[0].meanwhile(work.shared, rows)
        for i in range(count):
            if i + 1 < count:
                going.append(dispatcher.dispatch_async(*chunks[i + 1]))
            if sum_back:
                coming.append(sum_back())
            sent = going.pop(0).wait()
            counts.append(sent.handle.read_counts)
            with dispatcher.guard(None if i + 2 < count else sent.handle):  # by the next call
                y = work.experts(sent)
            sum_back = partial(dispatcher.combine_async, y, sent.handle, weighted=work.is_weighted)
        outs = [one.wait() for one in (*coming, sum_back())]  # type: ignore[misc]
    return _join(outs), shared, partial(_total, counts, dropped, dispatcher.rank)


def _within(
    limit: dict[str, Any], expert_idx: paddle.Tensor, num_experts: int
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The ids with -1 for the slots over capacity, and their number. Invalid ids stay."""
    route = routemap_digest(expert_idx, num_experts, max_rows=int(expert_idx.size), **limit)
    is_valid = (expert_idx >= 0) & (expert_idx < num_experts)
    is_dropped = (route.row_map < 0) & is_valid
    return paddle.where(is_dropped, paddle.full_like(expert_idx, -1), expert_idx), route.num_dropped


def _total(
    parts: Sequence[Callable[[], Counts]], dropped: paddle.Tensor | None, rank: int
) -> Counts:
    counts = reduce(add_counts, (read_counts() for read_counts in parts))
    if dropped is not None:
        counts.dropped[rank] = read(dropped)[0]
    return counts


# Paddle's own split and concat fail on a part of no rows, or leave it out of the backward pass.
def _split(rows: paddle.Tensor, count: int) -> list[paddle.Tensor]:
    if count == 1:
        return [rows]
    parts = split_rows(plain(rows), [(rows.shape[0] + i) // count for i in range(count)])
    if rows.stop_gradient or not paddle.is_grad_enabled():
        return parts
    likes = [(one.shape, one.dtype, one.place) for one in parts]

    def backward(grads: Sequence[MaybeTensor], _: object) -> list[MaybeTensor]:
        pairs = (pair for pair in zip(grads, likes) if pair[1][0][0])
        runs = [filled(0.0, *like) if grad is None else grad.detach() for grad, like in pairs]
        return [join_rows(runs)]

    return record([rows], parts, backward)


def _join(parts: Sequence[paddle.Tensor]) -> paddle.Tensor:
    if len(parts) == 1:
        return parts[0]
    whole, sizes = join_rows([one.detach() for one in parts]), [one.shape[0] for one in parts]
    if not paddle.is_grad_enabled():
        return whole
    return record(
        parts,
        [whole],
        lambda grads, _: [] if grads[0] is None else split_rows(plain(grads[0]), sizes),
    )[0]
