"""`moe_permute` and `moe_unpermute` of `paddle.nn.functional` in Paddle 3.3."""

from __future__ import annotations

from collections.abc import Sequence

from .. import _arguments as check
from .._paddle import dtype_name, paddle
from .._paddle.tracing import untraced
from ..ops import dense_map
from ..ops.permutation import permute_weights
from ..ops.route import routemap_digest


@untraced
def moe_permute(
    hidden_states: paddle.Tensor,
    scale: paddle.Tensor | None,
    expert_routemap_topk: paddle.Tensor,
    expert_prob_topk: paddle.Tensor,
    num_experts: int,
    tokens_per_expert: Sequence[int | paddle.Tensor],
    padding_alignment: int,
    do_gather: bool = True,
    using_ue8m0_scale: bool = False,
    return_expert_indices: bool = False,
    override_buffer_size: int = -1,
    name: str | None = None,
) -> tuple[paddle.Tensor, ...]:
    """Copy each token to its experts' rows. An expert named twice gets the first slot's row.

    Args:
        hidden_states: `[T, H]`.
        scale: `[T, S]` beside float8 rows, or None.
        expert_routemap_topk: int32 or int64 `[T, K]`. -1 is an empty slot.
        expert_prob_topk: floats `[T, K]`.
        num_experts: E, at most 4,096.
        tokens_per_expert: ints or 0-d tensors, which set each expert's rows. One that is too small
            raises, at the cost of one small read by the host.
        padding_alignment: each expert's rows are rounded up to a multiple of this.
        do_gather: False moves neither tokens nor scales.
        using_ue8m0_scale: whether `scale` is int32 that packs four ue8m0.
        return_expert_indices: also return each row's expert.
        override_buffer_size: if not negative, N. `tokens_per_expert` is then ignored, the host
            reads nothing, and invalid ids and slots past N get no row.
        name: ignored.

    Returns:
        Tokens `[N, H]`, an int32 row map `[T, E]` with -1 where unrouted, float32 probs `[N]`,
        scales `[N, S]` (float32 `[0]` if there are none) and, if asked, int32 expert indices `[N]`.

    Examples:
        >>> import paddle
        >>> from paddle_moe_dispatch.compat import moe_permute
        >>> x, ids = paddle.to_tensor([[1.0], [2.0]]), paddle.to_tensor([[1, 0], [1, -1]])
        >>> probs = paddle.to_tensor([[0.75, 0.25], [1.0, 0.0]])
        >>> y, row_map, row_probs, _ = moe_permute(x, None, ids, probs, 2, [1, 2], 2)
        >>> y.tolist(), row_map.tolist(), row_probs.tolist()
        ([[1.0], [0.0], [1.0], [2.0]], [[0, 2], [-1, 3]], [0.25, 0.0, 0.75, 1.0])
    """
    x, scale = check.rows_and_scale(
        hidden_states if scale is None else (hidden_states, scale), "hidden_states"
    )
    is_packed = check.flag(using_ue8m0_scale, "using_ue8m0_scale")
    if scale is not None and (dtype_name(scale.dtype) == "int32") != is_packed:
        raise ValueError(
            f"scale has dtype {dtype_name(scale.dtype)}; expected int32 with using_ue8m0_scale and"
            " float32 without"
        )
    num_experts = check.expert_count(num_experts)
    ids = dense_map.first_slots(check.per_slot(expert_routemap_topk, "expert_routemap_topk"))
    fixed_rows = check.integer(
        override_buffer_size, "override_buffer_size", -(2**63), check.MAX_ROWS
    )
    if fixed_rows >= 0:
        route = routemap_digest(
            ids, num_experts, padding_alignment=padding_alignment, max_rows=fixed_rows
        )
    else:
        route = dense_map.route_for_counts(ids, num_experts, tokens_per_expert, padding_alignment)

    probs = permute_weights(check.tensor(expert_prob_topk, "expert_prob_topk"), route)
    y, y_scale, dense = dense_map.permute(
        x, scale, route, num_experts, check.flag(do_gather, "do_gather")
    )
    if fixed_rows < 0 and paddle.in_dynamic_mode():
        dense_map.require_rows(route, num_experts)
    if dtype_name(probs.dtype) != "float32":
        probs = probs.astype("float32")
    results = (y, dense, probs, y_scale)
    if check.flag(return_expert_indices, "return_expert_indices"):
        return (*results, route.expert_indices)
    return results


@untraced
def moe_unpermute(
    hidden_states_unzipped: paddle.Tensor,
    zipped_expertwise_rowmap: paddle.Tensor,
    expert_routemap_topk: paddle.Tensor,
    token_prob_unzipped: paddle.Tensor,
    total_zipped_tokens: int,
    num_experts: int,
    using_mix_precision: bool = True,
    using_weighted_combine: bool = False,
    name: str | None = None,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Sum each token's rows in ascending expert id, in float32.

    Args:
        hidden_states_unzipped: `[N, H]`.
        zipped_expertwise_rowmap: int32 `[T, E]`, from `moe_permute`.
        expert_routemap_topk: the ids that `moe_permute` was given.
        token_prob_unzipped: `[N]` or `[N, 1]`.
        total_zipped_tokens: T.
        num_experts: E.
        using_mix_precision: ignored.
        using_weighted_combine: multiply each row by its prob, a token's only row too.
        name: ignored.

    Returns:
        Tokens `[T, H]`, and probs `[T, K]` with 0 on empty slots.

    Examples:
        >>> import paddle
        >>> from paddle_moe_dispatch.compat import moe_permute, moe_unpermute
        >>> x, ids = paddle.to_tensor([[1.0], [2.0]]), paddle.to_tensor([[1, 0], [1, -1]])
        >>> probs = paddle.to_tensor([[0.75, 0.25], [1.0, 0.0]])
        >>> y, row_map, row_probs, _ = moe_permute(x, None, ids, probs, 2, [1, 2], 2)
        >>> [part.tolist() for part in moe_unpermute(y, row_map, ids, row_probs, 2, 2)]
        [[[2.0], [2.0]], [[0.75, 0.25], [1.0, 0.0]]]
    """
    y = check.tensor(hidden_states_unzipped, "hidden_states_unzipped")
    dense = check.tensor(zipped_expertwise_rowmap, "zipped_expertwise_rowmap")
    ids = check.per_slot(expert_routemap_topk, "expert_routemap_topk")
    probs = check.tensor(token_prob_unzipped, "token_prob_unzipped")
    if paddle.in_dynamic_mode() and ids.ndim and int(total_zipped_tokens) != ids.shape[0]:
        raise ValueError(
            f"total_zipped_tokens is {int(total_zipped_tokens)}; expected {ids.shape[0]}, the"
            " length of expert_routemap_topk"
        )
    weighted = check.flag(using_weighted_combine, "using_weighted_combine")
    rows, _ = check.rows_and_scale(y, "y")
    return dense_map.unpermute(rows, dense, ids, probs, check.expert_count(num_experts), weighted)
