"""What a checkpoint's keys stand for: whole tensors, or one expert's part of a stacked tensor.

A stacked tensor is never stored under its own key, which means other experts on each rank.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._native.tensors import read
from .._paddle import paddle
from .._paddle.optimizers import optimizer_tensors, parameters_of
from .._paddle.tensors import from_numpy, overwrite
from ..nn.layer import moe_layers
from ..training.groups import unwrap_model


class Piece(NamedTuple):
    tensor: paddle.Tensor
    part: tuple[Any, ...] | None = None  # a NumPy index. None is the whole tensor

    @property
    def shape(self) -> list[int]:
        if self.part is None:
            return list(self.tensor.shape)
        return list(np.broadcast_to(0, self.tensor.shape)[self.part].shape)


Pieces = dict[str, Piece]


def experts_prefix(path: str) -> str:
    return f"{path}.experts." if path else "experts."


class ModelPieces:
    """A model's tensors, and its optimizer's, under a checkpoint's keys."""

    def __init__(self, model: paddle.nn.Layer) -> None:
        self._tensors: dict[str, paddle.Tensor] = unwrap_model(model).state_dict()
        # By identity for a layer that a model holds twice, and by key for a hook's copy.
        self._stacks: dict[int | str, tuple[str, dict[str, tuple[Any, ...]]]] = {}
        for path, layer in moe_layers(model).items():
            for name, parts in getattr(layer.experts, "parts", dict)().items():
                self._stacks[id(getattr(layer.experts, name))] = name, parts
                self._stacks[experts_prefix(path) + name] = name, parts

    def weights(self) -> Pieces:
        return {
            key: Piece(tensor, part)
            for path, tensor in self._tensors.items()
            for key, part in self._parts(path).items()
        }

    def state(self, optimizer: Any, only: Set[str] | None = None) -> Pieces:
        """The optimizer's, for every trained parameter or for those with a key in `only`.

        State with an element for each of a parameter's is split as the parameter is. A scalar, such
        as Adam's power of beta, goes under every part's key.
        """
        trained = {
            path: one
            for path, one in self._trained(optimizer).items()
            if only is None or not only.isdisjoint(self._parts(path))
        }
        pieces = {}
        for path, state in zip(trained, optimizer_tensors(optimizer, list(trained.values()))):
            shape, parts = list(trained[path].shape), self._parts(path)
            for name, tensor in state.items():
                is_split = list(tensor.shape)[-len(shape) :] == shape
                if path not in parts and not is_split and math.prod(tensor.shape) != 1:
                    raise ValueError(
                        f"the optimizer's {name} of {path} has shape {list(tensor.shape)}, which"
                        f" cannot be split by expert; expected {shape} or a scalar"
                    )
                for key, part in parts.items():
                    pieces[f"{key}/{name}"] = Piece(tensor, part if is_split else None)
        return pieces

    def _parts(self, path: str) -> dict[str, tuple[Any, ...] | None]:
        stack = self._stacks.get(id(self._tensors[path])) or self._stacks.get(path)
        if stack is None:
            return {path: None}
        name, parts = stack
        return {path.removesuffix(name) + key: (..., *part) for key, part in parts.items()}

    def _trained(self, optimizer: Any) -> dict[str, paddle.Tensor]:
        """The parameters that the optimizer updates. A tied one goes by its first path."""
        paths = {id(tensor): path for path, tensor in reversed(list(self._tensors.items()))}
        trained = {}
        for parameter in parameters_of(optimizer):
            if id(parameter) not in paths:
                raise ValueError(f"the optimizer holds {parameter.name}, which is not in the model")
            if not parameter.stop_gradient:
                trained[paths[id(parameter)]] = parameter
        return trained


def as_arrays(pieces: Pieces) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each piece's values. The parts of a tensor follow one another, so it is read once."""
    latest, values = None, np.empty(0)
    for key, (tensor, part) in pieces.items():
        if tensor is not latest:
            latest, values = tensor, read(tensor)
        yield key, values if part is None else values[part].copy()


def as_tensors(pieces: Pieces) -> dict[str, paddle.Tensor]:
    """Whole tensors as they are, and a copy of each part in host memory."""
    parts = {key: one for key, one in pieces.items() if one.part is not None}
    copies = {key: from_numpy(values) for key, values in as_arrays(parts)}
    return {key: copies.get(key, one.tensor) for key, one in pieces.items()}


class Restorer:
    """Writes stored values into pieces. A tensor's parts may lie in several files, so they wait in
    host memory until the last has come."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[NDArray[Any], set[str]]] = {}

    def put(self, piece: Piece, values: NDArray[Any]) -> None:
        tensor, part = piece
        if part is None:
            overwrite(tensor, values)
            return
        if id(tensor) not in self._waiting:
            self._waiting[id(tensor)] = np.empty(tensor.shape, values.dtype), set()
        whole, filled = self._waiting[id(tensor)]
        whole[part] = values
        filled.add(repr(part))  # a tied tensor's parts come twice
        if len(filled) * values.size == whole.size:  # all parts have one size
            overwrite(tensor, whole)
            del self._waiting[id(tensor)]
