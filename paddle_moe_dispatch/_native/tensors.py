"""Allocation and copies that keep every bit and follow the current stream.

Paddle's own fall short in three ways. `auto_cast` may cast the input of a copy. Copies to and from
the host ignore the current stream, and so does Paddle 2's allocator. And several calls fail on a
tensor of no elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._paddle import STREAMS_SHARE_A_POOL, current_place, dtype_name, paddle, without_amp
from .._paddle.tensors import allocate, cut_to_nothing, from_numpy, row_view
from .functions import FUNCTIONS


def empty(shape: Sequence[int], dtype: Any, place: Any) -> paddle.Tensor:
    """Uninitialised memory on `place`. Autograd drops a tensor that has none, even of no rows."""
    tensor = allocate([size or 1 for size in shape], dtype, place)
    if STREAMS_SHARE_A_POOL and paddle.in_dynamic_mode():
        FUNCTIONS["use_streams_pool"](tensor)
    if not all(shape):
        cut_to_nothing(tensor, shape)
    return tensor


def zeros(shape: Sequence[int], dtype: Any, place: Any) -> paddle.Tensor:
    """Zeros by a copy, which needs none of Paddle's kernels."""
    if 0 in shape:
        return empty(shape, dtype, place)
    name = dtype_name(dtype).replace("bfloat16", "uint16")  # which Paddle reads as bfloat16
    return upload(np.zeros(list(shape), name), place)


def upload(values: NDArray[Any], place: Any) -> paddle.Tensor:
    """A NumPy array as a tensor that any stream may read."""
    return _copy_to(from_numpy(values), place)


def _copy_to(on_host: paddle.Tensor, place: Any) -> paddle.Tensor:
    tensor = empty(on_host.shape, on_host.dtype, place)
    if 0 not in on_host.shape:
        tensor.copy_(on_host, False)
        _wait_for_stream(tensor)
    return tensor


def tensor_beside(values: NDArray[Any], other: paddle.Tensor) -> paddle.Tensor:
    """A NumPy array as a tensor on the place of `other`, or as a constant of a static program."""
    return upload(values, place_for([other])) if paddle.in_dynamic_mode() else paddle.assign(values)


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


def split_rows(whole: paddle.Tensor, sizes: Sequence[int]) -> list[paddle.Tensor]:
    """Runs of a contiguous tensor's rows, on the same memory. A run may have no rows."""
    return [
        row_view(whole, end - size, end)
        if size
        else empty([0, *whole.shape[1:]], whole.dtype, whole.place)
        for size, end in zip(sizes, accumulate(sizes))
    ]


def join_rows(parts: Sequence[paddle.Tensor]) -> paddle.Tensor:
    """`paddle.concat` of parts of which at least one has rows."""
    with without_amp():
        return paddle.concat([one for one in parts if one.shape[0]])


def place_for(tensors: Sequence[paddle.Tensor | None]) -> Any:
    """Where a call on these runs. Pinned memory, which `DataLoader` gives, has no say in that."""
    for tensor in tensors:
        if tensor is not None and 0 not in tensor.shape and not _is_pinned(tensor):
            return tensor.place
    known = (one.place for one in tensors if one is not None and not _is_pinned(one))
    return next(known, current_place())


def _is_pinned(tensor: paddle.Tensor) -> bool:
    return bool(tensor.place.is_cuda_pinned_place())


def readable(tensor: paddle.Tensor, place: Any) -> paddle.Tensor:
    """As a kernel reads it: detached, contiguous, and on `place` if it was in pinned memory."""
    if not _is_pinned(tensor):
        return plain(tensor)
    if tensor.is_contiguous():
        return _copy_to(tensor.detach(), place)
    return upload(np.ascontiguousarray(tensor.numpy()), place)


def all_readable(tensors: Sequence[paddle.Tensor | None]) -> list[paddle.Tensor | None]:
    place = place_for(tensors)
    return [None if one is None else readable(one, place) for one in tensors]


def dense(values: Sequence[Any]) -> list[Any]:
    """Its tensors as a kernel reads them without a copy, but with their history."""
    place = place_for([one for one in values if isinstance(one, paddle.Tensor)])

    def one_dense(value: Any) -> Any:
        if not isinstance(value, paddle.Tensor) or not value.is_dense() or 0 in value.shape:
            return value
        if value.stop_gradient:
            return readable(value, place)
        with without_amp():
            return value if value.is_contiguous() else value.clone().contiguous()

    return list(map(one_dense, values))
