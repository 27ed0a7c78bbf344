"""The order in which ranks exchange rows over gloo."""

import pytest
from support.internals import collectives


@pytest.mark.parametrize("size", range(2, 12))
def test_the_gloo_schedule_pairs_every_two_ranks_once(size):
    schedule = [collectives.partners(rank, size) for rank in range(size)]
    assert len({len(rounds) for rounds in schedule}) == 1
    for rank, rounds in enumerate(schedule):
        assert sorted(other for other in rounds if other is not None) == sorted(
            {*range(size)} - {rank}
        )
        assert all(other is None or schedule[other][i] == rank for i, other in enumerate(rounds))
