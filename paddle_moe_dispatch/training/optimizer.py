"""Makes an optimizer's step on many ranks equal its step on one."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from .._paddle import fleet, paddle
from .._paddle.optimizers import OptimizerWrapper, replace_clips, wrappers
from ..comm.agreement import on_every_rank
from ..comm.collectives import broadcast
from ..comm.groups import world
from ..nn.layer import MoELayer, moe_layers
from . import copies, expert_copies, groups, marks, refusals, step
from .clipping import ClipByTrueNorm
from .layout import Layout, current_layout

_model_numbers = itertools.count(1)  # two models may have layers at the same paths


def distributed_optimizer(optimizer: Any, model: paddle.nn.Layer) -> Any:
    """Give every parameter the update that it would get on one rank, from the same global batch.

    Before each step this sums an expert's gradients over its copies and replicas, scales them, and
    keeps fleet's reductions and sharding to the ranks that hold the same expert.
    `ClipGradByGlobalNorm` then counts every parameter once, and all ranks skip the same steps under
    a `GradScaler`. It also copies each expert from its first holder to the others, now, and names
    each layer by its path, so that ranks that call different layers raise. Every rank must call it,
    before loading the optimizer's state.

    Args:
        optimizer: one of Paddle's, bare or from `fleet.distributed_optimizer`. A pipeline, tensor
            parallelism and sharding need fleet's.
        model: the model, bare or wrapped.

    Returns:
        The optimizer to use from now on. It may be `optimizer` itself.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> model, clip = pmd.MoELayer(8, 16, 4, 2), paddle.nn.ClipGradByGlobalNorm(1.0)
        >>> optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), grad_clip=clip)
        >>> optimizer = pmd.distributed_optimizer(optimizer, model)
        >>> model(paddle.randn([5, 8])).sum().backward()
        >>> optimizer.step()
    """
    layers, bare, layout = moe_layers(model), unwrap_optimizer(optimizer), current_layout()
    spread = {path: layer for path, layer in layers.items() if layer.group}
    for layer in layers.values():
        groups.mark_layer(layer)  # a part may have been replaced since
    experts = list(filter(marks.is_expert, model.parameters()))
    splits_tokens = layout.tensor and any(one.sequence_parallel for one in layers.values())
    is_served = layers and layout.is_hybrid and not refusals.obstacle(optimizer)
    is_needed = bool(spread or experts or splits_tokens or is_served)
    if layout.pipeline:
        _warn_of_unscaled_losses(layers)
    if not (is_needed or layout.pipeline) or not world():
        return optimizer

    def describe() -> Any:
        return _check_and_describe(optimizer, spread, experts, layout) if is_needed else None

    table = on_every_rank(world(), "distributed_optimizer", describe)
    if all(row is None for row in table):
        return optimizer
    if layout.pipeline:  # a stage with no MoE layer has not been checked yet
        on_every_rank(world(), "distributed_optimizer", lambda: _check_optimizer(optimizer))
    _compare_options(table, layout)
    _compare_ranks(table, spread)

    number = next(_model_numbers)
    for path, layer in spread.items():
        layer.dispatcher.name = f"{path} in model {number}".lstrip()
    for layer_copies in expert_copies.copies_in(spread.values()):
        layer_copies.make_equal()
    _copy_to_replicas(experts, spread)
    fleet.mark_shared_parameters(model)
    preparation = step.Preparation(optimizer, model, layout, number)

    def true_clip(clip: Any) -> Any:
        own = fleet.users_clip(clip)
        if not isinstance(own, paddle.nn.ClipGradByGlobalNorm):
            return clip
        return ClipByTrueNorm(own.clip_norm, preparation.shares, preparation.counted)

    replace_clips(bare, true_clip)
    if layout.is_hybrid:
        # Fleet's pipeline takes no other class, and its optimizer has reductions to be replaced.
        fleet.replace_reduction(optimizer, preparation)
        fleet.run_after_steps(optimizer, preparation.finish)
        optimizer.preparation = preparation
        return optimizer
    return ExpertParallelOptimizer(optimizer, preparation)


def unwrap_optimizer(optimizer: Any) -> paddle.optimizer.Optimizer:
    chain = wrappers(optimizer)
    for name in (type(one).__name__ for one in chain):
        if name.startswith("GroupSharded"):
            raise ValueError(
                f"the optimizer is a {name}, from group_sharded_parallel, which is not served. Use"
                " fleet's sharding_degree instead."
            )
    if not isinstance(chain[-1], paddle.optimizer.Optimizer):
        raise TypeError(
            f"optimizer is of type {type(chain[-1]).__name__}; expected a Paddle optimizer"
        )
    return chain[-1]


def _check_optimizer(optimizer: Any) -> None:
    if step.preparation_of(optimizer):
        raise ValueError("the optimizer is already from distributed_optimizer")
    if problem := refusals.obstacle(optimizer):
        raise ValueError(problem)


def _check_and_describe(
    optimizer: Any, layers: Mapping[str, MoELayer], experts: Sequence[paddle.Tensor], layout: Layout
) -> dict[str, Any]:
    """For each layer: this rank's first replica, its experts' ids, their fingerprints, the
    summary of its copies, and its options."""
    _check_optimizer(optimizer)
    total = len(layout.stage_ranks)
    for path, layer in layers.items():
        refusals.require_one_stage(layer.group)
        size = layer.dispatcher.num_ranks
        if layer.replica_group is None or layer.replica_group.nranks * size != total:
            raise ValueError(
                f"the {type(layer).__name__} at {path!r} spreads its experts over {size} of {total}"
                f" ranks, so it needs a replica_group of {total // size}. Take its group from"
                " expert_groups."
            )
        step.require_equal_updates(optimizer, path, layer, layer.dispatcher.placement)
        if expert_copies.has_copies(layer):
            expert_copies.require_values(path, layer)
    for parameter in experts:
        marks.replicas(parameter)
        if layout.tensor and not marks.layer_mark(parameter).is_spread:
            raise ValueError(
                f"{parameter.name} is another library's spread expert, so it is not known whether"
                " tensor-parallel ranks give it the same tokens. Use this package's layers."
            )
    return {
        path: (
            layer.replica_group.ranks[0],
            list(map(int, layer.dispatcher.local_experts)),
            copies.fingerprints(layer),
            expert_copies.summary(layer),
            _options_of(layer),
        )
        for path, layer in layers.items()
    }


def _options_of(layer: MoELayer) -> dict[str, Any]:
    """Those that ranks must share, and that an exchange does not compare."""
    names = ("aux_loss_global", "sequence_parallel", "weights_on_input")
    options = {name: getattr(layer, name) for name in names}
    if isinstance(activation := getattr(layer.experts, "activation", None), str):
        options["activation"] = activation
    return options


def _compare_options(table: Sequence[Any], layout: Layout) -> None:
    for stage in layout.stages:
        firsts: dict[tuple[str, str], tuple[int, Any]] = {}
        for rank in stage:
            for path, (*_, options) in (table[rank] or {}).items():
                for name, value in options.items():
                    first, usual = firsts.setdefault((path, name), (rank, value))
                    if value != usual:
                        raise ValueError(
                            f"ranks disagree on {name} for the layer at {path!r}: rank {rank} has"
                            f" {value!r} and rank {first} has {usual!r}"
                        )


def _compare_ranks(table: Sequence[Any], layers: Mapping[str, MoELayer]) -> None:
    rows = [row or {} for row in table]
    for rank, row in enumerate(rows):
        for path, (first, ids, *_) in row.items():
            if (others := rows[first].get(path, (first, ids))[1]) != ids:
                raise ValueError(
                    f"ranks {first} and {rank} are replicas for the layer at {path!r}, but hold"
                    f" the experts {others} and {ids}. Give them the same placement."
                )
    expert_copies.require_alike([{path: one[3] for path, one in row.items()} for row in rows])
    for path, layer in layers.items():
        ranks = layer.group.ranks if layer.group else []
        held = [rows[rank][path][1:3] for rank in ranks if path in rows[rank]]
        if copies.warn_of_repeats(path, [dict(zip(*one)) for one in held]):
            return


def _warn_of_unscaled_losses(layers: Mapping[str, MoELayer]) -> None:
    if any(one.attaches_loss and one.aux_loss_scale is None for one in layers.values()):
        delays = fleet.hybrid_configs()["pp_configs"].delay_scale_loss
        warnings.warn(
            "the routers' losses do not follow the factors that the pipeline puts on your loss."
            f" Call set_aux_loss_scale(model, {'1' if delays else '1 / accumulate_steps'}), with"
            " your GradScaler if any, before distributed_optimizer.",
            stacklevel=3,
        )


def _copy_to_replicas(experts: Sequence[paddle.Tensor], layers: Mapping[str, MoELayer]) -> None:
    tensors = [(one, marks.replicas(one)) for one in experts]
    for layer in layers.values():
        state = layer.experts.state_dict().values()
        tensors += [(one, layer.replica_group) for one in state if not marks.is_expert(one)]
    for tensor, group in tensors:
        if group.nranks > 1:
            broadcast(group, tensor.detach())


class ExpertParallelOptimizer(OptimizerWrapper):
    """Passes everything on to the optimizer, and prepares the gradients before its step."""

    def __init__(self, optimizer: Any, preparation: step.Preparation) -> None:
        super().__init__(optimizer)
        self.preparation = preparation

    def step(self) -> Any:
        self.preparation()
        result = super().step()
        self.preparation.finish()
        return result

    def minimize(self, *arguments: Any, **options: Any) -> Any:
        self.preparation()
        result = super().minimize(*arguments, **options)
        self.preparation.finish()
        return result
