"""A Dispatcher's calls over any transport, with their one guard and their one backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from .._arguments import can_have_gradient
from .._native import exchange
from .._native.ops import MaybeTensor
from .._native.tensors import empty, zeros
from .._paddle import is_capturing, paddle
from .._paddle.tracing import eager_only
from ..comm.groups import Group
from ..ops.quantize import dequantize, quantize
from ..ops.shapes import reshape, unflatten
from .autograd import Exchange, Result, Tie
from .guard import Guard
from .handle import Counts, Dispatched, Handle, counts_of
from .header import COMBINE, SEND, Headers, Terms, dtype_code, row_terms
from .pending import InFlight, Pending
from .placement import Placement
from .request import Request
from .transports.base import Path, Summands, Transport

Named = dict[str, paddle.Tensor]


class AcrossRanks:
    def __init__(self, group: Group | None, transport: Transport, always_check: bool) -> None:
        self.transport, self.guard = transport, Guard(group, transport, always_check)
        self.group = group
        self._rank: int = group.rank if group else 0

    @eager_only
    def run(self, start: Callable[[], Exchange[Result]]) -> Result:
        """`start` is one of the three calls below, with its arguments."""
        _require_eager()
        return start().complete()

    @eager_only
    def run_async(self, start: Callable[[], Exchange[Result]]) -> Pending[Result]:
        _require_eager()
        return InFlight(start, self.transport.place)

    def dispatch(
        self, request: Request, owner: object, leading_shape: list[Any]
    ) -> Exchange[Dispatched]:
        try:
            move = self.transport.prepare(request)
        except Exception as error:
            self.guard.refuse(error, along_route=False)
        arrival = move()
        came, headers = arrival.unpacked, arrival.headers
        is_pair = request.scale is not None or (request.quantizes and not request.widens)
        kept = (came.rows, came.scales) if request.widens and request.keeps_float8 else None
        if kept:
            came = came._replace(rows=empty(came.rows.shape, request.x.dtype, came.rows.place))
        elif request.widens:
            came = came._replace(rows=dequantize((came.rows, came.scales), request.x.dtype))
        if headers is None and self.guard.is_checking():
            arrival.read_headers()  # raises now, since a rank that refused joins no later check

        # A rank that has read no headers must assume that another needs gradients.
        wanted = {}
        if (
            not is_pair
            and can_have_gradient(request.x)
            and (headers is None or headers.x_needs_grad)
        ):
            wanted["rows"] = request.x
        if request.weights is not None and (headers is None or headers.weights_need_grad):
            wanted["weights"] = request.weights

        def finish(results: Named, tie: Tie | None) -> Dispatched:
            handle = Handle(
                owner,
                self._rank,
                leading_shape,
                arrival.path,
                tokens_per_expert=came.tokens_per_expert,
                num_dropped=arrival.num_dropped,
                weights=None if request.weights is None else results["weights"],
                read_counts=partial(_counts, arrival.read_headers, request.placement),
                recv_counts=came.recv_counts,
                tie=tie,
                weights_tie=tie,
            )
            if not kept:
                return _dispatched(results["rows"], came.scales if is_pair else None, handle)
            sent = _dispatched(*kept, handle)
            sent.stand_in = results["rows"]
            return sent

        results = {"rows": came.rows, "weights": came.weights}
        return self._sending(arrival.path, wanted, results, finish)

    def send(
        self, x: paddle.Tensor, scale: paddle.Tensor | None, handle: Handle, name: str, widens: bool
    ) -> Exchange[Dispatched]:
        def find_terms() -> Terms:
            exchange.check_send(x, scale, handle.path.expert_offsets)
            return row_terms(SEND, name, x, scale, 2 * widens)._replace(route=handle.path.checksum)

        def finish(results: Named, tie: Tie | None) -> Dispatched:
            return _dispatched(
                results["rows"], None if scale is None else scales, replace(handle, tie=tie)
            )

        self.guard.check(find_terms)
        rows, scales = self.transport.send(
            handle.path, *(quantize(x.detach()) if widens else (x.detach(), scale))
        )
        if widens:
            rows = dequantize((rows, scales), x.dtype)
        wanted = {"rows": x} if can_have_gradient(x) else {}
        return self._sending(handle.path, wanted, {"rows": rows}, finish)

    def combine(self, summands: Summands, handle: Handle, name: str) -> Exchange[paddle.Tensor]:
        path, transport = handle.path, self.transport
        rows, scale, weights, float8_format = summands

        def find_terms() -> Terms:
            exchange.check_sum(*summands, path.row_map, path.expert_indices)
            sums = dtype_code(rows.dtype if can_have_gradient(rows) else paddle.bfloat16)
            return row_terms(COMBINE, name, rows, None)._replace(dtype=sums, route=path.checksum)

        self.guard.check(find_terms)
        detached = None if weights is None else weights.detach()
        out = transport.collect(path, Summands(rows.detach(), scale, detached, float8_format))
        like = (list(out.shape), out.dtype, out.place)

        def backward(grads: Sequence[MaybeTensor], saved: Sequence[MaybeTensor]) -> list[Any]:
            self.guard.check_backward(path.checksum)
            grad = zeros(*like) if grads[0] is None else grads[0]
            weighted = Summands(saved[0], saved[1], saved[2], float8_format) if saved else None
            return transport.send_gradient(path, grad, weighted)

        # Only a weighted sum keeps its rows for the backward pass.
        inputs, saved = ([rows], ()) if weights is None else ([rows, weights], summands[:3])
        shape = handle.leading_shape
        return Exchange(
            inputs, [out], backward, lambda outs, _: unflatten(outs[0], shape), saved, handle.tie
        )

    def _sending(
        self,
        path: Path,
        inputs: Named,
        results: Named,
        finish: Callable[[Named, Tie | None], Dispatched],
    ) -> Exchange[Dispatched]:
        """Each result that `inputs` names gets a history. Sending's transpose is collecting."""
        transport, place = self.transport, path.expert_offsets.place
        likes = [
            (name, list(one.shape), results[name].shape[1], one.dtype)
            for name, one in inputs.items()
        ]

        def backward(grads: Sequence[MaybeTensor], _: Sequence[MaybeTensor]) -> list[Any]:
            if likes:
                self.guard.check_backward(path.checksum)
            found = []
            for grad, (name, shape, columns, dtype) in zip(grads, likes):
                if grad is None:  # this rank adds nothing, but the others wait for it
                    no_rows = path._replace(expert_indices=empty([0], paddle.int32, place))
                    sums = transport.collect(no_rows, Summands(empty([0, columns], dtype, place)))
                else:
                    sums = transport.collect(path, Summands(grad), per_token=name == "weights")
                found.append(reshape(sums, shape))
            return found

        return Exchange(
            list(inputs.values()),
            [results[name] for name in inputs],
            backward,
            lambda recorded, tie: finish(results | dict(zip(inputs, recorded)), tie),
        )


def _require_eager() -> None:
    if not paddle.in_dynamic_mode():
        raise RuntimeError(
            "an exchange across ranks is no operator, so it cannot be traced or exported. Run it"
            " in dynamic mode, or gather the experts onto one rank."
        )


def _counts(read_headers: Callable[[], Headers], placement: Placement) -> Counts:
    headers = read_headers()
    return counts_of(headers.slots.copy(), headers.dropped.copy(), placement)


def _dispatched(rows: paddle.Tensor, scales: paddle.Tensor | None, handle: Handle) -> Dispatched:
    sent = Dispatched(rows if scales is None else (rows, scales), handle)
    if is_capturing():
        _ = sent.weights  # now, so that replaying the graph refreshes them
    return sent
