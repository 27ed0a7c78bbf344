"""An expert that several ranks of one group hold. Each sees a share of its slots, so its gradient
is the sum of theirs, and all must get the same bits."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .._native.tensors import empty, join_rows, split_rows
from .._paddle import paddle, without_amp
from .._paddle.fleet import gradient_of, make_gradients_contiguous
from .._paddle.tensors import has_values, row_view
from ..comm import collectives
from ..comm.groups import Group, dist
from ..nn.layer import MoELayer
from . import groups

Flat = dict[int, paddle.Tensor]
"""For each expert, the values of its parameters, end to end."""

_layers_of_models: dict[int, list[weakref.ref[MoELayer]]] = {}


class Part(NamedTuple):
    """One expert's part of a parameter: a row of a stack, or else all of it."""

    parameter: paddle.Tensor
    row: int | None

    @property
    def size(self) -> int:
        return int(self.parameter.size) // (1 if self.row is None else self.parameter.shape[0])

    @property
    def start(self) -> int:
        return (self.row or 0) * self.size

    def of(self, tensor: paddle.Tensor | None) -> paddle.Tensor:
        """A view of this part in the parameter, or in its gradient."""
        assert tensor is not None
        whole = tensor.detach()
        return whole if self.row is None else row_view(whole, self.row, self.row + 1)


def parts_of(layer: MoELayer) -> dict[int, list[Part]]:
    """Those of each of this rank's experts."""
    experts = layer.experts
    if isinstance(experts, paddle.nn.LayerDict):
        return {int(e): [Part(one, None) for one in own.parameters()] for e, own in experts.items()}
    stacks = experts.parameters()
    ids = layer.dispatcher.local_experts
    return {e: [Part(one, row) for one in stacks] for row, e in enumerate(ids)}


def fill_missing_gradient(parameter: paddle.Tensor) -> None:
    if gradient_of(parameter) is None:
        with paddle.set_grad_enabled(True):
            parameter.clone().backward(paddle.zeros_like(parameter))


