"""Ranks that share a seed do not share experts, however late those get their values."""

import copy
import warnings
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import paddle
from support.memory import memory_in_use
from support.ranks import TWO, on_ranks

import paddle_moe_dispatch as pmd

H, E = 8, 8


def make(kind, **options):
    paddle.seed(3)
    return paddle.nn.Sequential(*(kind(H, 4, E, 2, **options) for _ in range(2)))


def lazily(kind, **options):
    with paddle.LazyGuard():
        model = make(kind, **options)
    for parameter in model.parameters():
        parameter.initialize()
    return model


def draw_own(layer):
    if not hasattr(layer, "selection_bias"):  # so nothing is drawn between two layers' experts
        for parameter in layer.parameters(include_sublayers=False):
            paddle.nn.initializer.Normal(0, 0.02)(parameter)


def by_apply(kind, **options):
    return make(kind, **options).apply(draw_own)


def values_of(model):
    return {key: one.numpy() for key, one in pmd.gather_state_dict(model).items()}


def count_distinct(model):
    return len({one.tobytes() for key, one in values_of(model).items() if "down_proj" in key})


def optimize(model):
    return pmd.distributed_optimizer(paddle.optimizer.SGD(parameters=model.parameters()), model)


def scenario_late_values_are_distinct(world):
    for build in (lazily, by_apply):
        for kind in (pmd.MoELayer, pmd.FusedMoE):
            model = build(kind)
            assert count_distinct(model) == 2 * E, (build, kind)
            with warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                optimize(model)


def scenario_late_values_are_those_of_one_rank(world):
    for build in (lazily, by_apply):
        found, whole = values_of(build(pmd.MoELayer)), build(pmd.MoELayer, expert_parallel=False)
        for key, expected in whole.state_dict().items():
            assert_array_equal(found[key], expected.numpy(), key)


def scenario_apply_follows_the_seed_and_draws_nothing_itself(world):
    model, drawn = make(pmd.MoELayer), []
    for seed in (1, 2, 1):
        paddle.seed(seed)
        drawn.append(values_of(model.apply(draw_own))["0.experts.0.up_proj.weight"].copy())
    assert np.array_equal(drawn[0], drawn[2]) and not np.array_equal(drawn[0], drawn[1])
    paddle.seed(1)
    expected, seen = paddle.rand([4]).numpy(), []
    paddle.seed(1)
    model.apply(seen.append)
    assert_array_equal(paddle.rand([4]).numpy(), expected)
    assert sorted(map(id, seen)) == sorted(map(id, model.sublayers(include_self=True)))


def scenario_apply_draws_afresh_for_each_copy_of_a_layer_and_each_call(world):
    for kind in (pmd.MoELayer, pmd.FusedMoE):
        layer = kind(H, 4, E, 2)
        model = paddle.nn.Sequential(layer, copy.deepcopy(layer)).apply(draw_own)
        assert count_distinct(model) == 2 * E
        before = values_of(layer)["experts.0.up_proj.weight"].copy()
        first, second = (
            values_of(layer.apply(draw_own))["experts.0.up_proj.weight"].copy() for _ in range(2)
        )
        assert (first != before).all() and (second != first).all()


def scenario_a_rank_with_no_experts_keeps_the_others_random_state(world):
    for kind in (pmd.MoELayer, pmd.FusedMoE):
        drawn = []
        for options in ({"placement": [0] * E}, {"expert_parallel": False}):
            by_apply(kind, **options)
            drawn.append(paddle.rand([4]).numpy())
        assert_array_equal(*drawn)


def scenario_repeats_get_a_warning_and_clones_do_not(world):
    for kind in (pmd.MoELayer, pmd.FusedMoE):
        model = make(kind)
        for parameter in model.parameters():
            paddle.nn.initializer.Normal(0, 0.02)(parameter)
        with pytest.warns(RuntimeWarning, match="at '0' has only 4 distinct experts of 8"):
            optimize(model)
        state = values_of(model)
        for key in state:
            if ".experts." in key:
                layer, _, _, *rest = key.split(".")
                state[key] = state[".".join([layer, "experts", "0", *rest])]
        model.set_state_dict(state)
        assert count_distinct(model) == 2
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            optimize(model)


def scenario_looking_for_repeats_copies_no_whole_stack(world):
    """Paddle's `numpy` copies all the memory that a view shares."""
    layer, numpy, growths = pmd.FusedMoE(256, 256, E, 2), paddle.Tensor.numpy, []

    def measured(tensor):
        before, values = memory_in_use(), numpy(tensor)
        growths.append(memory_in_use() - before)
        return values

    with mock.patch.object(paddle.Tensor, "numpy", measured):
        optimize(layer)
    assert len(growths) > E and max(growths) < 256 * 256 * 4  # one expert's smaller matrix


test_on_ranks = on_ranks(__name__, TWO)
