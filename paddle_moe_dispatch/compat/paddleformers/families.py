"""Where each kind of PaddleFormers block hands its routed tokens to the experts.

Only that step is replaced. A block's own code still routes, adds its shared experts and losses, and
shapes its results. ERNIE's has no such step, and gets a new forward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from ..._paddle import Group, paddle
from . import ernie
from .mixer import Mixer


class Family(NamedTuple):
    """`connect` must not fail, so `attributes` and `require_served` are checked before it."""

    attributes: tuple[str, ...]
    connect: Callable[[Any, Mixer], None]
    group_of: Callable[[Any], Group | None] = lambda _: None
    require_served: Callable[[Any, str], None] = lambda *_: None
    forward: Callable[..., Any] | None = None  # in place of the class's

    def install(self, block: Any, mixer: Mixer) -> None:
        self.connect(block, mixer)
        block.mixer = mixer
        if mixer.dispatcher.num_ranks > 1:
            _set_forward(block, _guarded_forward, mixer)
        elif self.forward:
            _set_forward(block, self.forward, mixer)


def _guarded_forward(block: Any, *arguments: Any, **options: Any) -> Any:
    forward = FAMILIES[type(block).__name__].forward or type(block).forward
    return block.mixer.run_block(forward, block, *arguments, **options)


def _connect_looped(block: Any, mixer: Mixer) -> None:
    # With this flag the block calls `experts(x, ids, weights)`. The config's flag, which decides
    # the parameters' names, stays as it is.
    block.fd_fallback = True
    _set_forward(block.experts, _looped_forward, mixer)


def _set_forward(layer: Any, forward: Callable[..., Any], mixer: Mixer) -> None:
    """As a method of the layer, which is the only kind of `forward` that `to_static` takes."""
    layer.mixer, layer.forward = mixer, MethodType(forward, layer)


def _looped_forward(experts: Any, *routed: paddle.Tensor) -> paddle.Tensor:
    return experts.mixer.mix(*routed)


def _connect_gpt_oss(block: Any, mixer: Mixer) -> None:
    _set_forward(block.experts, _gpt_oss_forward, mixer)


def _gpt_oss_forward(
    experts: Any, x: paddle.Tensor, router_indices: paddle.Tensor, routing_weights: paddle.Tensor
) -> paddle.Tensor:
    return _mix_by_scores(experts.mixer, x, router_indices, routing_weights)


def _mix_by_scores(
    mixer: Mixer, x: paddle.Tensor, ids: paddle.Tensor, scores: paddle.Tensor
) -> paddle.Tensor:
    """`scores` is `[T, E]`."""
    return mixer.mix(x, ids.detach(), scores.take_along_axis(ids.detach(), 1))


def _connect_modular(block: Any, mixer: Mixer) -> None:
    for name, step in (
        ("_forward_traditional_moe", mixer.mix),
        ("_forward_with_ep_parallel", partial(_mix_masked, mixer)),
    ):
        setattr(block, name, step)


def _mix_masked(
    mixer: Mixer, x: paddle.Tensor, ids: paddle.Tensor, _: Any, scores: paddle.Tensor, *__: Any
) -> paddle.Tensor:
    """Both of the block's own exchanges weigh by the masked scores, and drop no token."""
    return _mix_by_scores(mixer, x, ids, scores)


class _NoExchange:
    """A token dispatcher that hands tokens and scores to `expert_forward` as they are."""

    def token_permutation(self, x: paddle.Tensor, scores: paddle.Tensor, _: Any) -> tuple[Any, Any]:
        return x, scores

    def token_unpermutation(self, out: paddle.Tensor, _: None) -> tuple[paddle.Tensor, None]:
        return out, None


def _connect_flex(block: Any, mixer: Mixer) -> None:
    block.token_dispatcher = _NoExchange()
    block.expert_forward = partial(_mix_best, mixer, block.moe_router_topk)


def _mix_best(mixer: Mixer, top_k: int, x: paddle.Tensor, scores: paddle.Tensor) -> paddle.Tensor:
    weights, expert_idx = scores.reshape([-1, scores.shape[-1]]).topk(top_k)
    return mixer.mix(x, expert_idx.detach(), weights)


def _moe_group(block: Any) -> Group | None:
    return block.moe_group if block.expert_model_parallel_size > 1 else None


_ACROSS = ("moe_group", "expert_model_parallel_size")
_LOOPED = Family(("fd_fallback",), _connect_looped)
_FLEX = Family((*_ACROSS, "expert_forward", "moe_router_topk"), _connect_flex, _moe_group)

FAMILIES = {
    "Qwen2MoeSparseMoeBlock": _LOOPED,
    "Qwen3MoeSparseMoeBlock": _LOOPED,
    "Glm4MoeMoE": _LOOPED,
    "DeepseekV3MoE": _LOOPED,
    "GptOssMLP": Family(("router",), _connect_gpt_oss),
    "ModularMoELayer": Family(
        (*_ACROSS, "_forward_with_ep_parallel"), _connect_modular, _moe_group
    ),
    "Glm4MoeFlexMoE": _FLEX,
    "DeepseekV3MoEFlexToken": _FLEX,
    "Ernie4_5_MoeSparseMoeBlock": Family(
        ("gate", "group", "world_size", "group_experts", "use_padding", "moe_statics"),
        lambda *_: None,
        lambda block: block.group if block.world_size > 1 else None,
        ernie.require_served,
        ernie.forward,
    ),
}
"""By the name of the block's class."""
