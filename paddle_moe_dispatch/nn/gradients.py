"""Gradients that do not come from the loss. They add no arithmetic, so a NaN does not spread."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from .._native.autograd import record
from .._native.ops import MaybeTensor
from .._paddle import paddle
from .._paddle.tensors import filled
from .._paddle.tracing import eager_only
from ..ops.balancing import scaled


@eager_only
def attach(
    carrier: paddle.Tensor,
    tensors: Iterable[paddle.Tensor],
    gradient: float,
    find_scale: Callable[[], MaybeTensor] | None = None,
) -> paddle.Tensor:
    """`carrier`'s values. A backward pass that reaches them also gives each element of `tensors`
    this `gradient`, times the one value of the tensor that `find_scale` gives then, if any."""
    inputs = [carrier, *(one for one in tensors if not one.stop_gradient)]
    if len(inputs) == 1 or not paddle.is_grad_enabled():
        return carrier
    own, *others = [(one.shape, one.dtype, one.place) for one in inputs]

    def backward(grads: Sequence[MaybeTensor], _: object) -> list[MaybeTensor]:
        passed = filled(0.0, *own) if grads[0] is None else grads[0]
        if (scale := find_scale() if find_scale else None) is not None:
            return [passed, *(scaled(gradient, scale, *like) for like in others)]
        return [passed, *(filled(gradient, *like) for like in others)]

    return record(inputs, [carrier], backward)[0]
