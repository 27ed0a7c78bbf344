"""Routing in which the tokens choose their experts, and the logits that any router starts from."""

from __future__ import annotations

import warnings

from .. import _arguments as check
from .._native import router as native
from .._paddle import dtype_name, paddle, without_amp
from .._paddle.tracing import operator_call, untraced

SCORES = ("softmax", "sigmoid", "sqrtsoftplus")
GROUP_SCORES = ("top2", "max")


@untraced
def topk_route(
    logits: paddle.Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: paddle.Tensor | None = None,
    num_groups: int = 1,
    top_groups: int | None = None,
    group_score: str = "top2",
    routed_scale: float = 1.0,
    mask: paddle.Tensor | None = None,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Let each token take its `top_k` highest-scoring experts.

    Slots are in descending order of score plus bias. Ties go to the lower id and NaN is lowest, so
    a token's ids are always valid and distinct.

    Args:
        logits: floats `[T, E]`.
        top_k: K, from 1 to E.
        score: `"softmax"`, `"sigmoid"` or `"sqrtsoftplus"` of the logits.
        renormalize: make each token's K weights sum to 1, however small its scores are.
        bias: floats `[E]` that are added to the scores to choose experts, and left out of the
            weights. It gets no gradient.
        num_groups: split the experts into this many runs of equal length.
        top_groups: a token chooses only within its best groups. By default, all.
        group_score: rank a group by the sum of its two best scores, `"top2"`, or by `"max"`.
        routed_scale: multiplies the weights last.
        mask: bool `[T]`. Where it is false, a token gets ids -1, weights 0 and no gradient.

    Returns:
        `(expert_idx, weights)`, both `[T, K]`: int32, and float32 or for float64 logits float64.
        Differentiable in `logits`.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> logits = paddle.to_tensor([[0.0, 2.0, 1.0], [-100.0, -100.0, -100.0]])
        >>> expert_idx, weights = pmd.topk_route(logits, 2, score="sigmoid")
        >>> expert_idx.tolist(), weights.tolist()[1]
        ([[1, 2], [0, 1]], [0.5, 0.5])
    """
    num_groups = check.integer(num_groups, "num_groups", 1)
    options = (
        check.integer(top_k, "top_k", 1),
        check.one_of(score, "score", *SCORES),
        check.flag(renormalize, "renormalize"),
        check.number(routed_scale, "routed_scale"),
        num_groups,
        num_groups if top_groups is None else check.integer(top_groups, "top_groups", 1),
        check.one_of(group_score, "group_score", *GROUP_SCORES),
    )
    if paddle.in_dynamic_mode() and check.tensor(logits, "logits").ndim == 2:
        # Strided logits are copied before the operator sees their shape.
        check.integer(logits.shape[1], "the number of experts in logits", 1, check.MAX_EXPERTS)
        check.slot_count(logits, "logits", min(options[0], logits.shape[1]))
    expert_idx, weights = native.topk_route(
        check.tensor(logits, "logits"),
        check.optional_tensor(bias, "bias"),
        check.optional_tensor(mask, "mask"),
        options,
        False,
    )
    if top_k == 1 and renormalize and not logits.stop_gradient:
        warn_of_constant_weights(logits.shape[-1])
    return expert_idx, weights


def warn_of_constant_weights(num_experts: int) -> None:
    if num_experts != 1:
        warnings.warn(
            "with top_k=1, renormalize=True gives every token the same weight, so the router gets"
            " no gradient from your loss; pass renormalize=False",
            stacklevel=3,
        )


@untraced
def route_for_layer(
    logits: paddle.Tensor,
    bias: paddle.Tensor | None,
    mask: paddle.Tensor | None,
    options: native.TopKOptions,
    num_sequences: int | None,
) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor | None]:
    """`topk_route` with int64 ids, and the balancing loss over this many sequences, if given.
    That takes no mask; `router_losses` does."""
    if num_sequences is None:
        expert_idx, weights = native.topk_route(logits, bias, mask, options, True)
        return expert_idx, weights, None
    expert_idx, weights, loss, _ = native.topk_route_with_loss(logits, bias, options, num_sequences)
    return expert_idx, weights, loss


@operator_call
def router_logits(
    x: paddle.Tensor,
    weight: paddle.Tensor,
    bias: paddle.Tensor | None = None,
    flatten: bool = False,
) -> paddle.Tensor:
    """`x @ weight + bias` in float32, or float64 for a float64 `x`, whatever TF32 and AMP are set
    to. `x` is `[..., H]`, and the result `[..., E]`, or `[T, E]` with `flatten`."""
    dtype = dtype_name(check.tensor(x, "x").dtype)
    wide = "float64" if dtype == "float64" else "float32"
    if dtype not in check.FLOATS or dtype_name(weight.dtype) not in (dtype, wide):
        with without_amp():
            x, weight = x if dtype in check.FLOATS else x.astype(wide), weight.astype(wide)
    return native.router_logits(x, weight, bias, flatten)
