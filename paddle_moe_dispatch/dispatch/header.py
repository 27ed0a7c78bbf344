"""What ranks tell each other before rows move: their counts, and the terms of the call.

A header is a record of comm/agreement.py, laid out as `Header` in csrc/kernels/exchange/exchange.h.
Unless something is wrong, reading them takes the same few NumPy calls for any number of ranks.
"""

from __future__ import annotations

import zlib
from typing import NamedTuple

import numpy as np

from .._arguments import MAX_ROWS
from .._paddle import dtype_name, paddle
from ..comm import agreement
from ..comm.agreement import Words
from ..ops.route import invalid_id_message
from .placement import Placement

_NUM_DROPPED = 21
_STATUS = slice(22, 32)
_NUM_INVALID = 26
_DTYPES = (
    *("none", "bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
    *("complex64", "complex128"),
)
_FLOAT8 = ("quantize=True", "float8_dispatch=True")  # as the codes -1 and -2


class Terms(NamedTuple):
    """A header's first words. The peer transport's barrier compares the ten from `call` on."""

    refusal: int = 0
    call: int = 0  # by `agreement.label`, as is the name
    name: int = 0
    num_experts: int = 0
    hidden: int = 0
    top_k: int = 0
    dtype: int = 0  # by `dtype_code`, as are the other dtypes
    scale_dtype: int = 0  # or one of `_FLOAT8`
    scale_width: int = 0
    weights_dtype: int = 0
    placement: int = 0  # a checksum, as is the route
    route: int = 0
    ranks_per_node: int = 0
    num_parts: int = 0
    always_check: int = 0
    padding_alignment: int = 0
    grad_enabled: int = 0
    x_needs_grad: int = 0
    weights_need_grad: int = 0
    serial: int = 0  # counts a rank's dispatches


_AT = Terms(*range(len(Terms._fields)))  # each term's position
_SHARED = slice(_AT.name, _AT.always_check + 1)
_MEANINGS = {
    "name": "the layer or Dispatcher that is called",
    "num_experts": "num_experts",
    "hidden": "the hidden size of {rows}",
    "top_k": "the number of slots in expert_idx",
    "dtype": "the dtype of {rows}",
    "scale_dtype": "the dtype of the scales",
    "scale_width": "the number of scales per token",
    "weights_dtype": "the dtype of weights",
    "placement": "the checksum of placement",
    "route": "the checksum of the handle's route",
    "ranks_per_node": "ranks_per_node",
    "num_parts": "overlap_chunks",
    "always_check": "always_check",
}

DISPATCH, SEND, COMBINE = map(agreement.label, ("dispatch", "dispatch(handle=)", "combine"))


def dtype_code(dtype: object) -> int:
    name = "none" if dtype is None else dtype_name(dtype)
    if name not in _DTYPES:
        raise TypeError(f"tensors of dtype {name} cannot be exchanged")
    return _DTYPES.index(name)


def width(tensor: paddle.Tensor | None) -> int:
    return min(tensor.shape[1], MAX_ROWS) if tensor is not None and tensor.ndim == 2 else 1


def row_terms(
    call: int, name: str, x: paddle.Tensor, scale: paddle.Tensor | None, float8: int = 0
) -> Terms:
    """The terms of a call that sends these rows. `float8` counts from 1 in `_FLOAT8`."""
    return Terms(
        call=call,
        name=agreement.label(name),
        hidden=width(x),
        dtype=dtype_code(x.dtype),
        scale_dtype=-float8 or dtype_code(None if scale is None else scale.dtype),
        scale_width=width(scale),
    )


def require_agreement(table: Words) -> None:
    """Raise unless the ranks' headers, a row each, have the same shared terms."""
    if (table[:, _SHARED] == table[0, _SHARED]).all():
        return
    rows = "y" if table[0, _AT.call] == COMBINE else "x"
    for field, meaning in _MEANINGS.items():
        values = table[:, getattr(_AT, field)].tolist()
        if field.endswith("dtype"):
            values = [_DTYPES[code] if code >= 0 else _FLOAT8[~code] for code in values]
        elif field == "name":
            values = [repr(agreement.text_of(word)) for word in values]
        agreement.require_same(meaning.format(rows=rows), values)


class Headers:
    """Every rank's header of a dispatch, on the host. Making one raises if it cannot go on.

    Attributes:
        slots: `[source rank, expert]`.
        tokens: `[source rank, destination rank]`.
        dropped: by source rank.
        rows: each rank's N.
        route: a checksum that tells this dispatch from others, even of equal counts.
        x_needs_grad, weights_need_grad: on any rank.
    """

    def __init__(self, words: Words, placement: Placement) -> None:
        table = words.reshape(placement.num_ranks, -1)
        agreement.raise_unless_in_step(table)
        if table[:, _NUM_INVALID].any():
            raise ValueError(_invalid_ids(table))
        require_agreement(table)
        self.slots = table[:, agreement.BODY][:, : placement.num_experts]
        self.tokens = table[:, agreement.BODY.stop :]
        self.dropped = table[:, _NUM_DROPPED]
        self.route = zlib.crc32(table[:, _AT.serial].tobytes()) >> 1
        needs = table[:, _AT.x_needs_grad : _AT.weights_need_grad + 1].any(axis=0)
        self.x_needs_grad, self.weights_need_grad = map(bool, np.ravel(needs))
        if needs.any() and not table[:, _AT.grad_enabled].all():
            raise ValueError(
                f"rank {table[:, _AT.grad_enabled].argmin()} runs under no_grad while another rank"
                " needs gradients, whose backward pass would wait for it forever"
            )

        # All ranks check every rank's size, so that all raise if one is too large.
        alignments = table[:, _AT.padding_alignment][placement.ranks]
        padded = (
            -(-placement.share(self.slots).sum(axis=0, dtype=np.int64) // alignments) * alignments
        )
        self.rows = np.bincount(placement.ranks, padded, placement.num_ranks).astype(np.int64)
        slots = self.tokens.sum(axis=0, dtype=np.int64) * table[0, _AT.top_k]
        for counts, what in ((self.rows, "rows"), (slots, "slots")):
            if counts.max() > MAX_ROWS:
                raise ValueError(
                    f"rank {counts.argmax()} would receive {counts.max()} {what};"
                    " expected fewer than 2^31"
                )


def _invalid_ids(table: Words) -> str:
    statuses = np.ascontiguousarray(table[:, _STATUS]).view(np.int64).tolist()
    problems = (
        invalid_id_message(status, header[_AT.top_k], header[_AT.num_experts])
        for status, header in zip(statuses, table)
    )
    return agreement.by_rank({rank: text for rank, text in enumerate(problems) if text})
