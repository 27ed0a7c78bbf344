"""What Paddle's tensors can do only by private names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from . import current_place, paddle, without_amp


def allocate(shape: Sequence[int], dtype: Any, place: Any) -> paddle.Tensor:
    """`paddle.empty`, on any place."""
    return paddle._C_ops.empty(shape, dtype, place)


def from_numpy(values: NDArray[Any]) -> paddle.Tensor:
    """A copy on the CPU. `paddle.to_tensor` leaks a list on each call."""
    tensor = allocate([1], paddle.uint8, paddle.CPUPlace())
    overwrite(tensor, values)  # which sets the shape and the dtype too
    return tensor


def filled(value: float, shape: Sequence[int], dtype: Any, place: Any) -> paddle.Tensor:
    """`paddle.full`, on any place."""
    return paddle._C_ops.full(shape, value, dtype, place)


def cut_to_nothing(tensor: paddle.Tensor, shape: Sequence[int]) -> None:
    """Give a new tensor a shape with a 0 in it, and let it keep its memory."""
    tensor.get_tensor()._set_dims(list(shape))


def is_on(tensor: paddle.Tensor, place: Any) -> bool:
    return bool(tensor.place._equals(place))


def row_view(tensor: paddle.Tensor, begin: int, end: int) -> paddle.Tensor:
    """At least one row of a contiguous tensor, on the same memory."""
    with without_amp():
        view = tensor[begin:end]
    # Indexing copies where FLAGS_use_stride_kernel is off. `_slice` leaks a little in Paddle 3.3.
    return view if view._is_shared_buffer_with(tensor) else tensor._slice(begin, end)


def overwrite(tensor: paddle.Tensor, values: Any) -> None:
    """`set_value`, which would move to the GPU the state that Adam keeps on the CPU."""
    tensor.get_tensor().set(
        values, paddle.CPUPlace() if tensor.place.is_cpu_place() else current_place()
    )


def has_values(tensor: paddle.Tensor) -> bool:
    """A parameter that was made under `paddle.LazyGuard` has none at first."""
    return bool(tensor._is_initialized())


def deferred_initializer(parameter: paddle.Tensor) -> Any:
    """What `parameter.initialize()` would call, or None if it has no need to."""
    return getattr(parameter, "_init_func", None)


def sum_of_squares(tensor: paddle.Tensor) -> paddle.Tensor:
    """`[1]`, by one kernel that makes no copy."""
    return paddle._C_ops.squared_l2_norm(tensor)
