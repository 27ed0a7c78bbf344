"""Fleet's sharding optimizers, made to shard each parameter over a group of its own.

V1 gives each parameter to one rank. V2 (`split_param`) lays parameters end to end in buffers, and
gives each rank a run of each buffer. Either way, one bare optimizer holds all of a rank's state.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from . import IS_PADDLE_2, Group, paddle
from .fleet import gradient_of, hybrid_configs, run_before
from .optimizers import parameters_of, wrappers
from .tensors import row_view

Runs = Sequence[tuple[Group, list[paddle.Tensor]]]
"""Groups, each with the parameters that are sharded over it."""

_BUFFER_BYTES = 2**28  # as in fleet


class Shard(NamedTuple):
    """The part of a parameter that this rank's optimizer keeps state for.

    The state is kept for `holder`. Flattened, it starts with the values for the elements from
    `start` to `stop` of the flattened parameter. Any further values are padding.
    """

    parameter: paddle.Tensor
    holder: paddle.Tensor
    start: int
    stop: int


def _classes() -> tuple[type, type]:
    module = importlib.import_module(
        "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer"
    )
    return module.DygraphShardingOptimizer, module.DygraphShardingOptimizerV2


def _is_v2(sharding: Any) -> bool:
    return isinstance(sharding, _classes()[1])


def splits_parameters(optimizer: Any) -> bool:
    return _is_v2(sharding_optimizer(optimizer))


def sharding_optimizer(optimizer: Any) -> Any:
    """The one among an optimizer's wrappers, or None."""
    return next((one for one in wrappers(optimizer) if isinstance(one, _classes())), None)


def whole_parameters(optimizer: Any) -> list[paddle.Tensor]:
    """All that an optimizer trains, whichever ranks keep their state."""
    if (sharding := sharding_optimizer(optimizer)) is None:
        return parameters_of(wrappers(optimizer)[-1])
    return list(vars(sharding).get("_origin_parameter_list", sharding._parameter_list))


def shards_of(optimizer: Any) -> list[Shard]:
    """What this rank keeps state for, under any optimizer, also before its first step."""
    sharding = sharding_optimizer(optimizer)
    if not _is_v2(sharding):
        return [Shard(one, one, 0, int(one.size)) for one in parameters_of(wrappers(optimizer)[-1])]
    shards = []
    for buffer in sharding._comm_buffer_list:
        for name, view in buffer._sharding_param_grad_view.items():
            if view._param_begin < view._param_end:
                holder, size = sharding._slice_params[name], int(view._param.size)
                view.fill_slice_param(holder)
                start, stop = (
                    min(int(at - view._index), size) for at in (view._param_begin, view._param_end)
                )
                shards.append(Shard(view._param, holder, start, stop))
    return shards


@functools.cache
def check_before_reduction(check: Callable[[Sequence[paddle.Tensor]], None]) -> None:
    """`check` gets the parameters of each sharding optimizer that would take no notice of their
    `color`, and that `Resharded` has not seen to."""

    def before(sharding: Any, *arguments: Any, **options: Any) -> None:
        if "_is_resharded" not in vars(sharding):
            check(whole_parameters(sharding))

    for kind in _classes()[: 2 if IS_PADDLE_2 else 1]:
        run_before(kind, "reduce_gradients", before)


