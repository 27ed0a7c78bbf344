"""How fleet's pipeline and tensor-parallel layers split a model."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

from . import paddle
from .layers import every_layer

_parallel = importlib.import_module("paddle.distributed.fleet.meta_parallel")
# Paddle 2.6's sequence-parallel layers set no `split_axis`, and a copy of a parameter loses it.
_SPLIT_AXES = {
    "VocabParallelEmbedding": {"weight": 0},
    "ColumnParallelLinear": {"weight": 1, "bias": 0},
    "ColumnSequenceParallelLinear": {"weight": 1, "bias": 0},
    "RowParallelLinear": {"weight": 0},
    "RowSequenceParallelLinear": {"weight": 0},
}


def has_stages(layer: paddle.nn.Layer) -> bool:
    return isinstance(layer, _parallel.PipelineLayer) and layer._num_stages > 1


def chunk_prefixes(layer: paddle.nn.Layer) -> dict[str, str]:
    """For each layer in an interleaved pipeline's chunks, the start of its keys there and in a
    pipeline of one stage."""
    found, shared = {}, {}
    if isinstance(layer, _parallel.PipelineLayer):
        shared = {id(one): f"shared_layers.{name}." for name, one in layer.shared_layers.items()}
    for start, chunk in zip(
        *(vars(layer).get(one, []) for one in ("_start_poss", "_model_chunks"))
    ):
        position = start
        for number, step in enumerate(chunk.run_function):
            for prefix, one in _steps(step, f"{start}.{number}."):
                found[prefix] = shared.get(id(one), f"{position}.")
                position += 1
        for name, one in chunk.named_children():
            if id(one) in shared:
                found[f"{start}.{name}."] = shared[id(one)]
    return found


def _steps(step: Any, prefix: str) -> list[tuple[str, Any]]:
    """With `use_cudagraph`, one step of a chunk holds several of the pipeline's."""
    for inner, one in every_layer(step, prefix) if isinstance(step, paddle.nn.Layer) else ():
        if type(one).__name__ == "PipelineSublayers":
            return [(f"{inner}{i}.", each) for i, each in enumerate(one.run_function)]
    return [(prefix, step)]


def unshared_tensors(layer: paddle.nn.Layer) -> dict[str, int]:
    """A pipeline keeps only `shared_weight_attr` equal among the stages that hold a shared layer.

    For a stage after the first of them: the key of each other tensor of that layer, and the
    position at which this stage first uses it.
    """
    found: dict[str, int] = {}
    for name, shared in layer.shared_layers.items() if has_stages(layer) else ():
        uses = {
            position: one
            for position, one in enumerate(layer._layers_desc)
            if isinstance(one, _parallel.SharedLayerDesc) and one.layer_name == name
        }
        mine = min(one for one in uses if layer.get_stage_from_index(one) == layer._stage_id)
        if mine != min(uses):
            names = uses[mine].shared_weight_attr
            equal = {id(getattr(shared, one)) for one in ([names] if type(names) is str else names)}
            for key, tensor in shared.state_dict().items():
                if id(tensor) not in equal:
                    found[f"shared_layers.{name}.{key}"] = mine
    return found


def own_tensors(layer: paddle.nn.Layer) -> Iterator[tuple[paddle.Tensor, int | None, Any]]:
    """Each tensor of the layer itself, the axis along which tensor parallelism splits it, and the
    group over which. The last two are None where the layer does not say."""
    group = getattr(layer, "model_parallel_group", None)
    kinds = type(layer).__mro__ if getattr(layer, "is_mp", False) else ()
    axes = next((_SPLIT_AXES[one.__name__] for one in kinds if one.__name__ in _SPLIT_AXES), {})
    for name, tensor in [*layer._parameters.items(), *layer._buffers.items()]:
        if tensor is not None:
            yield tensor, getattr(tensor, "split_axis", axes.get(name)), group
