"""Gradients that do not come from the loss."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .._paddle import paddle
from .._paddle.tensors import zeros
from ..dispatch.autograd import record


def attach(carrier: paddle.Tensor, scalar: paddle.Tensor, gradient: float) -> paddle.Tensor:
    """`carrier`'s values. A backward pass that reaches them gives `scalar` this `gradient`.

    It uses a hook, since Paddle crashes on a second pass through a `PyLayer`.
    """
    if scalar.stop_gradient or not paddle.is_grad_enabled():
        return carrier
    tap = scalar.reshape([1]).clone()
    tap.register_hook(lambda grad: paddle.full_like(grad, gradient))
    return carrier + (tap - tap.detach()).astype(carrier.dtype)


def attach_zeros(carrier: paddle.Tensor, tensors: Iterable[paddle.Tensor]) -> paddle.Tensor:
    """`carrier`'s values. A backward pass that reaches them gives `tensors` zero gradients."""
    if not paddle.is_grad_enabled():
        return carrier
    firsts = [one.flatten()[:1].astype("float32") for one in tensors if not one.stop_gradient]
    return attach(carrier, paddle.concat(firsts).sum(), 0.0) if firsts else carrier


def zeros_after(tensor: paddle.Tensor, shape: Sequence[int]) -> paddle.Tensor:
    """Zeros, of any shape, that pass a backward pass on to `tensor`. Either may be empty."""
    before, dtype, place = list(tensor.shape), tensor.dtype, tensor.place
    result = zeros(shape, dtype, place)
    if tensor.stop_gradient or not paddle.is_grad_enabled():
        return result
    return record([tensor], [result], lambda _: [zeros(before, dtype, place)])[0][0]
