"""From expert ids to rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .. import _arguments as check
from .._native import ops
from .._native.tensors import read
from .._paddle import paddle
from .._paddle.tracing import untraced


@dataclass(eq=False)
class Route:
    """Where each slot's row lies. Every tensor is on the ids' place.

    Attributes:
        row_map: int32 `[T, K]`, each slot's row; -1 if the slot is empty or dropped.
        tokens_per_expert: int32 `[E]`, the rows kept, without padding.
        expert_offsets: int32 `[E + 1]`, each expert's first row.
        expert_indices: int32 `[N]`, each row's expert; -1 on padding.
        num_dropped: int32 `[1]`, the slots dropped for `capacity`.
        status: what the digest found, for `check`.
    """

    row_map: paddle.Tensor
    tokens_per_expert: paddle.Tensor
    expert_offsets: paddle.Tensor
    expert_indices: paddle.Tensor
    num_dropped: paddle.Tensor
    status: paddle.Tensor

    @untraced
    def check(self) -> None:
        """Raise `ValueError` if an id was invalid or a slot found no row below `max_rows`.

        Only a route with a fixed number of rows needs this. It waits for the device.

        Examples:
            >>> import paddle, paddle_moe_dispatch as pmd
            >>> pmd.routemap_digest(paddle.to_tensor([0, 1, 1]), 2, max_rows=2).check()
            Traceback (most recent call last):
            ValueError: 1 slots found no row: the route has 2 rows and needs 3
        """
        if not paddle.in_dynamic_mode():
            raise RuntimeError("route.check() reads on the host, so it cannot be traced")
        status = read(self.status).tolist()
        problem = invalid_id_message(status, self.row_map.shape[1], self.tokens_per_expert.shape[0])
        if problem:
            raise ValueError(problem)
        rows_needed, num_overflow = status[:2]
        if num_overflow:
            raise ValueError(
                f"{num_overflow} slots found no row: the route has"
                f" {self.expert_indices.shape[0]} rows and needs {rows_needed}"
            )


def invalid_id_message(status: Sequence[int], top_k: int, num_experts: int) -> str | None:
    """Describe the first invalid id in a `DigestStatus` of csrc/kernels/digest/digest.h."""
    num_invalid, slot, value = status[2:]
    if not num_invalid:
        return None
    return (
        f"expert_idx is {value} at token {slot // top_k}, slot {slot % top_k}; expected -1 or an"
        f" expert from 0 to {num_experts - 1} (invalid ids: {num_invalid})"
    )


@untraced
def routemap_digest(
    expert_idx: paddle.Tensor,
    num_experts: int,
    *,
    padding_alignment: int = 1,
    capacity: int | None = None,
    priority: paddle.Tensor | None = None,
    pad_to_capacity: bool = False,
    max_rows: int | None = None,
) -> Route:
    """Turn expert ids into rows: a stable counting sort by expert, then token, then slot.

    A slot is one of a token's K choices of expert. Each slot that names an expert gets one row.

    By default the host reads the number of rows N, and an invalid id raises. With `max_rows` or
    `pad_to_capacity` it reads nothing, a CUDA graph can capture the call, and `route.check()`
    reports what went wrong.

    Args:
        expert_idx: int32 or int64 `[T, K]`, or `[T]`. -1 is an empty slot.
        num_experts: E, at most 4,096.
        padding_alignment: each expert's rows are rounded up to a multiple of this.
        capacity: the most slots that an expert keeps: its first, or those of highest `priority`.
        priority: floats `[T, K]`. Ties go to the earlier slot, and NaN is lowest.
        pad_to_capacity: give every expert `capacity` rows, rounded up to the alignment.
        max_rows: N, even with `pad_to_capacity`. Slots past it get no row.

    Returns:
        A `Route`.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> ids = paddle.to_tensor([[2, 0], [0, -1], [0, 2]])
        >>> route = pmd.routemap_digest(ids, 3, padding_alignment=2)
        >>> route.row_map.tolist()
        [[4, 0], [1, -1], [2, 5]]
        >>> route.expert_indices.tolist()
        [0, 0, 0, -1, 2, 2]
    """
    parts = ops.routemap_digest(
        check.per_slot(expert_idx, "expert_idx"),
        check.optional_tensor(priority, "priority"),
        None,
        check.expert_count(num_experts),
        check.integer(padding_alignment, "padding_alignment", 1),
        check.optional_integer(capacity, "capacity", 0),
        check.flag(pad_to_capacity, "pad_to_capacity"),
        check.optional_integer(max_rows, "max_rows", 0, check.MAX_ROWS),
    )
    return Route(*parts)


@untraced
def dispatch_layout(
    expert_idx: paddle.Tensor, num_experts: int, num_ranks: int
) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor]:
    """Count what this rank would send, if each rank owned an equal run of the experts.

    Args:
        expert_idx: int32 or int64 `[T, K]`, or `[T]`. -1 is an empty slot.
        num_experts: E, a multiple of `num_ranks`.
        num_ranks: W.

    Returns:
        int32 `[W]` tokens per rank, where a token counts once; int32 `[E]` slots per expert; and
        bool `[T, W]`, whether the token goes to the rank.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> ids = paddle.to_tensor([[0, 1], [3, 0]])
        >>> [part.tolist() for part in pmd.dispatch_layout(ids, 4, 2)]
        [[2, 1], [2, 1, 0, 1], [[True, False], [True, True]]]
    """
    per_rank, per_expert, in_rank = ops.dispatch_layout(
        check.per_slot(expert_idx, "expert_idx"),
        check.expert_count(num_experts),
        check.integer(num_ranks, "num_ranks", 1, check.MAX_EXPERTS),
    )
    return per_rank, per_expert, in_rank
