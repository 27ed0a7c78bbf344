"""How many rows each expert and rank gets, and a placement that evens them out."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arguments import integer
from ..dispatch.handle import Counts
from . import planning

_BAR = 30


class ExpertLoad:
    """Adds up the counts of one layer's dispatches. The host has them already, so it reads nothing.

    Every rank of an expert group records the same figures: those of that group.

    Args:
        history: how many of the latest records `imbalance_history` keeps.

    Attributes:
        num_records: the calls of `record` so far.
        tokens_per_expert: int64 `[E]`, the slots that each expert got.
        tokens_per_rank: int64 `[W]`, the slots that each rank's experts got.
        dropped: int64 `[W]`, the slots that each source rank dropped for capacity.
        placement: the rank of each expert, or the ranks of its copies, in the latest record.
        imbalance_history: each record's `(expert_imbalance, rank_imbalance)`.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> sent = pmd.Dispatcher(2).dispatch(paddle.ones([4, 1]), paddle.to_tensor([0, 0, 0, 1]))
        >>> load = pmd.ExpertLoad()
        >>> load.record(sent.counts)
        >>> load.tokens_per_expert.tolist(), load.expert_imbalance
        ([3, 1], 1.5)
    """

    def __init__(self, history: int = 10_000) -> None:
        self.num_records = 0
        self.tokens_per_expert: NDArray[np.int64] = np.zeros(0, np.int64)
        self.tokens_per_rank: NDArray[np.int64] = np.zeros(0, np.int64)
        self.dropped: NDArray[np.int64] = np.zeros(0, np.int64)
        self.placement: list[Any] = []
        self.imbalance_history: deque[tuple[float, float]] = deque(
            maxlen=integer(history, "history", 1)
        )

    def record(self, counts: Counts | None) -> None:
        """Add one dispatch.

        Args:
            counts: `sent.counts`, or `layer.counts` after a call of a `MoELayer`.
        """
        if not isinstance(counts, Counts):
            raise TypeError(
                f"counts is of type {type(counts).__name__}; expected sent.counts, or layer.counts"
                " after a call"
            )
        num_ranks, num_experts = counts.slots.shape
        if not self.num_records:
            self.tokens_per_expert = np.zeros(num_experts, np.int64)
            self.tokens_per_rank, self.dropped = np.zeros((2, num_ranks), np.int64)
        elif (num_ranks, num_experts) != (len(self.dropped), len(self.tokens_per_expert)):
            raise ValueError(
                f"counts has {num_experts} experts on {num_ranks} ranks; expected"
                f" {len(self.tokens_per_expert)} on {len(self.dropped)}, as before"
            )
        by_expert = counts.slots.sum(axis=0, dtype=np.int64)
        experts, ranks, by_copy = counts.by_copy()
        by_rank = np.bincount(ranks, by_copy, num_ranks).astype(np.int64)
        self.tokens_per_expert += by_expert
        self.tokens_per_rank += by_rank
        self.dropped += counts.dropped
        self.placement = planning.Plan(experts, ranks).as_placement()
        self.imbalance_history.append((_imbalance(by_expert), _imbalance(by_rank)))
        self.num_records += 1

    @property
    def expert_imbalance(self) -> float:
        """The busiest expert's slots over the mean. 1 is even."""
        return _imbalance(self.tokens_per_expert)

    @property
    def rank_imbalance(self) -> float:
        """The busiest rank's slots over the mean. 1 is even."""
        return _imbalance(self.tokens_per_rank)

    def table(self) -> str:
        """The load as text.

        Returns:
            A line for each expert with its ranks, a line for each rank, and the imbalance.
        """
        self._require_records()
        total, most = max(self.tokens_per_expert.sum(), 1), max(self.tokens_per_expert.max(), 1)
        holders = [",".join(map(str, np.ravel(one))) for one in self.placement]
        width = max(5, *map(len, holders))
        lines = [f"{'expert':>6} {'rank':>{width}} {'slots':>12} {'share':>7}"]
        for expert, (ranks, slots) in enumerate(zip(holders, self.tokens_per_expert)):
            bar = "#" * round(_BAR * slots / most)
            figures = f"{slots:>12,} {slots / total:>7.1%}"
            lines.append(f"{expert:>6} {ranks:>{width}} {figures} {bar}".rstrip())
        lines.append(f"{'rank':>{width + 7}} {'slots':>12} {'share':>7} {'dropped':>12}")
        for rank, (slots, dropped) in enumerate(zip(self.tokens_per_rank, self.dropped)):
            lines.append(f"{rank:>{width + 7}} {slots:>12,} {slots / total:>7.1%} {dropped:>12,}")
        lines.append(
            f"busiest over mean: {self.expert_imbalance:.2f} by expert,"
            f" {self.rank_imbalance:.2f} by rank"
        )
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str] | None = None, figure: Any = None) -> Any:
        """Draw the slots of each expert and rank, and the imbalance of each record.

        The bar of an expert with copies has a part for each.

        Args:
            path: a file to save the picture to.
            figure: a matplotlib figure or subfigure to draw in. By default a new one.

        Returns:
            The figure.
        """
        self._require_records()
        try:
            from matplotlib.figure import Figure
        except ModuleNotFoundError:
            raise ModuleNotFoundError(
                "plotting needs matplotlib: pip install matplotlib",
                name="matplotlib",
            ) from None
        if figure is None:
            figure = Figure(figsize=(12, 3.2), layout="constrained")
        experts, ranks, history = figure.subplots(1, 3, width_ratios=[2, 1, 2])
        for axes, name, slots, placement in (
            (experts, "expert, coloured by rank", self.tokens_per_expert, self.placement),
            (ranks, "rank", self.tokens_per_rank, range(len(self.dropped))),
        ):
            plan = planning.Plan.of(placement)
            shares, colours = plan.shares(slots), [f"C{rank % 10}" for rank in plan.ranks]
            below = np.arange(len(shares)) - np.searchsorted(plan.experts, plan.experts)
            axes.bar(plan.experts, shares, bottom=below * shares, color=colours)
            axes.axhline(slots.mean(), color="black", linestyle="--", linewidth=1)
            axes.set(xlabel=name, ylabel="slots")
            axes.locator_params(axis="x", integer=True)
        ranks.set_title(f"{self.dropped.sum():,} dropped", fontsize="medium")
        records = range(self.num_records - len(self.imbalance_history) + 1, self.num_records + 1)
        by_expert, by_rank = zip(*self.imbalance_history)
        history.plot(records, by_expert, color="C4", label="by expert")
        history.plot(records, by_rank, color="C7", label="by rank")
        history.set(xlabel="record", ylabel="busiest over mean")
        history.legend()
        if path is not None:
            figure.figure.savefig(path, dpi=120)
        return figure

    def _require_records(self) -> None:
        if not self.num_records:
            raise ValueError("nothing was recorded; call record(counts) first")


