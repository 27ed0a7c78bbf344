import itertools

import numpy as np
import pytest
from support.internals import Counts

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.dispatch.handle import counts_of
from paddle_moe_dispatch.dispatch.placement import Placement


def counts(slots, owners, dropped=(0, 0)):
    return Counts(np.array(slots, np.int32), np.array(dropped, np.int32), np.array(owners))


@pytest.fixture
def load():
    load = pmd.ExpertLoad()
    load.record(counts([[6, 3, 1, 0], [4, 2, 0, 0]], [0, 0, 1, 1], [2, 0]))
    load.record(counts([[1, 1, 1, 1], [1, 1, 1, 1]], [0, 0, 1, 1], [0, 1]))
    return load


def test_totals_and_table(load):
    assert load.tokens_per_expert.tolist() == [12, 7, 3, 2]
    assert (load.tokens_per_rank.tolist(), load.dropped.tolist()) == ([19, 5], [2, 1])
    assert list(load.imbalance_history) == [(2.5, 1.875), (1, 1)]
    lines = [line.split() for line in load.table().splitlines()]
    assert lines[1] == ["0", "0", "12", "50.0%", "#" * 30]
    assert lines[-2] == ["1", "5", "20.8%", "1"]
    assert load.table().endswith("2.00 by expert, 1.58 by rank")


def test_plot(load, tmp_path):
    pytest.importorskip("matplotlib")
    experts, ranks, history = load.plot(tmp_path / "load.png").axes
    assert [bar.get_height() for bar in (*experts.patches, *ranks.patches)] == [12, 7, 3, 2, 19, 5]
    assert list(history.lines[0].get_ydata()) == [2.5, 1]
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")


def test_placement_from_a_record(load):
    placement = pmd.balanced_placement(load)
    assert sorted(np.bincount(placement, load.tokens_per_expert)) == [10, 14]
    placement = pmd.balanced_placement(load, max_experts_per_rank=3)
    assert np.bincount(placement, load.tokens_per_expert).tolist() == [12, 12]
    assert sorted(pmd.balanced_placement(load, 4)) == [0, 1, 2, 3]


def test_placement_is_near_the_best_and_never_worse_than_the_record(rng):
    for _ in range(50):
        slots, owners = (rng.lognormal(size=10) * 100).astype(int), rng.permutation(10) % 2
        load = pmd.ExpertLoad()
        load.record(counts([slots, 0 * slots], owners))
        placement = pmd.balanced_placement(load)
        best = min(
            max(sum(one), slots.sum() - sum(one)) for one in itertools.combinations(slots, 5)
        )
        assert sum(placement) == 5
        assert np.bincount(placement, slots).max() <= min(1.05 * best, load.tokens_per_rank.max())


def busiest_over_mean(placement, slots, num_ranks):
    totals = np.zeros(num_ranks)
    for holders, count in zip(placement, slots):
        totals[holders] += count / np.size(holders)
    return totals.max() / totals.mean()


def test_32_copies_even_out_256_experts_of_harmonic_load(rng):
    slots = rng.permutation(1 / np.arange(1, 257))
    plain, copied = (pmd.balanced_placement(slots, 32, spare=spare) for spare in (0, 32))
    figures = [busiest_over_mean(one, slots, 32) for one in (plain, copied)]
    print("busiest over mean, without and with copies:", figures)
    assert figures[0] >= 5 and figures[1] <= 1.05
    assert np.bincount(np.hstack(copied)).tolist() == [9] * 32


def test_any_number_of_copies_is_placed_on_distinct_ranks_within_the_limit(rng):
    for _ in range(300):
        num_experts, num_ranks = rng.integers(1, 9, 2)
        spare = rng.integers(num_experts * (num_ranks - 1) + 1)
        slots = rng.lognormal(0, 2, num_experts).astype(int)
        placement = pmd.balanced_placement(slots, num_ranks, spare=spare)
        ranks = np.hstack(placement)
        assert (len(placement), len(ranks)) == (num_experts, num_experts + spare)
        assert all(len(np.unique(one)) == np.size(one) for one in placement)
        assert ranks.max() < num_ranks and np.bincount(ranks).max() <= -(-len(ranks) // num_ranks)


@pytest.fixture
def load_with_copies():
    load, placement = pmd.ExpertLoad(), Placement(3, 3, [1, [0, 1, 2], 2])
    slots = np.array([[1, 30, 0], [2, 0, 0], [0, 6, 1]], np.int32)
    load.record(counts_of(slots, np.zeros(3, np.int32), placement))
    return load


def test_figures_and_table_with_copies(load_with_copies):
    load = load_with_copies
    assert (load.placement, load.tokens_per_rank.tolist()) == ([1, [0, 1, 2], 2], [12, 15, 13])
    assert load.table().splitlines()[2].split()[:3] == ["1", "0,1,2", "36"]
    assert pmd.balanced_placement(load, spare=2) == load.placement
    assert sorted(pmd.balanced_placement(load)) == [0, 1, 2]


def test_plot_with_copies(load_with_copies):
    pytest.importorskip("matplotlib")
    bars = load_with_copies.plot().axes[0].patches
    assert [(one.get_y(), one.get_height()) for one in bars[1:4]] == [(0, 12), (12, 12), (24, 12)]
    assert len({one.get_facecolor() for one in bars[1:4]}) == 3


def test_mistakes_are_named(load):
    with pytest.raises(ValueError, match="spare is 5; expected"):
        pmd.balanced_placement(load, spare=5)
    with pytest.raises(ValueError, match="nothing was recorded"):
        pmd.ExpertLoad().table()
    with pytest.raises(TypeError, match="counts is of type NoneType"):
        load.record(pmd.MoELayer(2, 2, 2, 1).counts)
    with pytest.raises(ValueError, match="2 experts on 2 ranks; expected 4 on 2"):
        load.record(counts([[1, 1], [1, 1]], [0, 1]))
    with pytest.raises(ValueError, match="max_experts_per_rank is 1; expected at least 2"):
        pmd.balanced_placement(load, max_experts_per_rank=1)
    with pytest.raises(ValueError, match="finite number"):
        pmd.balanced_placement([1, np.nan], 2)
