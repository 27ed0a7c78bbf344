"""Separate parameters that lie end to end in memory, and so can be read as one tensor."""

from __future__ import annotations

from collections.abc import Sequence

from . import fleet, paddle, without_amp
from .tensors import allocate


def view_as_stack(parameters: Sequence[paddle.Tensor]) -> paddle.Tensor | None:
    """`paddle.stack(parameters)` on their own memory, or None if they do not lie so."""
    first = parameters[0]
    start, size = first.data_ptr(), int(first.size) * first.element_size()
    addresses = list(range(start, start + len(parameters) * size, size))
    if [one.data_ptr() for one in parameters] != addresses:
        return None
    if not (first.is_contiguous() and first._is_shared_buffer_with(parameters[-1])):
        return None
    stack = allocate([1], first.dtype, first.place)
    first._share_buffer_to(stack)
    stack.get_tensor()._set_dims([len(parameters), *first.shape])
    return stack


def may_move(parameters: Sequence[paddle.Tensor]) -> bool:
    """False if they differ in form, are tied, or may be part of another's buffer. A sharding
    optimizer keeps such buffers, and would go on updating the memory that a parameter has left."""
    topology = fleet.topology()
    if topology is not None and topology.get_sharding_parallel_world_size() > 1:
        return False
    forms = {(*one.shape, one.dtype, one.is_contiguous()) for one in parameters}
    if forms != {(*parameters[0].shape, parameters[0].dtype, True)}:
        return False
    return len({one.data_ptr() for one in parameters}) == len(parameters) and all(
        one._offset() == 0 or one.data_ptr() == getattr(one, "stacked_at", None)
        for one in parameters
    )


def move_together(parameters: Sequence[paddle.Tensor]) -> None:
    """Lay parameters of one shape and dtype end to end. They keep their values and identity."""
    rows = parameters[0].shape[0]
    with paddle.no_grad(), without_amp():
        joined = paddle.concat(list(parameters))
    for index, parameter in enumerate(parameters):
        joined._slice(index * rows, (index + 1) * rows)._share_buffer_to(parameter)
        parameter.stacked_at = parameter.data_ptr()


def keep_rows(parameter: paddle.Tensor, begin: int, end: int) -> None:
    """Cut a parameter down to a range of its first axis, and free the rest."""
    with paddle.no_grad(), without_amp():
        kept = parameter._slice(begin, end).clone()
    parameter.get_tensor()._share_data_with(kept.get_tensor())
    parameter.clear_gradient(False)


def has_hooks(layer: paddle.nn.Layer) -> bool:
    """Whether calling the layer does more than its class's `forward`."""
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks or "forward" in vars(layer))
