"""What mixed precision needs of Paddle: a scaler's scale, and buffers that casts leave alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from . import dtype_name, paddle
from .layers import KeyAdapter
from .tensors import overwrite


def scale_of(scaler: Any) -> paddle.Tensor | None:
    """The tensor by which a `GradScaler` multiplies a loss now. None if it is off."""
    return scaler._scale if scaler.is_enable() else None


class KeepsFloat32(KeyAdapter):
    """A layer whose buffer `float32_buffer` stays float32, and loads from any float dtype."""

    float32_buffer: str

    def __init__(self) -> None:
        super().__init__()
        _let_astype_spare_buffers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _let_astype_spare_buffers()
        if _is_other_than_float32(kept := self._kept()):  # 0.1.0 let it be cast
            overwrite(kept, _as_float32(kept))

    def _kept(self) -> Any:
        return self._buffers.get(self.float32_buffer)

    def _apply(self, convert: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """Every cast and move but `astype` comes through here."""

        def sparing(tensor: paddle.Tensor, device: Any, dtype: Any, blocking: Any) -> Any:
            return convert(tensor, device, None if tensor is self._kept() else dtype, blocking)

        super()._apply(sparing, *arguments, **options)

    def adapt_keys(self, state: dict[str, Any], prefix: str) -> list[str]:
        key = prefix + self.float32_buffer
        if _is_other_than_float32(state.get(key)):
            state[key] = _as_float32(state[key])
        return []


def _is_other_than_float32(values: Any) -> bool:
    is_array = isinstance(values, (paddle.Tensor, np.ndarray))
    return is_array and dtype_name(values.dtype) != "float32"


def _as_float32(values: Any) -> Any:
    array = np.asarray(values)
    if array.dtype == np.uint16:  # Paddle's stand-in for bfloat16
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32)


@functools.cache
def _let_astype_spare_buffers() -> None:
    """A model's `astype` casts its sublayers' buffers itself, and has no hook for them."""
    original = paddle.nn.Layer.astype

    @functools.wraps(original)
    def astype(self: Any, *arguments: Any, **options: Any) -> Any:
        owners = [one for one in self.sublayers(True) if isinstance(one, KeepsFloat32)]
        hidden = [(one, one._kept()) for one in owners if one._kept() is not None]
        for owner, _ in hidden:
            owner._buffers[owner.float32_buffer] = None
        try:
            return original(self, *arguments, **options)
        finally:
            for owner, buffer in hidden:
                owner._buffers[owner.float32_buffer] = buffer

    paddle.nn.Layer.astype = astype
