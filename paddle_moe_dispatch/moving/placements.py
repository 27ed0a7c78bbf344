"""`rebalance`, and all that it checks before it changes anything."""

from __future__ import annotations

import gc
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from .._paddle import membership, paddle
from .._paddle.fleet import gradient_of
from .._paddle.sharding import whole_parameters
from ..checkpoint.pieces import ModelPieces
from ..comm.agreement import on_every_rank
from ..comm.groups import world
from ..nn.experts import ExpertsById
from ..nn.layer import MoELayer, moe_layers
from ..nn.stacked import StackedExperts
from ..training import groups, step
from ..training.expert_copies import require_values
from ..training.layout import current_layout
from ..training.step import Preparation
from .experts import Move, describe, tensors_by_expert, tensors_of
from .transfer import CALL


def rebalance(
    model: paddle.nn.Layer,
    optimizer: Any,
    placements: Mapping[str, Sequence[int | Sequence[int]] | None],
) -> None:
    """Move experts between ranks with their optimizer's state, so that training goes on as before.

    Every rank must call this, after a step and its `clear_grad`. What it refuses raises on every
    rank and changes nothing. It moves one layer at a time. An expert that moves gets new
    parameters, so list the model's parameters again, and capture any CUDA graph again.

    Args:
        model: the model, bare or wrapped.
        optimizer: the one from `distributed_optimizer`, or None if the model has none.
        placements: the new `placement` for paths of `moe_layers(model)`, the same on all ranks of a
            pipeline stage. A layer that is left out stays as it is.

    Returns:
        Nothing.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> model, load = pmd.FusedMoE(8, 16, 4, 2), pmd.ExpertLoad()
        >>> optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        >>> optimizer = pmd.distributed_optimizer(optimizer, model)
        >>> _ = model(paddle.randn([5, 8]))
        >>> load.record(model.counts)
        >>> pmd.rebalance(model, optimizer, {"": pmd.balanced_placement(load)})
        >>> model.dispatcher.placement
        [0, 0, 0, 0]
    """
    table = on_every_rank(world(), CALL, lambda: _read(model, optimizer, placements))
    _compare(table)
    layers = moe_layers(model)
    changes = {
        path: placement
        for path, placement in table[groups.world_rank()]["placements"].items()
        if placement != layers[path].dispatcher.placement
    }
    preparation = None if optimizer is None else step.preparation_of(optimizer)

    def on_all(work: Any) -> None:
        on_every_rank(world(), CALL, work)

    on_all(partial(_check, model, optimizer, changes))
    moves: list[Move] = []

    def plan() -> None:
        for path, placement in changes.items():
            layer = layers[path]
            rows = on_every_rank(layer.group, CALL, partial(describe, layer, optimizer))
            moves.append(Move(layer, placement, dict(one for row in rows[::-1] for one in row)))

    # One group's error here would leave the others a layer ahead, so `_check` has tried each step.
    on_all(plan)
    on_all(partial(_try_new_experts, model, moves))
    spread = [one for one in layers.values() if one.group]
    with paddle.no_grad():
        while moves:
            moves.pop(0).run(preparation, spread)
    on_all(lambda: None)


def _read(model: paddle.nn.Layer, optimizer: Any, placements: Any) -> dict[str, Any]:
    layers = moe_layers(model)
    if not isinstance(placements, Mapping):
        raise TypeError(
            f"placements is of type {type(placements).__name__}; expected a dict with a placement"
            f" for paths of moe_layers(model), such as {next(iter(layers), '')!r}"
        )
    checked = {}
    for path, layer in layers.items():
        try:
            given = placements.get(path, layer.dispatcher.placement)
            checked[path] = layer.dispatcher.check_placement(given)
        except (TypeError, ValueError) as error:
            raise type(error)(f"for the layer at {path!r}, {error}") from None
    return {
        "stage": current_layout().stage_index,
        "has_optimizer": optimizer is not None,
        "placements": checked,
        "given_paths": [one if isinstance(one, str) else [repr(one)] for one in placements],
    }


