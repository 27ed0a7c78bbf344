"""Which rank owns which expert."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arguments import MAX_EXPERTS, expert_count, integer
from .._native.tensors import upload
from .._paddle import paddle


class Placement:
    """`owners[e]` is the rank of expert e. A rank's experts are in ascending id."""

    def __init__(self, num_experts: int, num_ranks: int, owners: Sequence[int] | None) -> None:
        self.num_experts, self.num_ranks = expert_count(num_experts), num_ranks
        self._is_even = owners is None
        if owners is None:
            if self.num_experts % num_ranks:
                raise ValueError(
                    f"num_experts is {num_experts}; expected a multiple of the number of ranks,"
                    f" {num_ranks}"
                )
            ranks = np.arange(self.num_experts) // (self.num_experts // num_ranks)
        elif len(owners) != self.num_experts:
            raise ValueError(
                f"placement has {len(owners)} ranks; expected one per expert, {num_experts}"
            )
        else:
            last = num_ranks - 1
            ranks = np.array([integer(r, f"placement[{e}]", 0, last) for e, r in enumerate(owners)])
        self.owners: NDArray[np.int64] = ranks.astype(np.int64)
        self.checksum = zlib.crc32(self.owners.tobytes()) >> 1
        self._homes: dict[str, paddle.Tensor] = {}

    def experts_of(self, rank: int) -> NDArray[np.intp]:
        return np.flatnonzero(self.owners == rank)

    def homes(self, place: Any) -> paddle.Tensor | None:
        """The table of `Placement` in csrc/kernels/exchange/exchange.h, if one is needed."""
        if self._is_even:
            return None
        if str(place) not in self._homes:
            homes = self.owners * MAX_EXPERTS
            for rank in range(self.num_ranks):
                experts = self.experts_of(rank)
                homes[experts] += np.arange(len(experts))
            self._homes[str(place)] = upload(homes.astype(np.int32), place)
        return self._homes[str(place)]


@functools.lru_cache(maxsize=64)
def even_placement(num_experts: int, num_ranks: int) -> Placement:
    return Placement(num_experts, num_ranks, None)
