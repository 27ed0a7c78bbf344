"""Boxes: the rectangular parts of a tensor, as a start and a stop on each axis."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]


def box_of(shape: Sequence[int], offset: Sequence[int] | None = None) -> Box:
    return tuple((start, start + size) for start, size in zip(offset or [0] * len(shape), shape))


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def size_of(box: Box) -> int:
    return math.prod(shape_of(box))


def overlap(one: Box, other: Box) -> Box | None:
    """Equal boxes overlap even if they are empty, so that an empty tensor is stored and found."""
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other))
    return common if one == other or all(start < stop for start, stop in common) else None


def index_of(inner: Box, outer: Box) -> tuple[slice, ...]:
    """Where `inner` lies in an array that holds `outer`."""
    return tuple(slice(a - origin, b - origin) for (a, b), (origin, _) in zip(inner, outer))


def view_of(values: NDArray[Any], inner: Box, outer: Box) -> NDArray[Any]:
    """`inner`, in the values of `outer`. It is a view even if there are no axes."""
    index: Any = (*index_of(inner, outer), ...)
    view: NDArray[Any] = values[index]
    return view


def without(box: Box, others: Iterable[Box]) -> list[Box]:
    """Disjoint boxes that hold what `box` has and none of `others` has."""
    left = [box]
    for other in others:
        left = [rest for one in left for rest in _minus(one, other)]
    return left


def _minus(box: Box, other: Box) -> Iterator[Box]:
    common = overlap(box, other)
    if common is None:
        yield box
        return
    for axis, ((start, stop), (low, high)) in enumerate(zip(box, common)):
        for side in ((start, low), (high, stop)):
            if side[0] < side[1]:
                yield (*common[:axis], side, *box[axis + 1 :])


def runs(shape: Shape, start: int, stop: int) -> Iterator[tuple[int, Box]]:
    """The elements `start` to `stop` of a flattened tensor as boxes, each after its first element.

    A box's elements follow one another in memory. There are at most two boxes for each axis.
    """
    if start <= 0 and stop >= math.prod(shape):
        yield 0, box_of(shape)
        return
    start, stop, row = max(start, 0), min(stop, math.prod(shape)), math.prod(shape[1:])
    while start < stop:
        i, inside = divmod(start, row)
        if not inside and (rows := (stop - start) // row):
            yield start, ((i, i + rows), *box_of(shape[1:]))
            start += rows * row
        else:
            for first, box in runs(shape[1:], inside, stop - i * row):
                yield i * row + first, ((i, i + 1), *box)
            start = (i + 1) * row
