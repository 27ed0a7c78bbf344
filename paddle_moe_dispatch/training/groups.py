"""How experts lie among the ranks of a job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arguments import integer
from .._paddle import paddle
from .._paddle.fleet import let_data_parallel_skip_parameters, wrapped_model
from .._paddle.groups import copy_by_reference
from ..comm.groups import Group, dist, new_group, resolve, this_rank_alone
from . import marks, refusals
from .layout import current_layout

_replica_groups: dict[int, Group] = {}  # by the id of the expert group


def world_size() -> int:
    return int(dist.get_world_size()) if dist.is_initialized() else 1


def world_rank() -> int:
    return int(dist.get_rank()) if dist.is_initialized() else 0


def expert_groups(expert_parallel_size: int | None = None) -> tuple[Group, Group]:
    """Split each pipeline stage into runs of ranks, each of which holds one copy of every expert.

    With no pipeline, the stage is the world. Every rank must call this, after `fleet.init` or
    `init_parallel_env`.

    Args:
        expert_parallel_size: the ranks in a run. It must divide the stage's size. By default the
            groups are fleet's own under `ep_degree`, and otherwise the stage is one run.

    Returns:
        `(group, replica_group)`: this rank's run, for `MoELayer`, and the ranks that hold the same
        experts as this one.

    Examples:
        >>> import paddle_moe_dispatch as pmd
        >>> group, replica_group = pmd.expert_groups(1)
        >>> group.nranks, replica_group.nranks
        (1, 1)
    """
    layout = current_layout()
    total = len(layout.stage_ranks)
    if expert_parallel_size is None:
        if layout.experts:
            return layout.experts, layout.expert_replicas or this_rank_alone()
        refusals.refuse_ignored_ep_degree()
        expert_parallel_size = total
    size = integer(expert_parallel_size, "expert_parallel_size", 1)
    if total % size:
        whole = "a pipeline stage" if layout.pipeline else "the world"
        hint = "" if dist.is_initialized() else "; call fleet.init or init_parallel_env first"
        raise ValueError(
            f"expert_parallel_size is {size}; expected a divisor of {whole}'s size, {total}{hint}"
        )
    group = _mine(
        [stage[first : first + size] for stage in layout.stages for first in range(0, total, size)]
    )
    replica_group = _mine([stage[first::size] for stage in layout.stages for first in range(size)])
    _replica_groups[group.id] = replica_group
    return group, replica_group


def _mine(partition: list[tuple[int, ...]]) -> Group:
    """Make a group of each part, and give this rank's."""
    made = [new_group(ranks) for ranks in partition]
    return next(group for group in made if world_rank() in group.ranks)


def group_for_layer(group: Group | None) -> Group | None:
    """The ranks that share a layer's experts, or None for this rank alone."""
    if group is None:
        return current_layout().stage
    if found := resolve(group):
        refusals.require_one_stage(found)
    return found


def replicas_of(group: Group, given: Group | None) -> Group | None:
    """The replica group that goes with an expert group, where it is given or known."""
    layout = current_layout()
    found = given or _replica_groups.get(group.id)
    if found is None and layout.experts and group.ranks == layout.experts.ranks:
        found = layout.expert_replicas
    if found is None:
        return this_rank_alone() if group.nranks == len(layout.stage_ranks) else None
    # It is among a parameter's marks, which `parameter.cpu()`, and so `paddle.save`, deep-copy.
    return copy_by_reference(found)


def has_copies(placement: Sequence[Any]) -> bool:
    """For one in the form of `Dispatcher.placement`."""
    return any(isinstance(one, list) for one in placement)


def mark_layer(layer: Any) -> None:
    """Give a whole layer's tensors the marks that Paddle's wrappers, and ours, go by."""
    if layer.group:
        mark_experts(layer.experts, layer.replica_group)
        holders = np.unique(np.hstack(layer.dispatcher.placement))
        layer.experts.has_idle_rank = len(holders) < layer.group.nranks
        if has_copies(layer.dispatcher.placement):
            refusals.guard_copies()
        marks.mark_loose_copies(layer, has_copies(layer.dispatcher.placement))
    if world_size() > 1:
        refusals.guard_group_sharding()
        mark = marks.LayerMark(bool(layer.group), layer.replica_group, layer.sequence_parallel)
        marks.mark_parameters(layer, mark)
        for stack in layer.experts.parameters(include_sublayers=False) if layer.group else []:
            stack.is_spread_stack = True


def mark_experts(
    experts: paddle.nn.Layer, replica_group: Group | None, sequence_parallel: bool = False
) -> None:
    """Keep `DataParallel` and fleet off these tensors, or have them raise."""
    let_data_parallel_skip_parameters()
    refusals.guard_paddles_wrappers()
    marks.mark_experts(experts, replica_group)
    marks.mark_parameters(experts, marks.LayerMark(True, replica_group, sequence_parallel))


def unwrap_model(model: Any) -> paddle.nn.Layer:
    """The user's model, inside `DataParallel` or one of fleet's wrappers."""
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model is of type {type(model).__name__}; expected a paddle.nn.Layer")
    while (inner := wrapped_model(model)) is not None:
        model = inner
    return model
