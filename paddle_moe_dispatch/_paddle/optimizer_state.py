"""The tensors that Paddle's optimizers keep for each parameter."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from paddle.base.layer_helper import LayerHelper

from . import framework, paddle
from .tensors import overwrite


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
