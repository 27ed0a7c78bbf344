"""Several ranks, over `paddle.distributed`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from .._arguments import Rows, can_have_gradient
from .._ops import call
from .._paddle import eager_only, paddle
from ..permutation import gather
from .autograd import Tie, record
from .exchange import Path, Request, exchange, require_eager
from .groups import Group
from .handle import Counts, Dispatched, Handle, live_weights

Move = Callable[[paddle.Tensor], paddle.Tensor]


class CollectiveTransport:
    def __init__(self, group: Group) -> None:
        self._group = group

    @eager_only
    def dispatch(self, make_request: Callable[[], Request]) -> Dispatched:
        arrival = exchange(self._group, make_request)
        counts = Counts(
            arrival.headers.slots.copy(), arrival.headers.dropped.copy(), arrival.placement.owners
        )
        handle = Handle(
            *(arrival.path.row_map, arrival.tokens_per_expert, arrival.expert_offsets),
            *(arrival.path.expert_indices, arrival.recv_counts, arrival.num_dropped),
            weights=arrival.slot_weights,
            read_counts=lambda: counts,
            rank=self._group.rank,
            path=arrival.path,
            tie=arrival.tie,
        )
        return Dispatched(arrival.y, arrival.scale, handle)

    def close(self) -> None:
        """It holds nothing."""

    @eager_only
    def dispatch_again(
        self, x: paddle.Tensor, scale: paddle.Tensor | None, handle: Handle
    ) -> Dispatched:
        require_eager()
        path: Path = handle.path
        rows, scales = call("pmd_permute", x, scale, path.send_map, path.send_indices())
        rows, tie = _cross(rows, path.out, path.back, None)
        scales = None if scale is None else path.out(scales)
        y, y_scale = call("pmd_permute", rows, scales, path.row_map, path.expert_indices)
        handle = replace(handle, weights=live_weights(handle), tie=tie)
        return Dispatched(y, None if scale is None else y_scale, handle)

    @eager_only
    def combine(self, y: Rows, handle: Handle, weights: paddle.Tensor | None) -> paddle.Tensor:
        require_eager()
        path: Path = handle.path
        sums = gather(y, path.row_map, path.expert_indices, weights)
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
