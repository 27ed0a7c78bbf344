"""Clipping by hand, uneven models and fleet's settings, across the layouts."""

import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import layout_case as case
from support import layouts, paddle
from support.layout_case import Run
from support.layouts import LAYOUTS, ONE_RANK, Layout
from support.ranks import on_ranks
from support.training_case import needs_fleet

import paddle_moe_dispatch as pmd

pytestmark = needs_fleet

dist = paddle.distributed


def assert_trains_as_one_rank(layout, adjust=lambda run: None, steps=range(2), **options):
    options = {"make_optimizer": case.sgd} | options
    whole = Run(layout.on_one_rank, **options)
    whole.train(steps)
    with layouts.started(layout):
        run = Run(layout, **options)
        adjust(run)
        run.train(steps)
    assert case.largest_difference(run, whole) < 1e-5, layout


def scenario_without_clipping_no_factor_is_common_to_all_gradients(world):
    for name in ("pipeline", "tensor", "sequence", "sharding_data", "split_param_sequence"):
        assert_trains_as_one_rank(LAYOUTS[name], steps=range(1), clip=None)


def clipped_by_hand(run, clip, orders):
    norms = []
    for step, order in enumerate(orders):
        run.backward(step)
        norms.append(clip(run.bare.parameters(), 0.02, order).item())
        run.step()
    return norms


def scenario_clip_grad_norm(world):
    options, orders = {"make_optimizer": case.sgd, "clip": None}, (2, math.inf, 1)
    whole = Run(ONE_RANK, **options)
    expected = clipped_by_hand(whole, numpy_clip, orders)
    assert min(expected) > 0.02
    for name in ("data", "pipeline", "sequence", "sharding_data", "split_param_sequence"):
        with layouts.started(LAYOUTS[name]):
            run = Run(LAYOUTS[name], **options)
            assert_allclose(clipped_by_hand(run, pmd.clip_grad_norm_, orders), expected, rtol=1e-5)
        assert case.largest_difference(run, whole) < 1e-5, name


@paddle.no_grad()
def numpy_clip(parameters, limit, order):
    norm = np.linalg.norm(np.concatenate([one.grad.numpy().ravel() for one in parameters]), order)
    for parameter in parameters:
        parameter.grad.scale_(min(limit / float(norm), 1))
    return norm


def scenario_a_norm_that_is_not_finite_raises_on_every_rank(world):
    layer = pmd.FusedMoE(case.H, 8, case.E, 2)
    layer(paddle.ones([4, case.H])).sum().backward()
    layer.experts.down.grad.scale_(math.nan if world.rank == 1 else 1)
    for order in (2, math.inf):
        with pytest.raises(RuntimeError, match="norm is nan"):
            pmd.clip_grad_norm_(layer, 1, order, error_if_nonfinite=True)


def scenario_a_stage_with_no_experts_and_tied_weights(world):
    for layout in (LAYOUTS["pipeline"], Layout(pipeline=2, sharding=2, split_param=True)):
        assert_trains_as_one_rank(layout, kind=[None, pmd.FusedMoE], tie=True)


def scenario_uneven_placements_under_sharding(world):
    for name in ("sharding_experts_4", "split_param_experts_4"):
        assert_trains_as_one_rank(LAYOUTS[name], kind=pmd.MoELayer, placement=[0] * 5 + [2, 2, 3])
    assert_trains_as_one_rank(LAYOUTS["sharding_experts_2"], placement=[1] * case.E)


def scenario_layers_that_are_not_spread(world):
    assert_trains_as_one_rank(replace(LAYOUTS["split_param_data"], experts=1))


def scenario_settings_that_move_gradients(world):
    layout = Layout(pipeline=2, sharding=2, split_param=True, main_grad=True)
    delayed = ("pp_configs", "delay_scale_loss", True)
    assert_trains_as_one_rank(replace(layout, settings=(delayed,)))
    if not layouts.IS_PADDLE_2:
        released = ("pp_configs", "release_gradients", True)
        assert_trains_as_one_rank(replace(layout, settings=(delayed, released)))


