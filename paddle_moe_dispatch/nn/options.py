"""The layers' options that go to a router or a capacity, and the checks between them."""

from __future__ import annotations

from typing import Any

from .. import _arguments as check
from ..dispatch.dispatcher import PEER_OPTIONS
from .router import ExpertChoiceRouter, TopKRouter, is_ours

_ROUTER_OPTIONS = (
    *("score", "renormalize", "selection_bias", "routed_scale", "router_bias"),
    *("num_groups", "top_groups", "group_score", "aux_loss_per_sequence"),
)
_EXPERT_CHOICE_OPTIONS = ("routed_scale", "router_bias", "capacity", "capacity_factor")
_DISPATCHER_OPTIONS = (
    "padding_alignment",
    "always_check",
    "ranks_per_node",
    "float8_dispatch",
    *PEER_OPTIONS,
)
# What the configs of published models call our options.
_CONFIG_NAMES = {
    "norm_topk_prob": "renormalize",
    "scoring_func": "score",
    "routed_scaling_factor": "routed_scale",
    "n_group": "num_groups",
    "topk_group": "top_groups",
}


def take_router_options(options: dict[str, Any], owner: str) -> dict[str, Any]:
    """Remove the router's from `options`, which leaves the dispatcher's."""
    check.known_options(options, (*_ROUTER_OPTIONS, *_DISPATCHER_OPTIONS), owner, _CONFIG_NAMES)
    return {name: options.pop(name) for name in _ROUTER_OPTIONS if name in options}


def capacity_options(capacity: int | None, capacity_factor: float | None) -> dict[str, Any]:
    if capacity is not None and capacity_factor is not None:
        raise ValueError("capacity and capacity_factor are both given; expected one at most")
    if capacity is not None:
        return {"capacity": check.integer(capacity, "capacity", 0)}
    if capacity_factor is not None:
        return {"capacity_factor": check.number(capacity_factor, "capacity_factor")}
    return {}


def make_router(layer: Any, own: Any, expert_choice: bool, routing: dict[str, Any]) -> Any:
    """The router of a layer whose other options are set."""
    sizes = layer.hidden_size, layer.num_experts, layer.top_k
    if own is not None:
        if not callable(own):
            raise TypeError(f"router is of type {type(own).__name__}; expected a layer")
        unused = [*routing, *["expert_choice"] * expert_choice]
        if not is_ours(own):
            unused += [
                name for name in ("z_loss_weight", "aux_loss_global") if getattr(layer, name)
            ]
        if unused:
            raise ValueError(f"{unused[0]} has no effect on your own router")
        _require_fit(layer, own)
        router = own
    elif expert_choice:
        unused = [name for name in routing if name not in _EXPERT_CHOICE_OPTIONS]
        if unused or layer.aux_loss_weight:
            raise ValueError(f"{[*unused, 'aux_loss_weight'][0]} has no effect with expert_choice")
        router = ExpertChoiceRouter(*sizes, **routing)
    else:
        router = TopKRouter(*sizes, **routing)
    if layer.aux_loss_global and getattr(router, "aux_loss_per_sequence", False):
        raise ValueError(
            "aux_loss_global and aux_loss_per_sequence are both on; expected one at most"
        )
    return router


def _require_fit(layer: Any, router: Any) -> None:
    """Compare the sizes that a router of the user's own declares with the layer's."""
    names = ["num_experts"]
    if isinstance(router, (TopKRouter, ExpertChoiceRouter)):
        # A capacity factor is the only use of the layer's top_k.
        names += ["hidden_size", "top_k"] if layer.capacity_factor else ["hidden_size"]
    for name in names:
        found, expected = getattr(router, name, None), getattr(layer, name)
        if isinstance(found, int) and found != expected:
            raise ValueError(f"router has {name} {found}; expected the layer's, {expected}")
