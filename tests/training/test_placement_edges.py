"""Copies of experts and `rebalance`, with the rest of training, and what they refuse."""

import copy
import warnings
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import checkpoints, paddle
from support import copies_case as case
from support.memory import memory_in_use
from support.ranks import on_ranks
from support.scalers import grad_scaler, scalers_stay_on

import paddle_moe_dispatch as pmd

KINDS = pmd.FusedMoE, pmd.MoELayer
COPIES = [[0, 1, 2], 0, [1, 2], 2, [0, 2], 1, 0, 1]  # rank 3 has no expert
OTHERS = [3, [0, 3], 1, [0, 1, 3], 0, 3, 1, [1, 3]]  # rank 2 has none


@scalers_stay_on()
def scenario_all_ranks_skip_a_step_that_overflows_on_one(world):
    for clip in ("global", "by_hand"):
        run = case.Run(world, pmd.FusedMoE, clip=clip, scaler=grad_scaler(), placement=COPIES)
        whole = case.Run(None, pmd.FusedMoE, clip=clip)
        run.step(0)
        run.step(1, factor=np.inf if world.rank == 3 else 1.0)
        case.move(run, OTHERS)
        run.step(2)
        for step in (0, 2):
            whole.step(step)
        assert run.scaler.state_dict()["scale"] == 128
        run.assert_equals(whole)


def scenario_the_norm_counts_an_expert_once_however_often_it_is_taken(world):
    for kind in KINDS:
        run, whole = case.Run(world, kind, placement=COPIES), case.Run(None, kind)
        run.backward(0)
        whole.backward(0)
        grads = {name: one.grad.numpy().ravel() for name, one in whole.bare.named_parameters()}
        for order in (2, 1, np.inf):
            expected = np.linalg.norm(np.concatenate(list(grads.values())), order)
            assert_allclose(pmd.clip_grad_norm_(run.model, np.inf, order).item(), expected, 1e-5)
        experts = [one for name, one in run.bare.named_parameters() if ".experts." in name]
        expected = np.linalg.norm(np.hstack([grads[key] for key in grads if ".experts." in key]))
        assert_allclose(pmd.clip_grad_norm_(experts, np.inf).item(), expected, 1e-5)
        run.optimizer.step()
        whole.optimizer.step()
        run.assert_equals(whole)


def scenario_a_rank_whose_experts_get_no_rows_of_a_chunk_trains(world):
    def starve(model):
        for layer in model.moe:
            layer.router.selection_bias.set_value(np.array([0, 0, 0, -9], np.float32))

    options = {"num_experts": 4, "selection_bias": True, "prepare": starve}
    run = case.Run(
        world, pmd.MoELayer, placement=[0, [0, 1], 1, [2, 3]], overlap_chunks=3, **options
    )
    whole = case.Run(None, pmd.MoELayer, **options)
    for step in range(2):
        run.step(step, parts=2)
        whole.step(step, parts=2)
    run.assert_equals(whole)


def scenario_a_checkpoint_holds_one_copy_and_resumes_in_another_placement(world):
    run, whole = case.Run(world, pmd.FusedMoE, placement=COPIES), case.Run(None, pmd.MoELayer)
    run.step(0)
    whole.step(0)
    case.move(run, OTHERS)
    pmd.save_checkpoint(world.folder, run.model, run.optimizer)
    stored, gathered = checkpoints.stored(world.folder), pmd.gather_state_dict(run.model)
    assert set(gathered) == set(whole.values())
    for key, values in whole.values().items():
        assert_allclose(stored[key], values, atol=2e-5)
        assert_array_equal(gathered[key].numpy(), stored[key])
    resumed = case.Run(world, pmd.MoELayer, placement=COPIES)
    pmd.load_checkpoint(world.folder, resumed.model, resumed.optimizer)
    case.move(resumed, None, OTHERS)
    resumed.step(1)
    whole.step(1)
    resumed.assert_equals(whole)


def scenario_copies_start_equal_and_a_later_difference_is_found(world):
    def draw(layer):
        for parameter in layer.parameters(include_sublayers=False):
            parameter.set_value(paddle.randn(parameter.shape))

    def serve(model):
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            optimizer = pmd.distributed_optimizer(case.adamw(model, None), model)
        return optimizer

    for kind in KINDS:
        run = case.Run(world, kind, placement=COPIES, prepare=lambda model: model.apply(draw))
        assert case.assert_copies_are_bit_equal(run.values()) == 18
        with paddle.LazyGuard():
            run.bare = model = case.Model(kind, placement=COPIES)
        with pytest.raises(ValueError, match="has no values yet"):
            serve(model)
        for parameter in model.parameters():
            parameter.initialize()
        optimizer = serve(model)
        assert case.assert_copies_are_bit_equal(run.values()) == 18
        pmd.check_copies(model)
        if world.rank == 2:
            draw(
                model.moe[1].experts if kind is pmd.FusedMoE else model.moe[1].experts["4"].up_proj
            )
        with pytest.raises(RuntimeError, match=r"moe.1.experts.\d have drifted apart: rank 2's"):
            pmd.check_copies(model)
        with pytest.warns(RuntimeWarning, match="after 0 steps, the copies of moe.1.experts"):
            optimizer.step()


