"""The geometry of split tensors, against NumPy's own indexing."""

import numpy as np
from numpy.testing import assert_array_equal

from paddle_moe_dispatch.checkpoint.boxes import box_of, runs, without
from paddle_moe_dispatch.checkpoint.windows import Block, Piece, cut, repeated


def at(box):
    return tuple(slice(*bounds) for bounds in box)


def random_box(rng, shape):
    return tuple(tuple(sorted(rng.choice(size + 1, 2, replace=False).tolist())) for size in shape)


def random_shapes(rng, least=0):
    return [tuple(rng.integers(1, 6, rng.integers(least, 5)).tolist()) for _ in range(300)]


def test_runs_hold_a_flat_range_in_order(rng):
    for shape in random_shapes(rng):
        numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        start, stop = sorted(rng.integers(-2, numbers.size + 3, 2).tolist())
        found = [(first, numbers[at(box)].ravel()) for first, box in runs(shape, start, stop)]
        assert all(first == run[0] for first, run in found) and len(found) <= 2 * len(shape) + 1
        expected = range(max(start, 0), min(stop, numbers.size))
        assert [one for _, run in found for one in run] == list(expected)


def test_what_is_left_of_a_box(rng):
    for shape in random_shapes(rng):
        box, *others = (random_box(rng, shape) for _ in range(rng.integers(1, 5)))
        expected, found = np.zeros(shape, int), np.zeros(shape, int)
        expected[at(box)] = 1
        for other in others:
            expected[at(other)] = 0
        for left in without(box, others):
            found[at(left)] += 1
        assert_array_equal(found, expected)


def test_a_flat_shard_of_a_slice_knows_its_place_in_the_whole(rng):
    for shape in random_shapes(rng, least=1):
        whole, box = rng.normal(size=(2, *shape)), random_box(rng, shape)
        local = whole[(slice(None), *at(box))]
        start, stop = sorted(rng.integers(0, local[0].size + 1, 2).tolist())
        shard = local.reshape(2, -1)[:, start:stop].ravel()
        block = Block(0, local.shape[1:], [Piece("key", shape, box, box_of(local.shape[1:]))])
        count = 0
        for first, own, pieces in repeated(list(cut([block], start, stop)), (2,), stop - start):
            values = shard[first : first + np.prod(own)].reshape(own)
            for piece in pieces:
                assert_array_equal(piece.of(values), whole[at(piece.box)])
                count += piece.of(values).size
        assert count == shard.size
