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
        request = make_request()
        ids, priority, placement = request.expert_idx, request.priority, request.placement
        options = (placement.num_experts, request.padding_alignment, request.capacity)
        read = None
        if paddle.in_dynamic_mode():
            *route, read = call("pmd_routemap_digest_read", ids, priority, *options)
        else:
            route = call("pmd_routemap_digest", ids, priority, None, *options, False, UNSET)
        row_map, counts, offsets, indices, num_dropped, _ = map(constant, route)
        y, scale = call("pmd_permute", request.x, request.scale, row_map, indices)

        def read_counts() -> Counts:
            if read is None:
                raise RuntimeError(
                    "a traced dispatch has no counts on the host; use expert_offsets"
                )
            words = read.numpy()
            return Counts(words[None, :-1], words[-1:], placement.owners)

        by_source = counts.reshape([1, placement.num_experts])
        handle = Handle(
            row_map, counts, offsets, indices, by_source, num_dropped, request.weights, read_counts
        )
        if request.weights is not None and paddle.in_dynamic_mode():
            _require_weights(request.weights, row_map)
        return Dispatched(y, None if request.scale is None else scale, handle)

    def dispatch_again(
        self, x: paddle.Tensor, scale: paddle.Tensor | None, handle: Handle
    ) -> Dispatched:
        y, y_scale = call("pmd_permute", x, scale, handle.row_map, handle.expert_indices)
        return Dispatched(y, None if scale is None else y_scale, handle)

    def combine(self, y: Rows, handle: Handle, weights: paddle.Tensor | None) -> paddle.Tensor:
        return gather(y, handle.row_map, handle.expert_indices, weights)


def _require_weights(weights: paddle.Tensor, row_map: paddle.Tensor) -> None:
    """No operator sees the weights before `combine`, which is too late to refuse them."""
    shape, expected = list(weights.shape), list(row_map.shape)
    if expected not in (shape, [*shape, 1]):
        raise ValueError(f"weights has shape {shape}; expected [T, K] = {expected}")
    if not weights.is_floating_point():
        raise ValueError(f"weights has dtype {weights.dtype}; expected a float")
    if 0 not in shape and not weights.place._equals(row_map.place):
        raise ValueError(f"weights is on {weights.place}; expected {row_map.place}, where x is")
