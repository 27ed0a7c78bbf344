"""A dispatch's arguments, from the caller's leading axes to one row for each token."""

from __future__ import annotations

from typing import Any

from .. import _arguments as check
from .._arguments import Rows
from .._paddle import paddle
from ..ops.shapes import flatten, shape_of


def flatten_tokens(x: Rows) -> tuple[paddle.Tensor, paddle.Tensor | None, list[Any]]:
    """Rows, scales and the leading shape, whose unknown sizes are tensors while tracing."""
    rows, scale = check.rows_and_scale(x, "x")
    shape = list(rows.shape)[:-1]
    if len(shape) == 1:
        return rows, scale, shape
    if not shape:
        raise ValueError(f"x has shape {list(rows.shape)}; expected [..., H] with a leading axis")
    return flatten_like(rows, "x", shape), flatten_like(scale, "scale", shape), shape_of(rows)[:-1]


def flatten_like(tensor: Any, name: str, leading: list[Any]) -> paddle.Tensor | None:
    if tensor is None:
        return None
    check.tensor(tensor, name)
    if len(leading) == 1:
        return tensor
    if paddle.in_dynamic_mode() and list(tensor.shape[: len(leading)]) != leading:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; expected it to begin with {leading}, as x does"
        )
    return flatten(tensor, len(leading))
