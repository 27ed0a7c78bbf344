"""Finding the rows of a route by other slots than those that made it."""

from __future__ import annotations

from dataclasses import replace

from .._native import ops
from .._native.tensors import empty
from .._paddle import paddle
from .route import Route


def reroute(route: Route, expert_idx: paddle.Tensor) -> Route:
    """A route for `unpermute`, in which each slot has its token's row for its expert, or -1.

    In `route`, a token must have at most one row for each expert. Slots may now share that row.
    """
    indices, num_experts = route.expert_indices, route.tokens_per_expert.shape[0]
    dense = ops.densify_row_map(route.row_map, indices, num_experts)
    length = empty([indices.shape[0], 1], paddle.float32, indices.place)  # only its shape is read
    row_map, _, _ = ops.sparsify_row_map(dense, expert_idx, length, length, num_experts)
    return replace(route, row_map=row_map)
