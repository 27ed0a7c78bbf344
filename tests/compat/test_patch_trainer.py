"""Ranks under PaddleFormers' Trainer make the update of one rank, and resume it."""

import pytest
from support import formers_case as case
from support import paddle
from support.formers_case import FAMILIES, assert_same, make, spread
from support.ranks import on_ranks
from support.trainer_case import CLIP, assert_one_ranks_update, resume, trainer_for

import paddle_moe_dispatch as pmd

pytestmark = case.needs_paddleformers


def scenario_a_patched_model_gets_one_ranks_update(world):
    for family in FAMILIES:
        models = spread(family), make(family)
        assert_one_ranks_update(world, *models, world.folder, family)


def scenario_accumulation_master_gradients_and_recompute(world):
    for family, options in (
        ("deepseek_v3", {"gradient_accumulation_steps": 2}),
        ("glm4_moe", {"main_grad": True, "gradient_accumulation_steps": 2}),
        ("gpt_oss", {"main_grad": True}),
        ("qwen3_moe", case.RECOMPUTE),
    ):
        models = spread(family), make(family)
        if options is case.RECOMPUTE:
            case.recompute_layers(models[0])
        assert_one_ranks_update(world, *models, world.folder, family, **options)


def scenario_ernies_own_spread_experts_get_one_ranks_update(world):
    """Without the balancing loss, whose shares this layout takes over both ranks' tokens."""
    model = make("ernie4_5_moe", moe_group="world", router_aux_loss_coef=0)
    pmd.compat.patch(model)
    whole = make("ernie4_5_moe", router_aux_loss_coef=0)
    assert_one_ranks_update(world, model, whole, world.folder, "ERNIE")


class Own(paddle.nn.Layer):
    def __init__(self, kind, seed=0, **options):
        super().__init__()
        paddle.seed(seed)
        with paddle.utils.unique_name.guard():
            self.embed = paddle.nn.Embedding(case.VOCABULARY, 8)
            self.moe = kind(8, 6, 4, 2, **options)
            self.head = paddle.nn.Linear(8, case.VOCABULARY)

    def forward(self, input_ids, labels):
        x = self.embed(input_ids) * 8
        return paddle.nn.functional.cross_entropy(self.head(self.moe(x)), labels)


def scenario_our_own_layers_get_one_ranks_update(world):
    for kind in (pmd.MoELayer, pmd.FusedMoE):
        for clip in (0.0, CLIP):
            models = Own(kind), Own(kind, expert_parallel=False)
            trainer = assert_one_ranks_update(
                world, *models, world.folder, kind.__name__, max_grad_norm=clip
            )
    optimizer = trainer.optimizer
    trainer.train()
    assert trainer.optimizer is optimizer  # and not one that scales the experts' gradients twice


def scenario_checkpoints_resume(world):
    for name, build, form in (
        ("deepseek_v3", spread, "flex_checkpoint"),
        ("gpt_oss", spread, "flex_checkpoint"),
        ("glm4_moe", spread, "unified_checkpoint"),
        (pmd.MoELayer, Own, "flex_checkpoint"),
        (pmd.FusedMoE, Own, "flex_checkpoint"),
    ):
        label = getattr(name, "__name__", name)
        assert_same(*resume(build(name), build(name), world.folder / label, form), label, 0)


def scenario_checkpoints_resume_unpatched_with_every_expert(world):
    for family in FAMILIES:
        model, whole = spread(family), make(family)
        if family == "glm4_moe":  # no expert may be idle, or the unpatched one's update is skipped
            for block in case.blocks_of(model):
                block.gate.e_score_correction_bias.zero_()
        options = {"use_expert_parallel": False}
        if family == "ernie4_5_moe":  # unpatched, it fails in DataParallel's reducer; this skips it
            options["recompute_granularity"] = "selective"
        found, expected = resume(model, whole, world.folder / family, **options)
        assert_same(found, case.own_part(world, expected, found), family)
    models = Own(pmd.FusedMoE), Own(pmd.FusedMoE, expert_parallel=False)
    found, expected = resume(*models, world.folder / "own", use_expert_parallel=False)
    assert_same(found, case.own_part(world, expected, found), "FusedMoE")


def scenario_settings_that_would_lose_experts_are_refused(world):
    unified = {"save_checkpoint_format": "unified_checkpoint"}
    for model, options, message in (
        (spread("qwen3_moe"), {"use_expert_parallel": False}, "needs use_expert_parallel=True"),
        (Own(pmd.MoELayer), {"use_expert_parallel": False}, "needs use_expert_parallel=True"),
        (spread("gpt_oss"), unified, "only one rank's part"),
        (Own(pmd.FusedMoE), unified, "only one rank's part"),
        (Own(pmd.FusedMoE, placement=[0, 1, 0, 1]), {}, "'moe' has a placement"),
    ):
        with pytest.raises(ValueError, match=message):
            pmd.compat.patch_trainer(trainer_for(model, world.folder, **options))


test_on_ranks = on_ranks(__name__, case.TWO, case.QUEUE)
