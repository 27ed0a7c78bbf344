"""Moves a published block's weights into a `FusedMoE`, and out of it, on every rank."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .. import _arguments as check
from .._native.tensors import empty, read, upload
from .._paddle import current_place, dtype_name, paddle
from .._paddle.layers import deferred_init, give_memory, initialize
from ..checkpoint.pretrained.block import Origin, Part, PublishedBlock
from ..checkpoint.pretrained.encodings import BLOCK, from_float8
from ..comm.agreement import on_every_rank, require_same
from ..comm.collectives import broadcast_bytes
from ..ops.float8_weights import quantize_weights
from ..training import groups
from .float8 import MATRICES, Float8Experts
from .layer import MoELayer
from .stacked import put_rows

Layer = TypeVar("Layer", bound=MoELayer)

# The arguments that decide which tensors a layer has.
_SET_BY_WEIGHTS = (
    *("hidden_size", "intermediate_size", "num_experts", "shared_intermediate_size"),
    *("shared_gate", "router", "router_bias", "selection_bias", "expert_bias", "expert_choice"),
    "activation",
)


def load_block(
    make_layer: Callable[..., Layer],
    folder: str | os.PathLike[str],
    prefix: str | int,
    dtype: Any,
    config: Mapping[str, Any] | None,
    options: dict[str, Any],
) -> tuple[Layer, Origin]:
    loaded = []

    def load() -> str:
        wanted = _float_name(dtype)
        if not isinstance(config or {}, Mapping):
            raise TypeError(f"config is of type {type(config).__name__}; expected a dict")
        block = PublishedBlock(folder, prefix, config or {})
        for name in _SET_BY_WEIGHTS:
            stored = block.arguments.get(name, "swiglu" if name == "activation" else None)
            if (options.get(name, stored) or None) != (stored or None):
                raise ValueError(f"{name} is {options[name]!r}, which does not fit these weights")
        dtypes = block.dtypes(wanted)
        with deferred_init():
            layer = make_layer(**block.arguments | options)
        _fill(layer, block, dtypes)
        if isinstance(layer.experts, Float8Experts):
            _fill_float8(layer.experts, block)
        loaded.append((layer, block.origin))
        return f"{block.origin.prefix} as {dtypes['experts.down']}"

    is_spread = options.get("expert_parallel", True)
    group = groups.group_for_layer(options.get("group")) if is_spread else None
    require_same("the block to load", on_every_rank(group, "from_pretrained", load))
    return loaded[0]


def _float_name(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = np.dtype(dtype).name if isinstance(dtype, (type, np.dtype)) else dtype_name(dtype)
    return check.one_of(name, "dtype", *check.FLOATS)


def _fill(layer: MoELayer, block: PublishedBlock, dtypes: dict[str, str]) -> None:
    """The host holds one expert's matrix at a time."""

    def load(part: Part, shape: list[int]) -> paddle.Tensor:
        values = np.empty(shape, dtypes[part[0]])
        block.read(part, values if part[1] is None else values[0])
        bits = values.view(np.uint16) if values.dtype.name == "bfloat16" else values
        return upload(bits, current_place())

    for key, tensor in layer.state_dict().items():
        if key not in dtypes:  # a subclass's own, or float8
            initialize(tensor)
            continue
        shape, dtype = list(tensor.shape), dtypes[key]
        if key.startswith("experts."):
            memory = empty(shape, getattr(paddle, dtype), current_place())
            for row, expert in enumerate(layer.experts.expert_ids):
                put_rows(memory, row, load((key, expert), [1, *shape[1:]]))
        else:
            memory = load((key, None), shape)
        give_memory(tensor, memory)


def _fill_float8(experts: Float8Experts, block: PublishedBlock) -> None:
    """With the published bits where their blocks are the layer's, and otherwise by quantising."""
    for matrix in MATRICES:
        stacks = experts.pair(matrix)
        for row, expert in enumerate(experts.expert_ids):
            part, place = (f"experts.{matrix}", expert), stacks[0].place
            if stored := block.read_float8(part):
                pair = tuple(upload(one[None], place) for one in stored)
            else:
                values = np.empty([1, *stacks[0].shape[:0:-1]], np.float32)
                block.read(part, values[0])
                pair = quantize_weights(upload(values, place))
            for stack, one in zip(stacks, pair):
                put_rows(stack, row, one)


def gather_block(
    layer: MoELayer, origin: Origin | None, prefix: str | int | None, dtype: Any
) -> dict[str, NDArray[Any]]:
    asked: dict[str, Any] = {}

    def plan() -> dict[str, Any]:
        if origin is None:
            raise ValueError("to_pretrained needs a layer that from_pretrained made")
        asked.update(prefix=origin.name_for(prefix), dtype=_float_name(dtype))
        stacks = {
            f"experts.{name}": [list(stack.shape)[1:], dtype_name(stack.dtype)]
            for name, stack in layer.experts.named_parameters()
        }
        if isinstance(layer.experts, Float8Experts) and layer.experts.expert_ids:
            for name in MATRICES:
                stacks[f"experts.{name}"] = [
                    list(layer.experts.pair(name)[0].shape)[:0:-1],
                    "float32",
                ]
        return {"block": origin.prefix, "ids": layer.experts.expert_ids, "stacks": stacks}

    plans = on_every_rank(layer.group, "to_pretrained", plan)
    require_same("the block to give back", [one["block"] for one in plans])
    assert origin is not None
    parts = _every_part(layer, plans)
    try:
        arrays = origin.arrays(parts, asked["dtype"])
    finally:
        deque(parts, maxlen=0)  # if this rank alone fails, the others still wait for its experts
    return {f"{asked['prefix']}.{name}": values for name, values in arrays.items()}


def _every_part(layer: MoELayer, plans: list[Any]) -> Iterator[tuple[Part, NDArray[Any]]]:
    """Experts cross one matrix at a time, so that a GPU never holds more."""
    state, group = layer.state_dict(), layer.group
    for rank, plan in enumerate(plans):
        is_mine = not group or rank == group.rank
        for key, (shape, dtype) in plan["stacks"].items():
            mine = _each_expert(layer.experts, key.removeprefix("experts."))
            for expert in plan["ids"]:
                values = next(mine) if is_mine else np.empty(shape, dtype)
                if group:
                    data = broadcast_bytes(group, values.reshape(-1).view(np.uint8), rank)
                    values = data.view(dtype).reshape(shape)
                yield (key, expert), values
    for key, tensor in state.items():
        if not key.startswith("experts."):
            yield (key, None), _values_of(tensor)


def _each_expert(experts: Any, name: str) -> Iterator[NDArray[Any]]:
    if getattr(experts, name) is not None:
        yield from _values_of(getattr(experts, name))
        return
    for codes, scales in zip(*map(read, experts.pair(name))):
        wide = from_float8(codes.view(ml_dtypes.float8_e4m3fn), scales, (BLOCK, BLOCK))
        yield np.ascontiguousarray(wide.T)


def _values_of(tensor: paddle.Tensor) -> NDArray[Any]:
    return read(tensor).view(dtype_name(tensor.dtype))  # Paddle gives bfloat16 as uint16