def scenario_main_grad_under_plain_data_parallelism(world):
    """`DataParallel` does not average it."""
    layout = replace(LAYOUTS["data"], main_grad=True)
    assert_trains_as_one_rank(layout)
    options = {"make_optimizer": case.sgd, "clip": None}
    expected = clipped_by_hand(Run(ONE_RANK, **options), numpy_clip, [2])
    with layouts.started(layout):
        found = clipped_by_hand(Run(layout, **options), pmd.clip_grad_norm_, [2])
    assert_allclose(found, expected, rtol=1e-5)


class Transposed(paddle.nn.Linear):
    def __init__(self, _):
        super().__init__(case.H, case.H)

    def forward(self, x):
        return paddle.nn.functional.linear(x, self.weight.t(), self.bias)


def scenario_gradients_that_are_not_contiguous(world):
    for name in ("data", "sharding_experts_2"):
        layout = replace(LAYOUTS[name], micro_batches=1)  # a sum of two would be contiguous
        assert_trains_as_one_rank(layout, kind=pmd.MoELayer, experts=Transposed)


def scenario_frozen_experts(world):
    def freeze(parameters, clip):
        for parameter in parameters:
            parameter.stop_gradient = parameter.ndim == 3
        return case.sgd([one for one in parameters if one.trainable], clip)

    for name in ("tensor_experts_2", "sharding_experts_2", "split_param_experts_2"):
        assert_trains_as_one_rank(LAYOUTS[name], steps=range(1), make_optimizer=freeze)


def scenario_a_router_that_paddles_own_hooks_sum(world):
    def hook_routers(run):
        for layer in pmd.moe_layers(run.bare).values():
            case.sequence.mark_as_sequence_parallel_parameter(layer.router.weight)
        steps = run.layout.micro_batches
        case.sequence.register_sequence_parallel_allreduce_hooks(run.bare, steps, False)

    assert_trains_as_one_rank(LAYOUTS["sequence"], hook_routers)


def scenario_the_default_group_under_ep_degree(world):
    """Fleet's wrapper copies each `expert` over its own replica group."""
    if layouts.IS_PADDLE_2:
        pytest.skip("Paddle 2 has no ep_degree")
    assert_trains_as_one_rank(LAYOUTS["ep_degree_sequence"], group=None)


def scenario_the_groups_of_each_layout(world):
    rank, pair = world.rank, [world.rank // 2 * 2, world.rank // 2 * 2 + 1]
    with layouts.started(LAYOUTS["pipeline"]):
        stage = [rank % 2, rank % 2 + 2]
        assert pmd.MoELayer(4, 4, 4, 2).group.ranks == stage
        assert pmd.Dispatcher(4).num_ranks == 4
        assert [one.ranks for one in pmd.expert_groups()] == [stage, [rank]]
        assert [one.ranks for one in pmd.expert_groups(1)] == [[rank], stage]
        with pytest.raises(ValueError, match="a divisor of a pipeline stage's size, 2"):
            pmd.expert_groups(4)
    if not layouts.IS_PADDLE_2:
        with layouts.started(LAYOUTS["ep_degree"]):
            hcg = layouts.fleet.get_hybrid_communicate_group()
            group, replicas = pmd.expert_groups()
            assert group is hcg.get_expert_parallel_group() and group.ranks == pair
            assert replicas is hcg.get_moe_sharding_parallel_group()
            assert pmd.MoELayer(4, 4, 4, 2, group=group).replica_group is replicas


def scenario_sharding_keeps_each_state_once(world):
    """Adam's first moments, over all ranks, against the model. V2 pads each parameter."""
    size = sum(one.size for one in Run(ONE_RANK).values().values())
    for name, most in (("sharding_experts_2", 1), ("split_param_experts_2", 1.2)):
        with layouts.started(LAYOUTS[name]):
            run = Run(LAYOUTS[name])
            run.train(range(1))
        state = run.optimizer.state_dict()
        mine = sum(int(one.size) for key, one in state.items() if "moment1" in key)
        total = paddle.to_tensor([mine])
        dist.all_reduce(total)
        assert size <= total.item() <= most * size and mine < size / 3, (name, size, mine)


test_on_ranks = on_ranks(__name__, [("gloo", 4)])
