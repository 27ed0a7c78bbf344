"""What would train wrongly raises on every rank, or warns, and says what to change."""

import itertools
import warnings
from dataclasses import replace
from unittest import mock

import pytest
from support import layout_case as case
from support import layouts, paddle
from support.layout_case import Run
from support.layouts import LAYOUTS, Layout
from support.ranks import on_ranks
from support.training_case import needs_fleet

import paddle_moe_dispatch as pmd

pytestmark = needs_fleet


def assert_refused(layout, message, **options):
    with layouts.started(layout):
        run = Run(layout, finish=False, **options)
        with pytest.raises(ValueError, match=message):
            pmd.distributed_optimizer(run.optimizer, run.model)


def scenario_segment_parallelism(world):
    assert_refused(Layout(data=2, segments=2), "Set sep_degree to 1")


def scenario_settings_that_are_not_served(world):
    """They are set late, since most need a GPU. A stage with no MoE layer raises too."""
    for name, section, setting in (
        ("pipeline", "pp_configs", "dp_comm_overlap"),
        ("sharding_pipeline", "pp_configs", "sharding_comm_overlap"),
        ("split_param_experts_2", "sharding_configs", "comm_overlap"),
        ("sharding_experts_2", "sharding_configs", "tensor_fusion"),
    ):
        with layouts.started(LAYOUTS[name]):
            run = Run(LAYOUTS[name], [None, pmd.FusedMoE], finish=False)
            setattr(
                layouts.fleet.fleet._user_defined_strategy.hybrid_configs[section], setting, True
            )
            with pytest.raises(ValueError, match=f"{section}.{setting} is not served.*False"):
                pmd.distributed_optimizer(run.optimizer, run.model)


def scenario_an_optimizer_that_is_not_fleets_or_is_ours_already(world):
    with layouts.started(LAYOUTS["pipeline"]):
        run = Run(LAYOUTS["pipeline"], [pmd.FusedMoE, None])
        with pytest.raises(ValueError, match=r"is a SGD.*\(fleet.distributed_optimizer\("):
            pmd.distributed_optimizer(case.sgd(run.bare.parameters(), None), run.model)
        with pytest.raises(ValueError, match="already from distributed_optimizer"):
            pmd.distributed_optimizer(run.optimizer, run.model)


def scenario_fleets_optimizer_alone(world):
    names = ["pipeline", "tensor", "sharding_experts_2", "split_param_data"]
    for name in names + ["split_param_experts_2"] * layouts.IS_PADDLE_2:
        with layouts.started(LAYOUTS[name]):
            run = Run(LAYOUTS[name], finish=False)
            start = run.values()
            with pytest.raises(ValueError, match=r"alone would .* pmd\.distributed_optimizer"):
                run.train(range(1))
        assert all((start[key] == values).all() for key, values in run.values().items())
    with layouts.started(LAYOUTS["tensor_experts_2"]):  # data-parallel ranks are replicas here
        run = Run(LAYOUTS["tensor_experts_2"], finish=False)
        with pytest.warns(UserWarning, match=r"unscaled.* pmd\.distributed_optimizer"):
            run.train(range(1))


def scenario_each_parameters_own_norm_on_stacked_experts(world):
    def lamb(parameters, _):
        return paddle.optimizer.Lamb(parameters=parameters)

    def by_norm(parameters, _):
        return case.sgd(parameters, paddle.nn.ClipGradByNorm(1.0))

    for name, make in (("Lamb", lamb), ("ClipGradByNorm", by_norm)):
        for layout in (LAYOUTS["data"], LAYOUTS["sharding_experts_2"]):
            with layouts.started(layout):
                options = {"make_optimizer": make, "placement": [0] * 8}  # rank 1 has no stack
                with pytest.raises(ValueError, match=f"{name} goes by the norm .* Use MoELayer"):
                    Run(layout, [pmd.FusedMoE], **options)
                Run(layout, [pmd.MoELayer], **options)


def scenario_a_group_across_stages(world):
    early, everyone = pmd.MoELayer(4, 4, 4, 2), paddle.distributed.get_group()
    with layouts.started(LAYOUTS["pipeline"]):
        with pytest.raises(ValueError, match="this pipeline stage has only"):
            pmd.MoELayer(4, 4, 4, 2, group=everyone)
        optimizer = layouts.fleet.distributed_optimizer(case.sgd(early.parameters(), None))
        with pytest.raises(ValueError, match="this pipeline stage has only"):
            pmd.distributed_optimizer(optimizer, early)


