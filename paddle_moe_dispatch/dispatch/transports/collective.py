"""Rows cross by `paddle.distributed`: an all-gather of headers, a host read, and an all-to-all.

A token crosses to a rank once, with its scales, ids and weights behind its row, and is copied to
that rank's experts on arrival.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from ..._native import exchange, ops
from ..._native.tensors import empty
from ..._paddle import paddle
from ..._paddle.tensors import row_view
from ...comm import agreement, collectives
from ...comm.groups import Group
from ...ops.permutation import sum_rows
from ..header import Headers
from ..request import Request
from .base import Arrival, Path, Pending, Summands


@dataclass(frozen=True)
class _Link:
    send_map: paddle.Tensor
    all_send_ranks: paddle.Tensor  # the plan's, with its -1s at the end
    tokens_sent: list[int]  # by rank
    tokens_received: list[int]

    @cached_property
    def send_ranks(self) -> paddle.Tensor:
        """One for each row of the send buffer. A forward dispatch never asks for it."""
        ranks, count = self.all_send_ranks, sum(self.tokens_sent)
        return row_view(ranks, 0, count) if count else empty([0], ranks.dtype, ranks.place)


class CollectiveTransport:
    checks_itself = False

    def __init__(self, group: Group) -> None:
        self._group = group

    def dispatch(self, request: Request) -> Pending[Arrival]:
        group, placement, place = self._group, request.placement, collectives.place_of(self._group)
        plan, payload = request.plan(place, host_reads=True)

        def finish() -> Arrival:
            gathered, table = agreement.gather(group, plan.header)
            headers = Headers(table, placement)
            sent, received = headers.tokens[group.rank], headers.tokens[:, group.rank]
            link = _Link(plan.send_map, plan.send_ranks, sent.tolist(), received.tolist())
            came = exchange.unpack(
                self._out(link, exchange.pack(payload, link.send_map, sum(link.tokens_sent))),
                *(payload, gathered, placement.homes(place)),
                num_experts=placement.num_experts,
                num_ranks=group.nranks,
                rank=group.rank,
                num_local_experts=len(placement.experts_of(group.rank)),
                padding_alignment=request.padding_alignment,
                num_rows=int(headers.rows[group.rank]),
            )
            path = Path(came.row_map, came.expert_indices, came.expert_offsets, link, headers.route)
            return Arrival(came, plan.num_dropped, path, lambda: headers, headers)

        return Pending(finish)

    def refuse(self, error: Exception) -> NoReturn:
        agreement.refuse(self._group, error)

    def send(
        self, path: Path, x: paddle.Tensor, scale: paddle.Tensor | None
    ) -> Pending[list[paddle.Tensor]]:
        tokens, scales = self._send_tokens(path.link, x, scale)
        return Pending(lambda: ops.permute(tokens, scales, path.row_map, path.expert_indices))

    def send_gradient(
        self, path: Path, grad: paddle.Tensor, weighted: Summands | None
    ) -> Pending[list[paddle.Tensor]]:
        tokens, _ = self._send_tokens(path.link, grad, None)
        maps = (path.row_map, path.expert_indices)
        if weighted is None:
            return Pending(lambda: ops.permute(tokens, None, *maps)[:1])
        rows, scale, weights, float8_format = weighted
        return Pending(
            lambda: ops.weighted_sum_gradients(rows, scale, *maps, weights, tokens, float8_format)
        )

    def collect(
        self, path: Path, summands: Summands, *, per_token: bool = False
    ) -> Pending[paddle.Tensor]:
        link: _Link = path.link
        sums = summands.rows if per_token else sum_rows(*summands, *path[:2])
        back = collectives.all_to_all(self._group, sums, link.tokens_received, link.tokens_sent)
        return Pending(lambda: ops.sum_rows(back, link.send_map, link.send_ranks))

    def close(self) -> None:
        """It holds nothing."""

    def _send_tokens(
        self, link: _Link, x: paddle.Tensor, scale: paddle.Tensor | None
    ) -> tuple[paddle.Tensor, paddle.Tensor | None]:
        rows, scales = ops.permute(x, scale, link.send_map, link.send_ranks)
        return self._out(link, rows), None if scale is None else self._out(link, scales)

    def _out(self, link: _Link, rows: paddle.Tensor) -> paddle.Tensor:
        return collectives.all_to_all(self._group, rows, link.tokens_sent, link.tokens_received)
