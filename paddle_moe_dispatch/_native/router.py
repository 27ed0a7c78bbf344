"""The router's operators. docs/export.md lists them."""

from __future__ import annotations

import struct
from typing import Any

from .._paddle import TENSOR_TYPES, Tensor, paddle
from .._paddle.tracing import inputs_for_backward, operator_call
from .functions import FUNCTIONS, call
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


@operator_call
def clear_padding(
    x: Tensor, seq_lens: MaybeTensor, mask: MaybeTensor, fill_ones: bool
) -> list[Tensor]:
    """`x` with its padding overwritten, and bool `[T]` that is true for the other tokens."""
    return call("pmd_clear_padding", x, seq_lens, mask, fill_ones)


def count_slots(expert_idx: Tensor, is_token: MaybeTensor, tally: Tensor, from_zero: bool) -> None:
    FUNCTIONS["count_slots"](expert_idx, is_token, tally, from_zero)


def limit_slots(expert_idx: Tensor, weights: Tensor, tally: Tensor, factor: float) -> Tensor:
    return FUNCTIONS["limit_slots"](expert_idx, weights, tally, _bits_of(factor))[0]


def router_losses(
    logits: Tensor, is_token: MaybeTensor, tally: Tensor, top_k: int, score: int, num_ranks: int
) -> list[Tensor]:
    """The balancing loss and the z-loss."""
    return FUNCTIONS["router_losses"](logits, is_token, tally, top_k, score, num_ranks)


def fill_scaled(values: Tensor, scale: Tensor, factor: float) -> None:
    FUNCTIONS["fill_scaled"](values, scale, _bits_of(factor))


def _attributes(options: TopKOptions, *others: int) -> tuple[Any, ...]:
    if isinstance(options[3], TENSOR_TYPES):  # as `append_operator` does for the other options
        raise TypeError("routed_scale must be a constant")
    return (*options[:3], _bits_of(options[3]), *options[4:], *others)


def _bits_of(value: float) -> int:
    """Paddle's float attributes are float32, so a float64 goes as its bits."""
    return int(struct.unpack("q", struct.pack("d", value))[0])
