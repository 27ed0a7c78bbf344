"""`moe_a2a_dispatch`: tokens to their experts' ranks, ordered for a grouped GEMM."""

from __future__ import annotations

from functools import partial
from typing import cast

from .. import _arguments as check
from .._arguments import SameRows
from .._native import ops
from .._paddle import paddle
from .._paddle.tracing import untraced
from ..comm.groups import Group, resolve
from .across_ranks import AcrossRanks
from .placement import even_placement
from .request import Request
from .transports.collective import CollectiveTransport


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
    across = None if ranks is None else AcrossRanks(ranks, CollectiveTransport(ranks), False)
    try:
        rows, scale = check.rows_and_scale(x, "x")
        ids, count = check.per_slot(expert_idx, "expert_idx"), check.expert_count(num_experts)
        placement = even_placement(count, ranks.nranks) if ranks else None
    except Exception as error:
        if across:
            across.guard.refuse(error, along_route=False)
        raise
    if across and placement:
        sent = across.run(partial(across.dispatch, Request(rows, scale, ids, placement), None, []))
        return cast(SameRows, sent.tokens), sent.recv_counts
    y, y_scale, counts, _ = ops.digest_permute(rows, scale, ids, count)
    return cast(SameRows, check.paired(y, y_scale, scale)), counts
