"""DeepEP's low-latency calls, in which each local expert has a fixed number of rows.

The weights come only with the combine, on the token's own rank. So, as in DeepEP, each slot crosses
as a token of its own, its row comes back unchanged, and that rank makes the weighted sum.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Optional

import numpy as np

from ... import _arguments as check
from ..._native.tensors import read
from ..._paddle import dtype_name, is_capturing, paddle
from ..._paddle.tensors import filled
from ...dispatch.dispatcher import Dispatcher
from ...dispatch.handle import Handle
from ...ops.dense_map import first_slots
from ...ops.permutation import permute, unpermute
from ...ops.rerouting import reroute
from ...ops.route import Route, routemap_digest
from ...ops.shapes import cast
from .calls import FLOATS, IDS, Calls, operand, padded_route, sum_dtype
from .encoding import BLOCK, Encoding, by_expert
from .events import EventOverlap

TRANSPORTS = ("collective", "peer")
_TOKEN_ROOM = 256  # bytes in a peer inbox, for a token's id and the alignment of its parts

Hook = Optional[Callable[[], None]]


@dataclass(eq=False)
class Routes:
    """The first item of a low-latency handle."""

    group_id: int
    slots: Route  # from this rank's tokens to the rows that it sent
    dispatcher: Dispatcher
    crossing: Handle
    padding: Route  # from the rows that arrived to their experts' places
    shape: list[int]  # [L, C, H]
    dtype: Any
    combine_buffer: paddle.Tensor | None = None


class LowLatencyCalls:
    low_latency_transport: str = "collective"
    _calls: Calls
    _dispatchers: dict[tuple[int, ...], Dispatcher]

    def low_latency_dispatch(
        self,
        x: paddle.Tensor,
        topk_idx: paddle.Tensor,
        expertwise_scale: Any = None,
        num_max_dispatch_tokens_per_rank: int | None = None,
        num_experts: int | None = None,
        use_fp8: bool = True,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        num_per_channel: int = BLOCK,
        *,
        quant_group_size: int = BLOCK,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        cumulative_local_expert_recv_stats: paddle.Tensor | None = None,
        **options: Any,
    ) -> tuple[Any, paddle.Tensor, tuple[Any, ...], EventOverlap, Hook]:
        """Send each token to each of its experts. `expertwise_scale` may be left out of the
        positional arguments, as in DeepSeek's version.

        Args:
            x: floats `[T, H]`.
            topk_idx: int64 or int32 `[T, K]`. -1 is an empty slot. A repeated id gets one row.
            expertwise_scale: float32 `[E]`. Rows are then int8: `127 * scale[e] * x`, clipped.
            num_max_dispatch_tokens_per_rank: M, at least T and the same on every rank.
            num_experts: E, a multiple of W.
            use_fp8: give the rows and scales of `quantize(x)`.
            return_recv_hook: give a function that makes the current stream wait for the rows.
            num_per_channel, quant_group_size: the columns that share a scale. Only 128 is served.
            round_scale: round each scale up to a power of two.
            use_ue8m0: pack the exponents of four such scales in an int32.
            cumulative_local_expert_recv_stats: int32 `[L]`, to which the counts are added.

        Returns:
            `[L, W * M, H]`, or that and its scales; int32 `[L]`, how many of each expert's rows are
            real, by source rank and then token, with zeros after them; the handle; an event; and
            the hook or None.
        """
        calls, most = self._calls, num_max_dispatch_tokens_per_rank
        if isinstance(expertwise_scale, numbers.Integral) and (most is None or num_experts is None):
            num_experts = most if num_experts is None else num_experts
            expertwise_scale, most = None, int(expertwise_scale)
        with calls.running() as event:
            with calls.checking(options):
                place = calls.place(x)
                x = operand(x, "x", ["T", "H"], FLOATS, place)
                ids = operand(topk_idx, "topk_idx", [x.shape[0], "K"], IDS, place)
                (length, top_k), count = ids.shape, calls.num_experts(num_experts)
                name, local = "num_max_dispatch_tokens_per_rank", count // calls.size
                most = check.integer(most, name, max(length, 1), check.MAX_ROWS // count)
                _require_block(num_per_channel=num_per_channel, quant_group_size=quant_group_size)
                stats, name = (
                    cumulative_local_expert_recv_stats,
                    "cumulative_local_expert_recv_stats",
                )
                if stats is not None:
                    operand(stats, name, [local], ["int32"], place)
                slots = routemap_digest(first_slots(ids), count, max_rows=length * top_k)
                if not is_capturing():
                    slots.check()
                encoding = Encoding(use_fp8, round_scale, use_ue8m0, expertwise_scale)
                rows = encoding.rows_of(x, slots)

            # Ranks raise unless their names are equal.
            name = (
                f"low_latency_dispatch with num_max_dispatch_tokens_per_rank={most},"
                f" num_experts={count}, x of {x.shape[1]} {dtype_name(x.dtype)}, {top_k} slots in"
                f" topk_idx, {encoding}"
            )
            dispatcher = self._dispatcher(name, count, most * top_k, x.shape[1] * x.element_size())
            sent = dispatcher.dispatch(rows, slots.expert_indices)
            padding = padded_route(sent.expert_indices, local, calls.size * most)
            received = by_expert(permute(sent.tokens, padding), local)
            if stats is not None:
                stats.add_(sent.tokens_per_expert)
        shape = [local, calls.size * most, x.shape[1]]
        routes = Routes(calls.group_id, slots, dispatcher, sent.handle, padding, shape, x.dtype)
        handle = (routes, None, most, count)  # callers take Paddle's four items apart
        return received, sent.tokens_per_expert, handle, event, _hook(event, return_recv_hook)

    def low_latency_combine(
        self,
        x: paddle.Tensor,
        topk_idx: paddle.Tensor,
        topk_weights: paddle.Tensor,
        handle: tuple[Any, ...],
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: paddle.Tensor | None = None,
        **options: Any,
    ) -> tuple[paddle.Tensor, EventOverlap, Hook]:
        """Sum each token's rows times their weights: in slot order, in float32, rounding once.

        Args:
            x: floats `[L, W * M, H]`, in the places of the dispatched rows. No others are read.
            topk_idx: `[T, K]`: those of the dispatch, in any order, or -1 to leave one out.
            topk_weights: float32 `[T, K]`.
            handle: from `low_latency_dispatch`.
            zero_copy: read `get_next_low_latency_combine_buffer(handle)` in place of `x`.
            return_recv_hook: give a function that makes the current stream wait for the sums.
            out: a contiguous `[T, H]` to write into.

        Returns:
            `[T, H]`, an event, and the hook or None.
        """
        calls = self._calls
        with calls.running() as event:
            with calls.checking(options):
                routes = self._routes(handle)
                if check.flag(zero_copy, "zero_copy") and (x := routes.combine_buffer) is None:
                    raise ValueError("zero_copy needs get_next_low_latency_combine_buffer first")
                place, length = routes.slots.row_map.place, routes.slots.row_map.shape[0]
                x = operand(x, "x", routes.shape, FLOATS, place)
                ids = operand(topk_idx, "topk_idx", [length, "K"], IDS, place)
                weights = operand(topk_weights, "topk_weights", ids.shape, ["float32"], place)
                if out is not None:
                    operand(out, "out", [length, x.shape[2]], [dtype_name(x.dtype)], place)
                    if length and not out.is_contiguous():
                        raise ValueError("out is strided; expected a contiguous tensor")
                slots = reroute(routes.slots, ids)
                if length and not is_capturing():
                    _require_dispatched(read(ids), read(slots.row_map))
                rows = unpermute(x.reshape([-1, x.shape[2]]), routes.padding)
            routes.dispatcher.name = "low_latency_combine"
            back = routes.dispatcher.combine(rows, routes.crossing)
            sums = unpermute(back, slots, cast(weights, sum_dtype(x)))
            if out is not None and length:
                out.copy_(sums, False)
        return sums if out is None else out, event, _hook(event, return_recv_hook)

    def get_next_low_latency_combine_buffer(self, handle: tuple[Any, ...]) -> paddle.Tensor:
        """`[L, W * M, H]` in the dtype of the dispatched `x`, to fill for `zero_copy=True`."""
        routes = self._routes(handle)
        if routes.combine_buffer is None:
            routes.combine_buffer = filled(
                0, routes.shape, routes.dtype, routes.slots.row_map.place
            )
        return routes.combine_buffer

    def low_latency_dispatch_two_stage(
        self,
        x: paddle.Tensor,
        topk_idx: paddle.Tensor,
        topk_weights: paddle.Tensor,
        *arguments: Any,
        **options: Any,
    ) -> tuple[Any, ...]:
        """`low_latency_dispatch`. DeepEP's flags between its stages, the third result, are None."""
        rows, counts, *rest = self.low_latency_dispatch(x, topk_idx, None, *arguments, **options)
        return rows, counts, None, *rest

    def low_latency_combine_two_stage(
        self,
        x: paddle.Tensor,
        topk_idx: paddle.Tensor,
        topk_weights: paddle.Tensor,
        handle: tuple[Any, ...],
        dispatch_use_fp8: bool = False,
        *arguments: Any,
        num_per_channel: int = BLOCK,
        **options: Any,
    ) -> tuple[paddle.Tensor, EventOverlap, Hook]:
        """`low_latency_combine`. The handle says all that it needs of the dispatch."""
        inputs = (x, topk_idx, topk_weights, handle)
        return self.low_latency_combine(*inputs, False, *arguments, **options)

    def _dispatcher(
        self, name: str, num_experts: int, max_slots: int, row_bytes: int
    ) -> Dispatcher:
        """The one for these sizes, which all ranks make together on first use."""
        calls, key, options = self._calls, (num_experts, max_slots, row_bytes), {}
        if self.low_latency_transport == "peer":
            room = (row_bytes // _TOKEN_ROOM + 2) * _TOKEN_ROOM
            options = {"transport": "peer", "max_tokens": max_slots, "max_token_bytes": room}
        if is_capturing() and not (options and key in self._dispatchers):
            raise RuntimeError(
                'to capture low_latency_dispatch in a CUDA graph, use low_latency_transport="peer"'
                " and make the same call once before the capture"
            )
        if options and not is_capturing():
            calls.meet(name)  # a rank with bad input cannot know which inboxes the others wait at
        if key not in self._dispatchers:
            self._dispatchers[key] = calls.dispatcher(num_experts, **options)
        self._dispatchers[key].name = name
        return self._dispatchers[key]

    def _routes(self, handle: Any) -> Routes:
        routes = handle[0] if isinstance(handle, (tuple, list)) and handle else None
        if not isinstance(routes, Routes):
            kind = type(handle).__name__
            raise TypeError(f"handle is of type {kind}; expected that of low_latency_dispatch")
        self._calls.require_group(routes.group_id)
        return routes


def _hook(event: EventOverlap, is_wanted: bool) -> Hook:
    return event.current_stream_wait if is_wanted else None


def _require_block(**sizes: int) -> None:
    for name, size in sizes.items():
        if size != BLOCK:
            raise ValueError(f"{name} is {size}; expected {BLOCK}, the only size that is served")


def _require_dispatched(ids: Any, row_map: Any) -> None:
    for token, slot in np.argwhere((row_map < 0) & (ids != -1))[:1]:
        raise ValueError(
            f"topk_idx is {ids[token, slot]} at token {token}, slot {slot}; expected -1 or an"
            " expert that the token was dispatched to"
        )
