"""One save: agree on who writes what, write, and commit."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._paddle import paddle
from ..comm.agreement import require_same
from ..comm.groups import world
from ..training.optimizer import unwrap_optimizer
from . import holders, settings
from .boxes import Box, shape_of, size_of
from .directory import Directory, flush
from .manifest import STATE, WEIGHTS, Manifest, as_json, to_text
from .pieces import ModelPieces
from .reader import checksum
from .team import Progress, Team
from .tensor_files import write_tensors
from .windows import Piece, Window

# The library writes a file in one call, so a rank holds this much in host memory.
FILE_BYTES = 256 << 20


class Save(ExitStack):
    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory, self._team = Directory(directory), Team(world(), "save_checkpoint")
        self._windows: dict[str, list[Window]] = {}
        self._fields: dict[str, Any] = {}
        self._duties: dict[str, list[holders.Duty]] = {}
        self._has_folder = False
        self.callback(self._end)  # after an interrupt, which the other ranks do not hear of
        self.callback(self._team.close)

    def run(self, model: paddle.nn.Layer, optimizer: Any, extra: Any, progress: Progress) -> None:
        team = self._team
        plans = team.run(lambda: self._plan(model, optimizer, extra, progress))
        require_same("the optimizer", [one["type"] for one in plans])
        self._fields["layers"] = {path: n for one in plans for path, n in one["layers"].items()}

        def undo() -> None:
            team.wait_for(self._end)

        save = team.run(lambda: self._begin(plans[: team.rank]), undo)[0]
        written = team.run(lambda: self._write(str(save)), undo)
        self._fields["files"] = {name: file for one in written for name, file in one.items()}
        team.run(lambda: team.wait_for(self._commit, save) if team.rank == 0 else None, undo)

    def _plan(
        self, model: paddle.nn.Layer, optimizer: Any, extra: Any, progress: Progress
    ) -> dict[str, Any]:
        self._team.show(progress)
        pieces, described = ModelPieces(model), None
        self._windows[WEIGHTS] = pieces.weights()
        if optimizer is not None:
            bare = unwrap_optimizer(optimizer)
            self._windows[STATE] = pieces.state(bare, pieces.trained(optimizer))
            described = settings.describe(bare)
        self._fields = as_json({"extra": extra, "optimizer": described})
        return {
            "type": described and described["type"],
            "layers": {path: {"num_experts": n.num_experts} for path, n in pieces.layers.items()},
            **{kind: holders.listing_of(windows) for kind, windows in self._windows.items()},
        }

    def _begin(self, earlier: list[dict[str, Any]]) -> str | None:
        for kind, windows in self._windows.items():
            self._duties[kind] = holders.duties(windows, [one[kind] for one in earlier])
            for window, boxes in self._duties[kind]:
                count = sum(size_of(box) for _, box in boxes)
                self._team.total += count * np.dtype(window.dtype).itemsize
        if self._team.rank > 0:
            return None
        self._has_folder = True
        return self._team.wait_for(self._directory.begin_save)

    def _write(self, save: str) -> dict[str, Any]:
        """This rank's files, as the manifest lists them."""
        files: dict[str, Any] = {}

        def write(kind: str, batch: list[tuple[Piece, Box, NDArray[Any]]]) -> None:
            name = f"{save}/rank-{self._team.rank:05d}-{len(files):03d}-{kind}.safetensors"
            fields = self._team.wait_for(_write_file, self._directory.path / name, batch)
            files[name] = {"holds": kind, **fields}
            self._team.advance(sum(values.nbytes for *_, values in batch))

        for kind, mine in self._duties.items():
            batch: list[tuple[Piece, Box, NDArray[Any]]] = []
            size = 0
            for piece, box, values in holders.values_of(mine):
                if batch and size + values.nbytes > FILE_BYTES:
                    write(kind, batch)
                    batch, size = [], 0
                batch.append((piece, box, values))
                size += values.nbytes
            if batch:
                write(kind, batch)
        return files

    def _commit(self, save: str) -> None:
        manifest = Manifest(self._directory.path, to_text(self._fields))
        manifest.require_whole()
        self._directory.commit(save, manifest)
        self._end()

    def _end(self) -> None:
        """Remove whichever folder the manifest does not name: this save's, or the one before."""
        if self._has_folder:
            self._directory.release()
            self._directory.sweep()
            self._has_folder = False


def _write_file(path: Path, batch: list[tuple[Piece, Box, NDArray[Any]]]) -> dict[str, Any]:
    if not path.parent.is_dir():
        raise ValueError(f"{path.parent} is not there; expected a directory that all ranks share")
    arrays, entries = {}, {}
    for (key, whole, _, _), box, values in batch:
        name, entry = key, {"shape": values.shape, "dtype": values.dtype.name}
        if shape_of(box) != whole:
            name = f"{key}[{','.join(f'{start}:{stop}' for start, stop in box)}]"
            entry |= {"key": key, "whole": whole, "offset": [start for start, _ in box]}
        if values.dtype.kind == "c":  # safetensors has no complex128
            values = values[..., None].view(values.real.dtype)
        arrays[name], entries[name] = values, {**entry, "crc32": checksum(values)}
    write_tensors(path, arrays)
    flush(path)
    return {"bytes": path.stat().st_size, "tensors": entries}
