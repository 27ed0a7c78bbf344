"""Allocation, views and copies that keep every bit and follow the current stream.

Paddle's own fall short in three ways. `auto_cast` may cast the input of a view. Copies to and from
the host ignore the current stream, and so does Paddle 2's allocator. And several calls fail on a
tensor of no elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native.library import direct
from . import STREAMS_SHARE_A_POOL, dtype_name, operator_call, paddle, without_amp


def empty(shape: Sequence[int], dtype: Any, place: Any) -> paddle.Tensor:
    """Uninitialised memory on `place`. Autograd drops a tensor that has none, even of no rows."""
    tensor: paddle.Tensor = paddle._C_ops.empty([size or 1 for size in shape], dtype, place)
    if STREAMS_SHARE_A_POOL and paddle.in_dynamic_mode():
        direct.run_procedure("use_streams_pool", (tensor,))
    if all(shape):
        return tensor
    with without_amp():
        return tensor[tuple(slice(size) for size in shape)]


def zeros(shape: Sequence[int], dtype: Any, place: Any) -> paddle.Tensor:
    """Zeros by a copy, which needs none of Paddle's kernels."""
    if 0 in shape:
        return empty(shape, dtype, place)
    name = dtype_name(dtype).replace("bfloat16", "uint16")  # which Paddle reads as bfloat16
    return upload(np.zeros(list(shape), name), place)


def upload(values: NDArray[Any], place: Any) -> paddle.Tensor:
    """A NumPy array as a tensor that any stream may read."""
    on_host = paddle.to_tensor(values, place=paddle.CPUPlace())
    tensor = empty(values.shape, on_host.dtype, place)
    if values.size:
        tensor.copy_(on_host, False)
        _wait_for_stream(tensor)
    return tensor


def tensor_beside(values: NDArray[Any], other: paddle.Tensor) -> paddle.Tensor:
    """A NumPy array as a tensor on the place of `other`, or as a constant of a static program."""
    return upload(values, other.place) if paddle.in_dynamic_mode() else paddle.assign(values)


def read(tensor: paddle.Tensor) -> NDArray[Any]:
    """The values, once the current stream has written them."""
    _wait_for_stream(tensor)
    values: NDArray[Any] = tensor.numpy()
    return values


def _wait_for_stream(tensor: paddle.Tensor) -> None:
    if tensor.place.is_gpu_place():
        paddle.device.current_stream(paddle.CUDAPlace(tensor.place.gpu_device_id())).synchronize()


def plain(tensor: paddle.Tensor) -> paddle.Tensor:
    """Detached and contiguous. `contiguous` alone would cut the caller's view from its base."""
    if tensor.is_contiguous():
        return tensor.detach()
    with without_amp():
        return tensor.detach().clone().contiguous()


def row_view(tensor: paddle.Tensor, begin: int, end: int) -> paddle.Tensor:
    """At least one row of a contiguous tensor, on the same memory."""
    with without_amp():
        view = tensor[begin:end]
    # Indexing copies where FLAGS_use_stride_kernel is off. `_slice` leaks a little in Paddle 3.3.
    return view if view._is_shared_buffer_with(tensor) else tensor._slice(begin, end)


class _ReshapeNothing(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, tensor: paddle.Tensor, shape: list[int]) -> paddle.Tensor:
        ctx.set_materialize_grads(False)
        ctx.like = (list(tensor.shape), tensor.dtype, tensor.place)
        return empty(shape, tensor.dtype, tensor.place)

    @staticmethod
    def backward(ctx: Any, _: paddle.Tensor | None) -> paddle.Tensor:
        return empty(*ctx.like)


@operator_call
def reshape(tensor: paddle.Tensor, shape: list[Any]) -> paddle.Tensor:
    """Paddle 2.6 refuses some shapes with a 0 in them, and loses the gradient of the others."""
    if paddle.in_dynamic_mode() and list(tensor.shape) == shape:
        return tensor
    if paddle.in_dynamic_mode() and 0 in shape:
        return _ReshapeNothing.apply(tensor, shape)
    with without_amp():
        return tensor.reshape(shape)


@operator_call
def flatten(tensor: paddle.Tensor, num_axes: int) -> paddle.Tensor:
    """Merge the first axes into one."""
    if paddle.in_dynamic_mode() and 0 in list(tensor.shape[:num_axes]):
        return reshape(tensor, [0, *tensor.shape[num_axes:]])
    with without_amp():
        return tensor.flatten(0, num_axes - 1)
