"""The search for a placement whose busiest rank gets few slots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Plan(NamedTuple):
    """The expert and the rank of each copy, by expert. Most experts have one copy."""

    experts: Integers
    ranks: Integers

    @classmethod
    def of(cls, placement: Sequence[Any]) -> Plan:
        holders = [np.ravel(one) for one in placement]
        experts = np.repeat(np.arange(len(holders)), [len(one) for one in holders])
        return cls(experts, np.concatenate(holders))

    def as_placement(self) -> list[Any]:
        if len(self.ranks) == self.experts[-1] + 1:
            return list(self.ranks.tolist())
        holders = np.split(self.ranks, np.flatnonzero(np.diff(self.experts)) + 1)
        return [sorted(one.tolist()) if len(one) > 1 else int(one[0]) for one in holders]

    def shares(self, slots: NDArray[Any]) -> NDArray[np.float64]:
        """The slots of each copy, from those of each expert."""
        return np.asarray(slots / np.bincount(self.experts), np.float64)[self.experts]

    def totals(self, slots: NDArray[Any], num_ranks: int) -> NDArray[Any]:
        return np.bincount(self.ranks, self.shares(slots), num_ranks)


def first_plans(slots: NDArray[np.float64], num_ranks: int, limit: int, spare: int) -> list[Plan]:
    """At least one plan with `spare` extra copies, and at most `limit` copies on a rank."""
    copies = np.ones(len(slots), np.int64)
    for _ in range(spare):
        copies[np.where(copies < num_ranks, slots / copies, -1).argmax()] += 1
    shares = slots / copies
    order = np.argsort(-shares, kind="stable")
    plans = [_deal(order, shares, copies, num_ranks, limit)]
    if spare:  # dealing in turn never puts two copies on one rank
        turns = np.arange(copies.sum()) % num_ranks
        by_expert = np.argsort(np.repeat(order, copies[order]), kind="stable")
        plans.append(Plan(np.repeat(np.arange(len(slots)), copies), turns[by_expert]))
    return [one for one in plans if one is not None]


def _deal(
    order: Integers, shares: NDArray[np.float64], copies: Integers, num_ranks: int, limit: int
) -> Plan | None:
    """Each expert to the idlest ranks that have room. None if too few have, for its copies."""
    holders = {}
    totals, held = np.zeros(num_ranks), np.zeros(num_ranks)
    for expert in order:
        idlest = np.argsort(np.where(held < limit, totals, np.inf), kind="stable")
        ranks = holders[expert] = idlest[: copies[expert]]
        totals[ranks] += shares[expert]
        held[ranks] += 1
    return Plan.of([holders[e] for e in range(len(order))]) if held.max() <= limit else None


def improved(plan: Plan, slots: NDArray[np.float64], num_ranks: int) -> Plan:
    """Swap a copy on the busiest rank for another, while that helps."""
    experts, ranks, shares = plan.experts, plan.ranks.copy(), plan.shares(slots)
    for _ in range(4 * len(shares)):
        totals = np.bincount(ranks, shares, num_ranks)
        mine, peak = np.flatnonzero(ranks == totals.argmax()), totals.max()
        if not len(mine):
            break
        moved = shares[mine, None] - shares
        after = np.maximum(peak - moved, totals[ranks] + moved)
        holds = np.zeros((len(slots), num_ranks), bool)
        holds[experts, ranks] = True
        after[holds[experts[mine]][:, ranks] | holds[experts, totals.argmax()]] = np.inf
        row, other = np.unravel_index(after.argmin(), after.shape)
        if after[row, other] >= peak * (1 - 1e-6):
            break
        ranks[[mine[row], other]] = ranks[[other, mine[row]]]
    return Plan(experts, ranks)
