"""Routers: which experts a token goes to, and with what weights."""

from __future__ import annotations

import inspect
import math
from typing import Any

from .. import _arguments as check
from .._paddle import paddle
from .._paddle.fleet import keep_full_precision
from .._paddle.precision import KeepsFloat32
from .._paddle.tracing import untraced
from ..ops.balancing import count_slots, router_losses
from ..ops.expert_choice import expert_choice_route
from ..ops.padding import blank_padding, clear_padding
from ..ops.router import (
    GROUP_SCORES,
    SCORES,
    route_for_layer,
    router_logits,
    warn_of_constant_weights,
)
from ..ops.shapes import flatten


class _Gate(paddle.nn.Layer):
    _adds_bias = False  # a subclass may have a `bias` of its own

    def __init__(self, hidden_size: int, num_experts: int, top_k: int, router_bias: bool) -> None:
        super().__init__()
        self.num_experts = check.expert_count(num_experts)
        self.top_k = check.integer(top_k, "top_k", 1, self.num_experts)
        self.hidden_size = check.integer(hidden_size, "hidden_size", 1)
        shape = [self.hidden_size, self.num_experts]
        self.weight = self.create_parameter(shape, dtype=paddle.get_default_dtype())
        if check.flag(router_bias, "router_bias"):
            self.bias = self.create_parameter(shape[1:], None, paddle.get_default_dtype(), True)
            self._adds_bias = True
        keep_full_precision(self)

    def _logits(self, x: paddle.Tensor, is_flat: bool = False) -> paddle.Tensor:
        """Half precision and TF32 tie too many scores, so they are float32 at least."""
        return router_logits(x, self.weight, self.bias if self._adds_bias else None, is_flat)


class TopKRouter(_Gate, KeepsFloat32):
    """Each token takes its `top_k` highest-scoring experts.

    Args:
        hidden_size: H.
        num_experts: E.
        top_k: K.
        score: `"softmax"`, `"sigmoid"` or `"sqrtsoftplus"` of the logits.
        renormalize: make each token's K weights sum to 1.
        selection_bias: keep a float32 buffer `selection_bias` `[E]` that is added to the scores to
            choose experts, and left out of the weights.
        num_groups: split the experts into this many runs of equal length.
        top_groups: a token chooses only within its best groups. By default, all.
        group_score: rank a group by the sum of its two best scores, `"top2"`, or by `"max"`.
        routed_scale: multiplies the weights last.
        aux_loss_per_sequence: balance each sequence of `[..., S, H]`, not the whole batch.
        router_bias: add a parameter `bias` `[E]`, zeros at first, to the logits.

    Returns:
        When called on `[..., H]`, with optional `seq_lens` or `mask` as for `MoELayer`:
        `(expert_idx, weights, aux_loss)`, the first two `[T, K]`. The loss is E times the sum over
        experts of the share of slots times the mean share of score, so 1 under even routing. It is
        None in eval mode.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> router = pmd.TopKRouter(16, 8, 2, score="sigmoid", num_groups=4, top_groups=1)
        >>> expert_idx, weights, aux_loss = router(paddle.randn([5, 16]))
        >>> weights.shape == [5, 2], all(a // 2 == b // 2 for a, b in expert_idx.tolist())
        (True, True)
    """

    kept_buffers = ("selection_bias",)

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
        router_bias: bool = False,
    ) -> None:
        super().__init__(hidden_size, num_experts, top_k, router_bias)
        self.score = check.one_of(score, "score", *SCORES)
        self.group_score = check.one_of(group_score, "group_score", *GROUP_SCORES)
        self.renormalize = check.flag(renormalize, "renormalize")
        self.aux_loss_per_sequence = check.flag(aux_loss_per_sequence, "aux_loss_per_sequence")
        self.routed_scale = check.number(routed_scale, "routed_scale")
        self.num_groups = check.integer(num_groups, "num_groups", 1, num_experts)
        if num_experts % num_groups:
            raise ValueError(f"num_groups is {num_groups}; expected a divisor of {num_experts}")
        top_groups = num_groups if top_groups is None else top_groups
        self.top_groups = check.integer(top_groups, "top_groups", 1, num_groups)
        if top_k > (reachable := top_groups * num_experts // num_groups):
            raise ValueError(f"top_k is {top_k}; expected at most the {reachable} in top_groups")
        bias = (
            paddle.zeros([num_experts], "float32")
            if check.flag(selection_bias, "selection_bias")
            else None
        )
        self.register_buffer("selection_bias", bias)
        if self.top_k == 1 and self.renormalize:
            warn_of_constant_weights(self.num_experts)

    def num_sequences(self, x: paddle.Tensor) -> int:
        """How many equal runs of `x`'s tokens are each balanced alone."""
        is_split = self.aux_loss_per_sequence and 0 not in list(x.shape)
        return math.prod(x.shape[:-2]) if is_split else 1

    @untraced
    def forward(
        self,
        x: paddle.Tensor,
        seq_lens: Any = None,
        mask: paddle.Tensor | None = None,
        *,
        is_cleared: bool = False,
        with_logits: bool = False,
    ) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor | None]:
        """The keywords are for the layers. `is_cleared` says that `x` and `mask` are from
        `clear_padding`. `with_logits` gives the logits `[T, E]` in place of the loss."""
        if not is_cleared:
            x, mask = cleared_for(self, x, seq_lens, mask)
        logits, bias = self._logits(x, is_flat=True), self.selection_bias
        options = (
            self.top_k,
            self.score,
            self.renormalize,
            self.routed_scale,
            self.num_groups,
            self.top_groups,
            self.group_score,
        )
        has_loss = self.training and paddle.in_dynamic_mode() and not with_logits
        if has_loss and mask is None:
            return route_for_layer(logits, bias, None, options, self.num_sequences(x))
        expert_idx, weights, _ = route_for_layer(logits, bias, mask, options, None)
        if not has_loss:
            return expert_idx, weights, logits if with_logits else None
        tally = count_slots(expert_idx, mask, self.num_experts, self.num_sequences(x))
        return expert_idx, weights, router_losses(logits, mask, tally, self.top_k, self.score)[0]