def _compare(table: Sequence[dict[str, Any]]) -> None:
    known = list(dict.fromkeys(path for row in table for path in row["placements"]))
    firsts: dict[int, int] = {}
    for rank, row in enumerate(table):
        for path in (one for one in row["given_paths"] if one not in known):
            shown = repr(path) if isinstance(path, str) else path[0]
            raise ValueError(
                f"rank {rank}: placements has the path {shown}; expected one of {known}"
            )
        if row["has_optimizer"] != table[0]["has_optimizer"]:
            raise ValueError(f"only one of ranks 0 and {rank} gives an optimizer")
        first = firsts.setdefault(row["stage"], rank)
        mine, others = row["placements"], table[first]["placements"]
        for path in (one for one in {**others, **mine} if mine.get(one) != others.get(one)):
            raise ValueError(
                f"ranks disagree on the placement for the layer at {path!r}: rank {rank} has"
                f" {mine.get(path)} and rank {first} has {others.get(path)}"
            )


def _check(model: paddle.nn.Layer, optimizer: Any, changes: dict[str, list[Any]]) -> None:
    if not changes:
        return
    layers = moe_layers(model)
    preparation = None if optimizer is None else step.preparation_of(optimizer)
    if optimizer is not None and preparation is None:
        raise ValueError("the optimizer is not the one that distributed_optimizer returned")
    uses = Counter(
        id(tensor)
        for layer in groups.unwrap_model(model).sublayers(include_self=True)
        for tensor in layer.parameters(include_sublayers=False)
    )
    for path in changes:
        _check_layer(path, layers[path], uses)
        json.dumps(describe(layers[path], optimizer))
    moving = [one for path in changes for one in layers[path].experts.parameters()]
    if _other_optimizers(moving, preparation):
        gc.collect()
        if _other_optimizers(moving, preparation):
            raise ValueError(
                "an optimizer from distributed_optimizer trains these experts, and is not the one"
                " given. Pass it, or delete it."
            )
    spread = [one for one in layers.values() if one.group]
    ModelPieces(paddle.nn.LayerList(spread))
    if preparation:
        _check_optimizer(preparation, moving, spread)
        for path, placement in changes.items():
            step.require_equal_updates(optimizer, path, layers[path], placement)
    for path, layer in layers.items():
        gradients = map(gradient_of, layer.experts.parameters())
        if any(one is not None and one.astype("float32").abs().sum().item() for one in gradients):
            raise ValueError(
                f"the experts at {path!r} have gradients, which would be lost. Call rebalance after"
                " the step and its clear_grad."
            )


def _check_layer(path: str, layer: MoELayer, uses: Counter[int]) -> None:
    if not isinstance(layer.experts, (ExpertsById, StackedExperts)):
        raise ValueError(
            f"the experts at {path!r} were replaced by a {type(layer.experts).__name__}, so they"
            " cannot be built on another rank"
        )
    require_values(path, layer)
    for name, parameter in layer.experts.named_parameters():
        if uses[id(parameter)] > 1:
            raise ValueError(f"experts.{name} at {path!r} is shared, so it cannot move")
    if list(tensors_by_expert(layer)) != layer.dispatcher.local_experts:
        raise ValueError(f"the layer at {path!r} holds other experts than its placement says")


def _other_optimizers(moving: Sequence[paddle.Tensor], given: Preparation | None) -> bool:
    others = (one.optimizer for one in step.PREPARATIONS if one is not given)
    held = {id(parameter) for one in others for parameter in whole_parameters(one)}
    return not held.isdisjoint(map(id, moving))


def _check_optimizer(
    preparation: Preparation, moving: Sequence[paddle.Tensor], layers: Sequence[MoELayer]
) -> None:
    if problem := membership.obstacle(preparation.optimizer):
        raise ValueError(problem)
    held = set(map(id, whole_parameters(preparation.optimizer)))
    for parameter in (one for one in moving if id(one) not in held and not one.stop_gradient):
        raise ValueError(
            f"the optimizer does not hold the expert's parameter {parameter.name}. Pass the one"
            " that does, or freeze the parameter."
        )
    experts = {id(one) for layer in layers for one in layer.experts.parameters()}
    if held <= experts:
        raise ValueError(
            "the optimizer holds only experts, and Paddle's cannot be left with no parameter. Give"
            " it the routers too."
        )
    resharded = preparation.reduction.shards
    for parameter in resharded.sharded_with(moving) if resharded else []:
        if id(parameter) not in experts:
            raise ValueError(
                f"{parameter.name} is another library's expert, and split_param keeps it in one"
                " buffer with those that would move"
            )


def _try_new_experts(model: paddle.nn.Layer, moves: Sequence[Move]) -> None:
    held = set(map(id, tensors_of(groups.unwrap_model(model)).values()))
    for move in moves:
        move.try_new_experts(held)
