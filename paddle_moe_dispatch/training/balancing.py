"""The parts of balancing that involve other ranks or the training loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._native.tensors import upload, zeros
from .._paddle import is_capturing, paddle, without_amp
from .._paddle.precision import scale_of
from ..comm import agreement, collectives
from ..comm.groups import Group


@dataclass(eq=False)
class LossScale:
    """The factor on the user's loss."""

    factor: float
    scaler: Any
    # A scaler replaces its tensor when the scale changes, and a CUDA graph still reads the old one.
    _captured: dict[int, paddle.Tensor] = field(default_factory=dict, repr=False)

    def of_scaler(self) -> paddle.Tensor | None:
        """The scaler's present scale, if there is one."""
        scale = None if self.scaler is None else scale_of(self.scaler)
        if scale is not None and is_capturing():
            self._captured[id(scale)] = scale
        return scale


@contextmanager
def before_sum(
    ranks: Group, expert_group: Group | None, always_check: bool, num_experts: int
) -> Iterator[None]:
    """For a layer's work before its all-reduce. If it raises on one rank, the others do not wait.

    Where the host may read, they raise too. Otherwise this rank adds a tally of no tokens.
    """
    checks = (always_check or ranks.backend == "GLOO") and not is_capturing()
    if checks and expert_group and expert_group.ranks == ranks.ranks:
        yield  # the dispatcher raises on all of them
        return
    try:
        yield
    except Exception as error:
        if checks:
            agreement.refuse(ranks, error)
        if not is_capturing():
            collectives.all_reduce(
                ranks, zeros([2, num_experts + 1], paddle.int64, collectives.place_of(ranks))
            )
        raise
    if checks:
        agreement.on_every_rank(ranks, "aux_loss_global", lambda: None)


def update_selection_bias(
    bias: Any, find_choices: Callable[[], list[int]], rate: float, ranks: Group | None, name: str
) -> None:
    """Raise by `rate` the bias of each expert that `ranks` chose less often than the mean, and
    lower that of each that they chose more often. If `find_choices` raises on one rank, all do."""
    call = f"update_selection_bias {name}".strip()
    choices, rates = zip(
        *agreement.on_every_rank(ranks, call, lambda: (find_choices(), float(rate)))
    )
    agreement.require_same("rate", list(rates))
    slots = np.sum(choices, axis=0)
    change = rate * np.sign(slots.sum() - len(slots) * slots)
    with without_amp():
        bias.set_value(bias + upload(change, bias.place).astype(bias.dtype))
