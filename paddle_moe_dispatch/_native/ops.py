"""The operators, which trace, export and have gradients. docs/export.md lists them."""

from __future__ import annotations

from typing import Optional

from .._paddle import Tensor, paddle
from .._paddle.tracing import give_own_shape, inputs_for_backward, operator_call
from .functions import UNSET, call

MaybeTensor = Optional[Tensor]


@operator_call
def routemap_digest(
    expert_idx: Tensor,
    priority: MaybeTensor,
    expert_rows: MaybeTensor,
    num_experts: int,
    padding_alignment: int,
    capacity: int = UNSET,
    pad_to_capacity: bool = False,
    max_rows: int = UNSET,
) -> list[Tensor]:
    """The fields of a `Route`. `expert_rows` sets aside rows for each expert, whatever it needs."""
    options = (num_experts, padding_alignment, capacity, pad_to_capacity, max_rows)
    results = call("pmd_routemap_digest", expert_idx, priority, expert_rows, *options)
    give_own_shape(results[3])
    return results


@operator_call
def digest_permute(
    x: Tensor, scale: MaybeTensor, expert_idx: Tensor, num_experts: int
) -> list[Tensor]:
    """The rows, their scales, the counts `[1, E]` and the row map."""
    results = call("pmd_digest_permute", x, scale, expert_idx, num_experts)
    give_own_shape(results[0])
    return results


def permute(x: Tensor, scale: MaybeTensor, row_map: Tensor, expert_indices: Tensor) -> list[Tensor]:
    """The rows, and their scales or an empty stand-in."""
    return call("pmd_permute", x, scale, row_map, expert_indices)


def sum_rows(y: Tensor, row_map: Tensor, expert_indices: Tensor) -> Tensor:
    """`unpermute` with no options. It keeps no rows for its backward pass."""
    return call("pmd_sum_rows", y, row_map, expert_indices)[0]


@operator_call
def unpermute(
    y: Tensor,
    scale: MaybeTensor,
    row_map: Tensor,
    expert_indices: Tensor,
    expert_offsets: MaybeTensor,
    weights: MaybeTensor,
    bias: MaybeTensor,
    residual: MaybeTensor,
    float8_format: str,
) -> Tensor:
    inputs = [y, scale, row_map, expert_indices, expert_offsets, weights, bias, residual]
    if not paddle.in_dynamic_mode():
        inputs = inputs_for_backward(inputs, differentiable=(0, 5, 6, 7))
    return call("pmd_unpermute", *inputs, float8_format)[0]


def weighted_sum_gradients(
    y: Tensor,
    scale: MaybeTensor,
    row_map: Tensor,
    expert_indices: Tensor,
    weights: Tensor,
    out_grad: Tensor,
    float8_format: str,
) -> list[Tensor]:
    """The gradients that `unpermute` gives `y` and `weights`. Eager only."""
    inputs = (y, scale, row_map, expert_indices, None, weights, None, None)
    return call("pmd_unpermute_grad", *inputs, out_grad, float8_format)[:2]


def permute_weights(weights: Tensor, row_map: Tensor, expert_indices: Tensor) -> Tensor:
    return call("pmd_permute_weights", weights, row_map, expert_indices)[0]


def unpermute_weights(row_weights: Tensor, row_map: Tensor) -> Tensor:
    return call("pmd_unpermute_weights", row_weights, row_map)[0]


def dispatch_layout(expert_idx: Tensor, num_experts: int, num_ranks: int) -> list[Tensor]:
    return call("pmd_dispatch_layout", expert_idx, num_experts, num_ranks)


def expert_choice(logits: Tensor, seq_lens: MaybeTensor, capacity: int) -> list[Tensor]:
    return call("pmd_expert_choice", logits, seq_lens, capacity)


def first_slots(expert_idx: Tensor) -> Tensor:
    """The ids, with -1 where a token names an expert again."""
    return call("pmd_first_slots", expert_idx)[0]


def densify_row_map(row_map: Tensor, expert_indices: Tensor, num_experts: int) -> Tensor:
    """`[T, E]`: each token's row for each expert, or -1."""
    return call("pmd_densify_row_map", row_map, expert_indices, num_experts)[0]


def sparsify_row_map(
    dense: Tensor, expert_idx: Tensor, rows: Tensor, row_weights: Tensor, num_experts: int
) -> list[Tensor]:
    """The row map in slot order, the same in ascending expert id, and each row's expert."""
    return call("pmd_sparsify_row_map", dense, expert_idx, rows, row_weights, num_experts)
