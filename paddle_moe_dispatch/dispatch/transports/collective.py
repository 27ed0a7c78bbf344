"""Rows cross by `paddle.distributed`: an all-gather of headers, a host read, and an all-to-all.

A token crosses to a rank once, with its scales, ids and weights behind its row, and is copied to
that rank's experts on arrival.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ..._native import exchange, ops
from ..._native.exchange import Payload, Plan
from ..._native.tensors import empty
from ..._paddle import paddle
from ..._paddle.tensors import row_view
from ...comm import agreement, collectives
from ...comm.groups import Group
from ...ops.permutation import sum_rows
from ..header import Headers
from ..request import Request
from .base import Arrival, Path, Summands


@dataclass(frozen=True)
class Hop:
    """A scatter into a send buffer, and the all-to-all of that. With no counts, only the first."""

    send_map: paddle.Tensor
    all_targets: paddle.Tensor  # of each row of the buffer, and then -1s
    sent: NDArray[np.integer] | None = None  # tokens, by rank
    received: NDArray[np.integer] | None = None

    @property
    def num_rows(self) -> int:
        return int(self.all_targets.shape[0] if self.sent is None else self.sent.sum())

    @cached_property
    def targets(self) -> paddle.Tensor:
        """One for each row of the send buffer. A plain forward dispatch never asks for it."""
        every, count = self.all_targets, self.num_rows
        return row_view(every, 0, count) if count else empty([0], every.dtype, every.place)


class CollectiveTransport:
    """A path's link is the list of hops that lead from a token to its experts' ranks."""

    checks_itself = False

    def __init__(self, group: Group) -> None:
        self._group = group
        self.bytes_sent = np.zeros(group.nranks, np.int64)

    @property
    def place(self) -> Any:
        return collectives.place_of(self._group)

    def prepare(self, request: Request) -> Callable[[], Arrival]:
        return partial(
            self._dispatch, request, *request.plan(self.place, self._group.rank, host_reads=True)
        )

    def _dispatch(self, request: Request, plan: Plan, payload: Payload) -> Arrival:
        group, placement = self._group, request.placement
        gathered, table = agreement.gather(group, plan.header)
        headers = Headers(table, placement)
        wire, hops = self._cross(plan, payload, headers.tokens)
        came = exchange.unpack(
            wire,
            payload,
            gathered,
            placement.homes(self.place),
            num_experts=placement.num_experts,
            num_ranks=group.nranks,
            rank=group.rank,
            num_local_experts=len(placement.experts_of(group.rank)),
            padding_alignment=request.padding_alignment,
            num_rows=int(headers.rows[group.rank]),
        )
        path = Path(came.row_map, came.expert_indices, came.expert_offsets, hops, headers.route)
        return Arrival(came, plan.num_dropped, path, lambda: headers, headers)

    def _cross(
        self, plan: Plan, payload: Payload, tokens: NDArray[np.int32]
    ) -> tuple[paddle.Tensor, list[Hop]]:
        """The tokens for this rank, by source rank. `tokens` is `[source, destination]`."""
        rank = self._group.rank
        hop = Hop(plan.send_map, plan.send_ranks, tokens[rank], tokens[:, rank])
        return self._forth(hop, exchange.pack(payload, hop.send_map, hop.num_rows)), [hop]

    def refuse(self, error: Exception) -> NoReturn:
        agreement.refuse(self._group, error)

    def send(
        self, path: Path, x: paddle.Tensor, scale: paddle.Tensor | None
    ) -> list[paddle.Tensor]:
        for hop in path.link:
            x, scales = ops.permute(x, scale, hop.send_map, hop.targets)
            x, scale = self._forth(hop, x), None if scale is None else self._forth(hop, scales)
        return ops.permute(x, scale, path.row_map, path.expert_indices)

    def send_gradient(
        self, path: Path, grad: paddle.Tensor, weighted: Summands | None
    ) -> list[paddle.Tensor]:
        tokens, maps = self._along(path.link, grad), (path.row_map, path.expert_indices)
        if weighted is None:
            return ops.permute(tokens, None, *maps)[:1]
        rows, scale, weights, float8_format = weighted
        return ops.weighted_sum_gradients(rows, scale, *maps, weights, tokens, float8_format)

    def collect(self, path: Path, summands: Summands, *, per_token: bool = False) -> paddle.Tensor:
        sums = summands.rows if per_token else sum_rows(*summands, *path[:2])
        for hop in reversed(path.link):
            sums = ops.sum_rows(self._swap(sums, hop.received, hop.sent), hop.send_map, hop.targets)
        return sums

    def close(self) -> None:
        """It holds nothing."""

    def _along(self, hops: Sequence[Hop], rows: paddle.Tensor) -> paddle.Tensor:
        for hop in hops:
            rows = self._forth(hop, ops.permute(rows, None, hop.send_map, hop.targets)[0])
        return rows

    def _forth(self, hop: Hop, buffer: paddle.Tensor) -> paddle.Tensor:
        return self._swap(buffer, hop.sent, hop.received)

    def _swap(
        self,
        rows: paddle.Tensor,
        sent: NDArray[np.integer] | None,
        received: NDArray[np.integer] | None,
    ) -> paddle.Tensor:
        if sent is None or received is None:
            return rows
        self.bytes_sent += sent.astype(np.int64) * (rows.shape[1] * rows.element_size())
        return collectives.all_to_all(self._group, rows, sent.tolist(), received.tolist())
