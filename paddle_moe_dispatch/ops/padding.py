"""Padding: positions of a batch that hold no token, and may hold anything."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _arguments as check
from .._native import router as native
from .._native.tensors import tensor_beside
from .._paddle import paddle
from .._paddle.tracing import untraced


@untraced
def lengths_of(seq_lens: Any, x: paddle.Tensor) -> paddle.Tensor | None:
    """`seq_lens` as a tensor, if it is a list of lengths for `x [..., S, H]`."""
    if not isinstance(seq_lens, (list, tuple)):
        return check.optional_tensor(seq_lens, "seq_lens")
    longest = x.shape[-2] if x.ndim > 1 and x.shape[-2] >= 0 else None
    lengths = [check.integer(n, f"seq_lens[{b}]", 0, longest) for b, n in enumerate(seq_lens)]
    return tensor_beside(np.array(lengths, np.int64), x)


@untraced
def clear_padding(
    x: paddle.Tensor, seq_lens: Any, mask: paddle.Tensor | None
) -> tuple[paddle.Tensor, paddle.Tensor | None]:
    """`x [..., H]` with zeros on padding, as its gradient has too, and bool `[T]` that is false
    there. With neither `seq_lens` nor `mask`, `x` itself and None."""
    if seq_lens is None and mask is None:
        return x, None
    if seq_lens is not None and mask is not None:
        raise ValueError("seq_lens and mask are both given; expected one at most")
    lengths = lengths_of(seq_lens, check.tensor(x, "x"))
    cleared, is_token = native.clear_padding(x, lengths, check.optional_tensor(mask, "mask"), False)
    return cleared, is_token


@untraced
def blank_padding(values: paddle.Tensor, is_token: paddle.Tensor | None) -> paddle.Tensor:
    """Integers with -1 on padding, or floats with NaN."""
    return values if is_token is None else native.clear_padding(values, None, is_token, True)[0]
