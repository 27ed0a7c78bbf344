"""Several GPUs of one host, through each other's memory. The host reads nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._arguments import Rows, can_have_gradient, paired, rows_and_scale
from ..._native.ops import run_procedure
from ..._paddle import eager_only, paddle
from ..._paddle.tensors import empty, plain, read, reshape, upload
from ...comm.groups import Group
from ...ops.permutation import float8_attribute
from ..autograd import record
from ..exchange import Request, Unpacked, plan, require_eager, rows_per_rank
from ..handle import Counts, Dispatched, Handle, live_weights
from ..header import Headers, refusal
from ..placement import Placement
from .peer_channel import Channel, connect


@dataclass(frozen=True)
class _Path:
    """The rounds along one dispatch's route."""

    channel: Channel
    peer_route: paddle.Tensor  # PeerRoute in csrc/kernels/peer/peer.h
    send_map: paddle.Tensor
    row_map: paddle.Tensor
    expert_indices: paddle.Tensor
    expert_offsets: paddle.Tensor

    def run(self, name: str, *arguments: Any) -> list[paddle.Tensor]:
        maps = (self.send_map, self.row_map, self.expert_indices, self.expert_offsets)
        return run_procedure(name, self.channel.number, self.peer_route, *maps, *arguments)

    def sum_home(self, rows: paddle.Tensor | None, width: int, dtype: Any) -> paddle.Tensor:
        """The plain sum of `rows`. A rank with no gradient adds none, but still takes part."""
        path = self
        if rows is None:
            rows = empty([0, width], dtype, self.channel.place)
            path = replace(self, expert_indices=empty([0], paddle.int32, self.channel.place))
        return path.run("peer_homeward", rows, None, None, "")[0]


