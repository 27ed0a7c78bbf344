"""Checks of the options that layers and routers share."""

from __future__ import annotations

import math
import numbers
from typing import Any


def number(value: Any, name: str, *, allow_zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected a number")
    if not math.isfinite(value) or value < 0 or (value == 0 and not allow_zero):
        bound = "at least 0" if allow_zero else "above 0"
        raise ValueError(f"{name} is {value}; expected a finite number {bound}")
    return float(value)


def even_share(factor: float, num_tokens: int, top_k: int, num_experts: int) -> int:
    """`factor` times the slots that an expert gets under even routing, rounded up."""
    return math.ceil(round(factor * num_tokens * top_k / num_experts, 6))
