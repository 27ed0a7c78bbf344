"""Checks of what only Python can see. The operators check shapes, dtypes and places."""

from __future__ import annotations

import difflib
import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, Union

from ._native.functions import UNSET
from ._paddle import TENSOR_TYPES, dtype_name, paddle

MAX_EXPERTS = 4096
MAX_ROWS = 2**31 - 1
FLOATS = ("float16", "bfloat16", "float32", "float64")
_MAX_ATTRIBUTE = 2**63 - 1
_DIFFERENTIABLE_NAMES = {*FLOATS, "complex64", "complex128"}

Rows = Union[paddle.Tensor, "tuple[paddle.Tensor, paddle.Tensor]"]
"""Rows, or float8 rows and their scales."""
SameRows = TypeVar("SameRows", bound=Rows)


def tensor(value: Any, name: str) -> paddle.Tensor:
    if not isinstance(value, TENSOR_TYPES):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected a paddle.Tensor")
    return value


def optional_tensor(value: Any, name: str) -> paddle.Tensor | None:
    return None if value is None else tensor(value, name)


def per_slot(value: Any, name: str) -> paddle.Tensor:
    """Ids or logits. Paddle would copy a strided one before an operator could refuse its size."""
    slots = tensor(value, name)
    if paddle.in_dynamic_mode() and not slots.is_contiguous() and slots.size > MAX_ROWS:
        raise ValueError(f"{name} has shape {list(slots.shape)}; expected fewer than 2^31 elements")
    return slots


def slot_count(tokens: paddle.Tensor, name: str, top_k: int) -> None:
    """For `[..., width]`, ahead of work that would take long before an operator could refuse."""
    if paddle.in_dynamic_mode() and (count := math.prod(tokens.shape[:-1])) * top_k > MAX_ROWS:
        raise ValueError(f"{name} gives {count} x {top_k} slots; expected fewer than 2^31")


def integer(value: Any, name: str, low: int, high: int | None = None) -> int:
    if type(value) is not int:
        if isinstance(value, (bool, *TENSOR_TYPES)) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} is of type {type(value).__name__}; expected an int")
        value = operator.index(value)
    if value < low or (high is not None and value > high):
        expected = f"at least {low}" if high is None else f"{low} to {high}"
        raise ValueError(f"{name} is {value}; expected {expected}")
    return value if value < _MAX_ATTRIBUTE else _MAX_ATTRIBUTE


def optional_integer(value: Any, name: str, low: int, high: int | None = None) -> int:
    return UNSET if value is None else integer(value, name, low, high)


def one_of(value: Any, name: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected {' or '.join(map(repr, choices))}")
    return str(value)


def flag(value: Any, name: str) -> bool:
    """A text such as "False" would count as true."""
    if type(value) is not bool and isinstance(value, (str, bytes, list, tuple, dict, set)):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def number(value: Any, name: str, *, allow_zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected a number")
    if not math.isfinite(value) or value < 0 or (value == 0 and not allow_zero):
        bound = "at least 0" if allow_zero else "above 0"
        raise ValueError(f"{name} is {value}; expected a finite number {bound}")
    return float(value)


def known_options(
    given: Iterable[str], known: Sequence[str], owner: str, aliases: dict[str, str] | None = None
) -> None:
    """`aliases` maps other libraries' names for an option to ours."""
    for name in given:
        if name not in known:
            near = difflib.get_close_matches((aliases or {}).get(name, name), known, 1)
            hint = f"; did you mean {near[0]}?" if near else ""
            raise TypeError(f"{owner} has no option {name}{hint}")


def expert_count(value: Any) -> int:
    return integer(value, "num_experts", 1, MAX_EXPERTS)


def rows_and_scale(value: Any, name: str) -> tuple[paddle.Tensor, paddle.Tensor | None]:
    """Split `Rows`, and refuse a gradient that would be rounded to float8."""
    scale = None
    if isinstance(value, (tuple, list)):
        if len(value) != 2:
            raise TypeError(f"{name} has {len(value)} items; expected a tensor or (rows, scale)")
        value, scale = value[0], tensor(value[1], "scale")
    rows = tensor(value, name)
    if scale is not None and not scale.stop_gradient:
        raise ValueError("scale has stop_gradient=False, but scales carry no gradient")
    if not rows.stop_gradient and not can_have_gradient(rows):
        raise ValueError(
            f"{name} has stop_gradient=False, but {dtype_name(rows.dtype)} rows carry no gradient"
        )
    return rows, scale


def paired(rows: paddle.Tensor, scales: paddle.Tensor, given: paddle.Tensor | None) -> Rows:
    """An operator's rows, with its scales if it was `given` any. If not, those are a stand-in."""
    return rows if given is None else (rows, scales)


def can_have_gradient(rows: paddle.Tensor) -> bool:
    return dtype_name(rows.dtype) in _DIFFERENTIABLE_NAMES