class PeerTransport:
    def __init__(
        self, group: Group | None, configure: Callable[[], Placement], options: dict[str, Any]
    ) -> None:
        self._channel, self._placement = connect(group, configure, options)
        self._rank: int = group.rank if group else 0
        self._num_local = len(self._placement.experts_of(self._rank))
        # Made now, since a CUDA graph cannot capture a copy from the host.
        self._homes = self._placement.homes(self._channel.place)
        tokens = np.arange(
            self._placement.num_ranks * self._channel.options.max_tokens, dtype=np.int32
        )
        self._each_token = upload(tokens[:, None], self._channel.place)

    def close(self) -> None:
        self._channel.close()

    @eager_only
    def dispatch(self, make_request: Callable[[], Request]) -> Dispatched:
        require_eager()
        channel, placement = self._channel, self._placement
        run_procedure("peer_follow", channel.number, self._each_token)  # any tensor names the GPU
        try:
            request = make_request()
            x, alignment = plain(request.x), request.padding_alignment
            header, slot_homes, send_map, send_ranks, num_dropped = plan(
                request, x, host_reads=False
            )
            planes = (x, request.scale, slot_homes, request.weights)
            inputs = (*planes, header, send_map, send_ranks, self._homes)
            num_rows = self._num_rows(slot_homes.shape[1], alignment)
            sizes = (placement.num_experts, self._num_local, alignment, num_rows)
            *parts, headers, peer_route = run_procedure(
                "peer_dispatch", channel.number, *inputs, *sizes
            )
        except Exception as error:
            with contextlib.suppress(Exception):  # a channel that has stopped takes no refusal
                words = upload(refusal(error, placement.num_ranks), channel.place)
                run_procedure("peer_refuse", channel.number, words, placement.num_experts)
            raise
        came = Unpacked(*parts)
        maps = (send_map, came.row_map, came.expert_indices, came.expert_offsets)
        handle = Handle.after(
            request,
            came,
            num_dropped=num_dropped,
            read_counts=lambda: self._read_counts(headers),
            rank=self._rank,
            path=_Path(channel, peer_route, *maps),
        )
        y = self._with_gradients(request.x, came.rows, handle, request.weights)
        return _dispatched(paired(y, came.scales, request.scale), handle)

    @eager_only
    def dispatch_again(
        self, x: paddle.Tensor, scale: paddle.Tensor | None, handle: Handle
    ) -> Dispatched:
        require_eager()
        y, y_scale = handle.path.run("peer_outward", x, scale, True)
        handle = replace(handle, weights=live_weights(handle), tie=None)
        y = self._with_gradients(x, y, handle, None)
        return _dispatched(paired(y, y_scale, scale), handle)

    @eager_only
    def combine(
        self, y: Rows, handle: Handle, weights: paddle.Tensor | None, float8_format: str | None
    ) -> paddle.Tensor:
        require_eager()
        rows, scale = rows_and_scale(y, "y")
        path, float8_format = handle.path, float8_attribute(rows, float8_format)
        out = path.run("peer_homeward", rows, scale, weights, float8_format)[0]
        if not paddle.is_grad_enabled():
            return out
        # Only a weighted sum keeps its rows for the backward pass.
        saved = None if weights is None else (rows.detach(), scale, weights.detach(), float8_format)

        def backward(grads: Sequence[paddle.Tensor]) -> Sequence[paddle.Tensor]:
            if saved:
                return list(path.run("peer_outward_weighted", grads[0], *saved))
            return list(path.run("peer_outward", grads[0], None, False)[:1])

        inputs = [rows] if weights is None else [rows, weights]
        (out,), _ = record(inputs, [out], backward, handle.tie)
        return out

    def _num_rows(self, top_k: int, alignment: int) -> int:
        options = self._channel.options
        if options.max_rows is not None:
            return options.max_rows
        slots = self._placement.num_ranks * options.max_tokens * top_k
        return (slots + self._num_local * (alignment - 1)) * (self._num_local > 0)

    def _with_gradients(
        self, x: paddle.Tensor, y: paddle.Tensor, handle: Handle, weights: paddle.Tensor | None
    ) -> paddle.Tensor:
        """No rank knows what the others need, so each assumes that all need gradients."""
        path: _Path = handle.path
        steps = [(x, y, path)] if can_have_gradient(x) else []
        if weights is not None:  # their gradient is one row for each token in the inbox
            each = self._each_token
            one_each = replace(path, row_map=each, expert_indices=each.reshape([-1]))
            steps.append((weights, handle.weights, one_each))
        if not steps or not paddle.is_grad_enabled():
            return y
        inputs, results, paths = zip(*steps)
        likes = [
            (list(one.shape), result.shape[1], one.dtype) for one, result in zip(inputs, results)
        ]

        def backward(grads: Sequence[paddle.Tensor]) -> list[paddle.Tensor]:
            return [
                reshape(along.sum_home(grad, width, dtype), shape)
                for grad, along, (shape, width, dtype) in zip(grads, paths, likes)
            ]

        recorded, handle.tie = record(inputs, results, backward, fill=False)
        if weights is not None:
            handle.weights = recorded[-1]
        return recorded[0] if can_have_gradient(x) else y

    def _read_counts(self, gathered: paddle.Tensor) -> Counts:
        # A check waits for the last round, on whichever stream. Only the read waits for a graph.
        run_procedure("peer_check", self._channel.number)
        words = read(gathered)
        run_procedure("peer_check", self._channel.number)
        headers, max_rows = (
            Headers(words, self._placement.num_ranks),
            self._channel.options.max_rows,
        )
        for rank, rows in enumerate(rows_per_rank(headers, self._placement)):
            if max_rows is not None and rows > max_rows:
                raise ValueError(
                    f"rank {rank} needs {rows} rows; expected at most max_rows, {max_rows}"
                )
        return Counts(headers.slots, headers.dropped, self._placement.owners)


def _dispatched(tokens: Rows, handle: Handle) -> Dispatched:
    sent = Dispatched(tokens, handle)
    _ = sent.weights  # now, so that a CUDA graph which captures this call refreshes them
    return sent
