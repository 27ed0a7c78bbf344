"""Permuting by a `[T, E]` row map, in which a token has one row for each expert, as Paddle does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .. import _arguments as check
from .._native import ops
from .._native.tensors import read, tensor_beside
from .._paddle import dtype_name, paddle
from .permutation import float8_attribute, sum_rows
from .route import Route, invalid_id_message


def first_slots(expert_idx: paddle.Tensor) -> paddle.Tensor:
    """The ids, with -1 where a token names an expert again."""
    return ops.first_slots(expert_idx)


def route_for_counts(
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
    return Route(
        *ops.routemap_digest(ids, None, expert_rows, num_experts, alignment, max_rows=num_rows)
    )


def require_rows(route: Route, num_experts: int) -> None:
    """`route.check()` for a route from `route_for_counts`."""
    status = read(route.status).tolist()
    problem = invalid_id_message(status, route.row_map.shape[1], num_experts)
    if problem:
        raise ValueError(problem.replace("expert_idx", "expert_routemap_topk"))
    if status[1]:
        raise ValueError(
            f"tokens_per_expert leaves {status[1]} slots without a row; expected at least each"
            " expert's number of tokens"
        )


def permute(
    x: paddle.Tensor, scale: paddle.Tensor | None, route: Route, num_experts: int, moves_rows: bool
) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor]:
    """The rows, their scales or an empty stand-in, and the `[T, E]` row map."""
    indices = route.expert_indices
    if moves_rows:
        y, y_scale = ops.permute(x, scale, route.row_map, indices)
    else:
        y, y_scale = ops.permute(x, None, route.row_map, indices[:0])
    y_scale.stop_gradient = True
    return y, y_scale, ops.densify_row_map(route.row_map, indices, num_experts)


def unpermute(
    y: paddle.Tensor,
    dense: paddle.Tensor,
    ids: paddle.Tensor,
    row_weights: paddle.Tensor,
    num_experts: int,
    weighted: bool,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Each token's sum, in ascending expert id, and each slot's weight."""
    by_slot, by_expert, indices = ops.sparsify_row_map(dense, ids, y, row_weights, num_experts)
    weights = ops.unpermute_weights(row_weights, by_expert) if weighted else None
    if weights is not None and dtype_name(y.dtype) == "float64":
        weights = weights.astype("float64")
    sums = sum_rows(y, None, weights, float8_attribute(y, None), by_expert, indices)
    return sums, ops.unpermute_weights(row_weights, by_slot)
