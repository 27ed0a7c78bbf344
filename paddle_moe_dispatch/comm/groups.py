"""Finding and making process groups."""

from __future__ import annotations

import itertools
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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

    Every rank must call this, for the same groups in the same order.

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
    with safe_gloo_groups():
        return dist.new_group(members)


@contextmanager
def safe_gloo_groups() -> Iterator[None]:
    """Give each gloo group that Paddle makes inside, such as those of `fleet.init`, its own store.

    Paddle's gloo groups all meet under the same keys of one store, so a rank may read an earlier
    group's address, and hang or fail with "Connection refused". NCCL groups are left as they are.

    Returns:
        A context manager. Every rank must enter it.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> with pmd.safe_gloo_groups():
        ...     group = paddle.distributed.new_group([0])  # or fleet.init(...)
        >>> group.nranks
        1
    """
    outer = dist.new_group
    dist.new_group = _new_group_with_own_store
    try:
        yield
    finally:
        dist.new_group = outer


def _new_group_with_own_store(
    ranks: Sequence[int] | None = None, backend: str | None = None, *rest: Any, **options: Any
) -> Group:
    collective = dist.collective
    members = sorted(range(dist.get_world_size()) if ranks is None else ranks)
    key, shared = f"paddle_moe_dispatch/group/{next(_group_numbers)}", collective._default_store
    is_gloo = (backend or collective._default_backend) == "gloo"
    if is_gloo and len(members) > 1 and dist.get_rank() in members:
        is_server = dist.get_rank() == members[0]
        _stores.append(_serve_store(shared, key) if is_server else _join_store(shared, key))
        collective._set_default_store(_stores[-1])
    try:
        return collective.new_group(ranks, backend, *rest, **options)
    finally:
        collective._set_default_store(shared)


def _serve_store(shared: Any, key: str) -> Any:
    """Its address goes into the shared store only once it listens."""
    host = os.environ.get("PADDLE_CURRENT_ENDPOINT", "").rpartition(":")[0] or socket.gethostname()
    # Paddle cannot pick a port, and aborts on one that is taken. So this holds one until it binds.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        port = holder.getsockname()[1]
        store = core.TCPStore(host, port, is_master=True, world_size=0)  # waits for nobody
    shared.set(key, f"{host}:{port}")
    return store


def _join_store(shared: Any, key: str) -> Any:
    host, port = shared.get(key).decode().rsplit(":", 1)
    return core.TCPStore(host, int(port), is_master=False, world_size=0)
