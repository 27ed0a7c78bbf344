"""Copies parts of tensors, by their keys, from the ranks that hold them to those that want them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._native.tensors import empty, read, upload
from .._paddle import paddle
from ..checkpoint.boxes import Box, overlap, shape_of, size_of, view_of, without
from ..checkpoint.holders import listing_of
from ..checkpoint.windows import Piece, Window
from ..comm import collectives
from ..comm.agreement import on_every_rank
from ..comm.groups import Group

CALL = "rebalance"
# What a rank sends or gets in one round, unless a single box is larger.
ROUND_BYTES = 64 << 20


class _Order(NamedTuple):
    """A box that one rank gets from another, or from itself."""

    target: int
    number: int  # among the target's orders
    source: int
    entry: int  # of the source's listing
    box: Box
    size: int  # in bytes


class Supply:
    """What the ranks of a group hold now. All of them make one, and then call `fill`.

    Args:
        group: the ranks.
        windows: this rank's, which must keep their values until `fill` returns.
        near: ranks of the world to prefer as a source.
    """

    def __init__(self, group: Group, windows: Sequence[Window], near: Container[int]) -> None:
        self._group, self._windows = group, windows
        self._mine = [(i, piece) for i, one in enumerate(windows) for piece in one.block.pieces]
        listings = on_every_rank(group, CALL, lambda: listing_of(windows))
        self._offers: dict[str, list[tuple[int, int, Box]]] = defaultdict(list)
        in_turn = [(group.rank + i) % group.nranks for i in range(group.nranks)]
        for rank in sorted(in_turn, key=lambda one: group.ranks[one] not in near):
            for entry, (key, _, _, box) in enumerate(listings[rank]):
                self._offers[key].append((rank, entry, tuple(map(tuple, box))))
        self.keys = set(self._offers)

    def fill(self, windows: Sequence[Window]) -> None:
        """Write these, through host memory. What no rank holds keeps its values."""
        group, places, orders, gaps = self._group, [], [], set()
        for i, window in enumerate(windows):
            for piece in window.block.pieces:
                found, is_whole = self._sources_of(piece)
                for source, entry, box in found:
                    places.append((i, piece))
                    size = size_of(box) * np.dtype(window.dtype).itemsize
                    orders.append((source, entry, box, size))
                if not is_whole:
                    gaps.add(i)
        awaited, filling = Counter(i for i, _ in places), dict[int, NDArray[Any]]()

        def store(order: _Order, data: NDArray[np.uint8]) -> None:
            i, piece = places[order.number]
            window = windows[i]
            if i not in filling:
                blank = partial(np.empty, window.block.shape, window.dtype)
                filling[i] = window.read().copy() if i in gaps else blank()
            values = data.view(window.dtype).reshape(shape_of(order.box))
            view_of(piece.of(filling[i]), order.box, piece.box)[...] = values
            awaited[i] -= 1
            if not awaited[i]:
                window.write(filling.pop(i))

        for batch in _rounds(on_every_rank(group, CALL, lambda: orders)):
            for order, data in self._exchange(batch):
                store(order, data)

    def _sources_of(self, piece: Piece) -> tuple[list[tuple[int, int, Box]], bool]:
        found, left = [], [piece.box] if size_of(piece.box) else []
        for rank, entry, box in self._offers.get(piece.key, []):
            if not left:
                break
            found += [
                (rank, entry, part) for one in left if (part := overlap(one, box)) is not None
            ]
            left = [rest for one in left for rest in without(one, [box])]
        return found, not left

    def _exchange(self, batch: Sequence[_Order]) -> list[tuple[_Order, NDArray[np.uint8]]]:
        group, me = self._group, self._group.rank
        values_of = cache(lambda i: self._windows[i].read())

        def data_for(order: _Order) -> NDArray[np.uint8]:
            i, piece = self._mine[order.entry]
            values = view_of(piece.of(values_of(i)), order.box, piece.box)
            return np.ascontiguousarray(values).reshape(-1).view(np.uint8)

        arrived = [(one, data_for(one)) for one in batch if one.source == one.target == me]
        if not (crossing := [one for one in batch if one.source != one.target]):
            return arrived
        sends = sorted(one for one in crossing if one.source == me)
        gets = sorted((one for one in crossing if one.target == me), key=lambda one: one.source)
        send_counts, get_counts = [0] * group.nranks, [0] * group.nranks
        for order in sends:
            send_counts[order.target] += order.size
        for order in gets:
            get_counts[order.source] += order.size
        place = collectives.place_of(group)
        if sends:
            rows = upload(np.concatenate([data_for(one) for one in sends])[:, None], place)
        else:
            rows = empty([0, 1], paddle.uint8, place)
        came = collectives.all_to_all(group, rows, send_counts, get_counts)
        if not gets:
            return arrived
        ends = np.cumsum([one.size for one in gets])
        return arrived + list(zip(gets, np.split(read(came).reshape(-1), ends[:-1])))


def _rounds(by_target: Sequence[Sequence[Any]]) -> list[list[_Order]]:
    """Every rank's orders, in batches. Each rank's keep their order, so it fills few windows."""
    batches: dict[int, list[_Order]] = defaultdict(list)
    sent, got = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
    for target, orders in enumerate(by_target):
        turn = 0
        for number, (source, entry, box, size) in enumerate(orders):
            while (
                used := max(sent[turn, source], got[turn, target])
            ) and used + size > ROUND_BYTES:
                turn += 1
            sent[turn, source] += size
            got[turn, target] += size
            batches[turn].append(
                _Order(target, number, source, entry, tuple(map(tuple, box)), size)
            )
    return [batches[turn] for turn in sorted(batches)]
