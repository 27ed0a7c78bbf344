"""A model's tensors, and its optimizer's, under keys that do not depend on the layout.

The keys are those of the unsplit model's `state_dict`, with `MoELayer`'s for stacked experts.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

from .._paddle import dtype_name, paddle
from .._paddle import model_parallel as parallel
from .._paddle.layers import every_layer
from .._paddle.optimizer_state import state_of
from .._paddle.sharding import Shard, shards_of
from ..nn.layer import MoELayer, moe_layers
from ..training.groups import unwrap_model
from ..training.layout import current_layout
from .boxes import box_of
from .windows import Block, Piece, Window, cut, repeated, whole_block

# Follows the key of a later pipeline stage's own copy of a tensor, before the layer's position.
_STAGE_COPY = "@"


def is_stage_copy(key: str, keys: Container[str]) -> bool:
    return key.rpartition(_STAGE_COPY)[0] in keys


def is_split(model: paddle.nn.Layer) -> bool:
    """Whether other ranks hold stages or slices of the model. Every rank gives the same answer."""
    return any(
        parallel.has_stages(layer) or any(_slicers(*one) for one in parallel.own_tensors(layer))
        for _, layer in every_layer(unwrap_model(model))
    )


def is_spread(model: paddle.nn.Layer) -> bool:
    """Whether other ranks hold any of the model, experts included."""
    return is_split(model) or any(one.group for one in moe_layers(model).values())


class ModelPieces:
    """
    Args:
        model: bare or wrapped.
        stored: for a load, the checkpoint's keys.

    Attributes:
        layers: each MoE layer, under every path that it has.
        hooked_dtypes: what the model's `state_dict` casts a key to, as with AMP's `save_dtype`.
    """

    def __init__(self, model: paddle.nn.Layer, stored: Container[str] | None = None) -> None:
        model = unwrap_model(model)
        layers = dict(every_layer(model))
        self._prefixes = {
            prefix + inner: prefix + outer
            for prefix, layer in layers.items()
            for inner, outer in parallel.chunk_prefixes(layer).items()
        }
        self._stage_copies = {
            prefix + key: f"{_STAGE_COPY}{position}"
            for prefix, layer in layers.items()
            for key, position in parallel.unshared_tensors(layer).items()
        }
        self._stored = stored
        self.layers: dict[str, MoELayer] = {
            self._unchunked(prefix)[:-1]: layer
            for prefix, layer in layers.items()
            if isinstance(layer, MoELayer)
        }
        self._stacks = {
            id(getattr(layer.experts, name)): (name, parts)
            for layer in self.layers.values()
            for name, parts in getattr(layer.experts, "parts", dict)().items()
        }
        self._splits = {
            id(tensor): (axis, _slicers(tensor, axis, group))
            for layer in layers.values()
            for tensor, axis, group in parallel.own_tensors(layer)
        }
        shown = live = model.state_dict()
        if any(id(one) not in self._splits for one in shown.values()):  # a hook gave copies
            live = paddle.nn.Layer.state_dict(model, use_hook=False)
        self._tensors = {self._unchunked(path): one for path, one in live.items()}
        self._blocks = {path: list(self._blocks_of(path)) for path in self._tensors}
        self.hooked_dtypes = {
            key: dtype_name(one.dtype)
            for path, one in shown.items()
            if path in live and one.dtype != live[path].dtype
            for key in _keys(self._blocks[self._unchunked(path)])
        }

    def weights(self) -> list[Window]:
        return [
            Window(self._tensors[path], block)
            for path, blocks in self._blocks.items()
            for block in blocks
        ]

    def trained(self, optimizer: Any) -> dict[str, Shard]:
        """What this rank's optimizer updates. A tied parameter goes by its first path."""
        paths = {id(tensor): path for path, tensor in reversed(self._tensors.items())}
        trained = {}
        for shard in shards_of(optimizer):
            if id(shard.parameter) not in paths:
                raise ValueError(
                    f"the optimizer holds {shard.parameter.name}, which is not in the model"
                )
            if not shard.parameter.stop_gradient:
                trained[paths[id(shard.parameter)]] = shard
        return trained

    def keys_of(self, path: str) -> list[str]:
        return _keys(self._blocks[path])

    def state(self, bare: Any, trained: dict[str, Shard]) -> list[Window]:
        """The bare optimizer's tensors for `trained`. This makes those that no step has made."""
        states = state_of(bare, [one.holder for one in trained.values()])
        return [
            Window(tensor, Block(start, shape, [p._replace(key=f"{p.key}/{name}") for p in pieces]))
            for (path, shard), state in zip(trained.items(), states)
            for name, tensor in state.items()
            for start, shape, pieces in self._state_blocks(path, shard, name, tuple(tensor.shape))
        ]

    def _state_blocks(
        self, path: str, shard: Shard, name: str, shape: tuple[int, ...]
    ) -> Sequence[Block]:
        """State with an element for each of a parameter's is split as the parameter is. A scalar,
        such as Adam's power of beta, goes under every piece's key."""
        own, blocks = (
            tuple(shard.holder.shape),
            list(cut(self._blocks[path], shard.start, shard.stop)),
        )
        leading = shape[: len(shape) - len(own)]
        if leading + own == shape and not (shape == (1,) and name.endswith("pow_acc")):
            return list(repeated(blocks, leading, math.prod(own)))
        if math.prod(shape) != 1 and blocks != [whole_block(_keys(blocks)[:1], own)]:
            raise ValueError(
                f"the optimizer's {name} of {path} has shape {list(shape)}, which cannot be split"
                f" by expert or by rank; expected {list(own)} or a scalar"
            )
        return [whole_block(_keys(blocks), shape)] if blocks else []

    def _blocks_of(self, path: str) -> Iterator[Block]:
        tensor = self._tensors[path]
        shape = tuple(tensor.shape)
        if id(tensor) in self._stacks:
            name, parts = self._stacks[id(tensor)]
            experts: dict[int, list[Piece]] = {}
            for key, (row, *index) in parts.items():
                inside = tuple(one.indices(size)[:2] for one, size in zip(index, shape[1:]))
                whole = tuple(stop - start for start, stop in inside)
                key = self._key(path, path.removesuffix(name) + key)
                experts.setdefault(row, []).append(Piece(key, whole, box_of(whole), inside))
            for row, pieces in experts.items():
                yield Block(row * math.prod(shape[1:]), shape[1:], pieces)
            return
        if getattr(tensor, "is_expert_slice", False):  # a mark of `compat.patch`
            raise ValueError(
                f"{path} holds only this rank's experts; save the model with its save_pretrained"
                " or the Trainer"
            )
        whole_shape, offset = list(shape), [0] * len(shape)
        axis, group = self._splits[id(tensor)]
        if group is not None:
            if axis is None:
                raise ValueError(
                    f"{path} has is_distributed set, but no split_axis; set that to the axis that"
                    " tensor parallelism splits"
                )
            whole_shape[axis], offset[axis] = group.nranks * shape[axis], group.rank * shape[axis]
        key = self._key(path, path)
        yield Block(
            0, shape, [Piece(key, tuple(whole_shape), box_of(shape, offset), box_of(shape))]
        )

    def _key(self, path: str, key: str) -> str:
        """A stage that finds no copy of its own in a checkpoint takes the first stage's."""
        own = key + self._stage_copies.get(path, "")
        return own if self._stored is None or own in self._stored else key

    def _unchunked(self, path: str) -> str:
        for end in (i + 1 for i, letter in enumerate(path) if self._prefixes and letter == "."):
            if path[:end] in self._prefixes:
                return self._prefixes[path[:end]] + path[end:]
        return path


def _keys(blocks: Sequence[Block]) -> list[str]:
    return list(dict.fromkeys(piece.key for block in blocks for piece in block.pieces))


def _slicers(tensor: paddle.Tensor, axis: int | None, group: Any) -> Any:
    """The tensor-parallel ranks that each hold a slice of the tensor, or None."""
    is_marked = getattr(tensor, "is_distributed", False) and not getattr(tensor, "no_sync", False)
    if axis is None and not is_marked:
        return None
    group = group or current_layout().tensor
    return group if group is not None and group.nranks > 1 else None
