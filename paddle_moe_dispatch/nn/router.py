"""Routers: which experts a token goes to, and with what weights."""

from __future__ import annotations

import math
from typing import Any

from .. import _arguments as check
from .._arguments import flag, number
from .._paddle import paddle, without_amp
from .._paddle.fleet import keep_full_precision
from .._paddle.tracing import untraced
from ..ops.expert_choice import expert_choice_route

F = paddle.nn.functional


class _Gate(paddle.nn.Layer):
    def __init__(self, hidden_size: int, num_experts: int, top_k: int) -> None:
        super().__init__()
        self.num_experts = check.expert_count(num_experts)
        self.top_k = check.integer(top_k, "top_k", 1, self.num_experts)
        self.hidden_size = check.integer(hidden_size, "hidden_size", 1)
        shape = [self.hidden_size, self.num_experts]
        self.weight = self.create_parameter(shape, dtype=paddle.get_default_dtype())
        keep_full_precision(self)

    def _logits(self, x: paddle.Tensor) -> paddle.Tensor:
        """Half precision ties too many scores, so they are float32 at least."""
        dtype = "float64" if x.dtype == paddle.float64 else "float32"
        with without_amp():
            return paddle.matmul(x.astype(dtype), self.weight.astype(dtype))


class TopKRouter(_Gate):
    """Each token takes its `top_k` highest-scoring experts.

    Args:
        hidden_size: H.
        num_experts: E.
        top_k: K.
        score: `"softmax"` or `"sigmoid"` of the logits.
        renormalize: make each token's K weights sum to 1.
        selection_bias: keep a buffer `selection_bias` `[E]` that is added to the scores to choose
            experts, and left out of the weights.
        num_groups: split the experts into this many runs of equal length.
        top_groups: a token chooses only within its best groups. By default, all.
        group_score: rank a group by the sum of its two best scores, `"top2"`, or by `"max"`.
        routed_scale: multiplies the weights last.
        aux_loss_per_sequence: balance each sequence of `[..., S, H]`, not the whole batch.

    Returns:
        When called on `[..., H]`: `(expert_idx, weights, aux_loss)`, the first two `[T, K]`. The
        loss is E times the sum over experts of the share of slots times the mean share of score,
        so 1 under even routing. It is None in eval mode.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> router = pmd.TopKRouter(16, 8, 2, score="sigmoid", num_groups=4, top_groups=1)
        >>> expert_idx, weights, aux_loss = router(paddle.randn([5, 16]))
        >>> weights.shape == [5, 2], all(a // 2 == b // 2 for a, b in expert_idx.tolist())
        (True, True)
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        renormalize: bool = True,
        selection_bias: bool = False,
        num_groups: int = 1,
        top_groups: int | None = None,
        group_score: str = "top2",
        routed_scale: float = 1.0,
        aux_loss_per_sequence: bool = False,
    ) -> None:
        super().__init__(hidden_size, num_experts, top_k)
        self.score = check.one_of(score, "score", "softmax", "sigmoid")
        self.group_score = check.one_of(group_score, "group_score", "top2", "max")
        self.renormalize = flag(renormalize, "renormalize")
        self.aux_loss_per_sequence = flag(aux_loss_per_sequence, "aux_loss_per_sequence")
        self.routed_scale = number(routed_scale, "routed_scale")
        self.num_groups = check.integer(num_groups, "num_groups", 1, num_experts)
        if num_experts % num_groups:
            raise ValueError(f"num_groups is {num_groups}; expected a divisor of {num_experts}")
        top_groups = num_groups if top_groups is None else top_groups
        self.top_groups = check.integer(top_groups, "top_groups", 1, num_groups)
        if top_k > (reachable := top_groups * num_experts // num_groups):
            raise ValueError(f"top_k is {top_k}; expected at most the {reachable} in top_groups")
        bias = (
            paddle.zeros([num_experts], "float32")
            if flag(selection_bias, "selection_bias")
            else None
        )
        self.register_buffer("selection_bias", bias)

    @untraced
    def forward(
        self, x: paddle.Tensor
    ) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor | None]:
        logits = self._logits(x.reshape([-1, self.weight.shape[0]]))
        scores = F.softmax(logits) if self.score == "softmax" else F.sigmoid(logits)
        expert_idx = self._choose(scores.detach())
        weights = paddle.index_sample(scores, expert_idx)
        if self.renormalize:
            weights = _shares(weights)
        if self.routed_scale != 1:
            weights = weights * self.routed_scale
        if not (self.training and paddle.in_dynamic_mode()):
            return expert_idx, weights, None
        length = x.shape[-2] if self.aux_loss_per_sequence else scores.shape[0]
        return expert_idx, weights, self._balancing_loss(scores, expert_idx, length)

    def _choose(self, scores: paddle.Tensor) -> paddle.Tensor:
        if self.selection_bias is not None:
            scores = scores + self.selection_bias.astype(scores.dtype)
        if self.top_groups < self.num_groups:
            size = self.num_experts // self.num_groups
            grouped = scores.reshape([-1, self.num_groups, size])
            counted = min(2 if self.group_score == "top2" else 1, size)
            best = paddle.topk(paddle.topk(grouped, counted)[0].sum(-1), self.top_groups)[1]
            is_open = F.one_hot(best, self.num_groups).sum(1).astype(scores.dtype)
            # A bias can make scores negative, so zeros would not shut a group.
            scores = (grouped + (is_open.unsqueeze(-1) - 1) * 1e30).reshape([-1, self.num_experts])
        expert_idx = paddle.topk(scores, self.top_k)[1]
        expert_idx.stop_gradient = True
        return expert_idx

    def _balancing_loss(
        self, scores: paddle.Tensor, expert_idx: paddle.Tensor, length: int
    ) -> paddle.Tensor:
        mean_shares = _shares(scores).reshape([-1, length, self.num_experts]).mean(1)
        slots = expert_idx.reshape([-1, length * self.top_k])
        ones = paddle.ones(slots.shape, scores.dtype)
        counts = paddle.put_along_axis(paddle.zeros_like(mean_shares), slots, ones, 1, "add")
        return (counts * mean_shares).sum(1).mean() * (self.num_experts / slots.shape[1])


class ExpertChoiceRouter(_Gate):
    """In each sequence, each expert takes its highest-scoring tokens. It is not causal.

    Args:
        hidden_size: H.
        num_experts: E.
        top_k: the mean number of experts per token.
        capacity: tokens per expert and sequence. By default `S * top_k / E`, rounded up.
        capacity_factor: multiplies that default.
        routed_scale: multiplies the weights.

    Returns:
        When called on `[..., S, H]`, with optional `seq_lens`: what `expert_choice_route` does.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> expert_idx, weights = pmd.ExpertChoiceRouter(16, 4, 2)(paddle.randn([1, 6, 16]))
        >>> (expert_idx.numpy() >= 0).sum(axis=0).tolist()
        [3, 3, 3, 3]
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        capacity: int | None = None,
        capacity_factor: float = 1.0,
        routed_scale: float = 1.0,
    ) -> None:
        super().__init__(hidden_size, num_experts, top_k)
        self.capacity = None if capacity is None else check.integer(capacity, "capacity", 0)
        self.capacity_factor = number(capacity_factor, "capacity_factor")
        self.routed_scale = number(routed_scale, "routed_scale")

    @untraced
    def forward(
        self, x: paddle.Tensor, seq_lens: Any = None
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        capacity, logits = self.capacity, self._logits(x)
        if capacity is None:
            if x.shape[-2] < 0:
                raise ValueError("the sequence length is unknown while tracing; give a capacity")
            capacity = even_share(self.capacity_factor, x.shape[-2], self.top_k, self.num_experts)
        logits = logits.unsqueeze(0) if x.ndim == 2 else logits.flatten(0, x.ndim - 3)
        expert_idx, weights = expert_choice_route(logits, capacity, seq_lens)
        return expert_idx, weights if self.routed_scale == 1 else weights * self.routed_scale


def even_share(factor: float, num_tokens: int, top_k: int, num_experts: int) -> int:
    """`factor` times the slots that an expert gets under even routing, rounded up."""
    return math.ceil(round(factor * num_tokens * top_k / num_experts, 6))


def _shares(values: paddle.Tensor) -> paddle.Tensor:
    return values / (values.sum(-1, keepdim=True) + 1e-20)
