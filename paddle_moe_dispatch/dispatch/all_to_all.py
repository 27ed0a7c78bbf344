"""The main job: tokens to their experts' ranks, ordered for a grouped GEMM."""

from __future__ import annotations

from typing import cast

from .. import _arguments as check
from .._arguments import SameRows
from .._native.ops import call, constant
from .._paddle import paddle, untraced
from ..comm.groups import Group, resolve
from .exchange import Request, exchange
from .placement import even_placement


@untraced
def moe_a2a_dispatch(
    x: SameRows, expert_idx: paddle.Tensor, num_experts: int, group: Group | None = None
) -> tuple[SameRows, paddle.Tensor]:
    """Send each token to its experts. Rank r of W owns experts `[r * L, (r + 1) * L)`, L = E / W.

    Bad input on one rank raises on all of them, and the group stays usable. If any rank's `x` needs
    a gradient, every rank must run the backward pass. On one rank the call traces and exports.

    Args:
        x: `[T, H]` of any dtype, or float8 rows with their scales `(x, scale)`. T may differ
            between ranks, and may be 0.
        expert_idx: int32 or int64 `[T, K]`, or `[T]`. -1 is an empty slot.
        num_experts: E, a multiple of W, at most 4,096.
        group: the ranks. None is the default group, or a single rank if none was started.

    Returns:
        `(y, recv_counts)`. `y` is `[N, H]`, or a pair if `x` is one: a row for each slot that names
        one of this rank's experts, by expert, then source rank, then token, then slot.
        `recv_counts` is int32 `[W, L]`: the rows from each source rank for each local expert.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> x = paddle.to_tensor([[1.0], [2.0], [3.0]])
        >>> y, recv_counts = pmd.moe_a2a_dispatch(x, paddle.to_tensor([3, 0, 1]), 4)
        >>> y.tolist(), recv_counts.tolist()
        ([[2.0], [3.0], [1.0]], [[1, 1, 0, 1]])
    """
    ranks = resolve(group)
    if ranks is None:
        rows, scale = check.rows_and_scale(x, "x")
        ids = check.per_slot(expert_idx, "expert_idx")
        y, y_scale, counts, _ = call(
            "pmd_digest_permute", rows, scale, ids, check.expert_count(num_experts)
        )
        return cast(SameRows, check.paired(y, y_scale, scale)), constant(counts)

    arrival = exchange(
        ranks,
        lambda: Request(
            *check.rows_and_scale(x, "x"),
            check.per_slot(expert_idx, "expert_idx"),
            even_placement(check.expert_count(num_experts), ranks.nranks),
        ),
    )
    return cast(SameRows, arrival.tokens), arrival.unpacked.recv_counts
