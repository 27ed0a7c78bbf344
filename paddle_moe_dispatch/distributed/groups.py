"""Finding and making process groups."""

from __future__ import annotations

import itertools
import os
import socket
from collections.abc import Sequence
from typing import Any

from .._arguments import integer
from .._paddle import Group, core, paddle

dist = paddle.distributed


_group_numbers = itertools.count()
_stores: list[Any] = []


def resolve(group: Group | None) -> Group | None:
    """The group to exchange over, or None for a single rank."""
    if group is None:
        if not dist.is_initialized():
            return None
        group = dist.get_group()
    if not isinstance(group, Group):
        raise TypeError(f"group is of type {type(group).__name__}; expected a Group or None")
    # A group of one has no process group and a rank of -1, as it has for those outside it.
    if group.rank < 0 and group.ranks != [dist.get_rank()]:
        raise ValueError(f"rank {dist.get_rank()} is not in the group of ranks {group.ranks}")
    return group if group.nranks > 1 else None


def new_group(ranks: Sequence[int]) -> Group:
    """Make a subgroup, like `paddle.distributed.new_group`, that is safe on gloo too.

    Paddle's gloo groups all meet under the same keys of one store, so they hang at random. Here
    each gets a store of its own. Every rank must call this, for the same groups in the same order.

    Args:
        ranks: the members' ranks in the default group.

    Returns:
        The group.

    Examples:
        >>> import paddle_moe_dispatch as pmd
        >>> pmd.new_group([0]).nranks
        1
    """
    last = dist.get_world_size() - 1 if dist.is_initialized() else 0
    members = sorted(integer(rank, "a member of ranks", 0, last) for rank in ranks)
    if not members or len(set(members)) != len(members):
        raise ValueError(f"ranks is {list(ranks)}; expected distinct ranks, at least one")
    if not dist.is_initialized():
        return Group(-1, -1, members)
    key = f"paddle_moe_dispatch/group/{next(_group_numbers)}"
    if len(members) == 1 or dist.get_rank() not in members or dist.get_backend() != "GLOO":
        return dist.new_group(members)
    shared = dist.collective._default_store
    _stores.append(_own_store(shared, key, members))
    dist.collective._set_default_store(_stores[-1])
    try:
        return dist.new_group(members)
    finally:
        dist.collective._set_default_store(shared)


def _own_store(shared: Any, key: str, members: list[int]) -> Any:
    """The first member serves it, and tells the others where through the shared store."""
    if dist.get_rank() != members[0]:
        host, port = shared.get(key).decode().rsplit(":", 1)
        return core.TCPStore(host, int(port), False, len(members))
    host = os.environ.get("PADDLE_CURRENT_ENDPOINT", "").rpartition(":")[0] or socket.gethostname()
    with socket.socket() as probe:
        probe.bind(("", 0))
        free_port = probe.getsockname()[1]
    shared.set(key, f"{host}:{free_port}")
    return core.TCPStore(host, free_port, True, len(members))
