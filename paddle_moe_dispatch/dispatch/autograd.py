"""Puts an exchange into autograd, so that every rank runs its backward pass, in the same order.

Each exchange has a dummy result, its tie, which a later exchange takes as an input. That makes an
idle rank join the earlier one's backward pass, though its experts never touched the tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .._native.autograd import Backward, is_freed, record
from .._native.tensors import empty
from .._paddle import Tensor as Tie
from .._paddle import paddle

Result = TypeVar("Result")

# Inside `one_backward_pass`, a list that holds the latest exchange's tie.
_chain: ContextVar[list[Tie] | None] = ContextVar("chain", default=None)


@contextmanager
def one_backward_pass() -> Iterator[None]:
    """Have the exchanges made inside run their backward passes in reverse order on every rank.

    Paddle orders independent parts of a backward pass by their depth, which differs between ranks
    whose experts build different graphs. Use this where one `backward()` goes through exchanges
    that do not depend on each other, such as two micro-batches under one loss.

    Returns:
        A context manager. One `backward()` must cover all the exchanges made inside it.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> x = paddle.to_tensor([[1.0]], stop_gradient=False)
        >>> with pmd.one_backward_pass():
        ...     ys = [pmd.moe_a2a_dispatch(x, paddle.to_tensor([e]), 2)[0] for e in range(2)]
        >>> (ys[0] + ys[1]).backward()
        >>> x.grad.tolist()
        [[2.0]]
    """
    outer = _chain.get()
    previous = _chain.set([] if outer is None else outer)
    try:
        yield
    finally:
        _chain.reset(previous)


@dataclass
class Exchange(Generic[Result]):
    """An exchange whose rows have been queued, and whose results have no history yet."""

    inputs: list[paddle.Tensor]  # those that have a gradient on any rank
    results: list[paddle.Tensor]
    backward: Backward
    finish: Callable[[list[paddle.Tensor], Tie | None], Result]  # from the results with history
    saved: Sequence[paddle.Tensor | None] = ()
    after: Tie | None = None

    def complete(self) -> Result:
        if not (self.inputs and paddle.is_grad_enabled()):
            return self.finish(self.results, None)
        place = self.results[0].place
        return self.finish(
            *record_exchange(
                self.inputs, self.results, place, self.backward, self.saved, [self.after]
            )
        )


def record_exchange(
    inputs: Sequence[paddle.Tensor],
    results: Sequence[paddle.Tensor],
    place: Any,
    backward: Backward,
    saved: Sequence[paddle.Tensor | None] = (),
    after: Sequence[Tie | None] = (),
) -> tuple[list[paddle.Tensor], Tie]:
    """`record`, for a step whose `backward` the other ranks wait for, even if no gradient came."""
    chain, dummy = _chain.get(), empty([1], paddle.float32, place)
    ties = {id(tie): tie for tie in (*after, *(chain or [])) if tie is not None}
    *recorded, tie = record(
        [*inputs, *(one for one in ties.values() if not is_freed(one))],
        [*results, dummy],
        lambda grads, kept: backward(grads[:-1], kept[:-1]),
        # Non-reentrant `recompute` replays the forward pass, with its collectives, when a saved
        # tensor is first asked for. Without the dummy, an idle rank might ask for none.
        [*saved, dummy],
        has_hidden_inputs=True,
    )
    if chain is not None:
        chain[:] = [tie]
    return recorded, tie
