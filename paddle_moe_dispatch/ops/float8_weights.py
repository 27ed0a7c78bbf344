"""The experts' matrices as float8, with a scale for each 128 x 128 values."""

from __future__ import annotations

from typing import Any

from .._native import quantize as native
from .._paddle import is_capturing, paddle
from .._paddle.changes import stamp_of
from .._paddle.tracing import eager_only, untraced
from .quantize import Pair


@untraced
def quantize_weights(weights: paddle.Tensor) -> Pair:
    """From floats `[E, C, O]`: uint8 `[E, O, C]` that holds e4m3, and its float32 scales."""
    # Paddle 2 would save a traced `detach` of a parameter as another parameter.
    codes, scale = native.quantize_weights(
        weights.detach() if paddle.in_dynamic_mode() else weights
    )
    return codes, scale


class QuantizedCopy:
    """Keeps `quantize_weights` of one parameter until that changes.

    The host sees most changes. For the rest, such as a write through a view or by a CUDA graph,
    the device compares a sample of each expert's values in every call.
    """

    def __init__(self) -> None:
        self._tensors: list[paddle.Tensor] = []  # the codes, the scales and the sample
        self._form: Any = None
        self._stamp: Any = None
        self._is_captured = False  # a CUDA graph has the tensors' addresses

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return QuantizedCopy, ()

    @eager_only
    def of(self, parameter: paddle.Tensor, is_training: bool) -> Pair:
        if not paddle.in_dynamic_mode():
            return quantize_weights(parameter)
        stamp, form = stamp_of(parameter), (parameter.shape, str(parameter.place))
        is_known = (stamp, form) == (self._stamp, self._form)
        # A graph runs later, and in training after steps that the host does not report to it.
        if is_capturing() and (is_training or not is_known):
            return quantize_weights(parameter)
        # Other weights get other tensors, since a backward pass may still need the earlier ones.
        if not (is_known or (self._is_captured and form == self._form)):
            self._tensors, self._is_captured = [], False
        self._tensors = native.requantize(parameter, self._tensors, skips_same=is_known)
        self._is_captured |= is_capturing()
        self._stamp, self._form = stamp, form
        return self._tensors[0], self._tensors[1]
