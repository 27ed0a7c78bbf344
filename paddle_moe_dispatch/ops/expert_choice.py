"""Routing in which the experts choose their tokens."""

from __future__ import annotations

from collections.abc import Sequence

from .. import _arguments as check
from .._native import ops
from .._paddle import paddle
from .._paddle.tracing import untraced
from .padding import lengths_of


@untraced
def expert_choice_route(
    logits: paddle.Tensor, capacity: int, seq_lens: paddle.Tensor | Sequence[int] | None = None
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """In each sequence, let each expert take its `capacity` highest-scoring tokens.

    Scores are the softmax over experts, ranked before they are rounded to `logits`' dtype. Ties go
    to the earlier token, and NaN is lowest.

    Args:
        logits: floats `[B, S, E]`.
        capacity: tokens per expert and sequence.
        seq_lens: int32 or int64 `[B]`, or a list: only the first `seq_lens[b]` tokens count. The
            host reads them to check their range, except during a CUDA graph's capture.

    Returns:
        `(expert_idx, weights)`, both `[B * S, E]`: the expert's id and score where it chose the
        token, and -1 and 0 elsewhere. Differentiable through `weights`.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> logits = paddle.to_tensor([[[2.0, 0.0], [0.0, 0.0], [0.0, 3.0]]])
        >>> expert_idx, weights = pmd.expert_choice_route(logits, capacity=2)
        >>> expert_idx.tolist()
        [[0, -1], [0, 1], [-1, 1]]
        >>> weights.tolist()[1]
        [0.5, 0.5]
    """
    logits = check.per_slot(logits, "logits")
    expert_idx, weights = ops.expert_choice(
        logits,
        lengths_of(seq_lens, logits),
        check.integer(capacity, "capacity", 0),
    )
    return expert_idx, weights
