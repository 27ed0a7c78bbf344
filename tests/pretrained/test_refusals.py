"""What cannot be loaded faithfully raises, names the cause, and does so on every rank."""

import json

import numpy as np
import pytest
from support.published import CASES, changed
from support.ranks import TWO, on_ranks

import paddle_moe_dispatch as pmd

load = pmd.FusedMoE.from_pretrained
BLOCK = "model.layers.1.mlp"
DOWN = f"{BLOCK}.experts.2.down_proj.weight"
QWEN3, FLOAT8 = "transformers4/qwen3_moe", "transformers5/deepseek_v3_float8"
INDEX = "model.safetensors.index.json"


def quantized(**entries):
    return {"quantization_config": entries}


def shard_of(folder, name):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][name]


@pytest.mark.parametrize(
    ("case", "config", "message"),
    [
        ("4/mixtral", {"model_type": "llama"}, '"model_type": "llama"; expected one of mixtral'),
        ("4/mixtral", {"model_type": None}, '"model_type": null'),
        ("4/mixtral", {"hidden_act": "gelu"}, '"hidden_act": "gelu"'),
        ("4/mixtral", {"router_jitter_noise": 0.01}, "config={'router_jitter_noise': 0.0}"),
        ("4/mixtral", {"num_experts": 8}, '"num_experts": 8 and "num_local_experts": 4'),
        ("4/mixtral", {"num_local_experts": 10**9}, "num_local_experts is 1000000000"),
        ("4/mixtral", {"num_experts_per_tok": "2"}, '"num_experts_per_tok": "2"'),
        ("4/mixtral", {"num_experts_per_tok": 5}, "top_k is 5"),
        ("4/mixtral", {"hidden_size": None}, '"hidden_size": null'),
        ("4/olmoe", {"norm_topk_prob": "false"}, '"norm_topk_prob": "false"'),
        ("4/qwen3_moe", {"num_experts": 4}, r"gate.weight has shape \[6, 12\]; .* \[4, 12\]"),
        ("4/qwen3_moe", {"moe_intermediate_size": 3}, r"0.gate_proj.weight has shape \[4, 12\]"),
        ("5/qwen3_moe", {"moe_intermediate_size": 3}, r"gate_up_proj has shape \[6, 8, 12\]"),
        ("4/qwen2_moe", {"model_type": "qwen3_moe"}, "has model.layers.1.mlp.shared_expert"),
        ("4/deepseek_v2", {"norm_topk_prob": True}, '"norm_topk_prob": true'),
        ("4/deepseek_v2", {"topk_method": "noaux_tc"}, '"greedy" or "group_limited_greedy"'),
        ("4/deepseek_v2", {"mlp_bias": True}, '"mlp_bias": true'),
        ("4/deepseek_v3", {"scoring_func": "softmax"}, '"scoring_func": "softmax"'),
        ("4/deepseek_v3", {"n_shared_experts": 0}, "shared_experts.down_proj.weight, which"),
        ("4/ernie4_5_moe", {"use_bias": True}, '"use_bias": true'),
        ("4/ernie4_5_moe", {"moe_norm_min": 0.5}, '"moe_norm_min": 0.5'),
        ("4/ernie4_5_moe", {"moe_use_aux_free": False}, "e_score_correction_bias, which"),
        ("4/ernie4_5_moe", {"moe_num_experts": [6, 6]}, r'"moe_num_experts": \[6, 6\]'),
        ("5/ernie4_5_moe", {"moe_num_shared_experts": 1}, "lacks .*shared_experts.gate_proj"),
        ("5/gpt_oss", {"swiglu_limit": 10.0}, '"swiglu_limit": 10.0'),
        ("5/gpt_oss", {"swiglu_alpha": 1.0}, '"swiglu_alpha": 1.0'),
        ("4/mixtral", quantized(quant_method="awq", bits=4), 'quant_method "awq"'),
        ("4/llama4", quantized(quant_method="bitsandbytes"), 'quant_method "bitsandbytes"'),
        ("4/mixtral", quantized(quant_method="compressed-tensors", format="x"), 'format "x"'),
        ("4/mixtral", quantized(quant_method="fp8", transform_config={"a": 1}), "transform_config"),
        ("4/mixtral", quantized(quant_method="fp8", weight_block_size=[0]), r"block size of \[0\]"),
        (
            "5/deepseek_v3_float8",
            quantized(quant_method="fp8", weight_block_size=[4, 4]),
            r"weight_scale_inv has shape \[2, 3\]; expected \[1, 3\]",
        ),
        ("5/gpt_oss_mxfp4", {"intermediate_size": 64}, r"_blocks has shape \[2, 64, 2, 16\]"),
    ],
)
def test_a_config(tmp_path, case, config, message):
    with pytest.raises(ValueError, match=message):
        load(changed(f"transformers{case}", tmp_path, config), 1)


