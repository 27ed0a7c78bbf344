"""What one rank brings to a dispatch, and the plan that every transport makes of it."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from .._arguments import MAX_ROWS
from .._native import exchange
from .._native.exchange import Payload, Plan
from .._native.functions import UNSET
from .._native.tensors import readable
from .._paddle import paddle
from .._paddle.tensors import is_on
from .header import DISPATCH, dtype_code, row_terms, width
from .placement import Placement

_serials = itertools.count()


class Request(NamedTuple):
    x: paddle.Tensor
    scale: paddle.Tensor | None
    expert_idx: paddle.Tensor
    placement: Placement
    weights: paddle.Tensor | None = None
    padding_alignment: int = 1
    capacity: int = UNSET
    priority: paddle.Tensor | None = None
    quantizes: bool = False  # rows cross as float8
    widens: bool = False  # and then arrive in their own dtype, with a gradient
    name: str = ""  # the Dispatcher's, as are the rest
    ranks_per_node: int = 0  # where rows cross in two levels
    num_parts: int = 1
    always_check: bool = False
    keeps_float8: bool = False  # rows that would be widened are not, but still have a gradient

    def plan(self, place: Any, rank: int, *, host_reads: bool) -> tuple[Plan, Payload]:
        """This makes every check of the tensors: after it, the rank can no longer refuse."""
        x, placement = readable(self.x, place), self.placement
        if not is_on(x, place):
            raise ValueError(f"x is on {x.place}; expected {place}, where the ranks exchange rows")
        plan = exchange.plan(
            x,
            self.scale,
            self.expert_idx,
            self.weights,
            self.priority,
            placement.homes(place),
            num_experts=placement.num_experts,
            num_ranks=placement.num_ranks,
            rank=rank,
            quantizes=self.quantizes,
            capacity=self.capacity,
            terms=self._terms(),
            host_reads=host_reads,
        )
        return plan, Payload(x, self.scale, plan.slot_homes, self.weights, self.quantizes)

    def _terms(self) -> list[int]:
        weights, grad_enabled = self.weights, paddle.is_grad_enabled()
        float8 = self.quantizes + self.widens
        terms = row_terms(DISPATCH, self.name, self.x, self.scale, float8)._replace(
            num_experts=self.placement.num_experts,
            top_k=width(self.expert_idx),
            weights_dtype=dtype_code(None if weights is None else weights.dtype),
            placement=self.placement.checksum,
            ranks_per_node=self.ranks_per_node,
            num_parts=self.num_parts,
            always_check=self.always_check,
            padding_alignment=min(self.padding_alignment, MAX_ROWS),
            grad_enabled=grad_enabled,
            x_needs_grad=grad_enabled and not self.x.stop_gradient,
            weights_need_grad=grad_enabled and weights is not None and not weights.stop_gradient,
            serial=next(_serials) & MAX_ROWS,
        )
        return list(map(int, terms))
