"""Checkpoints that several ranks save and load."""

from unittest import mock

import pytest
from support import paddle
from support import training_case as case
from support.ranks import TWO_AND_FOUR, on_ranks
from support.training_case import assert_same_model

import paddle_moe_dispatch as pmd


def scenario_a_checkpoint_moves_to_another_placement(world):
    directory, saved = world.folder / "moved", case.make_model(group=pmd.expert_groups(2)[0])
    pmd.save_checkpoint(directory, saved)
    model = case.make_model(seed=1, placement=[1, 0, 0, 1, 1, 1, 0, 1])
    pmd.load_checkpoint(directory, model)
    assert_same_model(model, case.make_model(expert_parallel=False))
    assert len(list(directory.glob("*/*.pdparams"))) == 2  # replicas write nothing
    if world.rank == 1:  # alone
        whole = case.make_model(seed=1, expert_parallel=False)
        pmd.load_checkpoint(directory, whole)
        assert_same_model(whole, case.make_model(expert_parallel=False))


def scenario_a_checkpoint_that_fails_on_one_rank_raises_on_all(world):
    directory, model = world.folder / "failing", case.make_model()
    pmd.save_checkpoint(directory, model, extra=1)
    save = mock.Mock(side_effect=OSError("disk full")) if world.rank == 1 else paddle.save
    with mock.patch.object(paddle, "save", save), pytest.raises(Exception, match="disk full"):
        pmd.save_checkpoint(directory, model, extra=2)
    assert pmd.load_checkpoint(directory, model) == 1
    wider = case.make_model(placement=[1] * case.E, experts=lambda _: pmd.SwiGLU(case.H, 9))
    with pytest.raises(ValueError, match=r"moe.0.experts.0.gate_proj.weight has shape \[16, 8\]"):
        pmd.load_checkpoint(directory, wider)


test_on_ranks = on_ranks(__name__, TWO_AND_FOUR)
