"""Puts a step that uses collectives into autograd, on every rank alike."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .._paddle import empty, paddle, zeros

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
        ctx.likes = [(one.shape, one.dtype, one.place) for one in outputs[:-1]]
        ctx.wanted = [not one.stop_gradient for one in inputs[:-1]]
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: paddle.Tensor | None) -> tuple[paddle.Tensor | None, ...]:
        # Other ranks wait for this one's part, even where no gradient came.
        given = [zeros(*like) if grad is None else grad for grad, like in zip(grads, ctx.likes)]
        found = zip(ctx.run(given), ctx.wanted)
        return (*(grad if wanted else None for grad, wanted in found), None)


def record(
    inputs: Sequence[paddle.Tensor],
    results: Sequence[paddle.Tensor],
    backward: Backward,
    after: Tie | None = None,
) -> tuple[Sequence[paddle.Tensor], Tie]:
    """Make `results`, already computed, depend on `inputs` through `backward`.

    They need a gradient even if no input does, since other ranks wait for this one's part.


    """
    if after and not after.is_spent():
        anchor = after.tensor
    else:
        anchor = empty([1], paddle.float32, results[0].place)
        anchor.stop_gradient = False
    alive = _Alive()
    knot = empty([1], paddle.float32, results[0].place)
    *recorded, knot = _Step.apply(lambda: [*results, knot], backward, alive, *inputs, anchor)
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
    return recorded, Tie(knot, alive)
