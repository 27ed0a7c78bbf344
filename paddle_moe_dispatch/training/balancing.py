"""Balancing the experts' load with no loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._native.tensors import read, upload
from .._paddle import paddle
from ..comm.groups import dist
from ..dispatch.handle import Counts
from .groups import world_size


@dataclass
class LossScale:
    """The factor on the user's loss."""

    factor: float
    scaler: Any

    def __call__(self) -> float:
        is_scaled = self.scaler is not None and self.scaler.is_enable()
        return self.factor * (float(self.scaler.state_dict()["scale"].item()) if is_scaled else 1.0)


def update_selection_bias(bias: paddle.Tensor, counts: Counts, rate: float) -> None:
    """Raise by `rate` the bias of each expert with fewer slots than the mean over the world, and
    lower that of each with more."""
    slots = counts.slots.sum(axis=0, dtype=np.int64)
    if len(counts.slots) < world_size():
        total = upload(slots, bias.place)
        dist.all_reduce(total)
        slots = read(total)
    bias.set_value(bias + paddle.to_tensor(rate * np.sign(slots.mean() - slots), bias.dtype))