class Resharded:
    """Rearranges a sharding optimizer that has made no step, and then reduces its gradients.

    Args:
        sharding: from `sharding_optimizer`.
        dense: the parameters to shard over fleet's sharding group.
    """

    def __init__(self, sharding: Any, dense: list[paddle.Tensor]) -> None:
        self._sharding, self._dense = sharding, {id(one) for one in dense}
        self._dense_run = sharding._hcg.get_sharding_parallel_group(), dense
        self._owners: dict[str, int] = {}  # under V1
        self._homes: list[tuple[paddle.Tensor, paddle.Tensor]] = []

    def arrange(self, others: Runs) -> None:
        """Shard the other parameters, each run over its group, which may be this rank alone.

        When called again, it moves no shard of a parameter that is still there, except those that
        are `sharded_with` one that has left.
        """
        sharding = self._sharding
        runs = [run for run in (self._dense_run, *others) if run[1]]
        if _is_v2(sharding):
            _arrange_v2(sharding, runs)
        else:
            _arrange_v1(sharding, runs, self._owners)
        sharding._is_resharded, self._homes = True, _homes_of_gradients(sharding)

    def sharded_with(self, parameters: Sequence[paddle.Tensor]) -> list[paddle.Tensor]:
        """The others in the buffers of V2 that hold any of these."""
        given = set(map(id, parameters))
        buffers = self._sharding._comm_buffer_list if _is_v2(self._sharding) else []
        touched = (one.params for one in buffers if not given.isdisjoint(map(id, one.params)))
        return [one for members in touched for one in members if id(one) not in given]

    def reduce(self) -> None:
        """Give each rank the mean gradient of its shards, over the group that they are of."""
        # A backward pass replaces a `grad` that has been cleared, and a pipeline's
        # `delay_scale_loss` replaces a `main_grad` too. V2 would notice neither.
        for parameter, home in self._homes:
            if (gradient := gradient_of(parameter)) is None:
                home.zero_()
            elif gradient.data_ptr() != home.data_ptr():
                flat = gradient.reshape([-1])
                home.copy_(flat if flat.dtype == home.dtype else flat.astype(home.dtype), False)
        self._sharding.reduce_gradients(whole_parameters(self._sharding), self._sharding._hcg)

    def dense_share(self) -> tuple[list[paddle.Tensor], list[paddle.Tensor]]:
        """This rank's share of the dense parameters: whole parameters under V1, and under V2 its
        run of each buffer of gradients."""
        sharding = self._sharding
        if not _is_v2(sharding):
            mine = sharding._rank2params[sharding._sharding_rank]
            return [one for one in mine if id(one) in self._dense], []
        # Fleet's own slices are missing in the first step.
        runs = []
        for buffer in sharding._comm_buffer_list:
            if id(buffer.params[0]) in self._dense and (run := buffer.grad_storage) is not None:
                if not getattr(buffer, "_free_grads_in_comm", False):
                    over = buffer._comm_group
                    size = run._numel() // over.nranks
                    run = row_view(run, over.rank * size, (over.rank + 1) * size)
                runs.append(run)
        return [], runs


def _arrange_v1(sharding: Any, runs: Runs, owners: dict[str, int]) -> None:
    """An optimizer of the same class for each group deals, reduces and broadcasts its run."""
    parts, mine, is_first = [], [], "_is_resharded" not in vars(sharding)
    for group, parameters in runs:
        if group.nranks == 1:
            mine += parameters
            continue
        no_optimizer = SimpleNamespace(_parameter_list=parameters, _apply_optimize=_do_nothing)
        parts.append(type(sharding)(no_optimizer, _ShardingOver(group)))
        parts[-1]._is_resharded = True
        if not is_first:
            _keep_owners(parts[-1], owners)
        owners |= parts[-1]._param2rank
        mine += parts[-1]._rank2params[group.rank]

    def reduce_gradients(*_: Any) -> None:
        for part in parts:
            part.reduce_gradients(part._parameter_list, part._hcg)

    def broadcast_parameters() -> None:
        for part in parts:
            part._sharding_sync_parameters()

    sharding.reduce_gradients = reduce_gradients
    sharding._sharding_sync_parameters = broadcast_parameters
    sharding._rank2params = {sharding._sharding_rank: mine}
    sharding._param2rank = {one.name: None for one in sharding._parameter_list}
    sharding._param2rank |= {one.name: sharding._sharding_rank for one in mine}
    sharding._set_inner_opt_attr("_parameter_list", mine)
    sharding._set_inner_opt_attr("_param_groups", mine)


def _keep_owners(part: Any, owners: dict[str, int]) -> None:
    """Deal only the parameters that have no owner yet, the largest first."""
    dealt: dict[int, list[paddle.Tensor]] = {rank: [] for rank in part._rank2params}
    sizes = [0] * len(dealt)
    for one in sorted(part._parameter_list, key=lambda p: (p.name not in owners, -int(p.size))):
        rank = part._param2rank[one.name] = owners.get(one.name, sizes.index(min(sizes)))
        dealt[rank].append(one)
        sizes[rank] += int(one.size)
    part._rank2params = dealt


