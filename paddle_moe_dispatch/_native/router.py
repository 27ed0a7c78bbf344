"""The router's operators. docs/export.md lists them."""

from __future__ import annotations

import struct
from typing import Any

from .._paddle import TENSOR_TYPES, Tensor, paddle
from .._paddle.tracing import inputs_for_backward, operator_call
from .functions import call
from .ops import MaybeTensor

TopKOptions = tuple[int, str, bool, float, int, int, str]
"""top_k, score, renormalize, routed_scale, num_groups, top_groups and group_score."""


@operator_call
def router_logits(x: Tensor, weight: Tensor, bias: MaybeTensor, flatten: bool) -> Tensor:
    """`[..., E]`, or `[T, E]` with `flatten`."""
    inputs = [x, weight, bias]
    if not paddle.in_dynamic_mode():
        inputs = inputs_for_backward(inputs, differentiable=(0, 1, 2))
    return call("pmd_router_logits", *inputs, flatten)[0]


@operator_call
def topk_route(
    logits: Tensor, bias: MaybeTensor, mask: MaybeTensor, options: TopKOptions, int64_ids: bool
) -> list[Tensor]:
    """The ids and the weights."""
    return call("pmd_topk_route", logits, bias, mask, *_attributes(options, int64_ids))


@operator_call
def topk_route_with_loss(
    logits: Tensor, bias: MaybeTensor, options: TopKOptions, num_sequences: int
) -> list[Tensor]:
    """The int64 ids, the weights, the balancing loss, and each sequence's slots per expert."""
    attributes = _attributes(options, True, num_sequences)
    return call("pmd_topk_route_with_loss", logits, bias, *attributes)


def _attributes(options: TopKOptions, *others: int) -> tuple[Any, ...]:
    if isinstance(options[3], TENSOR_TYPES):  # as `append_operator` does for the other options
        raise TypeError("routed_scale must be a constant")
    # Paddle's float attributes are float32, so the scale goes as the bits of a float64.
    (scale_bits,) = struct.unpack("q", struct.pack("d", options[3]))
    return (*options[:3], scale_bits, *options[4:], *others)