def scenario_copies_are_never_trained_apart(world):
    model = case.Model(pmd.FusedMoE, placement=COPIES)
    optimizer, before = case.adamw(model, None), checkpoints.snapshot(model)
    model(paddle.randn([3, case.H])).sum().backward()
    with pytest.raises(ValueError, match=r"has copies of experts.*pmd.distributed_optimizer"):
        optimizer.step()
    checkpoints.assert_same(checkpoints.snapshot(model), before)
    with pytest.raises(ValueError, match="Lamb goes by the norm of a whole tensor"):
        pmd.distributed_optimizer(paddle.optimizer.Lamb(parameters=model.parameters()), model)
    if world.rank == 1:
        model.moe[0].experts.down.stop_gradient = True
    with pytest.raises(ValueError, match="ranks 0 and 1 disagree on how many values expert 0"):
        pmd.distributed_optimizer(optimizer, model)
    model = case.Model(pmd.FusedMoE, placement=OTHERS if world.rank == 2 else COPIES)
    with pytest.raises(ValueError, match="ranks 0 and 2 disagree on the placement"):
        pmd.distributed_optimizer(case.adamw(model, None), model)


def scenario_a_refused_move_raises_on_every_rank_and_changes_nothing(world):
    fault = []

    def make_expert(expert_id):
        if fault and world.rank == 3:
            return fault[0]()
        return pmd.SwiGLU(case.H, case.INNER)

    run = case.Run(world, pmd.MoELayer, placement=COPIES, experts=make_expert)
    whole = case.Run(None, pmd.MoELayer)
    run.step(0)
    before, good = checkpoints.snapshot(run.model, run.optimizer), {"moe.0": None, "moe.1": OTHERS}

    def refused(text, placements=good, optimizer=run.optimizer, error=ValueError):
        with pytest.raises(error, match=text):
            pmd.rebalance(run.model, optimizer, placements)
        checkpoints.assert_same(checkpoints.snapshot(run.model, run.optimizer), before)
        assert [one.dispatcher.placement for one in run.bare.moe] == [COPIES] * 2

    def on_one(placements):
        return good | placements if world.rank == 1 else good

    refused(
        r"rank 1: for the layer at 'moe.1', placement\[7\] is 4", on_one({"moe.1": [0] * 7 + [4]})
    )
    refused("placement has 3 ranks; expected one per expert", on_one({"moe.1": [0, 1, 2]}))
    refused("distinct ranks", on_one({"moe.1": [[1, 1]] * 8}))
    refused("disagree on the placement for the layer at 'moe.1'", on_one({"moe.1": COPIES}))
    refused("rank 1: placements has the path 'moe.2'", on_one({"moe.2": OTHERS}))
    refused("placements is of type list", OTHERS, error=TypeError)
    refused("only one of ranks 0 and 2 gives", optimizer=None if world.rank == 2 else run.optimizer)
    refused("is not the one given", optimizer=None)
    refused("not the one that distributed_optimizer", optimizer=case.adamw(run.bare, None))
    fault.append(lambda: pmd.SwiGLU(case.H, 2))
    refused(r"rank 3: experts\(6\) gives the tensors")
    fault[0] = lambda: 1 / 0
    refused("division by zero", error=ZeroDivisionError if world.rank == 3 else RuntimeError)
    fault.clear()
    run.backward(1)
    refused("have gradients, which would be lost")
    run.optimizer.clear_grad()

    stale, state = run.model.parameters(), paddle.get_rng_state()[0].current_seed()
    case.move(run, [3] * 8)
    assert paddle.get_rng_state()[0].current_seed() == state
    if world.rank < 3:
        with pytest.raises(ValueError, match="list them again"):
            pmd.clip_grad_norm_(stale, 1.0)
    run.step(1)
    for step in range(2):
        whole.step(step)
    run.assert_equals(whole)


def scenario_a_model_moves_without_an_optimizer_and_its_copy_stays(world):
    x = paddle.to_tensor(world.rng.normal(size=(5, case.H)), "float32")
    for kind in KINDS:
        paddle.seed(1)
        model = case.Model(kind)
        model.eval()
        expected, twin = model(x).numpy(), copy.deepcopy(model)
        load = pmd.ExpertLoad()
        load.record(model.moe[0].counts)
        with mock.patch("paddle_moe_dispatch.moving.transfer.ROUND_BYTES", 300):
            pmd.rebalance(twin, None, {"moe.0": pmd.balanced_placement(load, spare=4)})
        assert len(twin.moe[0].dispatcher.local_experts) == 3
        assert len(model.moe[0].dispatcher.local_experts) == 2
        assert not any(one.training for one in twin.sublayers())
        for one in (model, twin):
            assert_allclose(one(x).numpy(), expected, atol=1e-5)
        model.train()


def scenario_a_move_takes_the_memory_of_one_layer(world):
    sizes, depth = (128, 256), 6
    run = case.Run(world, pmd.FusedMoE, sizes=sizes, depth=depth)
    run.step(0)
    one_layer = 2 * 3 * sizes[0] * sizes[1] * 4 * 3  # two experts, each with two moments
    write, peaks = pmd.checkpoint.windows.Window.write, []

    def measured(window, values):
        write(window, values)
        peaks.append(memory_in_use())

    held, start = run.model.parameters(), memory_in_use()
    with mock.patch.object(pmd.checkpoint.windows.Window, "write", measured):
        case.move(run, [3, 3, 0, 0, 1, 1, 2, 2])
    extra, left = (max(peaks) - start) / one_layer, (memory_in_use() - start) / one_layer
    print(f"a move of {depth} layers took {extra:.2f} layers' memory, and kept {left:.2f}")
    assert held and extra < 2 and left < 0.3


test_on_ranks = on_ranks(__name__, [("gloo", 4)])
