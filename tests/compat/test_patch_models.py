"""`patch` on the real PaddleFormers, on one rank, against the unpatched model."""

import copy
import re
from unittest import mock

import numpy as np
import pytest
from support import formers_case as case
from support import paddle
from support.arrays import tensor
from support.formers_case import FAMILIES, assert_same, make, results_of, state_of, tokens
from support.processes import output_of
from support.ranks import on_ranks
from support.trainer_case import assert_one_ranks_update, resume

from paddle_moe_dispatch.compat import patch

pytestmark = case.needs_paddleformers


def pair(family, **config):
    original, patched = make(family, **config), make(family, **config)
    assert patch(patched) == len(case.blocks_of(original)) > 0
    return original, patched


def compare(family, ids=None, **config):
    ids = tokens(1) if ids is None else ids
    expected, found = (results_of(one, ids) for one in pair(family, **config))
    assert_same(found, expected, f"{family} {config}")
    return expected


def scenario_logits_and_gradients(world):
    for family in FAMILIES:
        expected = compare(family)
        assert any(np.abs(one).max() > 0 for name, one in expected.items() if ".experts." in name)
        compare(family, tokens(2, 1, 2))  # most experts are idle


def scenario_no_expert_is_called(world):
    for family in FAMILIES:
        counts = []
        for model in pair(family):
            experts = case.blocks_of(model)[0].experts
            expert = experts[0] if isinstance(experts, paddle.nn.LayerList) else experts
            kind = type(expert)
            with mock.patch.object(kind, "forward", autospec=True, side_effect=kind.forward) as spy:
                results_of(model, tokens(1, 16))
            counts.append(sum(call.args[0] is expert for call in spy.call_args_list))
        assert counts == [1, 0], family


def scenario_options_of_the_config(world):
    for family in ("qwen2_moe", "qwen3_moe", "glm4_moe", "deepseek_v3"):
        compare(family, fd_fallback=True)
        compare(family, norm_topk_prob=False, hidden_act="gelu_tanh")
        # Enough tokens for every expert: Qwen's block adds an idle one's bias to the first token.
        compare(family, tokens(1, 16), mlp_bias=True, fuse_swiglu=True, hidden_act="relu")
    compare("qwen3_moe", fd_fallback=True, hidden_act="relu", mlp_only_layers=[0])
    compare("qwen3_moe", num_experts_per_tok=1, norm_topk_prob=False)


def scenario_options_of_ernie(world):
    tight = {"moe_capacity": [1.5, 1.5, 1.5]}
    for config in (
        {"scoring_func": "sigmoid", "moe_num_shared_experts": 0},
        {"moe_use_aux_free": False, "moe_norm_gate_logits": False, "mlp_bias": True},
        {"moe_use_aux_free": False, "moe_group_experts": True},
        {"router_aux_loss_coef": 0, "router_z_loss_coef": 0, "moe_orthogonal_loss_lambda": 0},
        {"fuse_gate_detach_matmul": True, "global_aux_loss": False, "hidden_act": "relu"},
        tight | {"moe_multimodal_dispatch_use_allgather": "unpad"},
    ):
        compare("ernie4_5_moe", **config)
    weights = compare("ernie4_5_moe", **tight)["block 0, result 1, paddle.float32"]
    assert 0 < (weights == 0).sum() < weights.size


def scenario_evaluation(world):
    for family in FAMILIES:
        original, patched = pair(family)
        patched.eval()
        if family == "gpt_oss":  # its own evaluation gives tokens the weights of other tokens
            expected = results_of(original, tokens(1))["logits"]
            original.eval()
            assert np.abs(results_of(original, tokens(1))["logits"] - expected).max() > 0.1
            np.testing.assert_allclose(
                results_of(patched, tokens(1))["logits"], expected, atol=1e-4
            )
            continue
        original.eval()
        for ids in (tokens(1), tokens(1, 1, 2)):
            assert_same(results_of(patched, ids), results_of(original, ids), family)


def scenario_a_loss_on_the_routers_results(world):
    for family in ("qwen2_moe", "qwen3_moe", "ernie4_5_moe", "gpt_oss"):
        found = []
        for model in pair(family):
            block = case.blocks_of(model)[0]
            x = tensor(
                np.random.default_rng(0).normal(size=(2, 5, 16)).astype("float32"), grad=True
            )
            with case.runnable(model):
                sum(one.square().sum() for one in block(x)).backward()
            router = block.router if family == "gpt_oss" else block.gate
            found.append({"x": x.grad.numpy(), "router": router.weight.grad.numpy()})
        assert_same(*found, family)


def scenario_recompute(world):
    for family in FAMILIES:
        original, patched = pair(family)
        case.recompute_layers(patched)
        calls = []
        case.blocks_of(patched)[0].register_forward_pre_hook(lambda *_, to=calls: to.append(1))
        expected, found = (results_of(one, tokens(1)) for one in (original, patched))
        for name in [name for name in expected if name.endswith("expert_usage")]:
            expected[name] *= 2  # as in the unpatched model
        assert len(calls) == 2
        assert_same(found, expected, family)


def scenario_bfloat16(world):
    """Paddle has no bfloat16 products or activations on the CPU. So only the routed experts get
    that dtype, in the families where ours run both, and the reference has their rounded weights."""
    for family in ("qwen2_moe", "qwen3_moe", "glm4_moe", "ernie4_5_moe"):
        original, patched = pair(family, num_hidden_layers=1)
        case.blocks_of(original)[0].experts.to(dtype="bfloat16").to(dtype="float32")
        block = case.blocks_of(patched)[0]
        block.experts.to(dtype="bfloat16")

        def in_bfloat16(x, *routing, mix=block.mixer.mix):
            return mix(x.astype("bfloat16"), *routing).astype("float32")

        block.mixer.mix = in_bfloat16
        found, expected = (results_of(one, tokens(1)) for one in (patched, original))
        assert {one.grad.dtype for one in block.experts.parameters()} == {paddle.bfloat16}
        assert_same(found, expected, f"{family} in bfloat16", 3e-2)


