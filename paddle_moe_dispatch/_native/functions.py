"""The library's functions by name, for the typed wrappers beside this module."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

from .._paddle import paddle
from .._paddle.tracing import append_operator, operator_call
from .library import LIBRARY, direct

# The value of an integer attribute that was not given.
UNSET = -1

FUNCTIONS: dict[str, Callable[..., list[paddle.Tensor]]] = direct.functions()
"""Each takes its inputs, None for an absent one, and then its attributes. They run eagerly."""


@operator_call
def call(name: str, *arguments: Any) -> list[paddle.Tensor]:
    """Run an operator, or add it to the static program that is being built."""
    if paddle.in_dynamic_mode():
        return FUNCTIONS[name](*arguments)
    return append_operator(name, arguments)


# The SMs that persistent kernels leave to a transfer that runs beside them.
_SPARE_SMS = int(os.environ.get("PADDLE_MOE_DISPATCH_SPARE_SMS", "16"))


@functools.cache
def _settings() -> ctypes.CDLL:
    return ctypes.CDLL(str(LIBRARY))


def leave_room_for_transfers(leaves: bool) -> None:
    _settings().pmd_set_spare_sms(_SPARE_SMS * leaves)


def force_plain_kernels(forced: bool) -> None:
    """Make Hopper and later GPUs run the code that older ones do."""
    if paddle.is_compiled_with_cuda():
        _settings().pmd_force_plain_kernels(int(forced))


if os.environ.get("PADDLE_MOE_DISPATCH_PLAIN") == "1":
    force_plain_kernels(True)
