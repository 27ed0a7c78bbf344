"""Rows cross in two levels: once to each node, and there to each rank that needs them.

A token goes to the rank that has its sender's position in the other node. That is the GPU on the
same rail of the network, and each rank then relays for as many senders as there are nodes. Sums
come back the same way, so each node's is added up before it crosses.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ..._native import exchange
from ..._native.exchange import Payload, Plan
from ..._native.tensors import read, upload
from ..._paddle import paddle
from ...comm import collectives
from ...comm.groups import Group
from .collective import CollectiveTransport, Hop


class TwoLevelTransport(CollectiveTransport):
    def __init__(self, group: Group, ranks_per_node: int) -> None:
        super().__init__(group)
        self._size, self._num_nodes = ranks_per_node, group.nranks // ranks_per_node

    def _cross(
        self, plan: Plan, payload: Payload, tokens: NDArray[np.int32]
    ) -> tuple[paddle.Tensor, list[Hop]]:
        group, size, num_nodes = self._group, self._size, self._num_nodes
        node, position = divmod(group.rank, size)
        rail, neighbours = slice(position, None, size), slice(node * size, (node + 1) * size)

        def among(ranks: slice, counts: NDArray[np.integer]) -> NDArray[np.int64]:
            spread = np.zeros(group.nranks, np.int64)
            spread[ranks] = counts
            return spread

        send_map, targets, counts = exchange.fan_out(None, payload, 0, size, num_nodes)
        to_nodes = read(collectives.all_gather(group, counts)).reshape(group.nranks, num_nodes)
        sent, received = to_nodes[group.rank], to_nodes[rail, node]
        first = Hop(send_map, targets, among(rail, sent), among(rail, received))
        # Each is [the sender's node, its position]: what this rank gets, and what it relays.
        mine = tokens[:, group.rank].reshape(num_nodes, size)
        relayed = tokens[rail, neighbours]
        last = _by_source(mine, self.place)  # now, since an upload waits for the stream

        wire = self._forth(first, exchange.pack(payload, first.send_map, first.num_rows))
        send_map, targets, _ = exchange.fan_out(wire, payload, node * size, 1, size)
        second = Hop(
            send_map, targets, among(neighbours, relayed.sum(0)), among(neighbours, mine.sum(0))
        )
        return self._along([second, last], wire), [first, second, last]


def _by_source(counts: NDArray[np.int32], place: object) -> Hop:
    """Tokens arrive by their sender's position, and then its node. This puts the node first, so
    that they are in the order of their senders' ranks."""
    arriving = counts.T.ravel()
    wanted = (counts.cumsum().reshape(counts.shape) - counts).T.ravel()
    shifts = np.repeat(wanted - (arriving.cumsum() - arriving), arriving)
    rows = (np.arange(len(shifts)) + shifts).astype(np.int32)
    return Hop(upload(rows[:, None], place), upload(np.zeros_like(rows), place))
