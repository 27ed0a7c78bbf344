"""How experts lie among the ranks of a job, and what Paddle's wrappers must know of that."""

from __future__ import annotations

from typing import Any

from .._arguments import integer
from .._paddle import paddle
from .._paddle.fleet import fleet_layout, let_data_parallel_skip_parameters, wrapped_model
from .._paddle.groups import copy_by_reference
from ..comm.groups import Group, dist, new_group, resolve, this_rank_alone

_replica_groups: dict[int, Group] = {}  # by the id of the expert group


def world_size() -> int:
    return int(dist.get_world_size()) if dist.is_initialized() else 1


def world_rank() -> int:
    return int(dist.get_rank()) if dist.is_initialized() else 0


def expert_groups(expert_parallel_size: int) -> tuple[Group, Group]:
    """Split the world into runs of ranks, each of which holds one copy of every expert.

    Every rank must call this, after `fleet.init` or `init_parallel_env`.

    Args:
        expert_parallel_size: the ranks in a run. It must divide the world's size.

    Returns:
        `(group, replica_group)`: this rank's run, for `MoELayer`, and the ranks that hold the same
        experts as this one.

    Examples:
        >>> import paddle_moe_dispatch as pmd
        >>> group, replica_group = pmd.expert_groups(1)
        >>> group.nranks, replica_group.nranks
        (1, 1)
    """
    size, world = integer(expert_parallel_size, "expert_parallel_size", 1), world_size()
    if world % size:
        hint = "" if dist.is_initialized() else "; call fleet.init or init_parallel_env first"
        raise ValueError(
            f"expert_parallel_size is {size}; expected a divisor of the world's size, {world}{hint}"
        )
    runs = [new_group(range(first, first + size)) for first in range(0, world, size)]
    strides = [new_group(range(first, world, size)) for first in range(size)]
    group, replica_group = runs[world_rank() // size], strides[world_rank() % size]
    _replica_groups[group.id] = replica_group
    return group, replica_group


def group_for_layer(group: Group | None) -> Group | None:
    """The ranks that share a layer's experts, or None for this rank alone."""
    if found := resolve(group):
        refuse_sharding_v1()
    return found


def mark_layer(layer: Any) -> None:
    """Give a whole layer's tensors the marks that Paddle's wrappers go by."""
    if layer.group:
        mark_experts(layer.experts, layer.replica_group)


def replicas_of(group: Group, given: Group | None) -> Group | None:
    """The replica group that goes with an expert group, where it is given or known."""
    found = given or _replica_groups.get(group.id)
    if found is None:
        return this_rank_alone() if group.nranks == world_size() else None
    # It is among a parameter's marks, which `parameter.cpu()`, and so `paddle.save`, deep-copy.
    return copy_by_reference(found)


def mark_experts(experts: paddle.nn.Layer, replica_group: Group | None) -> None:
    """Keep `DataParallel` and fleet off these tensors, with the marks that PaddleFormers uses."""
    let_data_parallel_skip_parameters()
    for buffer in experts.buffers():
        buffer.no_sync = True
    for parameter in experts.parameters():
        parameter.no_sync = parameter.expert = True
        parameter.is_distributed = parameter.is_moe_param = True
        parameter.color = {"color": "moe_expert", "group": replica_group}


def refuse_sharding_v1() -> None:
    if "sharding V1" in fleet_layout():
        raise ValueError(
            "fleet's sharding V1 (sharding_degree > 1 without split_param) overwrites each rank's"
            " experts with another rank's. Use dp_degree instead."
        )


def require_data_parallel(caller: str) -> None:
    refuse_sharding_v1()
    if others := fleet_layout():
        raise ValueError(
            f"{caller} serves data and expert parallelism, but fleet was started with"
            f" {' and '.join(others)}"
        )


def unwrap_model(model: Any) -> paddle.nn.Layer:
    """The user's model, inside `DataParallel` or one of fleet's wrappers."""
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model is of type {type(model).__name__}; expected a paddle.nn.Layer")
    while (inner := wrapped_model(model)) is not None:
        model = inner
    return model
