"""One rank: a dispatch is a permute, and a combine an unpermute."""

from __future__ import annotations

from collections.abc import Callable

from .._arguments import Rows
from .._ops import UNSET, call, constant
from .._paddle import paddle
from ..permutation import gather
from .exchange import Request
from .handle import Counts, Dispatched, Handle


class LocalTransport:
    def dispatch(self, make_request: Callable[[], Request]) -> Dispatched:
        x, scale, ids, placement, weights, alignment, capacity, priority = make_request()
        options, read = (placement.num_experts, alignment, capacity), None
        if paddle.in_dynamic_mode():
            others = (None if one is None else one.detach() for one in (weights, priority))
            y, y_scale, *route, read = call("pmd_local_dispatch", x, scale, ids, *others, *options)
        else:
            route = call("pmd_routemap_digest", ids, priority, None, *options, False, UNSET)[:-1]
            y, y_scale = call("pmd_permute", x, scale, constant(route[0]), constant(route[3]))
        row_map, counts, offsets, indices, num_dropped = map(constant, route)

        def read_counts() -> Counts:
            if read is None:
                raise RuntimeError(
                    "a traced dispatch has no counts on the host; use expert_offsets"
                )
            words = read.numpy()
            return Counts(words[None, :-1], words[-1:], placement.owners)

        handle = Handle(row_map, counts, offsets, indices, None, num_dropped, weights, read_counts)
        return Dispatched(y, None if scale is None else y_scale, handle)

    def close(self) -> None:
        """It holds nothing."""

    def dispatch_again(
        self, x: paddle.Tensor, scale: paddle.Tensor | None, handle: Handle
    ) -> Dispatched:
        y, y_scale = call("pmd_permute", x, scale, handle.row_map, handle.expert_indices)
        return Dispatched(y, None if scale is None else y_scale, handle)

    def combine(self, y: Rows, handle: Handle, weights: paddle.Tensor | None) -> paddle.Tensor:
        return gather(y, handle.row_map, handle.expert_indices, weights)
