"""DeepEP's normal calls, in which a token has one row on each rank that it goes to.

That is a `Dispatcher` with one expert on each rank. Ids and weights follow along its handle.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ... import _arguments as check
from ..._arguments import Rows
from ..._native.tensors import empty, read, upload, zeros
from ..._paddle import TENSOR_TYPES, dtype_name, is_capturing, paddle
from ...comm import collectives
from ...dispatch.dispatcher import Dispatcher
from ...dispatch.handle import Handle
from ...ops.permutation import permute, unpermute
from ...ops.route import Route, dispatch_layout
from ...ops.shapes import cast
from .calls import FLOATS, IDS, Calls, operand, padded_route, rows_operand, sum_dtype
from .config import RANKS_PER_NODE
from .events import EventOverlap


class NormalHandle(NamedTuple):
    """It holds its Dispatcher, since callers replace their Buffer between two calls."""

    dispatcher: Dispatcher
    route: Handle
    group_id: int
    num_tokens: int
    num_rows: int
    padding: Route | None  # to `num_worst_tokens` rows

    def send(self, x: Rows) -> Any:
        return self.pad(self.dispatcher.dispatch(x, handle=self.route).tokens)

    def pad(self, rows: Rows) -> Any:
        return rows if self.padding is None else permute(rows, self.padding)

    def collect(self, rows: paddle.Tensor) -> paddle.Tensor:
        real = rows if self.padding is None else unpermute(rows, self.padding)
        return self.dispatcher.combine(real, self.route)


class NormalCalls:
    _calls: Calls

    def get_dispatch_layout(
        self,
        topk_idx: paddle.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[paddle.Tensor, paddle.Tensor | None, paddle.Tensor, paddle.Tensor, EventOverlap]:
        """Count what this rank will send. The other ranks raise its error in their `dispatch`.

        Args:
            topk_idx: int64 or int32 `[T, K]`. -1 is an empty slot.
            num_experts: E, a multiple of W.

        Returns:
            int32 `[W]` tokens for each rank; int32 tokens for each node of 8 ranks, or None unless
            there are several; int32 `[E]` slots for each expert; bool `[T, W]`, whether the token
            goes to the rank; and an event.
        """
        calls = self._calls
        with calls.running() as event, calls.checking({}, previous_event):
            ids = operand(topk_idx, "topk_idx", ["T", "K"], IDS, calls.place(topk_idx))
            count = calls.num_experts(num_experts)
            per_rank, per_expert, in_rank = dispatch_layout(ids, count, calls.size)
            nodes, spare = divmod(calls.size, RANKS_PER_NODE)
            per_node = dispatch_layout(ids, count, nodes)[0] if nodes > 1 and not spare else None
        return per_rank, per_node, per_expert, in_rank, event

    def dispatch(
        self,
        x: Rows,
        handle: NormalHandle | None = None,
        num_tokens_per_rank: paddle.Tensor | None = None,
        num_tokens_per_rdma_rank: paddle.Tensor | None = None,
        is_token_in_rank: paddle.Tensor | None = None,
        num_tokens_per_expert: paddle.Tensor | None = None,
        topk_idx: paddle.Tensor | None = None,
        topk_weights: paddle.Tensor | None = None,
        expert_alignment: int = 1,
        config: Any = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        *,
        num_worst_tokens: int = 0,
        **options: Any,
    ) -> tuple[Any, Any, Any, Any, Any, EventOverlap]:
        """Send each token once to each rank that `is_token_in_rank` names.

        Args:
            x: `[T, H]` of any dtype, or float8 rows with their scales.
            handle: an earlier route to send along. Only the rows and the event are then given back.
            is_token_in_rank, num_tokens_per_expert: from `get_dispatch_layout`. The tokens for each
                rank follow from the first, so those two arguments are not read.
            topk_idx: int64 or int32 `[T, K]`.
            topk_weights: float32 `[T, K]`.
            expert_alignment: the counts are rounded up to a multiple of this. No row is added.
            num_worst_tokens: if not 0, R. Empty rows make it up, and the list of counts is empty.

        Returns:
            The rows `[R, H]`, by source rank and then token; int64 `[R, K]` local experts, -1 where
            a slot is another rank's; the weights, 0 there; a list of each local expert's slots; the
            handle; and an event.
        """
        calls = self._calls
        with calls.running() as event:
            with calls.checking(options, previous_event):
                place = _begin(calls, x, config)
                if handle is None:
                    rows = rows_operand(x, "T", place)
                    length = (rows[0] if isinstance(rows, tuple) else rows).shape[0]
                    ranks = _ranks_of(is_token_in_rank, length, calls.size, place)
                    name = "num_tokens_per_expert"
                    counts = operand(num_tokens_per_expert, name, ["E"], ("int32",), place)
                    num_experts = calls.num_experts(counts.shape[0])
                    slots, top_k = _pack_slots(topk_idx, topk_weights, length, place)
                    alignment = check.integer(expert_alignment, "expert_alignment", 1)
                    worst = check.integer(num_worst_tokens, "num_worst_tokens", 0, check.MAX_ROWS)
                elif topk_idx is None and topk_weights is None:
                    rows = rows_operand(x, _own(calls, handle).num_tokens, place)
                else:
                    raise ValueError("a handle fixes topk_idx and topk_weights; expected neither")
            if handle is not None:
                handle.dispatcher.name = "dispatch(handle=)"
                return handle.send(rows), None, None, None, None, event

            # Ranks raise unless their names are equal.
            calls.by_rank.name = (
                f"dispatch with num_experts={num_experts}, num_worst_tokens={worst}, {top_k} slots"
                f" in topk_idx, and {'no ' * (topk_weights is None)}topk_weights"
            )
            sent = calls.by_rank.dispatch(rows, ranks)
            arrivals = sent.counts.slots.sum(axis=0)
            if worst and arrivals.max() > worst:
                raise ValueError(
                    f"num_worst_tokens is {worst}, but rank {arrivals.argmax()} receives"
                    f" {arrivals.max()} tokens"
                )
            padding = padded_route(sent.expert_indices, 1, worst) if worst else None
            num_rows = worst or int(arrivals[calls.rank])
            made = NormalHandle(
                calls.by_rank, sent.handle, calls.group_id, length, num_rows, padding
            )
            local = num_experts // calls.size
            own = range(calls.rank * local, (calls.rank + 1) * local)
            ids, weights = _local_slots(made.send(slots), top_k, own) if top_k else (None, None)
            totals = [] if worst else _slots_per_expert(calls, counts)[own]
            aligned = [-(-int(total) // alignment) * alignment for total in totals]
            return made.pad(sent.tokens), ids, weights, aligned, made, event

    def combine(
        self,
        x: paddle.Tensor,
        handle: NormalHandle,
        topk_weights: paddle.Tensor | None = None,
        config: Any = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        *,
        bias: paddle.Tensor | tuple[paddle.Tensor, paddle.Tensor] | None = None,
        **options: Any,
    ) -> tuple[paddle.Tensor, paddle.Tensor | None, EventOverlap]:
        """Sum each token's rows over the ranks, unweighted: in ascending rank, rounding once.

        Args:
            x: floats `[R, H]`, row for row as `dispatch` gave them. H is free.
            handle: from `dispatch`.
            topk_weights: float32 `[R, K]`, which are summed in the same way. They weight nothing.
            bias: one or two `[T, H]` of `x`'s dtype, which are added to the rounded sums.

        Returns:
            `[T, H]`; the sums of `topk_weights`, or None; and an event.
        """
        calls = self._calls
        with calls.running() as event:
            with calls.checking(options, previous_event):
                place, num_rows = _begin(calls, x, config), _own(calls, handle).num_rows
                rows, weights = operand(x, "x", [num_rows, "H"], FLOATS, place), None
                if topk_weights is not None:
                    shape = (num_rows, "K")
                    weights = operand(topk_weights, "topk_weights", shape, ("float32",), place)
                like = ([handle.num_tokens, rows.shape[1]], [dtype_name(rows.dtype)], place)
                given = bias if isinstance(bias, (tuple, list)) else [bias]
                biases = [operand(one, "bias", *like) for one in given if one is not None]
            top_k = 0 if weights is None else weights.shape[1]
            handle.dispatcher.name = f"combine with {top_k} slots in topk_weights"
            out = handle.collect(rows)
            if biases and handle.num_tokens:
                wide = sum_dtype(out)
                out = cast(sum((cast(one, wide) for one in biases), cast(out, wide)), out.dtype)
            return out, None if weights is None else handle.collect(weights), event

    # DeepEP's callers may name the kernels for several nodes, which take the same arguments.
    internode_dispatch, internode_combine = dispatch, combine


def _begin(calls: Calls, x: Any, config: Any) -> Any:
    """The place of a call that has the host read, and so cannot be captured."""
    if is_capturing():
        raise RuntimeError("a CUDA graph cannot capture dispatch or combine; use low-latency calls")
    # Any Config will do, Paddle's own too. These are what other versions take at its position.
    if isinstance(config, (int, tuple, *TENSOR_TYPES)):
        raise TypeError(
            f"config is of type {type(config).__name__}; expected a Config. Pass bias and"
            " num_worst_tokens by keyword"
        )
    return calls.place(x)


def _own(calls: Calls, handle: Any) -> NormalHandle:
    if not isinstance(handle, NormalHandle):
        raise TypeError(f"handle is of type {type(handle).__name__}; expected that of dispatch")
    calls.require_group(handle.group_id)
    return handle


def _ranks_of(in_rank: Any, num_tokens: int, num_ranks: int, place: Any) -> paddle.Tensor:
    """`[T, W]` ids for the Dispatcher: r in column r where the token goes there, and else -1."""
    mask = operand(in_rank, "is_token_in_rank", [num_tokens, num_ranks], ("bool",), place)
    if not num_tokens:
        return empty([0, num_ranks], paddle.int32, place)
    return mask.astype("int32") * upload(np.arange(1, num_ranks + 1, dtype=np.int32), place) - 1


def _pack_slots(topk_idx: Any, topk_weights: Any, num_tokens: int, place: Any) -> tuple[Any, int]:
    """One float32 array to send, and K. It holds each id plus 1, so that a row of zeros is empty,
    and then any weights."""
    if topk_idx is None:
        if topk_weights is not None:
            raise ValueError("topk_weights is given without topk_idx")
        return None, 0
    ids = operand(topk_idx, "topk_idx", [num_tokens, "K"], IDS, place)
    top_k = check.integer(ids.shape[1], "the number of slots in topk_idx", 1)
    parts = []
    if topk_weights is not None:
        parts.append(operand(topk_weights, "topk_weights", ids.shape, ("float32",), place))
    if not num_tokens:
        return empty([0, top_k * (1 + len(parts))], paddle.float32, place), top_k
    return paddle.concat([ids.astype("float32") + 1, *parts], axis=1), top_k


def _local_slots(slots: paddle.Tensor, top_k: int, own: range) -> tuple[paddle.Tensor, Any]:
    """The reverse of `_pack_slots`, which empties the slots of experts that are not in `own`."""
    shape, has_weights = [slots.shape[0], top_k], slots.shape[1] > top_k
    if not shape[0]:
        weights = zeros(shape, paddle.float32, slots.place) if has_weights else None
        return zeros(shape, paddle.int64, slots.place), weights
    ids, weights = paddle.split(slots, 2, axis=1) if has_weights else (slots, None)
    ids = ids - own.start
    nothing = paddle.zeros_like(ids)
    is_own = paddle.logical_and(ids > nothing, ids <= paddle.full_like(ids, len(own)))
    local = (paddle.where(is_own, ids, nothing) - 1).astype("int64")
    return local, paddle.where(is_own, weights, nothing) if has_weights else None


def _slots_per_expert(calls: Calls, counts: paddle.Tensor) -> Any:
    """The sum of every rank's `counts`, on the host."""
    gathered = collectives.all_gather(calls.group, counts) if calls.group else counts
    return read(gathered).reshape(calls.size, -1).sum(axis=0)
