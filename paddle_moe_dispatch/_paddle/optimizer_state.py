"""The tensors that Paddle's optimizers keep for each parameter, also under fleet's sharding."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from paddle.base.layer_helper import LayerHelper

from . import framework, paddle
from .optimizers import parameters_of, wrappers
from .tensors import overwrite


class Share(NamedTuple):
    """The elements of a flattened parameter that this rank's optimizer updates."""

    parameter: paddle.Tensor
    updated: paddle.Tensor  # the parameter, or sharding V2's slice of it, which may end in padding
    start: int

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.start + int(math.prod(self.updated.shape))


def is_sharded(optimizer: Any) -> bool:
    return any("_sharding_rank" in getattr(one, "__dict__", {}) for one in wrappers(optimizer))


def shares_of(optimizer: Any) -> list[Share]:
    """Those of the trained parameters. Under sharding V1 they are whole, but only some."""
    chain = wrappers(optimizer)
    slices: dict[int, Share | None] = {}
    for sharding in (one for one in chain if "_slice_params" in vars(one)):
        sharding._collect_comm_buffers()
        slices = dict.fromkeys(map(id, sharding._slice_params.values()))
        for buffer in sharding._comm_buffer_list:
            for name, view in buffer._sharding_param_grad_view.items():
                if view._param_begin < view._param_end:
                    part = sharding._slice_params[name]
                    if not part._is_initialized():  # until the first step
                        view.fill_slice_param(part)
                    slices[id(part)] = Share(
                        view._param, part, int(view._param_begin - view._index)
                    )
    shares = (slices.get(id(one), Share(one, one, 0)) for one in parameters_of(chain[-1]))
    return [one for one in shares if one is not None and not one.parameter.stop_gradient]


def state_of(optimizer: Any, parameters: Sequence[paddle.Tensor]) -> list[dict[str, paddle.Tensor]]:
    """Each parameter's live state by kind, made now if no step has made it yet.

    `state_dict` keys it by generated names, which depend on how many layers a process has made.
    """
    if getattr(optimizer, "helper", None) is None:
        optimizer.helper = LayerHelper(type(optimizer).__name__)
    # The guard leaves the names free, for the state that a step makes if this is dropped.
    with paddle.no_grad(), paddle.utils.unique_name.guard():
        optimizer._create_accumulators(framework.default_main_program().global_block(), parameters)
    return [_present_state(optimizer, one) for one in parameters]


def _present_state(optimizer: Any, parameter: paddle.Tensor) -> dict[str, paddle.Tensor]:
    prefix = f"{optimizer._name}_" if optimizer._name else ""
    master = getattr(optimizer, "_master_weights", {}).get(parameter.name)
    name = parameter.name if master is None else master.name
    state = {} if master is None else {"master_weight": master}
    for kind, tensors in optimizer._accumulators.items():
        if name in tensors:
            state[kind.removeprefix(prefix)] = tensors[name]
    return state


def keep_state(optimizer: Any) -> Callable[[], None]:
    """A function that drops the state that is made from now on.

    A master weight that was made early would undo any change to its parameter before the next step.
    """
    kept = {name: copy.copy(one) for name, one in _records(optimizer).items()}
    kept["_accumulators"].update({kind: dict(one) for kind, one in kept["_accumulators"].items()})
    return lambda: vars(optimizer).update(kept)


def reset_state(optimizer: Any, parameter: paddle.Tensor) -> None:
    """Give the parameter's state, if it has any, the values that a first step would start from."""
    if not (present := _present_state(optimizer, parameter)):
        return
    records = _records(optimizer)
    vars(optimizer).update({name: copy.copy(one) for name, one in records.items()})
    try:
        for one in _records(optimizer).values():
            one.clear()
        for kind, fresh in state_of(optimizer, [parameter])[0].items():
            overwrite(present[kind], fresh.numpy())
    finally:
        vars(optimizer).update(records)


def _records(optimizer: Any) -> dict[str, Any]:
    """The attributes that say which state there is."""
    starts = ("_accumulators", "_master_weights", "_already_create_")
    return {name: one for name, one in vars(optimizer).items() if name.startswith(starts)}
