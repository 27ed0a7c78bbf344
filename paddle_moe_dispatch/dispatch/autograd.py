"""Puts a step that uses collectives into autograd, on every rank alike."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import zip_longest
from typing import Any

from .._paddle import paddle
from .._paddle.tensors import empty, zeros

Backward = Callable[[Sequence[paddle.Tensor]], Sequence[paddle.Tensor]]


class _Alive:
    """Lives as long as Paddle keeps a step's context, which is until its backward pass."""


class Tie:
    """An extra result of a step. A later step that takes it is sure to pass its backward pass on
    to the earlier one, even on a rank whose experts never touched the tokens between them."""

    def __init__(self, tensor: paddle.Tensor, alive: _Alive) -> None:
        self.tensor, self._alive = tensor, weakref.ref(alive)

    def is_spent(self) -> bool:
        """Whether the step's backward pass has run."""
        return self._alive() is None


class _Step(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        results: Callable[[], Sequence[paddle.Tensor]],
        backward: Backward,
        alive: _Alive,
        *inputs: paddle.Tensor,
    ) -> tuple[paddle.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.run, ctx.alive, outputs = backward, alive, tuple(results())
        ctx.wanted = [not one.stop_gradient for one in inputs]
        # Non-reentrant `recompute` replays the forward pass, with its collectives, when a saved
        # tensor is first asked for. An idle rank might otherwise ask for none.
        ctx.save_for_backward(_token(outputs[0].place))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: paddle.Tensor | None) -> tuple[paddle.Tensor | None, ...]:
        ctx.saved_tensor()
        found = zip_longest(ctx.run(grads[:-1]), ctx.wanted)
        return tuple(grad if wanted else None for grad, wanted in found)


def _token(place: Any) -> paddle.Tensor:
    return empty([1], paddle.float32, place)


# Inside `one_backward_pass`, a list that holds the latest step's tie.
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


def record(
    inputs: Sequence[paddle.Tensor],
    results: Sequence[paddle.Tensor],
    backward: Backward,
    after: Tie | None = None,
    fill: bool = True,
) -> tuple[Sequence[paddle.Tensor], Tie]:
    """Make `results`, already computed, depend on `inputs` through `backward`.

    They need a gradient even if no input does, since other ranks wait for this one's part. For
    the same reason `backward` runs where no gradient came: on zeros, or without `fill` on None.
    """
    chain, place = _chain.get(), results[0].place
    ties = dict.fromkeys([after, *(chain or [])])
    anchors = [tie.tensor for tie in ties if tie and not tie.is_spent()]
    if not anchors:
        anchors = [_token(place)]
        anchors[0].stop_gradient = False
    likes = [(one.shape, one.dtype, one.place) for one in results]

    def filled(grads: Sequence[paddle.Tensor]) -> Sequence[paddle.Tensor]:
        return backward([zeros(*like) if one is None else one for one, like in zip(grads, likes)])

    alive = _Alive()
    *recorded, knot = _Step.apply(
        lambda: [*results, _token(place)], filled if fill else backward, alive, *inputs, *anchors
    )
    is_alive = weakref.ref(alive)

    def refuse_second_pass(_: paddle.Tensor) -> None:
        # Paddle frees a PyLayer's context after one pass, and would crash on a second.
        if is_alive() is None:
            raise RuntimeError(
                "backward() already went through this exchange, and Paddle cannot retain its graph."
                " Sum the losses first, or use paddle.grad."
            )

    for result in recorded:
        result.register_hook(refuse_second_pass)
    tie = Tie(knot, alive)
    if chain is not None:
        chain[:] = [tie]
    return recorded, tie
