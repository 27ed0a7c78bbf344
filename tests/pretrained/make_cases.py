"""Makes the stored cases: tiny models as transformers saves them, and what their blocks compute.

Run it once with transformers 4 and once with 5, which also needs accelerate and compressed-tensors.
Each writes its own folder of `cases`. Beside a model lies `expected.safetensors`, with the input,
the output and all gradients of layer 1's block in float32. For a quantised model it also has the
weights that transformers makes of it in bfloat16.
"""

import json
import shutil
import tempfile
import zlib
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

IS_5 = transformers.__version__.startswith("5.")
CASES = Path(__file__).parent / "cases" / f"transformers{transformers.__version__[0]}"
COMMON = {
    **{"vocab_size": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 2},
    **{"hidden_size": 12, "intermediate_size": 5, "num_experts_per_tok": 2},
}
QWEN = {"num_experts": 6, "moe_intermediate_size": 4, "mlp_only_layers": [0]}
DEEPSEEK = {
    **{"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 2},
    **{"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1},
}
LATENT = {
    **{"q_lora_rank": 2, "kv_lora_rank": 2},
    **{"qk_nope_head_dim": 2, "qk_rope_head_dim": 2, "v_head_dim": 2},
}
VISION = {
    **{"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1},
    **{"image_size": 2, "patch_size": 1, "vision_output_dim": 4},
    **{"projector_input_dim": 4, "projector_output_dim": 4},
}
# Between them, the two versions take each side of the options that a family has.
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 3, "norm_topk_prob": IS_5},
    "qwen2_moe": {
        **QWEN,
        "shared_expert_intermediate_size": 7,
        "head_dim": 6,
        "norm_topk_prob": IS_5,
    },
    "qwen3_moe": {**QWEN, "norm_topk_prob": not IS_5},
    "deepseek_v2": {
        **DEEPSEEK,
        **LATENT,
        **({} if IS_5 else {"n_group": 3, "topk_group": 1}),
        "topk_method": "greedy" if IS_5 else "group_limited_greedy",
    },
    "deepseek_v3": {**DEEPSEEK, **LATENT, "norm_topk_prob": not IS_5},
    "glm4_moe": {**DEEPSEEK, **({} if IS_5 else {"n_group": 1, "topk_group": 1})},
    "ernie4_5_moe": {
        **{"moe_num_experts": 6, "moe_k": 3, "moe_intermediate_size": 4},
        "moe_num_shared_experts": 0 if IS_5 else 2,
    },
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 12},  # square, as the real one is
    "llama4": {
        **{"num_local_experts": 4, "num_experts_per_tok": 2 if IS_5 else 1},
        **{"intermediate_size": 6, "intermediate_size_mlp": 3, "interleave_moe_layer_step": 2},
    },
}
DTYPES = {
    **dict.fromkeys(["qwen3_moe", "deepseek_v3", "ernie4_5_moe", "llama4"], torch.bfloat16),
    "olmoe": torch.float16,
}
SHARDED = ("qwen3_moe", "deepseek_v3")


def new_model(family, is_nested=False, **changes):
    options = COMMON | FAMILIES[family] | changes
    if family == "ernie4_5_moe":
        del options["num_experts_per_tok"]
    if is_nested:
        config = transformers.Llama4Config(text_config=options, vision_config=VISION)
        model = transformers.Llama4ForConditionalGeneration(config)
    else:
        config = transformers.AutoConfig.for_model(family.replace("ma4", "ma4_text"), **options)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        spread = 0.1 if "e_score" in name else 0.3
        # Large enough for gpt-oss to clamp.
        tensor.normal_(0, 5 if name.endswith("gate_up_proj_bias") else spread)
        if family == "gpt_oss" and name.endswith("down_proj"):
            tensor *= 0.1
    return model


def load(kind, folder, dtype, **options):
    model, found = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    assert not found["missing_keys"], found
    return model


def save(model, folder, is_stacked, **options):
    """Transformers 5 writes its own names only if it is asked to."""
    if IS_5:
        options["save_original_format"] = not is_stacked
    model.save_pretrained(folder, **options)
    (Path(folder) / "generation_config.json").unlink(missing_ok=True)


def block_of(model):
    pattern = ("layers.1.mlp", "layers.1.block_sparse_moe", "layers.1.feed_forward")
    return next(one for name, one in model.named_modules() if name.endswith(pattern))


def in_block(name):
    return any(f"layers.1.{one}." in name for one in ("mlp", "block_sparse_moe", "feed_forward"))


