"""The float8 operators. docs/export.md lists them."""

from __future__ import annotations

from .._paddle import Tensor, paddle
from .._paddle.tracing import operator_call
from .functions import FUNCTIONS, call


def constants(results: list[Tensor]) -> list[Tensor]:
    """Mark traced results as needing no gradient, as eager ones are."""
    if not paddle.in_dynamic_mode():
        for result in results:
            result.stop_gradient = True
    return results


@operator_call
def quantize(x: Tensor, power_of_two: bool) -> list[Tensor]:
    """The rows and their scales."""
    return constants(call("pmd_quantize", x, power_of_two))


@operator_call
def quantize_permute(
    x: Tensor, row_map: Tensor, expert_indices: Tensor, power_of_two: bool
) -> list[Tensor]:
    """The experts' rows and their scales."""
    return constants(call("pmd_quantize_permute", x, row_map, expert_indices, power_of_two))


@operator_call
def quantize_weights(weights: Tensor) -> list[Tensor]:
    """From `[E, C, O]`, the codes `[E, O, C]` and their scales."""
    return constants(call("pmd_quantize_weights", weights))


def requantize(weights: Tensor, earlier: list[Tensor], *, skips_same: bool) -> list[Tensor]:
    """The same, with a sample of the weights, in the tensors of any `earlier` call."""
    return FUNCTIONS["requantize"](weights, *(earlier or [None] * 3), skips_same)


@operator_call
def dequantize(rows: Tensor, scale: Tensor, dtype: str) -> Tensor:
    return constants(call("pmd_dequantize", rows, scale, dtype))[0]