def test_a_config_without_a_size(tmp_path):
    with pytest.raises(ValueError, match=r"config\.json lacks moe_intermediate_size"):
        load(changed(QWEN3, tmp_path, without=["moe_intermediate_size"]), 1)


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        (QWEN3, DOWN, None, f"lacks {DOWN}"),
        (QWEN3, DOWN, np.transpose, r"has shape \[4, 12\]; config.json gives \[12, 4\]"),
        (QWEN3, DOWN, lambda old: old.astype("int8"), f"{DOWN} is stored as int8"),
        (QWEN3, DOWN, lambda old: old.astype("float16"), "is float16; pass the dtype"),
        (QWEN3, f"{BLOCK}.gate.bias", lambda _: np.ones(6), "gate.bias, which a qwen3_moe block"),
        (QWEN3, f"{DOWN}_scale_inv", lambda _: np.ones((1, 1)), "weight_scale_inv, which"),
        (FLOAT8, f"{DOWN}_scale_inv", None, f"float8, but the model lacks {DOWN}_scale_inv"),
        (FLOAT8, f"{DOWN}_zero_point", lambda _: np.ones(1), "weight_zero_point, which"),
        (FLOAT8, f"{BLOCK}.gate.e_score_correction_bias", None, "lacks .*e_score_correction_bias"),
        (
            "transformers5/gpt_oss_mxfp4",
            f"{BLOCK}.experts.down_proj_scales",
            None,
            "lacks .*scales",
        ),
    ],
)
def test_a_tensor(tmp_path, case, name, change, message):
    def edit(arrays):
        old = arrays.pop(name, None)
        if change:
            arrays[name] = change(old)

    with pytest.raises(ValueError, match=message):
        load(changed(case, tmp_path, tensors=edit), 1)


def test_a_weight_that_float16_cannot_hold(tmp_path):
    changed(QWEN3, tmp_path, tensors=lambda arrays: arrays[DOWN].fill(1e5))
    with pytest.raises(ValueError, match=f"{DOWN} has values beyond float16's range"):
        load(tmp_path, 1, dtype="float16")
    with pytest.raises(ValueError, match="beyond float16's range"):
        load(tmp_path, 1).to_pretrained(dtype="float16")


@pytest.mark.parametrize(
    ("prefix", "error", "message"),
    [
        (0, ValueError, f"layer 0 is dense: it has no experts. The MoE blocks are: {BLOCK}$"),
        ("model.layers.0.mlp", ValueError, "model.layers.0.mlp is dense"),
        (2, ValueError, "the model has no layer 2"),
        ("layers.1.mlp", ValueError, f"the model has no layers.1.mlp. The MoE blocks are: {BLOCK}"),
        ("model.layers.1", ValueError, "has experts, but no gate.weight of its own"),
        ("", ValueError, "prefix is ''"),
        (-1, ValueError, "prefix is -1"),
        (1.0, TypeError, "prefix is of type float"),
        (True, TypeError, "prefix is of type bool"),
    ],
)
def test_a_prefix(prefix, error, message):
    with pytest.raises(error, match=message):
        load(CASES / QWEN3, prefix)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "int8"}, ValueError, "dtype is 'int8'"),
        ({"config": "config.json"}, TypeError, "config is of type str"),
        ({"config": {"norm_top_k": 0}}, ValueError, "config has 'norm_top_k'.* norm_topk_prob"),
        ({"num_experts": 4}, ValueError, "num_experts is 4, which does not fit"),
        ({"selection_bias": True}, ValueError, "selection_bias is True, which does not fit"),
        ({"activation": "gelu"}, ValueError, "activation is 'gelu', which does not fit"),
        ({"torch_dtype": "float32"}, TypeError, "has no option torch_dtype"),
    ],
)
def test_an_option(options, error, message):
    with pytest.raises(error, match=message):
        load(CASES / QWEN3, 1, **options)


def test_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json does not exist; .* on this machine"):
        load(tmp_path / "Qwen/Qwen3-30B-A3B", 1)
    shard = shard_of(changed(QWEN3, tmp_path), DOWN)
    data, other = shard.read_bytes(), shard_of(tmp_path, "model.embed_tokens.weight").read_bytes()
    for content, message in [
        (data[:-1], f"{shard.name} is cut short"),
        (b"", f"{shard.name} is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not a safetensors file"),
        (other, f"{shard.name} lacks .*, which {INDEX} places there"),
    ]:
        shard.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load(tmp_path, 1)
    shard.unlink()
    shard.symlink_to("no-such-blob")
    with pytest.raises(ValueError, match=f"{shard.name} is missing"):
        load(tmp_path, 1)
    for text, message in [("{", "is not valid JSON"), ("[]", "holds a list"), ("{}", "has no")]:
        (tmp_path / INDEX).write_text(text)
        with pytest.raises(ValueError, match=f"{INDEX} {message}"):
            load(tmp_path, 1)
    (tmp_path / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=f"neither model.safetensors nor {INDEX}, but has"):
        load(tmp_path, 1)


def test_a_layer_that_has_no_source():
    with pytest.raises(ValueError, match="needs a layer that from_pretrained made"):
        pmd.FusedMoE(4, 8, 2, 2).to_pretrained(BLOCK)


def scenario_one_ranks_failure_raises_on_all(world):
    folder = changed(QWEN3, world.folder / str(world.rank))
    if world.rank == 1:
        shard_of(folder, DOWN).unlink()
    with pytest.raises(ValueError, match=r"rank 1: .*safetensors is missing"):
        load(folder, 1)
    with pytest.raises(ValueError, match="ranks disagree on the block to load"):
        load(CASES / "transformers4/mixtral", world.rank)
    layer = load(CASES / QWEN3, 1)
    with pytest.raises(ValueError, match="rank 1: dtype is 'int8'"):
        layer.to_pretrained(dtype=[None, "int8"][world.rank])
    assert DOWN in layer.to_pretrained()


test_on_ranks = on_ranks(__name__, TWO)
