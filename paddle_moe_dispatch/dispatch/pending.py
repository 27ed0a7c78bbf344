"""An exchange that has been started and not yet waited for.

It has two autograd nodes, one for its start and one for its end. The backward pass meets the end
first and starts the gradients' transfer there, and waits for it at the start. So what ran between
the two overlaps with the exchange in both passes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic

from .. import _arguments as check
from .._native.autograd import record
from .._native.ops import MaybeTensor
from .._native.tensors import empty, plain
from .._paddle import paddle
from .._paddle.tensors import filled
from ..comm.streams import Flight
from .autograd import Exchange, Result, Tie, record_exchange


class Pending(Generic[Result]):
    """What `Dispatcher.dispatch_async` and `combine_async` return.

    Every transfer has been queued by then, so other ranks never wait for this object. Do not change
    the call's inputs in place before `wait`.
    """

    def __init__(self, result: Result) -> None:
        self._result = result

    def wait(self) -> Result:
        """Make the current stream wait for the exchange.

        Returns:
            What the plain call would, and the same object each time.
        """
        return self._result

    def meanwhile(
        self, function: Callable[[paddle.Tensor], paddle.Tensor], x: paddle.Tensor
    ) -> paddle.Tensor:
        """Compute during the exchange, in the backward pass too.

        Any code before `wait` overlaps with the forward exchange. Paddle orders a backward pass by
        depth, so only this makes sure of the same there.

        Args:
            function: from a tensor to a tensor, such as a shared expert.
            x: its input.

        Returns:
            `function(x)`.
        """
        return function(x)


class InFlight(Pending[Result]):
    def __init__(self, start: Callable[[], Exchange[Result]], place: Any) -> None:
        flight, self._place = Flight(start, place), place
        self._flight: Flight[Exchange[Result]] | None = flight
        self._ties: list[Tie] = []  # what the end's backward pass comes before
        self._returning: list[Flight[Sequence[MaybeTensor]]] = []
        if paddle.is_grad_enabled():
            exchange, returning = flight.result, self._returning
            _, tie = record_exchange(
                exchange.inputs,
                [],
                place,
                lambda *_: returning.pop().land() if returning else [],
                after=[exchange.after],
            )
            self._ties.append(tie)

    def wait(self) -> Result:
        if self._flight is not None:
            self._result = self._end(self._flight.land())
            self._flight, self._ties = None, []
        return self._result

    def _end(self, exchange: Exchange[Result]) -> Result:
        if not self._ties:
            return exchange.finish(exchange.results, None)
        backward, returning, place = exchange.backward, self._returning, self._place

        def start(grads: Sequence[MaybeTensor], saved: Sequence[MaybeTensor]) -> list[MaybeTensor]:
            dense = [None if grad is None else plain(grad) for grad in grads]
            returning[:] = [Flight(partial(backward, dense, saved), place)]
            return []

        return exchange.finish(
            *record_exchange([], exchange.results, place, start, exchange.saved, self._ties)
        )

    def meanwhile(
        self, function: Callable[[paddle.Tensor], paddle.Tensor], x: paddle.Tensor
    ) -> paddle.Tensor:
        if not (self._ties and paddle.is_grad_enabled()):
            return function(x)
        held = record([check.tensor(x, "x"), self._ties[0]], [x], lambda grads, _: grads)[0]
        out = check.tensor(function(held), "the function's result")
        like = out.shape, out.dtype, out.place

        def pass_on(grads: Sequence[MaybeTensor], _: object) -> list[MaybeTensor]:
            return [filled(0.0, *like) if grads[0] is None else grads[0]]

        out, tie = record([out], [out, empty([1], paddle.float32, self._place)], pass_on)
        self._ties.append(tie)
        return out
