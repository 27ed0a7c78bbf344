"""Sums and broadcasts on real ranks, and the order in which ranks exchange rows over gloo."""

import numpy as np
import pytest
from support import paddle
from support.arrays import array, tensor
from support.internals import collectives
from support.memory import memory_in_use
from support.ranks import TWO, on_ranks


@pytest.mark.parametrize("size", range(2, 12))
def test_the_gloo_schedule_pairs_every_two_ranks_once(size):
    schedule = [collectives.partners(rank, size) for rank in range(size)]
    assert len({len(rounds) for rounds in schedule}) == 1
    for rank, rounds in enumerate(schedule):
        assert sorted(other for other in rounds if other is not None) == sorted(
            {*range(size)} - {rank}
        )
        assert all(other is None or schedule[other][i] == rank for i, other in enumerate(rounds))


def scenario_sums_and_broadcasts_leak_nothing(world):
    """Paddle's own `all_reduce` would lose a CUDA event in each call on Paddle 2.6."""
    group, held = paddle.distributed.get_group(), []
    for _ in range(3):
        total, last = (tensor(np.float64([world.rank + 1])) for _ in range(2))
        for _ in range(200):
            collectives.all_reduce(group, total)
            collectives.broadcast(group, last, source=1)
        assert (array(total)[0], array(last)[0]) == (3 * 2.0**199, 2)
        held.append(memory_in_use())
    assert held[2] - held[1] < 32 << 10


test_on_ranks = on_ranks(__name__, TWO)
