"""`patch` on the blocks that PaddleFormers builds under fleet's `ep_degree`."""

import copy
import functools

import pytest
from support import formers_case as case
from support import paddle
from support.formers_case import assert_same, make, results_of, tokens
from support.ranks import on_ranks

import paddle_moe_dispatch as pmd

pytestmark = case.needs_paddleformers


@functools.cache
def start_fleet():
    from paddle.distributed import fleet

    case.load()
    from paddleformers.nn.moe_deepep import modular_moe_layer
    from paddleformers.transformers import moe_layer

    for module in (moe_layer, modular_moe_layer):  # its own cannot be built without DeepEP
        module.MoEFlexTokenDispatcher = pmd.compat.MoEFlexTokenDispatcher
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {
        "order": ["dp", "moe_sharding", "sharding", "pp", "sep", "ep", "mp"],
        "dp_degree": 1,
        "sharding_degree": 2,
        "ep_degree": 2,
        "moe_sharding_degree": 1,
    }
    strategy.hybrid_configs["sharding_configs"].split_param = True
    with pmd.safe_gloo_groups():
        fleet.init(is_collective=True, strategy=strategy)
    return fleet.get_hybrid_communicate_group()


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


def scenario_logits_and_gradients(world):
    start_fleet()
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


def scenario_a_family_with_no_block_for_ranks_takes_fleets_group(world):
    group = start_fleet().get_expert_parallel_group()
    for family in ("qwen2_moe", "gpt_oss"):
        model, ids = make(family), tokens(world.rank)
        pmd.compat.patch(model, group=group)
        found = results_of(model, ids)
        expected = case.sum_experts(results_of(make(family), ids))
        assert_same(found, case.own_part(world, expected, found), family)


def scenario_another_group_is_refused(world):
    start_fleet()
    alone = [pmd.new_group([rank]) for rank in range(world.size)][world.rank]
    with pytest.raises(ValueError, match=r"has its experts on ranks \[0, 1\] already"):
        pmd.compat.patch(make("qwen3_moe"), group=alone)


test_on_ranks = on_ranks(__name__, case.TWO, f"{case.QUEUE}-fleet")
