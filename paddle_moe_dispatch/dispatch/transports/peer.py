"""Rows cross through the other GPUs' memory, on one host. The host reads nothing."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ..._native import peer
from ..._native.tensors import read, upload
from ..._paddle import paddle
from ...comm import agreement
from ...comm.groups import Group
from ..header import Headers
from ..placement import Placement
from ..request import Request
from .base import Arrival, Path, Summands
from .peer_channel import PeerOptions, connect


class PeerTransport:
    checks_itself = True
    bytes_sent = None

    def __init__(self, group: Group | None, placement: Placement, options: PeerOptions) -> None:
        self._channel = connect(group, placement, options)
        self._rank = group.rank if group else 0
        self.take(placement)
        tokens = np.arange(placement.num_ranks * self._channel.options.max_tokens, dtype=np.int32)
        self._each_token = tuple(
            upload(one, self._channel.place) for one in (tokens[:, None], tokens)
        )

    def take(self, placement: Placement) -> None:
        self._placement, self._num_local = placement, len(placement.experts_of(self._rank))
        # Made now, since a CUDA graph cannot capture a copy from the host.
        self._homes = placement.homes(self._channel.place)

    def placed(self, placement: Placement) -> PeerTransport:
        """One on the same channel. This one stays as it is, for copies of its Dispatcher."""
        other = copy.copy(self)
        other.take(placement)
        return other

    @property
    def place(self) -> Any:
        return self._channel.place

    def __deepcopy__(self, memo: Any) -> PeerTransport:
        """A copy shares the channel, since a new one would need the other ranks."""
        return self

    def prepare(self, request: Request) -> Callable[[], Arrival]:
        channel, alignment = self._channel, request.padding_alignment
        peer.follow(channel.number, self._each_token[0])  # any tensor names the GPU
        plan, payload = request.plan(channel.place, self._rank, host_reads=False)
        came, headers, state = peer.dispatch(
            channel.number,
            payload,
            plan,
            self._homes,
            num_experts=self._placement.num_experts,
            num_local_experts=self._num_local,
            padding_alignment=alignment,
            num_rows=self._num_rows(plan.slot_homes.shape[1], alignment),
        )
        path = Path(came.row_map, came.expert_indices, came.expert_offsets, (state, plan.send_map))
        read_headers = partial(self._read_headers, headers)
        return lambda: Arrival(came, plan.num_dropped, path, read_headers, None)

    def refuse(self, error: Exception) -> NoReturn:
        with contextlib.suppress(Exception):  # a channel that has stopped takes no refusal
            words = upload(agreement.refusal(self._placement.num_ranks, error), self._channel.place)
            peer.refuse(self._channel.number, words, self._placement.num_experts)
        raise error

    def send(
        self, path: Path, x: paddle.Tensor, scale: paddle.Tensor | None
    ) -> list[paddle.Tensor]:
        return peer.send(self._route(path), x, scale, is_result=True)

    def send_gradient(
        self, path: Path, grad: paddle.Tensor, weighted: Summands | None
    ) -> list[paddle.Tensor]:
        if weighted is None:
            return peer.send(self._route(path), grad, None, is_result=False)[:1]
        return peer.weighted_sum_gradients(self._route(path), grad, *weighted)

    def collect(self, path: Path, summands: Summands, *, per_token: bool = False) -> paddle.Tensor:
        if per_token:
            path = path._replace(row_map=self._each_token[0], expert_indices=self._each_token[1])
        return peer.collect(self._route(path), *summands)

    def close(self) -> None:
        self._channel.close()

    def _route(self, path: Path) -> peer.Route:
        state, send_map = path.link
        maps = (path.row_map, path.expert_indices, path.expert_offsets)
        return peer.Route(self._channel.number, state, send_map, *maps)

    def _num_rows(self, top_k: int, alignment: int) -> int:
        options = self._channel.options
        if options.max_rows is not None:
            return options.max_rows
        slots = self._placement.num_ranks * options.max_tokens * top_k
        return (slots + self._num_local * (alignment - 1)) * (self._num_local > 0)

    def _read_headers(self, gathered: paddle.Tensor) -> Headers:
        # A check waits for the last round, on whichever stream. Only the read waits for a graph.
        peer.check(self._channel.number)
        words = read(gathered)
        peer.check(self._channel.number)
        headers, max_rows = Headers(words, self._placement), self._channel.options.max_rows
        if max_rows is not None and headers.rows.max() > max_rows:
            raise ValueError(
                f"rank {headers.rows.argmax()} needs {headers.rows.max()} rows; expected at most"
                f" max_rows, {max_rows}"
            )
        return headers
