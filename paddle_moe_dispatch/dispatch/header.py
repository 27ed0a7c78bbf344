"""What ranks tell each other before rows move: their counts, their terms, or a refusal.

The layout is that of `Header` in csrc/kernels/exchange/exchange.h. Every rank reads the same
table and so raises the same error, which leaves the group in step.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arguments import MAX_EXPERTS
from .._paddle import dtype_name, paddle
from ..ops.route import invalid_id_message

_NUM_DROPPED = 21
_STATUS = slice(22, 32)
_COUNTS = 32
_TOKENS = _COUNTS + MAX_EXPERTS

_ERRORS = (ValueError, TypeError, RuntimeError)
_DTYPES = (
    *("none", "bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
    *("complex64", "complex128"),
)


class Terms(NamedTuple):
    """The header's first words. Dtypes are given by `dtype_code`. The eight after `refusal` are
    those of `_SHARED_TERMS`, which the peer transport's barrier compares by position."""

    refusal: int  # 0, or one more than the error's index in _ERRORS
    num_experts: int
    hidden: int
    top_k: int
    dtype: int
    scale_dtype: int
    scale_width: int
    weights_dtype: int
    placement: int  # a checksum
    padding_alignment: int
    grad_enabled: int
    x_needs_grad: int
    weights_need_grad: int


_SHARED_TERMS = {
    "num_experts": "num_experts",
    "hidden": "the hidden size of x",
    "top_k": "the number of slots in expert_idx",
    "dtype": "the dtype of x",
    "scale_dtype": "the dtype of the scales",
    "scale_width": "the number of scales per token",
    "weights_dtype": "the dtype of weights",
    "placement": "the checksum of placement",
}


def dtype_code(tensor: paddle.Tensor | None) -> int:
    name = "none" if tensor is None else dtype_name(tensor.dtype)
    if name not in _DTYPES:
        raise TypeError(f"tensors of dtype {name} cannot be exchanged")
    return _DTYPES.index(name)


def refusal(error: Exception, num_ranks: int) -> NDArray[np.int32]:
    """A header that holds the error's text in place of the counts."""
    header = np.zeros(_TOKENS + num_ranks, np.int32)
    kinds = (index for index, kind in enumerate(_ERRORS) if isinstance(error, kind))
    header[0] = 1 + next(kinds, _ERRORS.index(RuntimeError))
    text = (str(error).strip() or type(error).__name__).encode(errors="replace")[: 4 * MAX_EXPERTS]
    header[_COUNTS:_TOKENS].view(np.uint8)[: len(text)] = np.frombuffer(text, np.uint8)
    return header


class Headers:
    """Every rank's header, on the host. Making one raises if the exchange cannot go on."""

    def __init__(self, words: NDArray[np.int32], num_ranks: int) -> None:
        self._table = words.reshape(num_ranks, -1)
        self.terms = [Terms(*row) for row in self._table[:, : len(Terms._fields)].tolist()]
        self._raise_refusals()
        self._require_agreement()
        self.slots: NDArray[np.int32] = self._table[
            :, _COUNTS : _COUNTS + self.terms[0].num_experts
        ]
        """`[source rank, expert]`"""
        self.tokens: NDArray[np.int32] = self._table[:, _TOKENS:]
        """`[source rank, destination rank]`"""
        self.dropped: NDArray[np.int32] = self._table[:, _NUM_DROPPED]
        self.x_needs_grad = any(terms.x_needs_grad for terms in self.terms)
        self.weights_need_grad = any(terms.weights_need_grad for terms in self.terms)
        if self.x_needs_grad or self.weights_need_grad:
            self._require_autograd()

    def _raise_refusals(self) -> None:
        statuses = np.ascontiguousarray(self._table[:, _STATUS]).view(np.int64).tolist()
        found: list[tuple[type[Exception], str]] = []
        for rank, terms in enumerate(self.terms):
            if terms.refusal:
                text = self._table[rank, _COUNTS:_TOKENS].tobytes().rstrip(b"\0")
                found.append(
                    (_ERRORS[terms.refusal - 1], f"rank {rank}: {text.decode(errors='replace')}")
                )
            elif problem := invalid_id_message(statuses[rank], terms.top_k, terms.num_experts):
                found.append((ValueError, f"rank {rank}: {problem}"))
        if found:
            raise found[0][0]("\n".join(text for _, text in found))

    def _require_agreement(self) -> None:
        for field, meaning in _SHARED_TERMS.items():
            values = [getattr(terms, field) for terms in self.terms]
            usual = max(dict.fromkeys(values), key=values.count)
            if values.count(usual) == len(values):
                continue
            odd = next(rank for rank, value in enumerate(values) if value != usual)
            shown = [_DTYPES[value] for value in values] if field.endswith("dtype") else values
            first = values.index(usual)
            raise ValueError(
                f"ranks disagree on {meaning}: rank {odd} has {shown[odd]} and rank {first} has"
                f" {shown[first]}"
            )

    def _require_autograd(self) -> None:
        for rank, terms in enumerate(self.terms):
            if not terms.grad_enabled:
                raise ValueError(
                    f"rank {rank} runs under no_grad while another rank needs gradients, whose"
                    " backward pass would wait for it forever"
                )
