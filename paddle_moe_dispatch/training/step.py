"""What comes before and after each step of a `distributed_optimizer`."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from .._paddle import paddle
from .._paddle.membership import rule_for_whole_tensors
from .._paddle.optimizers import OptimizerWrapper, wrappers
from .._paddle.sharding import shards_of, splits_parameters, whole_parameters
from ..comm.collectives import all_reduce
from ..comm.groups import world
from ..nn.layer import MoELayer, moe_layers
from . import copies, expert_copies, groups, marks
from .clipping import share_of
from .gradients import Reduction
from .layout import Layout

PREPARATIONS: weakref.WeakSet[Preparation] = weakref.WeakSet()


class Preparation:
    """When called, makes the gradients those of the whole batch.

    Attributes:
        shares: for `ClipByTrueNorm`, each parameter's weight in the norm.
        counted: likewise the runs of its elements that count, where some do not.
    """

    def __init__(self, optimizer: Any, model: paddle.nn.Layer, layout: Layout, number: int) -> None:
        self.optimizer, self.bare = optimizer, wrappers(optimizer)[-1]
        self._model, self._layers, self._number = model, moe_layers(model), number
        self.shares: dict[str, float] = {}
        self.counted: dict[str, list[tuple[int, int]]] = {}
        self.reduction, self._watch = Reduction(optimizer, layout), copies.DriftWatch(self._layers)
        self.refresh()
        PREPARATIONS.add(self)

    def __call__(self, *_: Any) -> None:
        self._watch.before_step()
        self.reduction.run()
        _share_overflow(OptimizerWrapper(self.bare))

    def finish(self) -> None:
        """After the step. Some of Paddle's optimizers on the CPU round an element by where it lies
        in its tensor, which differs among copies."""
        if self._may_part:
            for layer in self.reduction.copies:
                layer.make_equal()

    def refresh(self) -> None:
        """Take note of the experts that this rank holds now."""
        layers, parameters = list(self._layers.values()), self._model.parameters()
        self.reduction.arrange(list(filter(marks.is_expert, parameters)), layers)
        self._may_part = any(
            one.group.backend == "GLOO" and not _updates_whole_experts(self.optimizer, one)
            for one in layers
            if one.group
        )
        expert_copies.enrol(self._number, parameters, layers)
        for layer in layers:
            marks.mark_loose_copies(layer, False)
        self.shares.clear()
        for one in whole_parameters(self.optimizer):
            self.shares[one.name] = share_of(one, self.reduction.copies_after(one))
        self.counted.clear()
        self.counted.update(self._runs_of_first_holders())

    def _runs_of_first_holders(self) -> dict[str, list[tuple[int, int]]]:
        """Of an expert's copies, the first counts in the norm."""
        skipped: dict[int, list[tuple[int, int]]] = {}
        for layer in self.reduction.copies:
            for expert, parts in layer.parts.items():
                for part in [] if layer.is_first(expert) else parts:
                    run = part.start, part.start + part.size
                    skipped.setdefault(id(part.parameter), []).append(run)
        found = {}
        for parameter, _, start, stop in shards_of(self.optimizer) if skipped else []:
            if id(parameter) in skipped:
                edges = [start, *(at for run in skipped[id(parameter)] for at in run), stop]
                edges = [min(max(at, start), stop) - start for at in edges]
                found[parameter.name] = [(a, b) for a, b in zip(edges[::2], edges[1::2]) if a < b]
        return found


def preparation_of(optimizer: Any) -> Preparation | None:
    """None unless the optimizer is from `distributed_optimizer`, and needs one."""
    found = (getattr(one, "__dict__", {}).get("preparation") for one in wrappers(optimizer))
    return next(filter(None, found), None)


def _updates_whole_experts(optimizer: Any, layer: MoELayer) -> bool:
    """Otherwise copies lie in different stacks, or are cut into different slices."""
    return isinstance(layer.experts, paddle.nn.LayerDict) and not splits_parameters(optimizer)


def require_equal_updates(
    optimizer: Any, path: str, layer: MoELayer, placement: Sequence[Any]
) -> None:
    is_whole = _updates_whole_experts(optimizer, layer)
    if (
        groups.has_copies(placement)
        and not is_whole
        and (rule := rule_for_whole_tensors(optimizer))
    ):
        raise ValueError(
            f"{rule} goes by the norm of a whole tensor, so the copies of an expert at {path!r}"
            " would drift apart. Use it with MoELayer and no split_param, or place no copies."
        )


def _share_overflow(optimizer: OptimizerWrapper) -> None:
    """A `GradScaler` sees only this rank's gradients, and all ranks must skip the same steps."""
    if (found := optimizer.found_inf) is not None and (group := world()):
        here = found if isinstance(found, paddle.Tensor) else paddle.full([1], bool(found), "bool")
        anywhere = here.astype("int32")
        all_reduce(group, anywhere)
        optimizer.found_inf = anywhere.astype("bool")
