"""One rank: a dispatch is a permute, and a combine an unpermute."""

from __future__ import annotations

from collections.abc import Callable

from .._arguments import Rows, paired
from .._native.ops import UNSET, call, constant
from .._paddle import paddle
from ..ops.permutation import gather
from .exchange import Request
from .handle import Counts, Dispatched, Handle


class LocalTransport:
    def dispatch(self, make_request: Callable[[], Request]) -> Dispatched:
        x, scale, ids, placement, weights, alignment, capacity, priority = make_request()
        options, on_host = (placement.num_experts, alignment, capacity), None
        if paddle.in_dynamic_mode():  # one operator, so that no Python lies between read and copy
            others = (None if one is None else one.detach() for one in (weights, priority))
            y, y_scale, *parts, on_host = call(
                "pmd_local_dispatch", x, scale, ids, *others, *options
            )
            row_map, counts, offsets, indices, num_dropped = map(constant, parts)
        else:
            parts = call("pmd_routemap_digest", ids, priority, None, *options, False, UNSET)
            row_map, counts, offsets, indices, num_dropped, _ = map(constant, parts)
            y, y_scale = call("pmd_permute", x, scale, row_map, indices)

        def read_counts() -> Counts:
            if on_host is None:
                raise RuntimeError(
                    "a traced dispatch has no counts on the host; use expert_offsets"
                )
            words = on_host.numpy()
            return Counts(words[None, :-1], words[-1:], placement.owners)

        handle = Handle(row_map, counts, offsets, indices, None, num_dropped, weights, read_counts)
        return Dispatched(paired(y, y_scale, scale), handle)

    def close(self) -> None:
        """It holds nothing."""

    def dispatch_again(
        self, x: paddle.Tensor, scale: paddle.Tensor | None, handle: Handle
    ) -> Dispatched:
        y, y_scale = call("pmd_permute", x, scale, handle.row_map, handle.expert_indices)
        return Dispatched(paired(y, y_scale, scale), handle)

    def combine(
        self, y: Rows, handle: Handle, weights: paddle.Tensor | None, float8_format: str | None
    ) -> paddle.Tensor:
        return gather(
            y, handle.row_map, handle.expert_indices, weights, float8_format=float8_format
        )