class LayerCopies:
    """This rank's copies in one layer. Every rank of the layer's group and of its replicas makes
    each call, whether or not it holds any.

    Args:
        layer: a spread one.
        only: the ids of the parameters to see to. By default all.
    """

    def __init__(self, layer: MoELayer, only: Container[int] | None = None) -> None:
        self._group: Group = layer.group
        self._replicas = layer.replica_group
        self._rank, self._holders = layer.dispatcher.rank, layer.dispatcher.placement
        self.parts = {
            e: [one for one in parts if one.size and (only is None or id(one.parameter) in only)]
            for e, parts in sorted(parts_of(layer).items())
            if isinstance(self._holders[e], list)
        }

    def is_first(self, expert: int) -> bool:
        return bool(self._holders[expert][0] == self._rank)

    @paddle.no_grad()  # type: ignore[untyped-decorator]
    def sum_gradients(self) -> None:
        """Give each copy the sum over all copies, ahead of a reduction over the replicas.

        That reduction's order of sums differs from one holder to the next. So this includes the
        replicas, and leaves all but the first of them zeros, which add up exactly in any order.
        """
        views = self._gradients()
        flat = _flatten(views)
        if flat and self._replicas.nranks > 1:
            joined = join_rows(list(flat.values()))
            collectives.all_reduce(self._replicas, joined)
            flat = dict(zip(flat, split_rows(joined, [one.shape[0] for one in flat.values()])))
        is_kept = dist.get_rank() == self._replicas.ranks[0]
        for expert, values in self._sum(flat).items():
            _write(views[expert], values if is_kept else paddle.zeros_like(values))

    @paddle.no_grad()  # type: ignore[untyped-decorator]
    def gather_gradients(self) -> None:
        """Leave the sum with the first holder, and zeros with the others. A norm then counts the
        expert once, and a later sum gives the same."""
        views = self._gradients()
        for expert, values in self._sum(_flatten(views)).items():
            _write(views[expert], values if self.is_first(expert) else paddle.zeros_like(values))

    @paddle.no_grad()  # type: ignore[untyped-decorator]
    def make_equal(self) -> None:
        """Give each copy the first holder's values."""
        views = self._values()
        for expert, values in self._first_holders(_flatten(views)).items():
            _write(views[expert], values)

    def beside_first(self) -> Iterator[tuple[int, int, paddle.Tensor, paddle.Tensor]]:
        """Each expert, its first holder's rank in the world, its values here, and those there."""
        mine = _flatten(self._values())
        for expert, values in self._first_holders(mine).items():
            yield expert, self._group.ranks[self._holders[expert][0]], mine[expert], values

    def _values(self) -> dict[int, list[paddle.Tensor]]:
        return {e: [one.of(one.parameter) for one in parts] for e, parts in self.parts.items()}

    def _gradients(self) -> dict[int, list[paddle.Tensor]]:
        views: dict[int, list[paddle.Tensor]] = {}
        for expert, parts in self.parts.items():
            for part in (one for one in parts if not one.parameter.stop_gradient):
                fill_missing_gradient(part.parameter)
                make_gradients_contiguous([part.parameter])
                views.setdefault(expert, []).append(part.of(gradient_of(part.parameter)))
        return views

    def _first_holders(self, flat: Flat) -> Flat:
        # Adding -0.0 changes no number, not even the sign of a zero.
        return self._sum(
            {e: one if self.is_first(e) else _minus_zeros(one) for e, one in flat.items()}
        )

    def _sum(self, flat: Flat) -> Flat:
        """Each of an expert's n holders adds up one nth of it, and sends that to the others. So a
        rank sends less than twice its own values, however many copies there are."""
        runs: dict[tuple[int, int], paddle.Tensor] = {}
        for expert, values in flat.items():
            holders = self._holders[expert]
            sizes = [(values.shape[0] + i) // len(holders) for i in range(len(holders))]
            runs |= {(rank, expert): run for rank, run in zip(holders, split_rows(values, sizes))}
        terms = self._swap(runs, {key: runs[self._rank, key[1]] for key in runs})
        sums = {}
        for expert in flat:
            first, *others = (terms[rank, expert] for rank in self._holders[expert])
            with without_amp():
                sums[expert] = sum(others, first) if first.shape[0] else first
        totals = self._swap({key: sums[key[1]] for key in runs}, runs)
        return {e: join_rows([totals[rank, e] for rank in self._holders[e]]) for e in flat}

    def _swap(
        self,
        outgoing: dict[tuple[int, int], paddle.Tensor],
        like: dict[tuple[int, int], paddle.Tensor],
    ) -> dict[tuple[int, int], paddle.Tensor]:
        """For each rank and expert, send a vector and get one of the length of `like`'s."""
        keys, counts = sorted(outgoing), [[0] * self._group.nranks for _ in range(2)]
        for key in keys:
            counts[0][key[0]] += outgoing[key].shape[0]
            counts[1][key[0]] += like[key].shape[0]
        dtype = outgoing[keys[0]].dtype if keys else paddle.float32
        with without_amp():
            if sum(counts[0]):
                rows = join_rows([outgoing[key] for key in keys]).reshape([-1, 1])
            else:
                rows = empty([0, 1], dtype, collectives.place_of(self._group))
            came = collectives.all_to_all(self._group, rows, *counts)
            came = came.reshape([-1]) if came.shape[0] else came
        return dict(zip(keys, split_rows(came, [like[key].shape[0] for key in keys])))


def has_copies(layer: MoELayer) -> bool:
    return groups.has_copies(layer.dispatcher.placement)


def require_values(path: str, layer: MoELayer) -> None:
    for name, parameter in layer.experts.named_parameters():
        if not has_values(parameter):
            raise ValueError(f"experts.{name} at {path!r} has no values yet; initialise it first")


def summary(layer: MoELayer) -> dict[str, Any]:
    """What ranks must agree on, for their exchanges of copies to match."""
    held = LayerCopies(layer).parts.items()
    return {
        "group": layer.group and layer.group.ranks[0],
        "placement": zlib.crc32(repr(layer.dispatcher.placement).encode()),
        "sizes": {e: sum(p.size for p in own if not p.parameter.stop_gradient) for e, own in held},
    }


def require_alike(by_rank: Sequence[dict[str, dict[str, Any]]]) -> None:
    """From each rank's `summary` of each layer."""
    firsts: dict[tuple[Any, ...], tuple[int, int]] = {}
    for rank, layers in enumerate(by_rank):
        for path, own in layers.items():
            facts = {"the placement": own["placement"]}
            facts |= {f"how many values expert {e} trains": n for e, n in own["sizes"].items()}
            for what, value in facts.items():
                first, usual = firsts.setdefault((path, own["group"], what), (rank, value))
                if value != usual:
                    raise ValueError(
                        f"ranks {first} and {rank} disagree on {what}, in the layer at {path!r}"
                    )


def copies_in(layers: Iterable[MoELayer], only: Container[int] | None = None) -> list[LayerCopies]:
    return [LayerCopies(layer, only) for layer in layers if has_copies(layer)]


def enrol(number: int, parameters: Iterable[paddle.Tensor], layers: Iterable[MoELayer]) -> None:
    """Let `layers_beside` find a model's layers from any of its parameters."""
    _layers_of_models[number] = [weakref.ref(one) for one in layers if has_copies(one)]
    for parameter in parameters:
        parameter.moe_model_number = number


def layers_beside(parameters: Sequence[paddle.Tensor]) -> list[MoELayer]:
    """The layers with copies in the models that these are from."""

    def layers_of(numbers: Iterable[int]) -> list[MoELayer]:
        found = (one() for number in numbers for one in _layers_of_models.get(number, []))
        return [one for one in found if one is not None]

    if parameters:
        return layers_of(sorted({getattr(one, "moe_model_number", 0) for one in parameters}))
    # The other ranks may have been given experts alone, of which this rank has none.
    latest = layers_of(sorted(_layers_of_models)[-1:])
    return latest if any(not one.dispatcher.local_experts for one in latest) else []


def _flatten(views: dict[int, list[paddle.Tensor]]) -> Flat:
    """As float32, or as float64 if any is."""
    is_double = any(one.dtype == paddle.float64 for own in views.values() for one in own)
    wide = paddle.float64 if is_double else paddle.float32
    with without_amp():
        return {
            expert: join_rows([_as(one.reshape([-1]), wide) for one in own])
            for expert, own in views.items()
            if own
        }


def _write(views: Sequence[paddle.Tensor], values: paddle.Tensor) -> None:
    with without_amp():
        for view, run in zip(views, split_rows(values, [int(one.size) for one in views])):
            view.copy_(_as(run, view.dtype).reshape(view.shape), False)


def _minus_zeros(like: paddle.Tensor) -> paddle.Tensor:
    return paddle.full_like(like, -0.0)


def _as(tensor: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)
