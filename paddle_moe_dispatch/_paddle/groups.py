"""Repairs to Paddle's process groups."""

from __future__ import annotations

import functools
import importlib
import itertools
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from . import Group, core, paddle
from .store import rehearse_disconnects

dist = paddle.distributed

# Older NCCL all-to-alls, such as Paddle 2.6's, refuse to send a rank no rows.
ALL_TO_ALL_TAKES_EMPTY_SPLITS = (int(paddle.version.major), int(paddle.version.minor)) >= (3, 2)

_group_numbers = itertools.count()
_stores: list[Any] = []
_FIRST_OWN_ID = 2**24  # above every id that Paddle counts to


def copy_by_reference(group: Group) -> Group:
    """Have `copy.deepcopy` share this group. Paddle's own would fail on its process group."""
    if "__deepcopy__" not in vars(group):
        group.__deepcopy__ = _Itself(group)
    return group


class _Itself:
    def __init__(self, group: Group) -> None:
        self.group = group

    def __call__(self, memo: Any) -> Group:
        return self.group


def nccl_batch(group: Any) -> AbstractContextManager[None]:
    """Make the sends and receives inside one NCCL group call."""
    module = importlib.import_module("paddle.distributed.communication.batch_isend_irecv")
    batch: AbstractContextManager[None] = (
        module._coalescing_manager(group)
        if hasattr(module, "_coalescing_manager")
        else module._with_batch_p2p_guard("NCCL")
    )
    return batch


@contextmanager
def gloo_groups_on_own_stores() -> Iterator[None]:
    outer = dist.new_group
    dist.new_group = _new_group_with_own_store
    try:
        yield
    finally:
        dist.new_group = outer


def _new_group_with_own_store(
    ranks: Sequence[int] | None = None, backend: str | None = None, *rest: Any, **options: Any
) -> Group:
    members = sorted(range(dist.get_world_size()) if ranks is None else ranks)
    with _own_store(f"paddle_moe_dispatch/group/{next(_group_numbers)}", members, backend):
        return dist.collective.new_group(ranks, backend, *rest, **options)


@functools.cache
def group_among(members: tuple[int, ...]) -> Group:
    """A group of these sorted ranks, made on first use. They all call this, and no other rank need.

    Paddle numbers a group by each rank's count of `new_group` calls. Here the first member draws a
    number from the store, and that count is left alone.
    """
    collective, key = dist.collective, f"paddle_moe_dispatch/among/{members}"
    store = collective._default_store
    if dist.get_rank() == members[0]:
        store.set(f"{key}/id", str(_FIRST_OWN_ID + store.add("paddle_moe_dispatch/ids", 1)))
    collective._set_custom_gid(int(store.get(f"{key}/id")))
    try:
        with _own_store(key, members, None):
            return collective.new_group(list(members))
    finally:
        collective._set_custom_gid(None)


@contextmanager
def _own_store(key: str, members: Sequence[int], backend: str | None) -> Iterator[None]:
    collective = dist.collective
    shared = collective._default_store
    is_gloo = (backend or collective._default_backend) == "gloo"
    if is_gloo and len(members) > 1 and dist.get_rank() in members:
        is_server = dist.get_rank() == members[0]
        _stores.append(_serve_store(shared, key) if is_server else _join_store(shared, key))
        collective._set_default_store(_stores[-1])
    try:
        yield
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
    rehearse_disconnects(port)
    shared.set(key, f"{host}:{port}")
    return store


def _join_store(shared: Any, key: str) -> Any:
    host, port = shared.get(key).decode().rsplit(":", 1)
    return core.TCPStore(host, int(port), is_master=False, world_size=0)
