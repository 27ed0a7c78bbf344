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


class KeepsDtypes(KeyAdapter):
    """A layer whose buffers of the names in `kept_buffers` are never cast."""

    kept_buffers: tuple[str, ...] = ()

    def __init__(self) -> None:
        super().__init__()
        _let_astype_spare_buffers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _let_astype_spare_buffers()

    def _kept(self) -> dict[str, paddle.Tensor]:
        held = {name: self._buffers.get(name) for name in self.kept_buffers}
        return {name: one for name, one in held.items() if one is not None}

    def _apply(self, convert: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """Every cast and move but `astype` comes through here."""

        def sparing(tensor: paddle.Tensor, device: Any, dtype: Any, blocking: Any) -> Any:
            is_kept = any(tensor is one for one in self._kept().values())
            return convert(tensor, device, None if is_kept else dtype, blocking)

        super()._apply(sparing, *arguments, **options)


class KeepsFloat32(KeepsDtypes):
    """Its kept buffers are float32, and load from any float dtype."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for kept in filter(_is_other_than_float32, self._kept().values()):  # 0.1.0 let them be cast
            overwrite(kept, _as_float32(kept))

    def adapt_keys(self, state: dict[str, Any], prefix: str) -> list[str]:
        for key in (prefix + name for name in self.kept_buffers):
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
        owners = [one for one in self.sublayers(True) if isinstance(one, KeepsDtypes)]
        hidden = [(one, one._kept()) for one in owners]
        for owner, buffers in hidden:
            owner._buffers.update(dict.fromkeys(buffers))
        try:
            return original(self, *arguments, **options)
        finally:
            for owner, buffers in hidden:
                owner._buffers.update(buffers)

    paddle.nn.Layer.astype = astype
