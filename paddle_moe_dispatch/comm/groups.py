"""Finding and making process groups."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .._arguments import integer
from .._paddle import Group, paddle
from .._paddle.groups import copy_by_reference, gloo_groups_on_own_stores
from .._paddle.store import protect_default_store

dist = paddle.distributed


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
    if group.nranks == 1:
        return None
    protect_default_store()
    return copy_by_reference(group)


def world() -> Group | None:
    """The default group, or None for a single rank."""
    return resolve(None)


def this_rank_alone() -> Group:
    return Group(-1, -1, [dist.get_rank()])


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
        return copy_by_reference(dist.new_group(members))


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
    with gloo_groups_on_own_stores():
        yield
