"""Tiny models of the real PaddleFormers.

Importing it changes Paddle's tensors for the whole process, so only ranks of their own may call
`load`: pass `QUEUE` to `on_ranks`.
"""

import contextlib
import functools
import importlib
import importlib.util
import logging
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_moe_dispatch.compat import patch
from support import paddle
from support.ernie_kernels import ernie_on_the_cpu

QUEUE = "paddleformers"
ONE, TWO, FOUR = [("gloo", 1)], [("gloo", 2)], [("gloo", 4)]
needs_paddleformers = pytest.mark.skipif(
    not importlib.util.find_spec("paddleformers"), reason="no paddleformers"
)
E, K, LENGTH, VOCABULARY = 8, 2, 6, 32
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}

_ALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "seq_length": LENGTH,
    "fuse_rms_norm": False,
    "use_cache": False,
    "tie_word_embeddings": False,
    "router_aux_loss_coef": 0.1,
}
_QWEN = {"num_experts": E, "num_experts_per_tok": K, "moe_intermediate_size": 10}
_GROUPED = {
    "n_routed_experts": E,
    "num_experts_per_tok": K,
    "moe_intermediate_size": 10,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "first_k_dense_replace": 0,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
_LATENT = {
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
    "rope_scaling": {
        "type": "yarn",
        "factor": 2.0,
        "original_max_position_embeddings": 16,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_ERNIE = {
    "moe_num_experts": E,
    "moe_k": K,
    "moe_intermediate_size": 10,
    "moe_layer_start_index": 0,
    "num_nextn_predict_layers": 0,
    "router_z_loss_coef": 0.05,
    "moe_orthogonal_loss_lambda": 0.5,
    "moe_group": "dummy",
}
FAMILIES = {
    "qwen2_moe": ("Qwen2MoeForCausalLMDeprecated", _QWEN | {"shared_expert_intermediate_size": 6}),
    "qwen3_moe": ("Qwen3MoeForCausalLMDeprecated", _QWEN | {"norm_topk_prob": True}),
    "glm4_moe": ("Glm4MoeForCausalLMDeprecated", _GROUPED),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _GROUPED | _LATENT),
    "ernie4_5_moe": ("Ernie4_5_MoeForCausalLM", _ERNIE),
    "gpt_oss": (
        "GptOssForCausalLM",
        {"num_local_experts": E, "num_experts_per_tok": K, "head_dim": 8},
    ),
}


@functools.cache
def load():
    """Import PaddleFormers, with stand-ins for what needs PaddleFleet or a GPU."""
    sys.modules["paddlefleet_ops"] = SimpleNamespace(is_deep_ep_available=lambda: False)
    provider = type("GPTModelProvider", (), {"transform_rules": {}})
    sys.modules["paddleformers.transformers.gpt_provider"] = SimpleNamespace(
        GPTModelProvider=provider
    )
    # Flex checkpoints move a tensor to the GPU before they send it, and the Trainer waits for one.
    paddle.Tensor.cuda = lambda tensor: tensor
    paddle.device.synchronize = lambda: None
    importlib.import_module("paddleformers.utils.log").logger.logger.setLevel(logging.ERROR)


def class_of(family):
    load()
    module = importlib.import_module(f"paddleformers.transformers.{family}.modeling")
    return getattr(module, FAMILIES[family][0])


def make(family, seed=0, **config):
    kind = class_of(family)
    settings = kind.config_class(**_ALL | FAMILIES[family][1] | config)
    for name, value in config.items():  # its constructor puts some back to their defaults
        setattr(settings, name, value)
    with paddle.utils.unique_name.guard():  # an optimizer's state goes by generated names
        model = kind(settings)
    return fill(model, seed)


def spread(family, group=None):
    model = make(family)
    assert patch(model, group=group or paddle.distributed.get_group()) == 2
    return model


def fill(model, seed=0):
    """Values that go by a tensor's name alone. gpt-oss's are large enough for its clamps."""
    for name, tensor in model.state_dict().items():
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        scale = 4 if name.endswith("gate_up_proj_bias") else 0.25
        values = rng.normal(name.endswith("norm.weight"), scale, tensor.shape)
        tensor.set_value(paddle.to_tensor(values.astype("float32")).astype(tensor.dtype))
    return model


def recompute_layers(model):
    for config in (model.config, model.model.config):
        vars(config).update(RECOMPUTE)


def tokens(seed, batch=2, length=LENGTH):
    return np.random.default_rng(seed).integers(3, VOCABULARY, (batch, length))


def blocks_of(model):
    return [layer for layer in model.sublayers() if hasattr(layer, "experts")]


def runnable(model):
    """A context in which the model runs on the CPU. A patched one needs no help."""
    is_ernie = type(model).__name__.startswith("Ernie")
    needs_help = is_ernie and not hasattr(blocks_of(model)[0], "mixer")
    return ernie_on_the_cpu() if needs_help else contextlib.nullcontext()


def wide(tensor):
    return tensor.astype("float32").numpy()


def results_of(model, ids):
    """By name: the logits, all that each block gives, and in training every gradient."""
    found, hooks = {}, []

    def keep(index, _, __, results):
        for place, one in enumerate(results if isinstance(results, tuple) else [results]):
            found.setdefault(f"block {index}, result {place}, {one.dtype}", wide(one))

    for index, block in enumerate(blocks_of(model)):
        hooks.append(block.register_forward_post_hook(functools.partial(keep, index)))
    with runnable(model), paddle.set_grad_enabled(model.training):
        logits = model(input_ids=paddle.to_tensor(ids), return_dict=True).logits
        found["logits"] = wide(logits)
        if model.training:
            targets = paddle.to_tensor(ids[:, ::-1].copy())
            paddle.nn.functional.cross_entropy(logits.astype("float32"), targets).backward()
    for hook in hooks:
        hook.remove()
    for name, one in model.named_parameters():
        if model.training and not one.stop_gradient:
            found[name] = np.zeros(one.shape, "float32") if one.grad is None else wide(one.grad)
    for name, one in model.named_buffers():
        if name.endswith("expert_usage"):
            found[name] = wide(one)
    return found


def assert_same(found, expected, label, tolerance=1e-5):
    """Each array is within `tolerance` times its largest value. `pytest -s` shows the worst."""
    assert found.keys() == expected.keys(), label
    errors = {}
    for name, values in expected.items():
        assert found[name].shape == values.shape, (label, name)
        errors[name] = np.abs(found[name] - values).max() / max(np.abs(values).max(), 1e-3)
        assert errors[name] <= tolerance, (label, name, errors[name])
    print(f"{label}: {max(errors.values()):.1e}")


def own_part(world, arrays, like):
    """A whole model's arrays, cut to the names and the stacked experts that this rank has."""
    return {
        name: np.split(arrays[name], world.size)[world.rank]
        if arrays[name].shape != one.shape
        else arrays[name]
        for name, one in like.items()
    }


def sum_experts(arrays):
    """Add up each expert's gradient over the ranks."""
    for name in [name for name in arrays if ".experts." in name]:
        total = paddle.to_tensor(arrays[name])
        paddle.distributed.all_reduce(total)
        arrays[name] = total.numpy()
    return arrays


def state_of(model):
    return {name: wide(one) for name, one in model.state_dict().items()}


def files_in(folder):
    """The tensors of a folder's safetensors files."""
    paths = Path(folder).glob("*.safetensors")
    return {name: one.astype("float32") for path in paths for name, one in load_file(path).items()}


def from_pretrained(family, folder):
    return class_of(family).from_pretrained(folder, dtype="float32", fuse_rms_norm=False)


def lie_end_to_end(block):
    weights = [one.down_proj.weight for one in block.experts]
    steps = np.diff([one.data_ptr() for one in weights])
    return set(steps) == {int(weights[0].size) * weights[0].element_size()}
