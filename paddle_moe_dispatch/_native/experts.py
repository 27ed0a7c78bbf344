"""The experts' operators. docs/export.md lists them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._paddle import paddle
from .._paddle.tracing import inputs_for_backward, operator_call
from .functions import call
from .ops import MaybeTensor, Tensor


def _call(
    name: str, inputs: Sequence[MaybeTensor], differentiable: Sequence[int], *attributes: Any
) -> list[Tensor]:
    """Adds the last attribute, `wanted`: a bit for each input that needs a gradient."""
    wanted = 0
    if paddle.is_grad_enabled():
        for bit, position in enumerate(differentiable):
            tensor = inputs[position]
            if tensor is not None and not tensor.stop_gradient:
                wanted |= 1 << bit
    if not paddle.in_dynamic_mode():  # a static program expects every gradient, or none
        inputs, wanted = inputs_for_backward(inputs, differentiable), -bool(wanted)
    return call(name, *inputs, *attributes, wanted)


@operator_call
def grouped_matmul(x: Tensor, weight: Tensor, expert_offsets: Tensor, bias: MaybeTensor) -> Tensor:
    return _call("pmd_grouped_matmul", (x, weight, expert_offsets, bias), (0, 1, 3))[0]


@operator_call
def expert_mlp(
    x: Tensor,
    expert_idx: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: MaybeTensor,
    down_bias: MaybeTensor,
    activation: str,
    capacity: int,
    *float8: Tensor,
) -> list[Tensor]:
    """The tokens' sums, and `[E + 1]` counts: each expert's kept slots, then the number dropped.

    `float8` is nothing, or the codes and the scales of `x`, `gate_up` and `down`.
    """
    name = "pmd_float8_expert_mlp" if float8 else "pmd_expert_mlp"
    inputs = (x, expert_idx, weights, gate_up, down, gate_up_bias, down_bias, *float8)
    return _call(name, inputs, (0, 2, 3, 4, 5, 6), activation, capacity)[:2]


@operator_call
def expert_rows(
    rows: Tensor,
    expert_offsets: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: MaybeTensor,
    down_bias: MaybeTensor,
    activation: str,
    *float8: Tensor,
) -> Tensor:
    name = "pmd_float8_expert_rows" if float8 else "pmd_expert_rows"
    inputs = (rows, expert_offsets, gate_up, down, gate_up_bias, down_bias, *float8)
    return _call(name, inputs, (0, 2, 3, 4, 5), activation)[0]
