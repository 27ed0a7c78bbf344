"""Copies between the host and a run of a tensor's elements, which leave its memory where it is."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import core, paddle
from .layers import initialize
from .tensors import overwrite


def read_run(tensor: paddle.Tensor, start: int, count: int) -> NDArray[Any]:
    """`numpy` alone would copy all the memory that a tensor shares, as with sharding's buffers."""
    if not count:
        return np.empty(0, np.uint8)
    _wait_for_device(tensor)
    if tensor.is_contiguous():
        tensor = _run(tensor, start, count)._copy_to(paddle.CPUPlace(), True)
        start = 0
    values: NDArray[Any] = tensor.numpy().reshape(-1)[start : start + count]
    return values


def write_run(tensor: paddle.Tensor, start: int, values: NDArray[Any]) -> None:
    if not values.size:
        return
    is_whole = values.size == math.prod(tensor.shape)
    if is_whole and not (tensor._is_initialized() and tensor.is_contiguous()):
        overwrite(tensor, values.reshape(tensor.shape))
        return
    initialize(tensor)
    _wait_for_device(tensor)
    run = _run(tensor, start, values.size)
    run.get_tensor().set(values.reshape(run.shape), _place_of(tensor))
    if not run._is_shared_buffer_with(tensor):
        raise RuntimeError(f"{tensor.name} is on {tensor.place}, where it cannot be set in place")


def _run(tensor: paddle.Tensor, start: int, count: int) -> paddle.Tensor:
    """A view. It has a dtype of its own, so bytes can be set in a tensor of float8."""
    if not tensor.shape:
        return tensor
    flat = tensor.get_tensor()._slice(0, tensor.shape[0])
    flat._set_dims([math.prod(tensor.shape)])
    # With no place, as in `Tensor._slice`, Adam's scalars would be copied from the CPU to the GPU.
    return core.eager.Tensor(flat._slice(start, start + count), tensor.place)


def _place_of(tensor: paddle.Tensor) -> Any:
    if tensor.place.is_gpu_place():
        return paddle.CUDAPlace(tensor.place.gpu_device_id())
    return paddle.CUDAPinnedPlace() if tensor.place.is_cuda_pinned_place() else paddle.CPUPlace()


def _wait_for_device(tensor: paddle.Tensor) -> None:
    if tensor.place.is_gpu_place():
        paddle.device.synchronize(_place_of(tensor))
