"""`patch` on the blocks that PaddleFormers builds under fleet's `ep_degree`."""

import contextlib
import copy
import importlib
from unittest import mock

import pytest
from support import formers_case as case
from support import paddle
from support.formers_case import assert_same, make, results_of, tokens
from support.layouts import Layout, started
from support.ranks import on_ranks
from support.trainer_case import assert_one_ranks_update, trainer_for

import paddle_moe_dispatch as pmd

pytestmark = case.needs_paddleformers


@contextlib.contextmanager
def under_fleet():
    """The blocks' own dispatcher cannot be built without DeepEP, nor the Trainer's optimizer
    without a class that Paddle 3.3.1 lacks."""
    case.load()
    ours = pmd.compat.MoEFlexTokenDispatcher
    with contextlib.ExitStack() as stack:
        for module in ("transformers.moe_layer", "nn.moe_deepep.modular_moe_layer"):
            module = importlib.import_module(f"paddleformers.{module}")
            stack.enter_context(mock.patch.object(module, "MoEFlexTokenDispatcher", ours))
        module = importlib.import_module("paddleformers.utils.moe_hybrid_parallel_optimizer")
        stack.enter_context(mock.patch.object(module, "MuonShardingOptimizer", type("No", (), {})))
        stack.enter_context(started(Layout(sharding=2, ep_degree=2, split_param=True)))
        yield


def fleets_group():
    return paddle.distributed.fleet.get_hybrid_communicate_group().get_expert_parallel_group()


class LocalExchange:
    """What DeepEP does for a block, if one rank holds every expert."""

    def token_permutation(self, x, scores, _):
        self.shape, rows = x.shape, x.reshape([-1, x.shape[-1]])
        scores = scores.reshape([len(rows), -1])
        pairs = paddle.nonzero(scores.t() > 0)
        self.tokens, self.weights = pairs[:, 1], scores.t().gather_nd(pairs)
        return rows.gather(self.tokens), paddle.bincount(pairs[:, 0], minlength=case.E).tolist()

    def token_unpermutation(self, y, _):
        out = paddle.zeros(self.shape).reshape([-1, y.shape[-1]])
        out = out.index_add(self.tokens, 0, y * self.weights.unsqueeze(1))
        return out.reshape(self.shape), None


def with_every_expert(model):
    """The unpatched blocks, whose exchanges need a GPU, made to run alone."""
    for block in case.blocks_of(model):
        like = next(one for one in block.experts if one is not None)
        block.experts = paddle.nn.LayerList([copy.deepcopy(like) for _ in range(case.E)])
        block.moe_rank, block.token_dispatcher = 0, LocalExchange()
    return case.fill(model)


@under_fleet()
def scenario_logits_and_gradients(world):
    deep_ep = {"moe_token_dispatcher_type": "deepep"}
    for family, kind, config in (
        ("qwen3_moe", "ModularMoELayer", deep_ep),
        ("qwen3_moe", "ModularMoELayer", deep_ep | {"moe_expert_capacity_factor": 1.0}),
        ("qwen3_moe", "ModularMoELayer", deep_ep | {"num_experts_per_tok": 1}),
        ("glm4_moe", "ModularMoELayer", deep_ep | {"use_unified_moe": True}),
        ("glm4_moe", "Glm4MoeFlexMoE", {"use_unified_moe": False}),
        ("deepseek_v3", "DeepseekV3MoEFlexToken", {}),
        ("deepseek_v3", "DeepseekV3MoEFlexToken", {"seq_aux": False, "scoring_func": "softmax"}),
    ):
        model, ids = make(family, **config), tokens(world.rank)
        assert {type(block).__name__ for block in case.blocks_of(model)} == {kind}
        assert pmd.compat.patch(model) == 2
        found = results_of(model, ids)
        expected = case.sum_experts(results_of(with_every_expert(make(family, **config)), ids))
        assert_same(found, case.own_part(world, expected, found), f"{kind} {config}")


@under_fleet()
def scenario_a_family_with_no_block_for_ranks_takes_fleets_group(world):
    group = fleets_group()
    for family in ("qwen2_moe", "gpt_oss"):
        model, ids = make(family), tokens(world.rank)
        pmd.compat.patch(model, group=group)
        found = results_of(model, ids)
        expected = case.sum_experts(results_of(make(family), ids))
        assert_same(found, case.own_part(world, expected, found), family)


@under_fleet()
def scenario_another_group_is_refused(world):
    alone = [pmd.new_group([rank]) for rank in range(world.size)][world.rank]
    with pytest.raises(ValueError, match=r"has its experts on ranks \[0, 1\] already"):
        pmd.compat.patch(make("qwen3_moe"), group=alone)


HYBRID = {"sharding": "stage1", "split_param": True, "expert_model_parallel_size": 2}


def scenario_the_trainers_own_expert_parallelism(world):
    """Its sharding keeps the parameters in buffers of its own. The blocks for one rank have no
    balancing loss."""
    for family in ("qwen3_moe", "deepseek_v3", "qwen2_moe", "gpt_oss"):
        whole = make(family, router_aux_loss_coef=0)
        with under_fleet():
            model = make(family, router_aux_loss_coef=0)
            pmd.compat.patch(model, group=fleets_group())
            assert_one_ranks_update(
                world, model, whole, world.folder, family, main_grad=True, **HYBRID
            )


@under_fleet()
def scenario_sharding_that_would_mix_experts_is_refused(world):
    for options, message in (
        ({"split_param": False}, "sharding without split_param"),
        ({"expert_model_parallel_size": -1}, "needs an expert_model_parallel_size"),
    ):
        with pytest.raises(ValueError, match=message):
            pmd.compat.patch_trainer(
                trainer_for(make("qwen3_moe"), world.folder, **HYBRID | options)
            )


test_on_ranks = on_ranks(__name__, case.TWO, f"{case.QUEUE}-fleet")
