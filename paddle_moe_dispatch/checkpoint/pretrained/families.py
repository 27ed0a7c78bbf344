"""The families of published models, each as a row of data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

Choices = Mapping[str, Mapping[Any, Mapping[str, Any]]]


@dataclass(frozen=True)
class ModelFamily:
    """How the models of one `model_type` configure and store an MoE block.

    `FusedMoE.from_pretrained` looks families up in the dict `MODEL_FAMILIES`, which you may add to.
    Among the layer's arguments below, `num_shared_experts` stands for a `shared_intermediate_size`
    of that many times the experts' width.

    Args:
        options: the layer's arguments, where `config.json` does not set them.
        config_keys: for an argument, the key of `config.json` that sets it, or several spellings.
            The four sizes have the usual spellings unless they are given here.
        choices: for a key of `config.json`, the values that can be run, each with the arguments
            that it sets. The first is the default, and any other value raises.
        block: the block's names in a decoder layer.
        router: the router's name in the block.
        selection_bias: the names that the selection bias may have.
        shared_expert: the shared expert's name.
        shared_gate: the name of its gate.
        projections: the names of an expert's gate, up and down projections.
        inputs_first: stacked experts are `[E, inputs, outputs]`, and not the reverse.
        interleaved: in a stack, the gate's and the up projection's outputs alternate.

    Examples:
        >>> import dataclasses, paddle_moe_dispatch as pmd
        >>> families = pmd.MODEL_FAMILIES
        >>> qwen3_next = dataclasses.replace(
        ...     families["qwen2_moe"], options={"renormalize": True, "shared_gate": True}
        ... )
        >>> qwen3_next.shared_expert  # families["qwen3_next"] = qwen3_next would add it
        'shared_expert'
    """

    options: Mapping[str, Any] = field(default_factory=dict)
    config_keys: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    choices: Choices = field(default_factory=lambda: _SILU)
    block: str | Sequence[str] = "mlp"
    router: str = "gate"
    selection_bias: str | Sequence[str] = "gate.e_score_correction_bias"
    shared_expert: str = "shared_experts"
    shared_gate: str = "shared_expert_gate"
    projections: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
    inputs_first: bool = False
    interleaved: bool = False


def spellings(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


SIZE_KEYS: Mapping[str, str | Sequence[str]] = {
    "hidden_size": "hidden_size",
    "intermediate_size": "moe_intermediate_size",
    "num_experts": ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    "top_k": ("num_experts_per_tok", "moe_k"),
}
_SILU: Choices = {"hidden_act": {"silu": {}, "swish": {}}}
_NO_DENSE_WIDTH = {"intermediate_size": "intermediate_size"}
_DEEPSEEK_KEYS = {
    "num_shared_experts": "n_shared_experts",
    "routed_scale": "routed_scaling_factor",
    "num_groups": "n_group",
    "top_groups": "topk_group",
}

# Some keys are read by a publisher's own code and not by transformers. Their choices are the values
# for which the two agree.
_GLM = ModelFamily(
    options={"score": "sigmoid", "selection_bias": True, "num_shared_experts": 1},
    config_keys={**_DEEPSEEK_KEYS, "renormalize": "norm_topk_prob"},
    choices={**_SILU, "scoring_func": {"sigmoid": {}}, "topk_method": {"noaux_tc": {}}},
)
_LLAMA4 = ModelFamily(
    options={
        "score": "sigmoid",
        "renormalize": False,
        "weights_on_input": True,
        "num_shared_experts": 1,
    },
    config_keys=_NO_DENSE_WIDTH,
    block="feed_forward",
    router="router",
    shared_expert="shared_expert",
    inputs_first=True,
)

MODEL_FAMILIES: dict[str, ModelFamily] = {
    "mixtral": ModelFamily(
        config_keys=_NO_DENSE_WIDTH,
        choices={**_SILU, "router_jitter_noise": {0.0: {}}},
        block=("block_sparse_moe", "mlp"),
        projections=("w1", "w3", "w2"),
    ),
    "olmoe": ModelFamily(
        options={"renormalize": False},
        config_keys={**_NO_DENSE_WIDTH, "renormalize": "norm_topk_prob"},
    ),
    "qwen2_moe": ModelFamily(
        options={"renormalize": False, "shared_gate": True, "shared_intermediate_size": 5632},
        config_keys={
            "renormalize": "norm_topk_prob",
            "shared_intermediate_size": "shared_expert_intermediate_size",
        },
        shared_expert="shared_expert",
    ),
    "qwen3_moe": ModelFamily(
        options={"renormalize": False}, config_keys={"renormalize": "norm_topk_prob"}
    ),
    "deepseek_v2": ModelFamily(
        options={"renormalize": False, "group_score": "max", "num_shared_experts": 2},
        config_keys=_DEEPSEEK_KEYS,
        choices={
            **_SILU,
            "topk_method": {
                "greedy": {"num_groups": 1, "top_groups": 1},
                "group_limited_greedy": {},
            },
            "scoring_func": {"softmax": {}},
            "norm_topk_prob": {False: {}},
            "mlp_bias": {False: {}},
        },
    ),
    "deepseek_v3": replace(
        _GLM, options={**_GLM.options, "routed_scale": 2.5, "num_groups": 8, "top_groups": 4}
    ),
    "glm4_moe": replace(_GLM, options={**_GLM.options, "top_groups": 1}),
    "ernie4_5_moe": ModelFamily(
        options={"num_shared_experts": 2},
        config_keys={"num_shared_experts": "moe_num_shared_experts"},
        choices={
            **_SILU,
            "moe_use_aux_free": {True: {"selection_bias": True}, False: {}},
            "moe_gate_act": {"softmax": {}},
            "moe_norm_gate_logits": {True: {}},
            "moe_norm_min": {1e-12: {}},
            "moe_group_experts": {False: {}},
            "use_bias": {False: {}},
        },
        selection_bias=(
            "moe_statics.e_score_correction_bias",
            "gate.moe_statics.e_score_correction_bias",
        ),
    ),
    "gpt_oss": ModelFamily(
        options={"activation": "clamped_swiglu", "expert_bias": True, "router_bias": True},
        config_keys=_NO_DENSE_WIDTH,
        choices={"swiglu_limit": {7.0: {}}, "swiglu_alpha": {1.702: {}}},
        router="router",
        inputs_first=True,
        interleaved=True,
    ),
    "llama4": _LLAMA4,
    "llama4_text": _LLAMA4,
}
