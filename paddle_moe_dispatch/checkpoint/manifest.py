"""`checkpoint.json`. docs/checkpoints.md describes the formats, which later releases must read."""

from __future__ import annotations

import json
import zlib
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (it teaches NumPy the name "bfloat16")
import numpy as np

from .boxes import Box, Shape, box_of, size_of

FORMAT = "paddle_moe_dispatch.checkpoint"
VERSION = 2
NAME = "checkpoint.json"
WEIGHTS, STATE = "weights", "optimizer"
_FIELDS = ("extra", "optimizer", "layers", "files")


class Part(NamedTuple):
    """A box of a whole tensor, as one tensor of one file."""

    file: str
    name: str
    box: Box
    crc32: int | None  # version 1 has one for the file


class Stored(NamedTuple):
    """A whole tensor. Its parts do not overlap."""

    shape: Shape
    dtype: str
    parts: list[Part]


class Manifest:
    """
    Attributes:
        tensors: under `WEIGHTS` and `STATE`, each key's whole tensor.
        saves: the folders that hold its files.
    """

    def __init__(self, directory: Path, text: bytes) -> None:
        path, self.text = directory / NAME, text
        try:
            fields = json.loads(text)
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise ValueError(f"{path} is not a checkpoint of paddle_moe_dispatch")
        if fields.get("version") not in range(1, VERSION + 1):
            raise ValueError(
                f"{path} has format version {fields.get('version')}; this release reads up to"
                f" version {VERSION}. Upgrade paddle_moe_dispatch."
            )
        try:
            self._take(fields)
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it lacks {error}") from None
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None

    def _take(self, fields: dict[str, Any]) -> None:
        if "crc32" in fields and fields["crc32"] != _checksum(fields):
            raise ValueError("it is not as it was written. If you edited it, remove its last crc32")
        self.version: int = fields["version"]
        self.extra, self.files = fields["extra"], fields["files"]
        self.num_experts = {path: one["num_experts"] for path, one in fields["layers"].items()}
        self.optimizer: dict[str, Any] | None = None
        if (saved := fields["optimizer"]) is not None:
            self.optimizer = {**saved, "type": saved["type"], "schedule": saved["schedule"]}
        self.saves = {str(PurePosixPath(name).parent) for name in self.files}
        self.sizes = {name: int(one["bytes"]) for name, one in self.files.items()}
        self.tensors: dict[str, dict[str, Stored]] = {WEIGHTS: {}, STATE: {}}
        for name, file in self.files.items():
            self._add(name, file)

    def _add(self, file: str, fields: dict[str, Any]) -> None:
        is_first = self.version == 1
        kind = (STATE if file.endswith(".pdopt") else WEIGHTS) if is_first else fields["holds"]
        if is_first and not isinstance(fields["crc32"], int):
            raise TypeError(f"the crc32 of {file} is no integer")
        for name, entry in fields["tensors"].items():
            shape = tuple(entry.get("whole", entry["shape"]))
            stored = Stored(shape, np.dtype(entry["dtype"]).name, [])
            box = box_of(entry["shape"], entry.get("offset"))
            part = Part(file, name, box, None if is_first else entry["crc32"])
            self.tensors[kind].setdefault(entry.get("key", name), stored).parts.append(part)

    def require_whole(self) -> None:
        for tensors in self.tensors.values():
            for key, (shape, _, parts) in tensors.items():
                if sum(size_of(one.box) for one in parts) != size_of(box_of(shape)):
                    raise ValueError(f"the ranks together hold only part of {key}")


def read_text(directory: Path) -> bytes | None:
    """None if the directory holds no checkpoint."""
    try:
        return (directory / NAME).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def to_text(fields: dict[str, Any]) -> bytes:
    plain = {"format": FORMAT, "version": VERSION, **as_json(fields)}
    return json.dumps({**plain, "crc32": _checksum(plain)}).encode()


def as_json(value: Any) -> Any:
    """What `value` comes back as. Arrays and tensors become lists."""

    def plain(one: Any) -> Any:
        if not hasattr(one, "tolist"):
            raise TypeError(f"a {type(one).__name__} cannot be stored; expected what JSON can hold")
        return one.tolist()

    return json.loads(json.dumps(value, default=plain))


def _checksum(fields: dict[str, Any]) -> int:
    """Of the values and not the text, which an editor or git may lay out in another way."""
    return zlib.crc32(json.dumps([fields[one] for one in _FIELDS], sort_keys=True).encode())
