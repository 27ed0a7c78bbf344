"""One layer's move: its experts' values first, and then their optimizer's state."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from .._native.tensors import empty
from .._paddle import dtype_name, membership, paddle
from .._paddle.fleet import gradient_of
from .._paddle.layers import give_memory
from .._paddle.sharding import Shard, shards_of
from .._paddle.tensors import has_values
from ..checkpoint.pieces import ModelPieces
from ..checkpoint.windows import Window
from ..comm.agreement import on_every_rank
from ..comm.collectives import place_of
from ..comm.groups import Group
from ..nn.experts import ExpertsById
from ..nn.layer import MoELayer
from ..training import groups
from ..training.expert_copies import fill_missing_gradient
from ..training.layout import current_layout
from ..training.step import Preparation
from .transfer import CALL, Supply

Description = dict[str, dict[str, Any]]
"""For each of an expert's tensors: its shape and dtype, and how a parameter is trained."""

_numbers = itertools.count()


def tensors_of(layer: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """Its parameters and stored buffers themselves, whatever AMP's hooks would give."""
    return dict(paddle.nn.Layer.state_dict(layer, use_hook=False))


def tensors_by_expert(layer: MoELayer) -> dict[int, dict[str, paddle.Tensor]]:
    """Stacked experts all have the same."""
    if isinstance(layer.experts, ExpertsById):
        return {int(e): tensors_of(one) for e, one in layer.experts.items()}
    return dict.fromkeys(layer.experts.expert_ids, tensors_of(layer.experts))


def describe(layer: MoELayer, optimizer: Any) -> list[tuple[int, Description]]:
    """This rank's experts."""
    parameters = layer.experts.parameters()
    treatments = dict(zip(map(id, parameters), membership.treatments_of(optimizer, parameters)))

    def entry(tensor: paddle.Tensor) -> dict[str, Any]:
        return {
            "shape": list(tensor.shape),
            "dtype": dtype_name(tensor.dtype),
            "treatment": treatments.get(id(tensor)),
            "has_gradient": gradient_of(tensor) is not None,
        }

    return [
        (expert, {key: entry(one) for key, one in tensors.items()})
        for expert, tensors in tensors_by_expert(layer).items()
    ]


class Move:
    """
    Args:
        layer: a spread one.
        placement: its new placement, in the form of `Dispatcher.placement`.
        described: each of its experts, by id.
    """

    def __init__(
        self, layer: MoELayer, placement: list[Any], described: dict[int, Description]
    ) -> None:
        self.layer, self._placement, self._described = layer, placement, described
        rank = layer.dispatcher.rank
        holders = (one if isinstance(one, list) else [one] for one in placement)
        self.expert_ids = [e for e, ranks in enumerate(holders) if rank in ranks]
        self._arriving: dict[int, tuple[paddle.Tensor, dict[str, Any]]] = {}

    def try_new_experts(self, held: set[int]) -> None:
        """Raise unless the layer's function still makes experts like those that are to come.

        Args:
            held: the ids of the model's tensors.
        """
        experts = self.layer.experts
        if not isinstance(experts, ExpertsById):
            return
        for expert in (e for e in self.expert_ids if str(e) not in experts):
            made = tensors_of(experts.make(expert))
            shapes = {key: list(one.shape) for key, one in made.items()}
            wanted = {key: one["shape"] for key, one in self._described[expert].items()}
            if shapes != wanted:
                raise ValueError(
                    f"experts({expert}) gives the tensors {shapes}, but that expert now has"
                    f" {wanted}; it cannot be built on another rank"
                )
            if not held.isdisjoint(map(id, made.values())):
                raise ValueError(f"experts({expert}) shares a tensor with the rest of the model")

    def run(self, preparation: Preparation | None, layers: Sequence[MoELayer]) -> None:
        """Every rank of the stage calls this. `layers` are all of the stage's spread layers."""
        layer = self.layer
        group: Group = layer.group
        before = list(tensors_of(layer.experts).values())
        parameters = layer.experts.parameters()
        weights = Supply(group, _weights(layer, set(map(id, before))), group.ranks)
        if preparation:
            optimizer, resharded = preparation.optimizer, preparation.reduction.shards
            beside = resharded.sharded_with(parameters) if resharded else []
            scope = _Scope(layers if resharded else [layer], preparation)
            old_state = scope.present_state({*map(id, parameters), *map(id, beside)})
            state = Supply(current_layout().stage if resharded else group, old_state, group.ranks)

        on_every_rank(
            group, CALL, lambda: self._hold(preparation and preparation.optimizer, before)
        )
        weights.fill(_weights(layer, set(self._arriving)))
        layer.dispatcher.set_placement(self._placement)
        groups.mark_layer(layer)
        staying = set(map(id, layer.experts.parameters()))
        leaving = [one for one in parameters if id(one) not in staying]
        del weights

        if preparation:
            joining = [
                (one, entry["treatment"]["group"])
                for one, entry in self._arriving.values()
                if entry["treatment"] and entry["treatment"]["group"] is not None
            ]
            membership.replace_parameters(optimizer, leaving, joining)
            recut = resharded.sharded_with(leaving) if resharded else []
            membership.forget_state(preparation.bare, [*leaving, *recut])
            preparation.refresh()
        membership.release(leaving)
        for parameter in leaving:
            parameter.has_moved = True
        if preparation:
            state.fill(scope.new_state({*self._arriving, *map(id, recut)}, state.keys))
            del state, old_state
        for tensor, entry in self._arriving.values():
            if entry["has_gradient"] and not tensor.stop_gradient:
                fill_missing_gradient(tensor)  # a step treats zeros and None differently

    def _hold(self, optimizer: Any, before: Sequence[paddle.Tensor]) -> None:
        """Give the layer its new experts, as yet without their values."""
        layer, known = self.layer, set(map(id, before))
        layer.experts.hold(self.expert_ids)
        place = place_of(layer.group)
        for expert, tensors in tensors_by_expert(layer).items():
            for key, tensor in tensors.items():
                if id(tensor) in known or id(tensor) in self._arriving:
                    continue
                entry = self._described[expert][key]
                self._arriving[id(tensor)] = tensor, entry
                if not has_values(tensor) or dtype_name(tensor.dtype) != entry["dtype"]:
                    give_memory(tensor, empty(tensor.shape, getattr(paddle, entry["dtype"]), place))
                if entry["treatment"]:
                    # Optimizers go by names, and Paddle's are distinct only outside its guards.
                    tensor.name, tensor.has_moved = f"moved_{next(_numbers)}_{tensor.name}", False
                    membership.treat_alike(optimizer, tensor, entry["treatment"])


def _weights(layer: MoELayer, only: set[int]) -> list[Window]:
    return [one for one in ModelPieces(layer).weights() if id(one.tensor) in only]


class _Scope:
    """The optimizer's state for some layers, under keys that all ranks of the stage share."""

    def __init__(self, layers: Sequence[MoELayer], preparation: Preparation) -> None:
        self._layers, self._preparation = paddle.nn.LayerList(layers), preparation

    def present_state(self, only: set[int]) -> list[Window]:
        bare, shards = self._preparation.bare, self._shards(only).items()
        stepped = {path: one for path, one in shards if membership.has_state(bare, one.holder)}
        return ModelPieces(self._layers).state(bare, stepped)

    def new_state(self, only: set[int], keys: set[str]) -> list[Window]:
        """Makes the state of those parameters that had some, by `keys`."""
        pieces, known = ModelPieces(self._layers), {key.rpartition("/")[0] for key in keys}
        shards = self._shards(only).items()
        stepped = {path: one for path, one in shards if known.intersection(pieces.keys_of(path))}
        return pieces.state(self._preparation.bare, stepped)

    def _shards(self, only: set[int]) -> dict[str, Shard]:
        paths = {id(one): path for path, one in reversed(tensors_of(self._layers).items())}
        shards = shards_of(self._preparation.optimizer)
        return {paths[id(one.parameter)]: one for one in shards if id(one.parameter) in only}
