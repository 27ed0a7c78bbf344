"""Fleet, `DataParallel` and AMP, as they treat a model."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

from . import IS_PADDLE_2, paddle


def topology() -> Any:
    """Fleet's `HybridCommunicateGroup`, or None before `fleet.init`."""
    return getattr(importlib.import_module("paddle.distributed.fleet").fleet, "_hcg", None)


def hybrid_configs() -> Any:
    """Those of the strategy that fleet was started with."""
    fleet = importlib.import_module("paddle.distributed.fleet").fleet
    return fleet._user_defined_strategy.hybrid_configs


def fleet_layout() -> list[str]:
    """The kinds of parallelism, other than data parallelism, that fleet was started with."""
    state = importlib.import_module("paddle.distributed.fleet").fleet
    topology = getattr(state, "_hcg", None)
    if topology is None:
        return []
    is_v2 = state._user_defined_strategy.hybrid_configs["sharding_configs"].split_param
    sizes = {
        f"sharding V{2 if is_v2 else 1}": topology.get_sharding_parallel_world_size(),
        "tensor parallelism": topology.get_model_parallel_world_size(),
        "pipeline parallelism": topology.get_pipe_parallel_world_size(),
        "segment parallelism": topology.get_sep_parallel_world_size(),
    }
    return [name for name, size in sizes.items() if size > 1]


def all_reduce_gradients(parameters: Sequence[paddle.Tensor], group: Any, divisor: int) -> None:
    """Sum gradients over a group in fused buckets, and divide them."""
    module = importlib.import_module("paddle.distributed.fleet.utils.hybrid_parallel_util")
    module.fused_allreduce_gradients_with_group(parameters, group, scale=1 / divisor)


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
