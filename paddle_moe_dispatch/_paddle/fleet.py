"""Fleet, `DataParallel` and AMP, as they treat a model."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from . import IS_PADDLE_2, core, paddle

_OPTIMIZERS = "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer"
_GROUP_SHARDING = "paddle.distributed.fleet.meta_parallel.sharding"


def topology() -> Any:
    """Fleet's `HybridCommunicateGroup`, or None before `fleet.init`."""
    return getattr(importlib.import_module("paddle.distributed.fleet").fleet, "_hcg", None)


def hybrid_configs() -> Any:
    """Those of the strategy that fleet was started with."""
    fleet = importlib.import_module("paddle.distributed.fleet").fleet
    return fleet._user_defined_strategy.hybrid_configs


def all_reduce_gradients(parameters: Sequence[paddle.Tensor], group: Any, divisor: int) -> None:
    """Sum gradients over a group in fused buckets, and divide them."""
    module = importlib.import_module("paddle.distributed.fleet.utils.hybrid_parallel_util")
    module.fused_allreduce_gradients_with_group(parameters, group, scale=1 / divisor)


def gradient_of(parameter: paddle.Tensor) -> paddle.Tensor | None:
    """Under `MixPrecisionLayer`, a float32 `main_grad` takes the place of `grad`."""
    main = getattr(parameter, "main_grad", None)
    return parameter.grad if main is None else main


def parameters_with_master_grad() -> list[paddle.Tensor]:
    """Those that `paddle.amp.decorate(master_grad=True)` has seen."""
    state = importlib.import_module("paddle.amp.auto_cast").amp_global_state()
    parameters: list[paddle.Tensor] = state.model_parameters
    return parameters


def widen_master_gradients(parameters: Sequence[paddle.Tensor]) -> None:
    """Make their gradients float32 where `master_grad` asks for it. Paddle does so only after the
    first backward pass that follows an `auto_cast`."""
    given = set(map(id, parameters))
    if wanted := [one for one in parameters_with_master_grad() if id(one) in given]:
        core.eager.set_master_grads(wanted)  # type: ignore[no-untyped-call]


def make_gradients_contiguous(parameters: Sequence[paddle.Tensor]) -> None:
    """That of a weight which is used transposed is not, and fleet's reductions scramble it."""
    for parameter in parameters:
        gradient = gradient_of(parameter)
        if gradient is None or not gradient.is_dense() or gradient.is_contiguous():
            continue
        contiguous = gradient.contiguous()
        if getattr(parameter, "main_grad", None) is None:
            parameter._copy_gradient_from(contiguous)
        else:
            parameter.main_grad = contiguous


def is_hybrid_optimizer(optimizer: Any) -> bool:
    """Whether this is what `fleet.distributed_optimizer` returns on several ranks."""
    return isinstance(optimizer, importlib.import_module(_OPTIMIZERS).HybridParallelOptimizer)


def replace_reduction(hybrid: Any, reduce: Callable[[list[paddle.Tensor]], None]) -> None:
    """Have a step of fleet's optimizer start with `reduce`, and not with its own reductions."""
    hybrid._hybrid_sync_grad = reduce


def run_after_steps(hybrid: Any, after: Callable[[], None]) -> None:
    """Have each `step` and `minimize` of fleet's optimizer end with `after`."""

    def both(name: str, *arguments: Any, **options: Any) -> Any:
        result = getattr(type(hybrid), name)(hybrid, *arguments, **options)
        after()
        return result

    for name in ("step", "minimize"):
        setattr(hybrid, name, functools.partial(both, name))


def users_clip(clip: Any) -> Any:
    """The clip inside those that fleet's optimizer has put around it."""
    inner = getattr(clip, "__dict__", {}).get("_clip")
    return clip if inner is None else users_clip(inner)


@functools.cache
def check_before_data_parallel_reduction(
    check: Callable[[Sequence[paddle.Tensor], bool], None],
) -> None:
    """`check` gets the parameters of each step of fleet's own optimizer, and whether fleet averages
    their gradients over its data-parallel group with no regard for `no_sync`."""

    def before(hybrid: Any, parameter_list: Sequence[paddle.Tensor]) -> None:
        overlaps = hybrid_configs()["pp_configs"].dp_comm_overlap
        check(parameter_list, hybrid._dp_enable or overlaps)

    hybrid = importlib.import_module(_OPTIMIZERS).HybridParallelOptimizer
    run_before(hybrid, "_hybrid_sync_grad", before)


@functools.cache
def check_before_group_sharding(check: Callable[[Sequence[paddle.Tensor], str], None]) -> None:
    """`check` gets the parameters and the level, before `group_sharded_parallel` touches them."""

    def before_optimizer(_: Any, params: Any, *rest: Any, **options: Any) -> None:
        groups = [one["params"] if isinstance(one, dict) else [one] for one in params]
        check([one for group in groups for one in group], "'os' or 'os_g'")

    def before_model(_: Any, layer: paddle.nn.Layer, *rest: Any, **options: Any) -> None:
        check(layer.parameters(), "'p_g_os'")

    second = importlib.import_module(f"{_GROUP_SHARDING}.group_sharded_optimizer_stage2")
    third = importlib.import_module(f"{_GROUP_SHARDING}.group_sharded_stage3")
    run_before(second.GroupShardedOptimizerStage2, "__init__", before_optimizer)
    run_before(third.GroupShardedStage3, "__init__", before_model)


def run_before(owner: type, name: str, before: Callable[..., None]) -> None:
    """Have each call of a method go to `before` first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        before(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, method)


def mark_shared_parameters(model: paddle.nn.Layer) -> None:
    """Give `is_firstly_shared = False` to a parameter that an earlier pipeline stage holds too.

    Paddle 3.3 means to, but compares the parameter's name with its attribute's.
    """
    for layer in model.sublayers(include_self=True):
        for shared in vars(layer).get("shared_comm", {}).values():
            names = shared["weight_attr"]
            if paddle.distributed.get_rank() != min(shared["ranks"]):
                for name in [names] if isinstance(names, str) else names:
                    getattr(shared["layer"], name).is_firstly_shared = False


def wrapped_model(model: paddle.nn.Layer) -> paddle.nn.Layer | None:
    """What `DataParallel` or one of fleet's wrappers holds. None for any other layer."""
    is_paddles = type(model).__module__.startswith("paddle.distributed")
    return model._sub_layers.get("_layers") if is_paddles else None


def keep_full_precision(layer: paddle.nn.Layer) -> None:
    """Have `paddle.amp.decorate` leave this layer's parameters as they are."""
    layer._cast_to_low_precision = False
    layer._cast_to_low_precison = False  # as Paddle 2.6 spells it


@functools.cache
def let_data_parallel_skip_parameters() -> None:
    """`DataParallel` in 2.6 raises on a `no_sync` parameter, unless it seems frozen at the time."""
    if not IS_PADDLE_2:
        return
    original = paddle.DataParallel.init_reducer

    def init_reducer(self: Any) -> None:
        skipped = [p for p in self.parameters() if p.trainable and getattr(p, "no_sync", False)]
        for parameter in skipped:
            parameter.trainable = False
        try:
            original(self)
        finally:
            for parameter in skipped:
                parameter.trainable = True

    paddle.DataParallel.init_reducer = init_reducer
