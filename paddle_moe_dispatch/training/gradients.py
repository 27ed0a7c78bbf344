"""From the gradients that a rank's backward passes leave, to those of the whole batch.

The batch's loss is the mean of the ranks' losses, and tensor-parallel ranks share one loss.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .._paddle import paddle, without_amp
from .._paddle.fleet import (
    all_reduce_gradients,
    gradient_of,
    make_gradients_contiguous,
    widen_master_gradients,
)
from .._paddle.sharding import Resharded, sharding_optimizer, whole_parameters
from ..comm.collectives import all_reduce
from ..comm.groups import Group
from ..nn.layer import MoELayer
from . import marks
from .expert_copies import copies_in, fill_missing_gradient
from .layout import Layout, size_of


@dataclass(frozen=True)
class ExpertRun:
    """Experts' parameters whose gradient is the sum over `replicas`, divided by `divisor`."""

    replicas: Group
    divisor: int
    parameters: list[paddle.Tensor]

    @property
    def trained(self) -> list[paddle.Tensor]:
        return [one for one in self.parameters if not one.stop_gradient]

    def fill_missing_gradients(self) -> None:
        """Replicas must sum the same list in the same dtypes, even if an expert left a parameter
        unused on one."""
        if self.replicas.nranks > 1:
            for parameter in self.trained:
                fill_missing_gradient(parameter)
            widen_master_gradients(self.trained)


def expert_runs(parameters: Iterable[paddle.Tensor], layout: Layout) -> list[ExpertRun]:
    """The spread experts among `parameters`, in an order that all ranks share."""
    runs: dict[tuple[tuple[int, ...], int], ExpertRun] = {}
    for parameter in filter(marks.is_expert, parameters):
        replicas, divisor = marks.replicas(parameter), len(layout.stage_ranks)
        if marks.layer_mark(parameter).sequence_parallel:  # so experts see a token only once
            divisor //= layout.tensor_size
        run = runs.setdefault((tuple(replicas.ranks), divisor), ExpertRun(replicas, divisor, []))
        run.parameters.append(parameter)
    return [runs[key] for key in sorted(runs)]


def is_partial(parameter: paddle.Tensor) -> bool:
    """Whether its gradient is left for us to sum over the tensor-parallel ranks. One that the user
    has marked as `sequence_parallel` is summed by the hooks of Paddle's that go with that mark."""
    return (
        marks.layer_mark(parameter).sequence_parallel
        and not parameter.is_distributed
        and not getattr(parameter, "sequence_parallel", False)
    )


def count_copies(parameter: paddle.Tensor, layout: Layout) -> int:
    """How many ranks of the stage hold this same parameter."""
    if marks.is_expert(parameter):
        return int(marks.replicas(parameter).nranks)
    is_split = getattr(parameter, "is_distributed", False)
    return len(layout.token_ranks if is_split else layout.stage_ranks)


def scale_gradients(parameters: Sequence[paddle.Tensor], factor: float) -> None:
    for gradient in map(gradient_of, parameters) if factor != 1 else ():
        if gradient is not None:
            gradient.scale_(factor)


def average_main_gradients(dense: Sequence[paddle.Tensor], layout: Layout) -> None:
    """For plain data parallelism, where `DataParallel` has averaged each `grad`, but no
    `main_grad`. Averaging one twice changes nothing."""
    missed = [one for one in dense if hasattr(one, "main_grad") and not one.stop_gradient]
    if missed and (ranks := layout.stage):
        for parameter in missed:
            fill_missing_gradient(parameter)
        make_gradients_contiguous(missed)
        all_reduce_gradients(missed, ranks, ranks.nranks)


class Reduction:
    """What must come before each step of an optimizer, once `arrange` has been called."""

    def __init__(self, optimizer: Any, layout: Layout) -> None:
        self._optimizer, self._layout = optimizer, layout
        self._dense = [one for one in whole_parameters(optimizer) if not marks.is_expert(one)]
        sharding = sharding_optimizer(optimizer)
        self.shards = None if sharding is None else Resharded(sharding, self._dense)

    def arrange(self, experts: Sequence[paddle.Tensor], layers: Iterable[MoELayer]) -> None:
        """This shards the experts' state over their replicas, if the optimizer shards."""
        # With no more than data parallelism, one optimizer sees to the whole model's experts.
        served = whole_parameters(self._optimizer) if self._layout.is_hybrid else experts
        self._runs = expert_runs(served, self._layout)
        self.copies = copies_in(layers, set(map(id, served)))
        if self.shards:
            self.shards.arrange([(run.replicas, run.parameters) for run in self._runs])

    def copies_after(self, parameter: paddle.Tensor) -> int:
        """How many ranks of the stage give their optimizer each element of its gradient."""
        copies = count_copies(parameter, self._layout)
        if not self.shards:
            return copies
        return 1 if marks.is_expert(parameter) else copies // size_of(self._layout.sharding)

    def run(self) -> None:
        layout = self._layout
        with paddle.no_grad(), without_amp():
            make_gradients_contiguous(self._dense if layout.is_hybrid else [])
            if layout.tensor and (partial := list(filter(is_partial, self._dense))):
                all_reduce_gradients(partial, layout.tensor, divisor=1)
            for layer in self.copies:
                layer.sum_gradients()
            for run in self._runs:
                run.fill_missing_gradients()
                make_gradients_contiguous(run.parameters)
                if self.shards or run.replicas.nranks == 1:  # sharding takes their mean
                    scale_gradients(run.trained, run.replicas.nranks / run.divisor)
                elif run.trained:
                    all_reduce_gradients(run.trained, run.replicas, run.divisor)
            if self.shards:
                self.shards.reduce()
            if not layout.is_hybrid:
                average_main_gradients(self._dense, layout)
            elif layout.data:
                self._average_dense(layout.data)

    def _average_dense(self, group: Group) -> None:
        parameters, runs = self.shards.dense_share() if self.shards else (self._dense, [])
        if parameters:
            all_reduce_gradients(parameters, group, group.nranks)
        for run in runs:
            all_reduce(group, run.scale_(1 / group.nranks))
