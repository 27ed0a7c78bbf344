"""`patch` on the real PaddleFormers across ranks, where it spreads the experts itself."""

import numpy as np
import pytest
from support import formers_case as case
from support import paddle
from support.formers_case import FAMILIES, assert_same, make, results_of, spread, state_of, tokens
from support.ranks import on_ranks

from paddle_moe_dispatch.compat import patch

pytestmark = case.needs_paddleformers
dist = paddle.distributed


def scenario_logits_and_gradients(world):
    for family in FAMILIES:
        ids = tokens(world.rank, 1 + world.rank)
        model = spread(family)
        found = results_of(model, ids)
        expected = case.sum_experts(results_of(make(family), ids))
        assert_same(found, case.own_part(world, expected, found), f"{family} on two ranks")
        sizes = [
            sum(int(p.size) for p in case.blocks_of(one)[0].experts.parameters())
            for one in (model, make(family))
        ]
        assert sizes[0] * world.size == sizes[1]


def scenario_a_rank_whose_experts_are_idle_under_data_parallel(world):
    for family in ("glm4_moe", "deepseek_v3"):
        whole, model = make(family), spread(family)
        for block in case.blocks_of(whole) + case.blocks_of(model):
            block.gate.e_score_correction_bias.set_value(np.repeat([9, 0], 4).astype("float32"))
        wrapped = paddle.DataParallel(model, comm_buffer_size=1e-4, last_comm_buffer_size=1e-4)
        found = results_of(wrapped, tokens(world.rank))
        found = {name.removeprefix("_layers."): one for name, one in found.items()}
        each = [results_of(copy_of(whole, family), tokens(rank)) for rank in range(world.size)]
        for name, _ in model.named_parameters():
            total = sum(one[name] for one in each) / (1 if ".experts." in name else world.size)
            np.testing.assert_allclose(found[name], total, atol=1e-5, err_msg=name)
            assert world.rank == 0 or ".experts." not in name or not found[name].any()


def copy_of(model, family):
    other = make(family)
    other.set_state_dict(model.state_dict())
    return other


def scenario_ernies_own_expert_parallelism(world):
    tight = {"moe_capacity": [1.5, 1.5, 1.5]}
    for config in ({}, {"moe_use_aux_free": False, "scoring_func": "sigmoid"}, tight):
        original, patched = (make("ernie4_5_moe", moe_group="world", **config) for _ in range(2))
        assert (
            patch(patched) == 2
            and sum(one is None for one in patched.model.layers[0].mlp.experts) == 4
        )
        found, expected = (results_of(one, tokens(world.rank)) for one in (patched, original))
        assert_same(found, expected, f"ERNIE on two ranks, {config}")
    block = case.blocks_of(patched)[0]
    with pytest.raises(Exception, match="token_type_ids is given"):
        block(paddle.ones([1, 8, 16]), paddle.zeros([1, 9], "int64") if world.rank else None)
    with pytest.raises(ValueError, match="global_aux_loss across ranks"):
        patch(make("ernie4_5_moe", moe_group="world", global_aux_loss=True))


def scenario_save_pretrained_writes_every_expert(world):
    for family in FAMILIES:
        folders = [str(world.folder / f"{family}-{name}") for name in "ab"]
        for folder, build in zip(folders, (spread, make)):
            build(family).save_pretrained(folder, is_main_process=world.rank == 0)
            dist.barrier()
        assert_same(*map(case.files_in, folders), family, 0)
        loaded = case.from_pretrained(family, folders[0])
        assert_same(state_of(loaded), state_of(make(family)), family, 2**-8)


def scenario_fd_fallback_is_not_spread(world):
    with pytest.raises(ValueError, match=r"layers.0.mlp has fd_fallback"):
        patch(make("qwen3_moe", fd_fallback=True), group=dist.get_group())


test_on_ranks = on_ranks(__name__, case.TWO, case.QUEUE)
