"""One load: match the checkpoint to the model, check every byte needed, and only then write."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._paddle import paddle
from .._paddle.optimizer_state import keep_state, reset_state
from .._paddle.sharding import sharding_optimizer
from ..comm.collectives import broadcast_bytes
from ..comm.groups import world
from ..training.optimizer import unwrap_optimizer
from . import settings
from .boxes import overlap, size_of, without
from .directory import Directory
from .manifest import NAME, STATE, WEIGHTS, Manifest, Part, Stored
from .pieces import ModelPieces, is_spread, is_stage_copy
from .reader import Reader
from .team import Progress, Team
from .windows import Block, Piece, Window


class Load(ExitStack):
    def __init__(self, directory: Path, model: paddle.nn.Layer, optimizer: Any) -> None:
        super().__init__()
        self._directory, self._model, self._optimizer = Directory(directory), model, optimizer
        is_shared = is_spread(model) or sharding_optimizer(optimizer) is not None
        self._team = Team(world() if is_shared else None, "load_checkpoint")
        self._windows: list[tuple[Window, dict[str, Stored]]] = []
        self._parts: dict[Part, str] = {}  # with their dtypes
        self._unsaved: list[paddle.Tensor] = []  # trained now, and frozen when saved
        self._warnings: list[str] = []
        self._if_refused = self.enter_context(ExitStack())
        self.callback(self._directory.release)
        self.callback(self._team.close)

    def run(self, progress: Progress) -> Any:
        team, text = self._team, self._find(progress)
        held = team.run(lambda: self._match(text))
        team.run(lambda: self._verify(functools.reduce(operator.or_, (int(n, 16) for n in held))))
        self._if_refused.pop_all()
        team.run(self._write)
        return self._manifest.extra

    def _find(self, progress: Progress) -> bytes:
        """Rank 0's manifest, since another job may replace it between two ranks' reads."""
        team, text = self._team, b""

        def lock() -> int:
            nonlocal text
            team.show(progress)
            if team.rank == 0 and (manifest := team.wait_for(self._directory.begin_load)):
                text = manifest.text
            return len(text)

        if not (size := team.run(lock)[0]):
            path = self._directory.path
            raise FileNotFoundError(f"{path} holds no checkpoint: {NAME} is not there")
        if team.group is None:
            return text
        return broadcast_bytes(team.group, np.frombuffer(text.ljust(size), np.uint8), 0).tobytes()

    def _match(self, text: bytes) -> str:
        """Returns a bit for each stored weight, set if this rank holds it, in hexadecimal."""
        manifest = self._manifest = Manifest(self._directory.path, text)
        weights = manifest.tensors[WEIGHTS]
        pieces = ModelPieces(self._model, weights)
        for path, layer in pieces.layers.items():
            if (found := manifest.num_experts.get(path, layer.num_experts)) != layer.num_experts:
                raise ValueError(
                    f"the checkpoint has {found} experts at {path!r}; the model has"
                    f" {layer.num_experts}"
                )
        self._want(pieces.weights(), weights, pieces.hooked_dtypes)
        held = {piece.key for window, _ in self._windows for piece in window.block.pieces}
        if self._optimizer is not None:
            self._match_state(pieces)
        self._team.total += sum(map(_bytes_of, self._parts, self._parts.values()))
        return f"{int('0' + ''.join('01'[key in held] for key in reversed(weights)), 2):x}"

    def _match_state(self, pieces: ModelPieces) -> None:
        bare, stored = unwrap_optimizer(self._optimizer), self._manifest.tensors[STATE]
        self._warnings += settings.check(bare, self._manifest.optimizer)
        known, trained = {key.rpartition("/")[0] for key in stored}, pieces.trained(self._optimizer)
        for path in [one for one in trained if known.isdisjoint(pieces.keys_of(one))]:
            self._unsaved.append(trained.pop(path).holder)
        self._if_refused.callback(keep_state(bare))
        self._want(pieces.state(bare, trained), stored, {})

    def _want(
        self, windows: list[Window], tensors: dict[str, Stored], other_dtypes: dict[str, str]
    ) -> None:
        for window in windows:
            for piece in window.block.pieces:
                stored = tensors.get(piece.key)
                if stored is None:
                    raise ValueError(f"the checkpoint lacks {piece.key}")
                _require_match(piece, window.dtype, stored, other_dtypes.get(piece.key))
                parts = [one for one in stored.parts if overlap(one.box, piece.box) is not None]
                if without(piece.box, [one.box for one in parts]):
                    raise ValueError(f"the checkpoint lacks part of {piece.key}")
                self._parts.update(dict.fromkeys(parts, stored.dtype))
            self._windows.append((window, tensors))
            self._team.total += math.prod(window.block.shape) * np.dtype(window.dtype).itemsize

    def _verify(self, held: int) -> None:
        weights = self._manifest.tensors[WEIGHTS]
        bits = reversed(f"{held:0{len(weights)}b}")
        for key in sorted(key for key, bit in zip(weights, bits) if bit == "0"):
            if not is_stage_copy(key, weights):
                raise ValueError(f"the checkpoint has {key}, which the model lacks")
            self._warnings.append(
                f"the checkpoint has {key}, a later pipeline stage's own copy of a tensor that is"
                " not in shared_weight_attr. This model takes the first stage's alone."
            )
        self._reader = Reader(self._directory.path, self._manifest)
        for part in sorted(self._parts, key=lambda one: one.file):
            self._team.wait_for(self._reader.verify, part, self._parts[part])
            self._team.advance(_bytes_of(part, self._parts[part]))
        for text in self._warnings:  # before any change, in case warnings are errors
            warnings.warn(text, stacklevel=6 if self._team.group is None else 7)

    def _write(self) -> None:
        for window, tensors in self._windows:
            values = self._team.wait_for(self._read, window.block, window.dtype, tensors)
            window.write(values)
            self._team.advance(values.nbytes)
            del values
        if self._optimizer is not None and self._manifest.optimizer is not None:
            bare = unwrap_optimizer(self._optimizer)
            settings.restore(bare, self._manifest.optimizer)
            for parameter in self._unsaved:
                reset_state(bare, parameter)

    def _read(self, block: Block, dtype: str, tensors: dict[str, Stored]) -> NDArray[Any]:
        values = np.empty(block.shape, dtype)
        for piece in block.pieces:
            self._reader.read_into(piece.of(values), tensors[piece.key], piece.box)
        return values


def _bytes_of(part: Part, dtype: str) -> int:
    return size_of(part.box) * np.dtype(dtype).itemsize


def _require_match(piece: Piece, dtype: str, stored: Stored, other_dtype: str | None) -> None:
    key = piece.key
    if stored.shape != piece.whole:
        raise ValueError(
            f"{key} has shape {list(stored.shape)} in the checkpoint; the model has"
            f" {list(piece.whole)}"
        )
    # A router's bias is float32 in a layer of any dtype, but version 1 may have the layer's.
    is_bias = key.rpartition(".")[2] == "selection_bias" and "float" in stored.dtype
    if stored.dtype not in (dtype, other_dtype) and not is_bias:
        raise ValueError(f"{key} has dtype {stored.dtype} in the checkpoint; the model has {dtype}")
