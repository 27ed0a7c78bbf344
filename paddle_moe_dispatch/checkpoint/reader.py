"""Checks and reads the boxes that a rank needs from a checkpoint's files."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .boxes import Box, box_of, index_of, overlap, runs, shape_of, size_of
from .manifest import Manifest, Part, Stored
from .pickled_files import PickledFile
from .tensor_files import Header, TensorFile

_CHUNK_BYTES = 1 << 20


def checksum(values: NDArray[Any], so_far: int = 0) -> int:
    return zlib.crc32(values.reshape(-1).view(np.uint8).data, so_far)


class Reader:
    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self._directory, self._manifest = directory, manifest
        self._files: dict[str, TensorFile | PickledFile] = {}
        self._latest: TensorFile | PickledFile | None = None

    def verify(self, part: Part, dtype: str) -> None:
        """Raise, naming the file, unless it has this part as it was written."""
        file, shape = self._file(part.file), shape_of(part.box)
        expected = Header(shape, dtype)
        if self._is_pairs(dtype):
            expected = Header((*shape, 2), np.finfo(dtype).dtype.name)
        if file.tensors.get(part.name) != expected:
            raise self._damaged(part.file, f"lacks {part.name} of shape {list(shape)} in {dtype}")
        if part.crc32 is not None:
            crc32 = 0
            for _, values in self._chunks(part, part.box, dtype):
                crc32 = checksum(values, crc32)
            if crc32 != part.crc32:
                raise self._damaged(part.file, f"is not as it was written, in {part.name}")

    def read_into(self, target: NDArray[Any], stored: Stored, box: Box) -> None:
        for part in stored.parts:
            if (common := overlap(part.box, box)) is not None:
                for chunk, values in self._chunks(part, common, stored.dtype):
                    target[index_of(chunk, box)] = values

    def _chunks(self, part: Part, box: Box, dtype: str) -> Iterator[tuple[Box, NDArray[Any]]]:
        """The values of `box` in order, a little at a time."""
        file, shape = self._file(part.file), shape_of(box)
        row = math.prod(shape[1:]) or 1
        step = _CHUNK_BYTES // np.dtype(dtype).itemsize
        step = step // row * row or step
        for start in range(0, size_of(box), step):
            for _, run in runs(shape, start, start + step):
                chunk = box_of(shape_of(run), [a + b for (a, _), (b, _) in zip(run, box)])
                values = file.read(part.name, index_of(chunk, part.box))
                yield chunk, values.view(dtype)[..., 0] if self._is_pairs(dtype) else values

    def _is_pairs(self, dtype: str) -> bool:
        return self._manifest.version > 1 and dtype.startswith("complex")

    def _file(self, name: str) -> TensorFile | PickledFile:
        if name not in self._files:
            self._files[name] = self._open(name)
        if self._latest not in (None, self._files[name]):
            self._latest.close()
        self._latest = self._files[name]
        return self._latest

    def _open(self, name: str) -> TensorFile | PickledFile:
        path, expected = self._directory / name, self._manifest.sizes[name]
        if not path.is_file():
            raise self._damaged(name, "is missing")
        if (size := path.stat().st_size) != expected:
            raise self._damaged(name, f"is not as it was written: {size} bytes of {expected}")
        if self._manifest.version > 1:
            return TensorFile(path)
        fields, crc32 = self._manifest.files[name], 0
        with path.open("rb") as file:
            while data := file.read(_CHUNK_BYTES):
                crc32 = zlib.crc32(data, crc32)
        if crc32 != fields["crc32"]:
            raise self._damaged(name, "is not as it was written")
        return PickledFile(path, {key: one["dtype"] for key, one in fields["tensors"].items()})

    def _damaged(self, name: str, fault: str) -> ValueError:
        return ValueError(f"the checkpoint is damaged: {self._directory / name} {fault}")
