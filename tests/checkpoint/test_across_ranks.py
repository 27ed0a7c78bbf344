"""Checkpoints that several ranks save and load."""

import contextlib
import os
import time
from unittest import mock

import pytest
from numpy.testing import assert_allclose
from support import paddle
from support import training_case as case
from support.checkpoints import assert_same, snapshot, stored
from support.internals import num_gpus
from support.ranks import GLOO, NCCL, on_ranks
from support.training_case import assert_same_model

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.checkpoint import loading, saving, team
from paddle_moe_dispatch.checkpoint.tensor_files import TensorFile


def on_rank(world, rank, context):
    return context if world.rank == rank else contextlib.nullcontext()


def scenario_a_checkpoint_moves_to_another_placement(world):
    directory, saved = world.folder / "moved", case.make_model(group=pmd.expert_groups(2)[0])
    pmd.save_checkpoint(directory, saved)
    model = case.make_model(seed=1, placement=[1, 0, 0, 1, 1, 1, 0, 1])
    pmd.load_checkpoint(directory, model)
    assert_same_model(model, case.make_model(expert_parallel=False))
    assert len(list(directory.glob("*/*.safetensors"))) == 2  # replicas write nothing
    if world.rank == 1:  # alone
        whole = case.make_model(seed=1, expert_parallel=False)
        pmd.load_checkpoint(directory, whole)
        assert_same_model(whole, case.make_model(expert_parallel=False))


def scenario_a_checkpoint_that_fails_on_one_rank_raises_on_all(world):
    directory, model = world.folder / "failing", case.make_model()
    pmd.save_checkpoint(directory, model, extra=1)
    for rank, call in [(1, "os.fsync"), (0, "os.fsync"), (0, "os.replace"), (0, "os.mkdir")]:
        failing = mock.patch(call, side_effect=ValueError("disk full"))
        with on_rank(world, rank, failing), pytest.raises(ValueError, match="disk full"):
            pmd.save_checkpoint(directory, model, extra=2)
        assert len(list(directory.glob("save-*"))) == 1
        assert pmd.load_checkpoint(directory, model) == 1
    with pytest.raises(ValueError, match="ranks disagree on the optimizer"):
        pmd.save_checkpoint(directory, model, case.adamw(model) if world.rank else None)
    with pytest.raises(ValueError, match="expected a directory that all ranks share"):
        pmd.save_checkpoint(world.folder / str(world.rank), model)
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        pmd.load_checkpoint(world.folder / "0", model)
    assert pmd.load_checkpoint(directory, model) == 1
    wider = case.make_model(placement=[1] * case.E, experts=lambda _: pmd.SwiGLU(case.H, 9))
    with pytest.raises(ValueError, match=r"moe.0.experts.0.gate_proj.weight has shape \[16, 8\]"):
        pmd.load_checkpoint(directory, wider)


def scenario_a_rank_reads_only_what_it_needs(world):
    model = case.make_model()
    pmd.save_checkpoint(world.folder, model, case.adamw(model))
    with mock.patch.object(TensorFile, "read", autospec=True, side_effect=TensorFile.read) as read:
        pmd.load_checkpoint(world.folder, model)
    assert {call.args[1] for call in read.call_args_list} == set(model.state_dict())
    files = {call.args[0].path.name[:10] for call in read.call_args_list}
    assert files == {"rank-00000", f"rank-{world.rank:05d}"}


def scenario_damage_that_one_rank_meets_changes_no_rank(world):
    saved, model = case.make_model(), case.make_model(seed=1)
    optimizer = case.adamw(model)
    pmd.save_checkpoint(world.folder, saved, case.adamw(saved))
    path = next(world.folder.glob("*/rank-00001-*-optimizer.safetensors"))
    if world.rank == 0:
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match=f"rank 1: .*{path.name} is not as it was written"):
        pmd.load_checkpoint(world.folder, model, optimizer)
    assert_same(snapshot(model, optimizer), before)


def scenario_every_rank_loads_the_checkpoint_that_the_first_found(world):
    old, new = case.make_model(), case.make_model(seed=1, expert_parallel=False)
    pmd.save_checkpoint(world.folder, old, extra="old")
    broadcast = loading.broadcast_bytes

    def after_another_jobs_save(*arguments):
        if world.rank == 1:
            with mock.patch.object(saving, "world", lambda: None):
                pmd.save_checkpoint(world.folder, new, extra="new")
        return broadcast(*arguments)

    model = case.make_model(seed=2)
    with mock.patch.object(loading, "broadcast_bytes", after_another_jobs_save):
        assert pmd.load_checkpoint(world.folder, model) == "old"
    assert_same(snapshot(model), snapshot(old))
    assert pmd.load_checkpoint(world.folder, model) == "new"


def scenario_one_layer_at_two_depths(world):
    def make(seed, kind, **options):
        paddle.seed(seed)
        layer = kind(case.H, 4, case.E, 2, **options)
        model = paddle.nn.Sequential(layer, paddle.nn.Tanh(), layer)
        return model, paddle.optimizer.Momentum(0.1, parameters=model.parameters())

    for kind, other in [(pmd.MoELayer, pmd.FusedMoE), (pmd.FusedMoE, pmd.MoELayer)]:
        saved, loaded = make(1, kind), make(2, other, placement=[1] * case.E)
        assert_same_model(saved[0], make(1, pmd.MoELayer, expert_parallel=False)[0])
        case.train(*saved, range(1))
        pmd.save_checkpoint(world.folder, *saved)
        pmd.load_checkpoint(world.folder, *loaded)
        assert_allclose(case.train(*loaded, range(2)), case.train(*saved, range(2)), rtol=1e-5)


def scenario_progress_counts_every_ranks_bytes(world):
    model, seen = case.make_model(), []
    with mock.patch.object(team, "_SECONDS_APART", 0.001):
        pmd.save_checkpoint(world.folder, model, progress=lambda *pair: seen.append(pair))
        size = sum(one.nbytes for one in stored(world.folder).values())
        assert seen[-1] == (size, size)
        seen.clear()
        pmd.load_checkpoint(world.folder, model, progress=lambda *pair: seen.append(pair))
    assert len(seen) > 2 and seen == sorted(seen) and seen[-1][0] == seen[0][1]
    with pytest.raises(Exception, match="division by zero"):
        pmd.save_checkpoint(world.folder, model, progress=lambda *_: 1 / (world.rank - 1))


def scenario_a_slow_disk_is_waited_for(world):
    """Gloo gives up after 30 s. That is passed in one world alone, to save time."""
    is_long = world.size == 2 and paddle.distributed.get_backend() == "GLOO" and not num_gpus()
    delays, flush = [35 if is_long else 1.5], os.fsync

    def slow_flush(descriptor):
        time.sleep(delays.pop() if delays else 0)
        flush(descriptor)

    model = case.make_model()
    with on_rank(world, 1, mock.patch("os.fsync", slow_flush)):
        pmd.save_checkpoint(world.folder, model, extra=1)
    assert pmd.load_checkpoint(world.folder, model) == 1 and (world.rank != 1 or not delays)


test_on_ranks = on_ranks(__name__, GLOO[::2] + NCCL[:1])
