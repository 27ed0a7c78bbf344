"""Several ranks, over `paddle.distributed`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..._arguments import Rows, can_have_gradient, paired
from ..._native.ops import call
from ..._paddle import eager_only, paddle
from ...comm.groups import Group
from ...ops.permutation import gather
from ..autograd import Tie, record
from ..exchange import Path, Request, exchange, require_eager
from ..handle import Counts, Dispatched, Handle, live_weights

Move = Callable[[paddle.Tensor], paddle.Tensor]


class CollectiveTransport:
    def __init__(self, group: Group) -> None:
        self._group = group

    @eager_only
    def dispatch(self, make_request: Callable[[], Request]) -> Dispatched:
        arrival = exchange(self._group, make_request)
        request, headers = arrival.request, arrival.headers
        counts = Counts(headers.slots.copy(), headers.dropped.copy(), request.placement.owners)
        handle = Handle.after(
            request,
            arrival.unpacked,
            num_dropped=arrival.num_dropped,
            read_counts=lambda: counts,
            rank=self._group.rank,
            path=arrival.path,
            tie=arrival.tie,
        )
        return Dispatched(arrival.tokens, handle)

    def close(self) -> None:
        """It holds nothing."""

    @eager_only
    def dispatch_again(
        self, x: paddle.Tensor, scale: paddle.Tensor | None, handle: Handle
    ) -> Dispatched:
        require_eager()
        path: Path = handle.path
        rows, scales = call("pmd_permute", x, scale, path.send_map, path.send_ranks)
        rows, tie = _cross(rows, path.out, path.back, None)
        scales = None if scale is None else path.out(scales)
        y, y_scale = call("pmd_permute", rows, scales, handle.row_map, handle.expert_indices)
        handle = replace(handle, weights=live_weights(handle), tie=tie)
        return Dispatched(paired(y, y_scale, scale), handle)

    @eager_only
    def combine(
        self, y: Rows, handle: Handle, weights: paddle.Tensor | None, float8_format: str | None
    ) -> paddle.Tensor:
        require_eager()
        path: Path = handle.path
        sums = gather(
            y, handle.row_map, handle.expert_indices, weights, float8_format=float8_format
        )
        return path.sum_over_ranks(_cross(sums, path.back, path.out, handle.tie)[0])


def _cross(
    rows: paddle.Tensor, move: Move, move_back: Move, after: Tie | None
) -> tuple[paddle.Tensor, Tie | None]:
    """No status is exchanged here, so a rank must assume that another needs gradients."""
    moved = move(rows)
    if not (paddle.is_grad_enabled() and can_have_gradient(rows)):
        return moved, None
    (moved,), tie = record([rows], [moved], lambda grads: [move_back(grads[0])], after)
    return moved, tie
