"""Whether a parameter may have changed. Paddle's `inplace_version` alone does not tell: optimizers,
`set_value` and `copy_` leave it as it is."""

from __future__ import annotations

import functools
from typing import Any

from . import framework, paddle
from .fleet import run_before

_changes = 0


def note_change(*_: Any, **__: Any) -> None:
    """For code that writes to parameters in some other way."""
    global _changes
    _changes += 1


def stamp_of(parameter: paddle.Tensor) -> tuple[int, ...]:
    """It differs from an earlier one if this parameter, or any other, was written in between."""
    _watch()
    return _changes, parameter.inplace_version, parameter.data_ptr()


@functools.cache
def _watch() -> None:
    run_before(paddle.optimizer.Optimizer, "_create_optimization_pass", note_change)
    for name in ("set_value", "copy_"):
        run_before(framework.EagerParamBase, name, note_change)