class _ShardingOver:
    """What a sharding optimizer asks of fleet's topology."""

    def __init__(self, group: Group) -> None:
        self.get_sharding_parallel_group = lambda: group
        self.get_sharding_parallel_world_size = lambda: group.nranks
        self.get_sharding_parallel_rank = lambda: group.rank


def _arrange_v2(sharding: Any, runs: Runs) -> None:
    """Paddle 3 has already kept the runs apart, by their `color`."""
    if "_is_resharded" in vars(sharding):
        _renew_buffers(sharding, runs)
    elif IS_PADDLE_2:
        sharding._comm_buffer_list = []
        _add_buffers(sharding, runs)
    wanted = {id(one): group.ranks for group, parameters in runs for one in parameters}
    for buffer in sharding._comm_buffer_list:
        if any(wanted[id(one)] != buffer._comm_group.ranks for one in buffer.params):
            raise ValueError(
                "fleet's optimizer has sharded a parameter over other ranks than those that hold"
                " it. Build the MoE layers before fleet.distributed_optimizer, or set"
                " sharding_configs.split_param to False."
            )
        if buffer._comm_group.nranks == 1:  # on which collectives fail or warn
            buffer._comm_grads = buffer.scale_grads = buffer.sync_params = _do_nothing


def _add_buffers(sharding: Any, runs: Runs) -> None:
    helper = importlib.import_module("paddle.distributed.fleet.utils.tensor_fusion_helper")
    configs, buffers = hybrid_configs()["sharding_configs"], sharding._comm_buffer_list
    size, options = _BUFFER_BYTES, {}
    if not IS_PADDLE_2:
        size = configs.comm_buffer_size_MB * 2**20
        options = {
            "release_grads": sharding.sd_release_grads,
            "use_reduce_avg": sharding.use_reduce_avg,
            "free_grads_in_comm": configs.free_grads_in_comm,
        }
    for group, parameters in runs:
        over = group if group.nranks > 1 else Group(0, -1, group.ranks)  # its rank would be -1
        frozen = [one for one in parameters if one.stop_gradient]
        for one in frozen:  # which a buffer holds only if they were frozen after it was made
            one.stop_gradient = False
        for some in helper.assign_group_by_size(parameters, size).values():
            steps, action = configs.accumulate_steps, helper.HOOK_ACTION.REDUCE_SCATTER
            buffers.append(
                helper.FusedCommBuffer(len(buffers), some, over, steps, action, **options)
            )
        for one in frozen:
            one.stop_gradient = True


def _renew_buffers(sharding: Any, runs: Runs) -> None:
    """Drop the buffers of parameters that have left, and make new ones for those that have none."""
    present = set(map(id, sharding._parameter_list))
    kept = [one for one in sharding._comm_buffer_list if present.issuperset(map(id, one.params))]
    slices = {p.name: sharding._slice_params[p.name] for one in kept for p in one.params}
    loose = [(group, [one for one in some if one.name not in slices]) for group, some in runs]
    sharding._comm_buffer_list, sharding._slice_params = kept, slices
    _add_buffers(sharding, [run for run in loose if run[1]])
    for parameter in (one for _, some in loose for one in some):
        sharding._create_slice_param(parameter)
    mine = sharding._local_parameter_list = [slices[one.name] for one in sharding._parameter_list]
    sharding._set_inner_opt_attr("_parameter_list", mine)
    sharding._set_inner_opt_attr("_param_groups", mine)
    if not IS_PADDLE_2:
        sharding.param2bucket = {p.name: [one] for one in kept for p in one.params}
        by_color = sharding._color_to_comm_buffer_list = {}
        for buffer in kept:
            color = getattr(buffer.params[0], "color", -1)
            name = color.get("color", -1) if isinstance(color, dict) else color
            by_color.setdefault(name, []).append(buffer)


def _homes_of_gradients(sharding: Any) -> list[tuple[paddle.Tensor, paddle.Tensor]]:
    """Each parameter, with the run of a buffer in which V2 takes its gradient to lie."""
    if not _is_v2(sharding) or vars(sharding).get("sd_release_grads"):  # then it copies them there
        return []
    return [
        (view._param, buffer.grad_storage._slice(view._index, view._index + view._param._numel()))
        for buffer in sharding._comm_buffer_list
        for view in buffer._sharding_param_grad_view.values()
    ]


def _do_nothing(*arguments: Any, **options: Any) -> None:
    pass
