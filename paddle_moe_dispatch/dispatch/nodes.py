"""Which ranks share a node, and the bytes that go within and between nodes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arguments import integer
from ..comm.groups import Group, dist


class Traffic(NamedTuple):
    """The bytes of tokens, sums and gradients that one rank has sent to others."""

    within_node: int
    between_nodes: int


def hosts_of(group: Group) -> list[str] | None:
    """Each rank's host, from the list that the launcher gives every rank, if there is one."""
    endpoints = dist.ParallelEnv().trainer_endpoints
    if len(endpoints) <= max(group.ranks):
        return None
    return [endpoints[rank].rpartition(":")[0] for rank in group.ranks]


def node_size(group: Group | None, ranks_per_node: int | str | None) -> int | None:
    """The option `ranks_per_node`, checked, with "auto" resolved."""
    if isinstance(ranks_per_node, str):
        if ranks_per_node != "auto":
            raise ValueError(f"ranks_per_node is {ranks_per_node!r}; expected a number or 'auto'")
        return _run_of_hosts(group) if group else 1
    if ranks_per_node is None:
        return None
    size, num_ranks = integer(ranks_per_node, "ranks_per_node", 1), group.nranks if group else 1
    if size < num_ranks and num_ranks % size:
        raise ValueError(
            f"ranks_per_node is {size}; expected a divisor of the number of ranks, {num_ranks}"
        )
    return min(size, num_ranks)


def _run_of_hosts(group: Group) -> int:
    hosts = hosts_of(group)
    if hosts is None:
        raise ValueError(
            "ranks_per_node is 'auto', but PADDLE_TRAINER_ENDPOINTS does not list every rank;"
            " give a number"
        )
    size = hosts.count(hosts[0])
    if hosts != [host for host in dict.fromkeys(hosts) for _ in range(size)]:
        raise ValueError(
            f"ranks_per_node is 'auto', but the ranks' hosts are {hosts}; expected runs of equal"
            " length"
        )
    return size


def traffic_of(group: Group, ranks_per_node: int | None, by_rank: NDArray[np.int64]) -> Traffic:
    """Without `ranks_per_node`, a node is a host."""
    if ranks_per_node is None:
        nodes = np.array(hosts_of(group) or [""] * group.nranks)
    else:
        nodes = np.arange(group.nranks) // ranks_per_node
    is_near = nodes == nodes[group.rank]
    return Traffic(int(by_rank[is_near].sum() - by_rank[group.rank]), int(by_rank[~is_near].sum()))