class ExpertChoiceRouter(_Gate):
    """In each sequence, each expert takes its highest-scoring tokens. It is not causal.

    Args:
        hidden_size: H.
        num_experts: E.
        top_k: the mean number of experts per token.
        capacity: tokens per expert and sequence. By default `S * top_k / E`, rounded up, whatever
            part of a sequence is padding.
        capacity_factor: multiplies that default.
        routed_scale: multiplies the weights.
        router_bias: add a parameter `bias` `[E]`, zeros at first, to the logits.

    Returns:
        When called on `[..., S, H]`, with optional `seq_lens` or `mask` as for `MoELayer`: what
        `expert_choice_route` does.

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
        router_bias: bool = False,
    ) -> None:
        super().__init__(hidden_size, num_experts, top_k, router_bias)
        self.capacity = None if capacity is None else check.integer(capacity, "capacity", 0)
        self.capacity_factor = check.number(capacity_factor, "capacity_factor")
        self.routed_scale = check.number(routed_scale, "routed_scale")

    @untraced
    def forward(
        self,
        x: paddle.Tensor,
        seq_lens: Any = None,
        mask: paddle.Tensor | None = None,
        *,
        is_cleared: bool = False,
        with_logits: bool = False,
    ) -> tuple[paddle.Tensor, ...]:
        """The keywords are as for `TopKRouter`."""
        if not is_cleared:
            x, mask = cleared_for(self, x, seq_lens, mask)
        capacity, logits = self.capacity, self._logits(x)
        if capacity is None:
            if x.shape[-2] < 0:
                raise ValueError("the sequence length is unknown while tracing; give a capacity")
            capacity = even_share(self.capacity_factor, x.shape[-2], self.top_k, self.num_experts)
        logits = logits.unsqueeze(0) if x.ndim == 2 else logits.flatten(0, x.ndim - 3)
        # As NaN, padding ranks lowest. It is still taken where a sequence is short of tokens.
        expert_idx, weights = expert_choice_route(blank_padding(logits, mask), capacity)
        if mask is not None:
            expert_idx, weights = (
                blank_padding(expert_idx, mask),
                clear_padding(weights, None, mask)[0],
            )
        if self.routed_scale != 1:
            weights = weights * self.routed_scale
        return (expert_idx, weights, flatten(logits, 2)) if with_logits else (expert_idx, weights)


@untraced
def cleared_for(
    router: _Gate, x: paddle.Tensor, seq_lens: Any, mask: paddle.Tensor | None
) -> tuple[paddle.Tensor, paddle.Tensor | None]:
    """`clear_padding`, unless the router would make too many slots of `x`."""
    per_token = router.num_experts if isinstance(router, ExpertChoiceRouter) else router.top_k
    check.slot_count(check.tensor(x, "x"), "x", per_token)
    return clear_padding(x, seq_lens, mask)


def is_ours(router: Any) -> bool:
    """Whether a router runs one of the two `forward` methods above."""
    replaced = getattr(router, "__dict__", {}).get("forward")  # by the user, or by to_static
    if replaced and "is_cleared" not in inspect.signature(replaced).parameters:
        return False
    return getattr(type(router), "forward", None) in (
        TopKRouter.forward,
        ExpertChoiceRouter.forward,
    )


def even_share(factor: float, num_tokens: int, top_k: int, num_experts: int) -> int:
    """`factor` times the slots that an expert gets under even routing, rounded up."""
    return math.ceil(round(factor * num_tokens * top_k / num_experts, 6))
