"""The marks by which a parameter tells where its copies lie."""

from __future__ import annotations

from dataclasses import dataclass

from .._paddle import paddle
from .._paddle.layers import markable_buffers
from ..comm.groups import Group
from .layout import current_layout

_COLOR = "moe_expert"


@dataclass(frozen=True)
class LayerMark:
    """What a layer's parameters know of it. The router has it too, for ranks with no experts."""

    is_spread: bool = False
    replica_group: Group | None = None
    sequence_parallel: bool = False


def mark_parameters(layer: paddle.nn.Layer, mark: LayerMark) -> None:
    for parameter in layer.parameters():
        parameter.moe_layer_mark = mark


def is_in_layer(parameter: paddle.Tensor) -> bool:
    return hasattr(parameter, "moe_layer_mark")


def layer_mark(parameter: paddle.Tensor) -> LayerMark:
    return getattr(parameter, "moe_layer_mark", None) or LayerMark()


def mark_loose_copies(layer: paddle.nn.Layer, are_loose: bool) -> None:
    """Whether the layer has copies of experts whose gradients nothing sums."""
    for parameter in layer.parameters():
        parameter.has_loose_copies = are_loose


def mark_experts(experts: paddle.nn.Layer, replica_group: Group | None) -> None:
    """Give spread experts the marks that PaddleFormers gives its own."""
    # Fleet copies an `expert` over its own replica group, which need not be this layer's.
    is_fleets = holds_same_experts(replica_group, current_layout().expert_replicas)
    for buffer in markable_buffers(experts):
        buffer.no_sync = True
    for parameter in experts.parameters():
        parameter.no_sync = parameter.is_distributed = parameter.is_moe_param = True
        parameter.expert = is_fleets
        # Paddle 3.3 refuses a second assignment.
        vars(parameter)["color"] = {"color": _COLOR, "group": replica_group}


def holds_same_experts(replica_group: Group | None, group: Group | None) -> bool:
    """Whether every rank of `group` is among the replicas."""
    return group is None or set(group.ranks) <= set(replica_group.ranks if replica_group else [])


def is_expert(parameter: paddle.Tensor) -> bool:
    """Whether it belongs to an expert that only some ranks of the stage hold."""
    color = getattr(parameter, "color", None)
    return isinstance(color, dict) and color.get("color") == _COLOR


def replicas(expert: paddle.Tensor) -> Group:
    """The ranks that hold an expert's parameter."""
    if expert.color.get("group") is None:
        raise ValueError(
            f"{expert.name} is a spread expert's with no replica_group. Take the layer's group from"
            " expert_groups."
        )
    return expert.color["group"]
