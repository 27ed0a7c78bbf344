"""Backward passes written in Python. Unlike a `PyLayer`'s, they may run again with `retain_graph`.

csrc/paddle/eager_autograd.h has the node.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress

from .library import direct
from .ops import MaybeTensor, Tensor

Backward = Callable[[Sequence[MaybeTensor], Sequence[MaybeTensor]], Sequence[MaybeTensor]]
"""From the results' gradients, None where none came, and the saved tensors to the inputs'
gradients. Those at the end may be left out."""


def record(
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    backward: Backward,
    saved: Sequence[MaybeTensor] = (),
    *,
    has_hidden_inputs: bool = False,
) -> list[Tensor]:
    """`results` again, as outputs of `inputs`. They need a gradient even if no input does.

    A second derivative raises. `has_hidden_inputs` says that `backward` uses more than its
    arguments, so that its results are not constants even if those are.
    """
    wanted = [not one.stop_gradient for one in inputs]

    def run(grads: list[MaybeTensor], kept: list[MaybeTensor]) -> list[MaybeTensor]:
        return list(compress(backward(grads, kept), wanted))

    needy = list(compress(inputs, wanted))
    return list(direct.record(needy, results, saved, run, has_hidden_inputs))


def is_freed(result: Tensor) -> bool:
    """Whether a backward pass without `retain_graph` has gone through a result of `record`."""
    return bool(direct.is_freed(result))
