"""Changes of shape and dtype that ignore `auto_cast`, and work on tensors of no elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._native.autograd import record
from .._native.tensors import place_for, zeros
from .._paddle import paddle, without_amp
from .._paddle.tracing import eager_only, operator_call


def shape_of(tensor: paddle.Tensor) -> list[Any]:
    """Its sizes. While tracing, an unknown one is a tensor."""
    return [paddle.shape(tensor)[i] if size < 0 else size for i, size in enumerate(tensor.shape)]


def cast(tensor: paddle.Tensor, dtype: Any) -> paddle.Tensor:
    """`astype`, but the tensor itself if it has that dtype."""
    if tensor.dtype == dtype:
        return tensor
    if paddle.in_dynamic_mode() and 0 in list(tensor.shape):
        return zeros_after(tensor, tensor.shape, dtype)
    with without_amp():
        return tensor.astype(dtype)


@eager_only
def zeros_after(tensor: paddle.Tensor, shape: Sequence[int], dtype: Any = None) -> paddle.Tensor:
    """Zeros, of any shape, that pass a backward pass on to `tensor`. Either may be empty."""
    before, place = (list(tensor.shape), tensor.dtype), place_for([tensor])
    result = zeros(shape, tensor.dtype if dtype is None else dtype, place)
    if tensor.stop_gradient or not paddle.is_grad_enabled():
        return result
    return record([tensor], [result], lambda *_: [zeros(*before, place)])[0]


@operator_call
def reshape(tensor: paddle.Tensor, shape: list[Any]) -> paddle.Tensor:
    """Paddle 2.6 refuses some shapes with a 0 in them, and loses the gradient of the others."""
    if paddle.in_dynamic_mode() and list(tensor.shape) == shape:
        return tensor
    if paddle.in_dynamic_mode() and 0 in shape:
        return zeros_after(tensor, shape)
    with without_amp():
        return tensor.reshape(shape)


@operator_call
def flatten(tensor: paddle.Tensor, num_axes: int) -> paddle.Tensor:
    """Merge the first axes into one."""
    if paddle.in_dynamic_mode() and 0 in list(tensor.shape[:num_axes]):
        return reshape(tensor, [0, *tensor.shape[num_axes:]])
    with without_amp():
        return tensor.flatten(0, num_axes - 1)


def unflatten(rows: paddle.Tensor, leading: list[Any]) -> paddle.Tensor:
    """`[T, H]` as `[*leading, H]`."""
    return rows if len(leading) == 1 else reshape(rows, [*leading, rows.shape[1]])