def scenario_training_steps(world):
    for family in FAMILIES:
        states = []
        for model in pair(family):
            clip = paddle.nn.ClipGradByGlobalNorm(0.5)
            optimizer = paddle.optimizer.SGD(0.3, model.parameters(), grad_clip=clip)
            for step in range(3):
                results_of(model, tokens(step))
                results_of(model, tokens(step + 10))
                optimizer.step()
                optimizer.clear_grad(set_to_zero=step != 1)
            states.append(state_of(model))
        assert_same(*states, family)


def scenario_what_it_saves_loads_unpatched(world):
    for family in FAMILIES:
        original, patched = pair(family)
        results_of(patched, tokens(1))
        expected, path = state_of(original), str(world.folder / family)
        assert list(patched.state_dict()) == list(expected)
        paddle.save(patched.state_dict(), path + ".pdparams")
        other = make(family, seed=1)
        assert other.set_state_dict(paddle.load(path + ".pdparams")) == ([], [])
        assert_same(state_of(other), expected, family, 0)
        for form in ("flex_checkpoint", "unified_checkpoint"):
            loaded = []
            for name, model in (("original", original), ("patched", patched)):
                folder = f"{path}-{form}-{name}"
                model.save_pretrained(folder, save_checkpoint_format=form)
                loaded.append(case.files_in(folder))
            assert_same(*loaded, f"{family} {form}", 0)
        loaded = case.from_pretrained(family, f"{path}-flex_checkpoint-patched")
        assert_same(state_of(loaded), expected, family, 2**-8)  # it writes routers as bfloat16


def scenario_loading_and_copying_after_the_patch(world):
    for family in FAMILIES:
        patched, other = pair(family)[1], make(family, seed=1)
        results_of(patched, tokens(1))
        twin = copy.deepcopy(patched)
        twin.clear_gradients()
        twin.set_state_dict(other.state_dict())
        found, expected = (results_of(one, tokens(1)) for one in (twin, other))
        usage = [name for name in expected if name.endswith("expert_usage")]
        assert_same(found, expected | {name: found[name] for name in usage}, family)
        assert_same(state_of(patched), state_of(make(family)), family, 0)


def scenario_generation_from_a_loaded_model(world):
    make("qwen3_moe").save_pretrained(str(world.folder))
    original, patched = (case.from_pretrained("qwen3_moe", str(world.folder)) for _ in range(2))
    patch(patched)
    found, expected = (
        one.eval().generate(paddle.to_tensor(tokens(1)), max_new_tokens=5, use_cache=True)[0]
        for one in (patched, original)
    )
    assert found.tolist() == expected.tolist() and found.shape == [2, 5]
    assert case.lie_end_to_end(case.blocks_of(patched)[0])


def scenario_under_the_trainer(world):
    for family in ("qwen3_moe", "gpt_oss"):
        original, patched = pair(family)
        assert_one_ranks_update(world, patched, original, world.folder, family)
        for order in (1, -1):  # either resumes the other's checkpoint
            folder = world.folder / f"{family}{order}"
            assert_same(*resume(*pair(family)[::order], folder), family)


def scenario_lora(world):
    case.load()
    from paddleformers.peft import LoRAConfig, LoRAModel

    def with_lora(model, target):
        lora = LoRAModel(model, LoRAConfig(target_modules=[target], r=2))
        lora.mark_only_lora_as_trainable()
        return case.fill(lora.model)

    models = [with_lora(one, ".*qkv_proj.*") for one in pair("qwen3_moe")]
    assert_same(*(results_of(one, tokens(1)) for one in models), "LoRA on attention")
    before, after = (with_lora(one, ".*down_proj.*") for one in pair("qwen3_moe"))
    for call in (lambda: patch(before), lambda: results_of(after, tokens(1))):
        with pytest.raises(ValueError, match=r"layers.0.mlp.experts.0.down_proj is a LoRALinear"):
            call()


def scenario_what_it_cannot_serve_is_named(world):
    def change_last(model, **attributes):
        vars(case.blocks_of(model)[-1]).update(attributes)
        return model

    for model, message in (
        (make("ernie4_5_moe", moe_dropout_prob=0.1), "moe_dropout_prob 0.1"),
        (make("ernie4_5_moe", moe_use_token_type_bias=True), "moe_use_token_type_bias"),
        (make("ernie4_5_moe", moe_group_experts=True), "moe_group_experts with moe_use_aux_free"),
        (make("qwen3_moe", hidden_act="prelu"), "hidden_act with parameters, PReLU"),
        (
            change_last(make("ernie4_5_moe"), enable_reverse_token_drop=True),
            "layers.1.mlp has enable_reverse_token_drop",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            patch(model)
        assert not any("mixer" in vars(block) for block in case.blocks_of(model))
    block = case.blocks_of(pair("ernie4_5_moe")[1])[0]
    with pytest.raises(ValueError, match="token_type_ids is given"):
        block(paddle.ones([1, 2, 16]), paddle.zeros([1, 3], "int64"))


def test_the_benchmark():
    printed = output_of("benchmarks/patch.py", "--shape", 8, 16, 8, 4, 2, "--repeats", 1)
    assert len(re.findall(r"training .*x\), inference .*x\), one token .*x\)", printed)) >= 5


test_one_rank = on_ranks(__name__, case.ONE, case.QUEUE)
