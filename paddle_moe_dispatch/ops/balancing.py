"""What training derives from a router's choices, with no read by the host. None of it is traced.

A tally is int64 `[B + 1, E + 1]`. Row b holds sequence b's slots for each expert, and then its real
tokens. The last row begins with the sequences that have a token, and ends with all real tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native import router as native
from .._native.tensors import empty, place_for, read
from .._paddle import paddle
from .._paddle.tracing import eager_only
from .router import SCORES


@eager_only
def count_slots(
    expert_idx: paddle.Tensor,
    is_token: paddle.Tensor | None,
    num_experts: int,
    num_sequences: int = 1,
) -> paddle.Tensor:
    """A new tally, of sequences that are equal runs of the tokens."""
    tally = empty([num_sequences + 1, num_experts + 1], paddle.int64, place_for([expert_idx]))
    native.count_slots(expert_idx, is_token, tally, True)
    return tally


def add_slots(tally: paddle.Tensor, expert_idx: paddle.Tensor) -> None:
    native.count_slots(expert_idx, None, tally, False)


def read_slots(tally: paddle.Tensor) -> NDArray[np.int64]:
    """Each expert's slots, from a tally of one sequence."""
    return read(tally)[0, :-1]


@eager_only
def read_num_tokens(tally: paddle.Tensor) -> int:
    return int(read(tally)[-1, -1])


@eager_only
def router_losses(
    logits: paddle.Tensor,
    is_token: paddle.Tensor | None,
    tally: paddle.Tensor,
    top_k: int,
    score: str,
    num_ranks: int = 1,
) -> list[paddle.Tensor]:
    """The balancing loss, which a `top_k` of 0 leaves out, and the z-loss, of logits `[T, E]`.

    If `tally` is the sum of `num_ranks` ranks', the mean of their results is that of all tokens.
    """
    return native.router_losses(logits, is_token, tally, top_k, SCORES.index(score), num_ranks)


@eager_only
def limit_slots(
    expert_idx: paddle.Tensor, weights: paddle.Tensor, tally: paddle.Tensor, factor: float
) -> paddle.Tensor:
    """The ids, with -1 past a capacity of `factor` times an even share of the real tokens' slots.
    An expert keeps its highest weights."""
    return native.limit_slots(expert_idx, weights, tally, factor)


def scaled(
    factor: float, scale: paddle.Tensor, shape: Sequence[int], dtype: Any, place: Any
) -> paddle.Tensor:
    """A tensor filled with `factor` times the one value of `scale`."""
    values = empty(shape, dtype, place)
    native.fill_scaled(values, scale, factor)
    return values