def as_saved(model, is_stacked):
    """The block's tensors under the names that transformers gives them in a file."""
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder, is_stacked)
        stored = load_file(Path(folder) / "model.safetensors")
        return {name: one.clone() for name, one in stored.items() if in_block(name)}


def results_of(model, is_stacked):
    if IS_5:
        model.set_experts_implementation("eager")  # the default needs aligned widths
    block = block_of(model)
    hidden = model.config.get_text_config().hidden_size
    x = torch.randn(2, 12, hidden, requires_grad=True)
    grad = torch.randn(2, 12, hidden) * 3 / hidden  # which keeps the gradients near 1
    out = block(x)
    out = (out[0] if isinstance(out, tuple) else out).reshape(x.shape)
    out.backward(grad)
    for parameter in block.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    grads = {f"grad/{k}": v for k, v in as_saved(model, is_stacked).items() if "e_score" not in k}
    return {"x": x.detach(), "out": out.detach(), "out_grad": grad, "x_grad": x.grad, **grads}


def make_plain(family, folder):
    model = new_model(family, is_nested=family == "llama4" and not IS_5)
    kind = type(model)
    with tempfile.TemporaryDirectory() as wide:
        save(model, wide, False)
        model = load(kind, wide, DTYPES.get(family, torch.float32))  # which keeps some in float32
        save(model, folder, IS_5, **({"max_shard_size": "1KB"} if family in SHARDED else {}))
    results = results_of(load(kind, folder, torch.float32), IS_5)
    save_file(results, folder / "expected.safetensors")


def to_float8(tensors, block, scale_name):
    """Random float8 values and scales for each projection of the block. `block` None is a row."""
    for name in [one for one in tensors if in_block(one) and one.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        grid = (rows // block[0], columns // block[1]) if block else (rows, 1)
        tensors[name] = (torch.randn(rows, columns) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{name}_{scale_name}"] = (0.5 + torch.rand(grid)) / 400


def block_scaled(tensors):
    to_float8(tensors, (2, 4), "scale_inv")
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [2, 4]}


def row_scaled(tensors):
    to_float8(tensors, None, "scale")
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
    ignored = ["lm_head", "re:.*self_attn.*", r"re:.*layers\.0\..*", r"re:.*mlp\.gate$"]
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ignored,
    }


def mxfp4(tensors):
    for name in [one for one in tensors if one.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        grid, low = (experts, outputs, inputs // 32), 117 if "down" in name else 121
        tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(low, low + 3, grid, dtype=torch.uint8)
    return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.mlp.router"]}


def make_quantized(family, folder, quantize, dequantizing, **changes):
    """Transformers quantises only on a GPU, so the bytes are drawn here. It does the reading."""
    model = new_model(family, **changes).to(torch.bfloat16)
    kind, path = type(model), folder / "model.safetensors"
    save(model, folder, False)
    tensors = {name: one.clone() for name, one in load_file(path).items()}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantize(tensors)
    save_file(tensors, path, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def unquantized(dtype):
        state = load(kind, folder, dtype, quantization_config=dequantizing()).state_dict()
        model.to(dtype).load_state_dict({key: state[key] for key in model.state_dict()})
        return model

    weights = as_saved(unquantized(torch.bfloat16), False)
    results = results_of(unquantized(torch.float32), False)
    results |= {f"weight/{name}": one for name, one in weights.items()}
    save_file(results, folder / "expected.safetensors")


def start(name):
    torch.manual_seed(zlib.crc32(f"{CASES.name}/{name}".encode()))
    return CASES / name


def main():
    shutil.rmtree(CASES, ignore_errors=True)
    for family in FAMILIES:
        make_plain(family, start(family))
    if IS_5:
        make_quantized(
            "deepseek_v3",
            start("deepseek_v3_float8"),
            block_scaled,
            lambda: transformers.FineGrainedFP8Config(dequantize=True),
            moe_intermediate_size=4,
        )
        make_quantized(
            "glm4_moe",
            start("glm4_moe_float8"),
            row_scaled,
            lambda: transformers.CompressedTensorsConfig(dequantize=True),
        )
        make_quantized(
            "gpt_oss",
            start("gpt_oss_mxfp4"),
            mxfp4,
            lambda: transformers.Mxfp4Config(dequantize=True),
            **{"hidden_size": 64, "intermediate_size": 32, "num_local_experts": 2},
        )


if __name__ == "__main__":
    main()
