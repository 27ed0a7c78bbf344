"""Of the ranks that hold an element of a tensor, the first answers for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from .boxes import Box, view_of, without
from .windows import Piece, Window

Listing = list[Any]
"""For each piece that a rank holds: its key, the whole tensor's shape and dtype, and its box."""
Duty = tuple[Window, list[tuple[Piece, Box]]]
"""A window, and the boxes of its pieces that this rank answers for."""


def listing_of(windows: Sequence[Window]) -> Listing:
    return [
        (key, whole, one.dtype, box) for one in windows for key, whole, box, _ in one.block.pieces
    ]


def duties(windows: Sequence[Window], earlier: Sequence[Listing]) -> list[Duty]:
    """What no earlier rank holds. Sharded copies may be cut at different places, so boxes of one
    tensor may overlap in part."""
    mine = {key: (list(whole), dtype) for key, whole, dtype, _ in listing_of(windows)}
    taken: dict[str, dict[Box, None]] = {key: {} for key in mine}
    for rank, listing in enumerate(earlier):
        for key, whole, dtype, box in (one for one in listing if one[0] in mine):
            if (whole, dtype) != mine[key]:
                raise ValueError(
                    f"{key} has shape {mine[key][0]} and dtype {mine[key][1]}, but on rank {rank}"
                    f" it has {whole} and {dtype}"
                )
            taken[key][tuple(map(tuple, box))] = None
    found = []
    for window in windows:
        boxes = []
        for piece in window.block.pieces:
            boxes += [(piece, box) for box in without(piece.box, taken[piece.key])]
            taken[piece.key][piece.box] = None
        if boxes:
            found.append((window, boxes))
    return found


def values_of(mine: Sequence[Duty]) -> Iterator[tuple[Piece, Box, NDArray[Any]]]:
    """Each box's values, contiguous and in host memory."""
    for window, boxes in mine:
        values = window.read()
        for piece, box in boxes:
            part = view_of(piece.of(values), box, piece.box)
            yield piece, box, part if part.size == values.size else part.copy()
