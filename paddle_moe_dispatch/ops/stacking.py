"""One parameter for each expert, read as the stacked tensor that the grouped products take."""

from __future__ import annotations

from collections.abc import Sequence

from .._native.autograd import record
from .._native.ops import MaybeTensor
from .._paddle import paddle, without_amp
from .._paddle.stacks import may_move, move_together, view_as_stack


def stack_parameters(parameters: Sequence[paddle.Tensor]) -> paddle.Tensor:
    """`paddle.stack`, with no copy in either pass.

    The first call moves the parameters into one allocation, as does the first after a cast or a
    change of device. Those that lie in another's buffer stay there, and are copied on each call.
    """
    stack = None
    if paddle.in_dynamic_mode():
        stack = view_as_stack(parameters)
        if stack is None and may_move(parameters):
            move_together(parameters)
            stack = view_as_stack(parameters)
    if stack is None:
        with without_amp():
            return paddle.stack(list(parameters))
    if not paddle.is_grad_enabled() or all(one.stop_gradient for one in parameters):
        return stack
    return record(parameters, [stack], _split_gradient)[0]


def _split_gradient(grads: Sequence[MaybeTensor], _: object) -> Sequence[MaybeTensor]:
    with without_amp():
        return [] if grads[0] is None else list(paddle.unbind(grads[0]))
