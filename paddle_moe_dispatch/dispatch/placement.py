"""Which ranks hold which expert."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import Any, Union

import numpy as np
from numpy.typing import NDArray

from .._arguments import MAX_EXPERTS, expert_count, integer
from .._native.tensors import upload
from .._paddle import paddle

Holders = Union[int, Sequence[int]]
"""An expert's rank, or the ranks that each hold a copy of it."""


class Placement:
    """A rank's experts are in ascending id.

    Attributes:
        experts, ranks: of each copy, by expert and then rank. Most experts have one copy.
        owners: the first rank of each expert.
    """

    def __init__(self, num_experts: int, num_ranks: int, given: Sequence[Holders] | None) -> None:
        self.num_experts, self.num_ranks = expert_count(num_experts), num_ranks
        self._is_even = given is None
        if given is None:
            if self.num_experts % num_ranks:
                raise ValueError(
                    f"num_experts is {num_experts}; expected a multiple of the number of ranks,"
                    f" {num_ranks}"
                )
            holders = [[e * num_ranks // self.num_experts] for e in range(self.num_experts)]
        elif len(given) != self.num_experts:
            raise ValueError(
                f"placement has {len(given)} ranks; expected one per expert, {num_experts}"
            )
        else:
            holders = [_checked(one, f"placement[{e}]", num_ranks) for e, one in enumerate(given)]
        self._starts = np.cumsum([0, *map(len, holders)])
        self.experts = np.repeat(np.arange(self.num_experts), np.diff(self._starts))
        self.ranks: NDArray[np.int64] = np.concatenate(holders).astype(np.int64)
        self.owners: NDArray[np.int64] = self.ranks[self._starts[:-1]]
        self.has_copies = len(self.ranks) > self.num_experts
        self.checksum = zlib.crc32(self.ranks.tobytes() + self._starts.tobytes()) >> 1
        self._homes: dict[str, paddle.Tensor] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "ranks" not in state:  # pickled by 0.1.0
            state = vars(Placement(state["num_experts"], state["num_ranks"], state["owners"]))
        vars(self).update(state)

    def as_list(self) -> list[Any]:
        """In the form of `Dispatcher`'s argument."""
        holders = np.split(self.ranks, self._starts[1:-1])
        return [ranks.tolist() if len(ranks) > 1 else int(ranks[0]) for ranks in holders]

    def experts_of(self, rank: int) -> NDArray[np.intp]:
        return np.compress(self.ranks == rank, self.experts)

    def share(self, slots: NDArray[np.int32]) -> NDArray[np.int32]:
        """From `[source rank, expert]` to `[source rank, copy]`, as `Placement::ShareOf` in
        csrc/kernels/exchange/exchange.h."""
        if not self.has_copies:
            return slots
        copies = np.diff(self._starts)[self.experts]
        numbers = np.arange(len(self.ranks)) - self._starts[self.experts]
        turns = (numbers - np.arange(self.num_ranks)[:, None]) % copies
        return np.asarray((slots[:, self.experts] + (copies - 1 - turns)) // copies, np.int32)

    def homes(self, place: Any) -> paddle.Tensor | None:
        """The table of `Placement` in csrc/kernels/exchange/exchange.h, if one is needed."""
        if self._is_even:
            return None
        if str(place) not in self._homes:
            homes = self.ranks * MAX_EXPERTS
            for rank in range(self.num_ranks):
                is_here = self.ranks == rank
                homes[is_here] += np.arange(is_here.sum())
            table = np.concatenate([self._starts, homes]) if self.has_copies else homes
            self._homes[str(place)] = upload(table.astype(np.int32), place)
        return self._homes[str(place)]


def _checked(holders: Any, name: str, num_ranks: int) -> list[int]:
    if not isinstance(holders, (list, tuple, range)) and np.ndim(holders) == 0:
        holders = [holders]
    ranks = sorted(integer(rank, name, 0, num_ranks - 1) for rank in holders)
    if not ranks or len(set(ranks)) < len(ranks):
        raise ValueError(f"{name} is {ranks}; expected a rank, or distinct ranks")
    return ranks


@functools.lru_cache(maxsize=64)
def even_placement(num_experts: int, num_ranks: int) -> Placement:
    return Placement(num_experts, num_ranks, None)