def _imbalance(slots: NDArray[Any]) -> float:
    return float(slots.max() / slots.mean()) if slots.any() else 1.0


def balanced_placement(
    load: ExpertLoad | Sequence[float],
    num_ranks: int | None = None,
    *,
    max_experts_per_rank: int | None = None,
    spare: int = 0,
) -> list[Any]:
    """Place experts so that the busiest rank gets few slots.

    Each spare copy goes to the expert whose copies are then the busiest. It deals the busiest
    copies first, then swaps pairs while that helps. This is a heuristic, but it is never worse than
    a recorded placement that has as many copies and keeps to the same limits.

    Args:
        load: an `ExpertLoad`, or each expert's slots.
        num_ranks: W. By default that of the `ExpertLoad`.
        max_experts_per_rank: bounds a rank's memory. By default (E + `spare`) / W, rounded up.
        spare: how many extra copies of experts to place.

    Returns:
        The rank of each expert, or a list of the ranks of its copies, for `placement=` and
        `rebalance`. The same load gives the same placement.

    Examples:
        >>> import paddle_moe_dispatch as pmd
        >>> pmd.balanced_placement([90, 70, 30, 10], num_ranks=2)
        [0, 1, 1, 0]
        >>> pmd.balanced_placement([90, 5, 5], num_ranks=2, spare=1)
        [[0, 1], 0, 1]
    """
    recorded: list[Any] = []
    if isinstance(load, ExpertLoad):
        load._require_records()
        num_ranks = len(load.dropped) if num_ranks is None else num_ranks
        load, recorded = load.tokens_per_expert.tolist(), load.placement
    slots = np.asarray(load, np.float64)
    if slots.ndim != 1 or not slots.size or not (np.isfinite(slots) & (slots >= 0)).all():
        raise ValueError("load must hold one finite number, at least 0, for each expert")
    size = integer(num_ranks, "num_ranks", 1)
    spare = integer(spare, "spare", 0, len(slots) * (size - 1))
    limit = -(-(len(slots) + spare) // size)
    if max_experts_per_rank is not None:
        limit = integer(max_experts_per_rank, "max_experts_per_rank", limit)
    starts = planning.first_plans(slots, size, limit, spare)
    if recorded:
        known = planning.Plan.of(recorded)
        fits = known.ranks.max() < size and np.bincount(known.ranks).max() <= limit
        if fits and len(known.ranks) == len(slots) + spare:
            starts.insert(0, known)  # first, so that a tie moves the fewest experts
    candidates = [planning.improved(one, slots, size) for one in starts]
    return min(candidates, key=lambda one: one.totals(slots, size).max()).as_placement()
