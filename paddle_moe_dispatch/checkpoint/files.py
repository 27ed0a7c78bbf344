"""A checkpoint on disk. docs/training.md describes the format, which later releases must read."""

from __future__ import annotations

import json
import os
import re
import shutil
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._paddle import dtype_name, paddle

FORMAT = "paddle_moe_dispatch.checkpoint"
VERSION = 1
MANIFEST = "checkpoint.json"
_SAVE = re.compile(r"save-(\d{6,})")


def new_save(directory: Path) -> str:
    """Make a folder that no manifest names, and return its name."""
    if (directory / MANIFEST).exists():
        read_manifest(directory)  # never replace what this release cannot read
    directory.mkdir(parents=True, exist_ok=True)
    numbers = [int(found[1]) for one in directory.iterdir() if (found := _SAVE.fullmatch(one.name))]
    name = f"save-{max(numbers, default=0) + 1:06d}"
    (directory / name).mkdir()
    return name


def write_tensors(directory: Path, name: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Write one file, and return its part of the manifest."""
    path = directory / name
    if not path.parent.is_dir():
        raise ValueError(f"{path.parent} is not there; expected a directory that all ranks share")
    paddle.save(dict(tensors), str(path))
    _flush(path)
    return {
        "bytes": path.stat().st_size,
        "crc32": _crc32(path),
        "tensors": {key: describe(one.shape, one.dtype) for key, one in tensors.items()},
    }


def describe(shape: Sequence[int], dtype: Any) -> dict[str, Any]:
    return {"shape": list(shape), "dtype": dtype_name(dtype)}


def commit(directory: Path, save: str, contents: dict[str, Any]) -> None:
    """Replace the manifest in one step, and only then remove the saves before this one."""
    draft = directory / f"{MANIFEST}.tmp"
    draft.write_text(to_json({"format": FORMAT, "version": VERSION, **contents}), encoding="utf-8")
    for path in (directory / save, draft, directory):
        _flush(path)
    os.replace(draft, directory / MANIFEST)
    _flush(directory)
    for one in directory.iterdir():
        if _SAVE.fullmatch(one.name) and one.name != save:
            shutil.rmtree(one, ignore_errors=True)


def to_json(value: Any) -> str:
    def plain(one: Any) -> Any:
        if not hasattr(one, "tolist"):
            raise TypeError(f"a {type(one).__name__} cannot be stored; expected what JSON can hold")
        return one.tolist()

    return json.dumps(value, default=plain)


def read_manifest(directory: Path) -> dict[str, Any]:
    path = directory / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{directory} holds no checkpoint: {MANIFEST} is not there")
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} is not a checkpoint of paddle_moe_dispatch")
    if manifest.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} has format version {manifest.get('version')}; this release reads up to"
            f" version {VERSION}. Upgrade paddle_moe_dispatch."
        )
    if missing := {"layers", "files", "optimizer", "extra"} - set(manifest):
        raise ValueError(f"{path} is damaged: it lacks {min(missing)!r}")
    return manifest


def index(manifest: dict[str, Any], suffix: str) -> dict[str, dict[str, Any]]:
    """The shape, dtype and file of each tensor in the files with this suffix."""
    return {
        key: {**entry, "file": name}
        for name, file in manifest["files"].items()
        if name.endswith(suffix)
        for key, entry in file["tensors"].items()
    }


def verify(directory: Path, manifest: dict[str, Any], name: str) -> None:
    path, expected = directory / name, manifest["files"][name]
    if not path.is_file():
        raise ValueError(f"the checkpoint is damaged: {path} is missing")
    if path.stat().st_size != expected["bytes"] or _crc32(path) != expected["crc32"]:
        raise ValueError(f"the checkpoint is damaged: {path} is not as it was written")


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