def scenario_replicas_with_different_placements(world):
    placement = [0, 1] * 4 if world.rank < 2 else [1, 0] * 4
    assert_refused(LAYOUTS["data"], "ranks 0 and 2 .* same placement", placement=placement)


def scenario_ranks_whose_layers_differ_in_an_option(world):
    for name, odd in [
        ("aux_loss_global", True),
        ("sequence_parallel", True),
        ("weights_on_input", True),
        ("activation", "clamped_swiglu"),
    ]:
        layer = pmd.FusedMoE(4, 4, 4, 2, **{name: odd} if world.rank == 2 else {})
        optimizer = paddle.optimizer.SGD(parameters=layer.parameters())
        with pytest.raises(ValueError, match=f"disagree on {name} .*rank 2 has {odd!r} and rank 0"):
            pmd.distributed_optimizer(optimizer, layer)


def scenario_an_ep_degree_that_fleet_ignores(world):
    if layouts.IS_PADDLE_2:
        pytest.skip("Paddle 2 has no ep_degree")
    strategy = layouts.strategy_for(Layout(sharding=4))
    strategy.hybrid_configs = {"ep_degree": 2, "moe_sharding_degree": 2}
    with layouts.ready_for(Layout()):
        layouts.fleet.init(is_collective=True, strategy=strategy)
        with pytest.raises(ValueError, match=r"ignores ep_degree unless .*'order'"):
            pmd.expert_groups()


def scenario_group_sharded_parallel(world):
    spread = pmd.FusedMoE(4, 4, 4, 2, placement=[0, 0, 1, 2])  # the last rank has no experts
    whole = pmd.MoELayer(4, 4, 4, 2, expert_parallel=False)
    for layer, level in itertools.product((spread, whole), ("os", "os_g", "p_g_os")):
        optimizer = case.adamw(layer.parameters(), None)
        with (
            mock.patch.object(paddle, "get_device", lambda: "gpu:0"),  # or Paddle itself refuses
            pytest.raises(ValueError, match=f"group_sharded_parallel at level .*'{level}'"),
        ):
            paddle.distributed.sharding.group_sharded_parallel(layer, optimizer, level)


def scenario_a_pipeline_whose_losses_were_never_scaled(world):
    with layouts.started(LAYOUTS["pipeline"]):
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always")
            Run(LAYOUTS["pipeline"])
            with mock.patch.object(pmd, "set_aux_loss_scale"):
                Run(LAYOUTS["pipeline"], aux_loss_weight=0, z_loss_weight=0)
        assert not [one for one in found if "set_aux_loss_scale" in str(one.message)]
        with (
            mock.patch.object(pmd, "set_aux_loss_scale"),
            pytest.warns(UserWarning, match=r"set_aux_loss_scale\(model, 1 / accumulate_steps\)"),
        ):
            Run(LAYOUTS["pipeline"])


def scenario_paddles_clip_makes_routers_drift(world):
    layout = replace(LAYOUTS["data"], experts=0)
    with layouts.started(layout):
        run = Run(layout, make_optimizer=case.sgd, clip=None)
        with pytest.warns(RuntimeWarning, match=r"router.weight have drifted.*pmd.clip_grad_norm_"):
            for step in range(2):
                run.backward(step)
                paddle.nn.utils.clip_grad_norm_(run.bare.parameters(), case.CLIP)
                run.step()
        with pytest.raises(RuntimeError, match="have drifted apart"):
            pmd.check_copies(run.model)


def scenario_any_copy_that_differs_is_named(world):
    with layouts.started(LAYOUTS["tensor_experts_2"]):
        run = Run(LAYOUTS["tensor_experts_2"])
        for name, source in (
            ("1.moe.experts.down", 1),
            ("0.dense.up.weight", 1),
            ("1.moe.shared_gate.weight", 0),
        ):
            parameter = dict(run.bare.named_parameters())[name]
            before = parameter.numpy()
            parameter.set_value(before + 0.25 * (world.rank == 3))
            message = f"{name} have drifted apart: rank 3's differs from rank {source}'s by 0.25"
            with pytest.raises(RuntimeError, match=message):
                pmd.check_copies(run.model)
            parameter.set_value(before)
        pmd.check_copies(run.model)


test_on_ranks = on_ranks(__name__, [("gloo", 4)])
