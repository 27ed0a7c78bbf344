"""What a dispatch returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arguments import Rows
from .._native import ops
from .._native.autograd import is_freed
from .._paddle import paddle
from .autograd import Tie
from .placement import Placement
from .transports.base import Path

Copies = tuple[NDArray[np.intp], NDArray[np.int64], NDArray[np.int64]]


class Counts(NamedTuple):
    """Every rank's counts, on the host. All ranks hold the same."""

    slots: NDArray[np.int32]
    """`[W, E]`: the slots that each source rank sent to each expert."""
    dropped: NDArray[np.int32]
    """`[W]`: the slots that each source rank dropped for capacity."""
    owners: NDArray[np.int64]
    """`[E]`: the rank of each expert, or the first of those that hold a copy of it."""

    def by_copy(self) -> Copies:
        """The expert, the rank and the slots of each copy. Most experts have one."""
        return np.arange(len(self.owners)), self.owners, self.slots.sum(axis=0, dtype=np.int64)


class _CountsWithCopies(Counts):
    copies: Copies

    def by_copy(self) -> Copies:
        return self.copies


def _with_copies(counts: Counts, copies: Copies) -> Counts:
    extended = _CountsWithCopies(*counts)
    extended.copies = copies
    return extended


def counts_of(slots: NDArray[np.int32], dropped: NDArray[np.int32], placement: Placement) -> Counts:
    counts = Counts(slots, dropped, placement.owners)
    if not placement.has_copies:
        return counts
    shares = placement.share(slots).sum(axis=0, dtype=np.int64)
    return _with_copies(counts, (placement.experts, placement.ranks, shares))


def add_counts(one: Counts, other: Counts) -> Counts:
    """Of two dispatches with the same placement."""
    experts, ranks, slots = one.by_copy()
    total = Counts(one.slots + other.slots, one.dropped + other.dropped, one.owners)
    return _with_copies(total, (experts, ranks, slots + other.by_copy()[2]))


@dataclass(frozen=True, eq=False)
class Handle:
    """The route of one dispatch. It holds no rows, and its fields are not public."""

    owner: object  # the Dispatcher
    rank: int
    leading_shape: list[Any]
    path: Path
    tokens_per_expert: paddle.Tensor
    num_dropped: paddle.Tensor
    weights: paddle.Tensor | None  # in the shape of the path's row map
    read_counts: Callable[[], Counts]
    recv_counts: paddle.Tensor | None = None  # None on one rank
    tie: Tie | None = None
    # What gave the weights their history. After its backward pass they are constants.
    weights_tie: Tie | None = None

    def live_weights(self) -> paddle.Tensor | None:
        if self.weights is not None and self.weights_tie is not None and is_freed(self.weights_tie):
            return self.weights.detach()
        return self.weights


class Dispatched:
    """What `Dispatcher.dispatch` brought to this rank.

    Attributes:
        tokens: `[N, H]`, or a pair: by local expert, then source rank, then token, then slot.
        tokens_per_expert: int32 `[L]`, without padding.
        expert_offsets: int32 `[L + 1]`, each local expert's first row.
        expert_indices: int32 `[N]`, each row's local expert; -1 on padding.
        num_dropped: int32 `[1]`, this rank's slots that were dropped for capacity.
        handle: what `combine` needs.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> x, ids = paddle.to_tensor([[1.0], [2.0]]), paddle.to_tensor([2, 0])
        >>> sent = pmd.Dispatcher(3, padding_alignment=2).dispatch(x, ids)
        >>> sent.expert_offsets.tolist(), sent.counts.slots.tolist()
        ([0, 2, 2, 4], [[1, 0, 1]])
    """

    # For a layer with float8 experts: unwritten rows, which take the gradient for the pair.
    stand_in: paddle.Tensor | None = None

    def __init__(self, tokens: Rows, handle: Handle) -> None:
        self.tokens = tokens
        self.tokens_per_expert = handle.tokens_per_expert
        self.expert_offsets = handle.path.expert_offsets
        self.expert_indices = handle.path.expert_indices
        self.num_dropped = handle.num_dropped
        self.handle = handle
        self._weights: paddle.Tensor | None = None

    @property
    def weights(self) -> paddle.Tensor | None:
        """`[N]`, each row's weight and 0 on padding. None if none were given."""
        weights, path, rows = self.handle.live_weights(), self.handle.path, self._weights
        if weights is None:
            return None
        # The kept ones may date from `no_grad`, or from before a backward pass freed their graph.
        if rows is None or rows.stop_gradient != weights.stop_gradient:
            rows = ops.permute_weights(weights, path.row_map, path.expert_indices)
        self._weights = rows
        return rows

    @property
    def recv_counts(self) -> paddle.Tensor:
        """int32 `[W, L]`, the rows from each source rank."""
        known = self.handle.recv_counts
        return self.tokens_per_expert.reshape([1, -1]) if known is None else known

    @property
    def counts(self) -> Counts:
        """Every rank's counts. The host already has them, except with the peer transport."""
        return self.handle.read_counts()

    @property
    def tokens_per_expert_list(self) -> list[int]:
        """`tokens_per_expert` as Python ints."""
        _, ranks, slots = self.counts.by_copy()
        return list(slots[ranks == self.handle.rank].tolist())

    def check(self) -> None:
        """Wait for a peer exchange, and raise what it found on any rank: a refusal, an invalid id,
        too many rows, or a lost rank. The collective transport has raised those already."""
        if paddle.in_dynamic_mode():
            self.handle.read_counts()
