"""The forms in which `low_latency_dispatch` gives its rows."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._arguments import Rows
from ..._native.tensors import empty
from ..._paddle import paddle
from ...ops.permutation import permute
from ...ops.quantize import quantize
from ...ops.route import Route
from .calls import operand

BLOCK = 128  # the columns that share a scale
_INT8_BOUND = 127


class Encoding(NamedTuple):
    """As they are, as float8 with scales, or as int8 by a scale for each expert."""

    use_fp8: bool
    round_scale: bool
    use_ue8m0: bool
    expertwise_scale: Any

    def __str__(self) -> str:
        flags = (f"{name}={getattr(self, name)}" for name in self._fields[:-1])
        return f"{', '.join(flags)}, and {'no ' * (self.expertwise_scale is None)}expertwise_scale"

    def rows_of(self, x: paddle.Tensor, route: Route) -> Rows:
        """A row for each slot of `route`."""
        self._check(x.shape[1])
        if self.expertwise_scale is not None:
            shape = route.tokens_per_expert.shape
            scale = operand(self.expertwise_scale, "expertwise_scale", shape, ["float32"], x.place)
            return _to_int8(permute(x, route), scale, route.expert_indices)
        if not self.use_fp8:
            return permute(x, route)
        rows, scale = quantize(x, power_of_two=self.round_scale)
        return permute((rows, _to_ue8m0(scale) if self.use_ue8m0 else scale), route)

    def _check(self, hidden: int) -> None:
        for name in self._fields[:-1]:
            # Strictly, since DeepEP's versions differ in the order of their arguments.
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} is {getattr(self, name)!r}; expected True or False")
        if self.use_fp8 and self.expertwise_scale is not None:
            raise ValueError("expertwise_scale gives int8 rows, so it needs use_fp8=False")
        if self.use_fp8 and self.use_ue8m0 and (not self.round_scale or hidden % (4 * BLOCK)):
            raise ValueError(
                f"use_ue8m0 needs round_scale=True and H a multiple of {4 * BLOCK}; got"
                f" {self.round_scale} and {hidden}"
            )


def _to_int8(rows: paddle.Tensor, scale: paddle.Tensor, experts: paddle.Tensor) -> paddle.Tensor:
    if not rows.shape[0]:
        return empty(rows.shape, paddle.int8, rows.place)
    factors = paddle.gather(scale * _INT8_BOUND, experts.clip(min=0)).unsqueeze(1)
    values = (factors * rows.astype("float32")).clip(-_INT8_BOUND, _INT8_BOUND)
    # Casts truncate, so this rounds halves away from zero. Paddle's `round` varies by version.
    return ((values * 2).astype("int32") - values.astype("int32")).astype("int8")


def _to_ue8m0(scale: paddle.Tensor) -> paddle.Tensor:
    """The exponents of four powers of two in each int32."""
    if not scale.shape[0]:
        return empty([0, scale.shape[1] // 4], paddle.int32, scale.place)
    # By arithmetic, which is exact in float64. Paddle 2.6 crashes on a view as a wider dtype.
    exponents = (scale.view("int32").astype("float64") * 2.0**-23).astype("int32")
    a, b, c, d = paddle.split(exponents.astype("float64").reshape([-1, 4]), 4, axis=1)
    words = a + b * 2.0**8 + c * 2.0**16 + d * 2.0**24
    signed = words - (d * 2.0**-7).astype("int32").astype("float64") * 2.0**32
    return signed.astype("int32").reshape([scale.shape[0], -1])


def by_expert(rows: Rows, num_experts: int) -> Rows:
    """`[L, C, H]`. Each expert's scales lie column by column, as DeepGEMM reads them."""
    if not isinstance(rows, tuple):
        return rows.reshape([num_experts, -1, rows.shape[1]])
    values, scale = (by_expert(one, num_experts) for one in rows)
    return values, paddle.transpose(scale, [0, 2, 1]).contiguous().transpose([0, 2, 1])
