"""Calls the operators, eagerly or into a static program."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from .. import _paddle
from .._paddle import paddle
from .._paddle.tensors import plain
from .library import LIBRARY, direct

# The value of an integer attribute that was not given.
UNSET = -1
_INTEGERS = (paddle.int32, paddle.int64)


@_paddle.operator_call
def call(name: str, *arguments: Any) -> list[paddle.Tensor]:
    """Run an operator on its inputs, None for an absent one, followed by its attributes."""
    if not paddle.in_dynamic_mode():
        return _paddle.append_operator(name, arguments)
    grad_enabled = paddle.is_grad_enabled()
    results: list[paddle.Tensor] | None = direct.try_run(name, grad_enabled, arguments)
    if results is None:  # see csrc/bindings/direct.cc
        results = _paddle.run_eagerly(name, *map(_without_false_gradient, arguments))
        # Paddle records a custom operator for autograd even under no_grad.
        if not grad_enabled:
            return [result.detach() for result in results]
    return results


def _without_false_gradient(value: Any) -> Any:
    """`paddle.topk` marks its ids as needing a gradient. Autograd would wait for one from this
    operator, and so never run the backward pass of the `topk` or of the router before it."""
    is_marked = isinstance(value, paddle.Tensor) and not value.stop_gradient
    return value.detach() if is_marked and value.dtype in _INTEGERS else value


def run_procedure(name: str, *arguments: Any) -> list[paddle.Tensor]:
    """Run one of the library's functions that have state. Autograd sees nothing of it."""
    contiguous = tuple(
        plain(one) if isinstance(one, paddle.Tensor) and not one.is_contiguous() else one
        for one in arguments
    )
    return list(direct.run_procedure(name, contiguous))


@_paddle.untraced
def constant(tensor: paddle.Tensor) -> paddle.Tensor:
    """Mark a result as having no gradient. Paddle marks all of an operator's results alike."""
    tensor.stop_gradient = True
    return tensor


def force_plain_kernels(forced: bool) -> None:
    """Make Hopper and later GPUs run the code that older ones do."""
    if paddle.is_compiled_with_cuda():
        ctypes.CDLL(str(LIBRARY)).pmd_force_plain_kernels(int(forced))


if os.environ.get("PADDLE_MOE_DISPATCH_PLAIN") == "1":
    force_plain_kernels(True)
