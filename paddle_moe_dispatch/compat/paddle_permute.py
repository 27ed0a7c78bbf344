"""`moe_permute` and `moe_unpermute` of `paddle.nn.functional` in Paddle 3.3."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .. import _arguments as check
from .._native.ops import UNSET, call, constant
from .._paddle import dtype_name, paddle, untraced
from .._paddle.tensors import read, tensor_beside
from ..ops.permutation import gather, permute_weights
from ..ops.route import Route, invalid_id_message, routemap_digest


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
    if scale is not None and (dtype_name(scale.dtype) == "int32") != bool(using_ue8m0_scale):
        raise ValueError(
            f"scale has dtype {dtype_name(scale.dtype)}; expected int32 with using_ue8m0_scale and"
            " float32 without"
        )
    num_experts = check.expert_count(num_experts)
    ids = call("pmd_first_slots", check.per_slot(expert_routemap_topk, "expert_routemap_topk"))[0]
    fixed_rows = check.integer(
        override_buffer_size, "override_buffer_size", -(2**63), check.MAX_ROWS
    )
    if fixed_rows >= 0:
        route = routemap_digest(
            ids, num_experts, padding_alignment=padding_alignment, max_rows=fixed_rows
        )
    else:
        route = _route_for_counts(ids, num_experts, tokens_per_expert, padding_alignment)

    probs = permute_weights(check.tensor(expert_prob_topk, "expert_prob_topk"), route)
    indices = route.expert_indices
    y, y_scale = call(
        "pmd_permute",
        *(
            (x, scale, route.row_map, indices)
            if do_gather
            else (x, None, route.row_map, indices[:0])
        ),
    )
    dense = call("pmd_densify_row_map", route.row_map, indices, num_experts)[0]
    if fixed_rows < 0 and paddle.in_dynamic_mode():
        _require_rows(route, num_experts)
    if dtype_name(probs.dtype) != "float32":
        probs = probs.astype("float32")
    results = (y, constant(dense), probs, constant(y_scale))
    return (*results, indices) if return_expert_indices else results


def _route_for_counts(
    ids: paddle.Tensor, num_experts: int, counts: Sequence[int | paddle.Tensor], alignment: int
) -> Route:
    """The caller's counts place the experts, since the caller's grouped GEMM will follow them."""
    alignment = check.integer(alignment, "padding_alignment", 1)
    if len(counts) != num_experts:
        raise ValueError(f"tokens_per_expert has {len(counts)} counts; expected {num_experts}")
    sizes = [
        check.integer(read(n).item() if isinstance(n, paddle.Tensor) else n, "tokens_per_expert", 0)
        for n in counts
    ]
    num_rows = sum(-(-size // alignment) * alignment for size in sizes)
    check.integer(num_rows, "the padded sum of tokens_per_expert", 0, check.MAX_ROWS)
    expert_rows = tensor_beside(np.array(sizes, np.int32), ids)
    attributes = (num_experts, alignment, UNSET, False, num_rows)
    return Route(*map(constant, call("pmd_routemap_digest", ids, None, expert_rows, *attributes)))


def _require_rows(route: Route, num_experts: int) -> None:
    status = read(route.status).tolist()
    problem = invalid_id_message(status, route.row_map.shape[1], num_experts)
    if problem:
        raise ValueError(problem.replace("expert_idx", "expert_routemap_topk"))
    if status[1]:
        raise ValueError(
            f"tokens_per_expert leaves {status[1]} slots without a row; expected at least each"
            " expert's number of tokens"
        )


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
    by_slot, by_expert, indices = map(
        constant,
        call("pmd_sparsify_row_map", dense, ids, y, probs, check.expert_count(num_experts)),
    )
    weights = None
    if using_weighted_combine:
        weights = call("pmd_unpermute_weights", probs, by_expert)[0]
        if dtype_name(y.dtype) == "float64":
            weights = weights.astype("float64")
    tokens = gather(y, by_expert, indices, weights)
    return tokens, call("pmd_unpermute_weights", probs, by_slot)[0]
