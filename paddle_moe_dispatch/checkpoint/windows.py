"""Which part of which whole tensor each of a rank's elements is.

A checkpoint's key stands for a whole tensor of the unsplit model. A rank may hold a box of it, or
hold it inside a stack of experts, or hold its optimizer state as a run of flattened elements.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._paddle import dtype_name, paddle
from .._paddle.memory import read_run, write_run
from .boxes import Box, Shape, box_of, overlap, runs, shape_of, view_of


class Piece(NamedTuple):
    """A box of a whole tensor."""

    key: str
    whole: Shape
    box: Box
    inside: Box  # where it lies in the elements that hold it

    def of(self, values: NDArray[Any]) -> NDArray[Any]:
        """A view of this piece in the values that hold it."""
        return view_of(values, self.inside, box_of(values.shape))


class Block(NamedTuple):
    """Elements that follow one another in a tensor: all of it, or one expert of a stack."""

    start: int
    shape: Shape
    pieces: Sequence[Piece]


class Window(NamedTuple):
    """A block of a live tensor. It is the most that a save or a load copies at once."""

    tensor: paddle.Tensor
    block: Block

    @property
    def dtype(self) -> str:
        return dtype_name(self.tensor.dtype)

    def read(self) -> NDArray[Any]:
        start, shape, _ = self.block
        return read_run(self.tensor, start, math.prod(shape)).view(self.dtype).reshape(shape)

    def write(self, values: NDArray[Any]) -> None:
        write_run(self.tensor, self.block.start, for_paddle(values))


def for_paddle(values: NDArray[Any]) -> NDArray[Any]:
    """Paddle reads uint16 as bfloat16, and takes no array of float8."""
    is_foreign = values.dtype.name.startswith(("bfloat", "float8"))
    return values.view(f"u{values.itemsize}") if is_foreign else values


def whole_block(keys: Sequence[str], shape: Sequence[int]) -> Block:
    box = box_of(shape)
    return Block(0, tuple(shape), [Piece(key, tuple(shape), box, box) for key in keys])


def cut(blocks: Sequence[Block], start: int, stop: int) -> Iterator[Block]:
    """The blocks of a tensor that holds only elements `start` to `stop` of the flattened one."""
    for block in blocks:
        for first, box in runs(block.shape, start - block.start, stop - block.start):
            pieces = [
                Piece(key, whole, _moved(common, inside, own), _moved(common, box, box_of(whole)))
                for key, whole, own, inside in block.pieces
                if (common := overlap(inside, box)) is not None
            ]
            yield Block(block.start + first - start, shape_of(box), pieces)


def repeated(blocks: Sequence[Block], counts: Shape, size: int) -> Iterator[Block]:
    """The blocks of a tensor that has leading axes of `counts` before `size` elements."""
    ones = (1,) * len(counts)
    for number, index in enumerate(np.ndindex(*counts)):
        for start, shape, pieces in blocks:
            longer = [
                Piece(key, counts + whole, box_of(ones, index) + box, box_of(ones) + inside)
                for key, whole, box, inside in pieces
            ]
            yield Block(number * size + start, ones + shape, longer)


def _moved(box: Box, source: Box, target: Box) -> Box:
    """The box that lies in `target` as `box` does in `source`."""
    return tuple((a - s + t, b - s + t) for (a, b), (s, _), (t, _) in zip(box, source, target))
