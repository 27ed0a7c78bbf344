"""The C++ and CUDA sources, and which of them each module is made of."""

from __future__ import annotations

import hashlib
from fnmatch import fnmatch
from pathlib import Path

from .modules import MODULES, Module

PACKAGE = Path(__file__).resolve().parents[2]
# Inside the package in a wheel, and beside it in a checkout.
FOLDER = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"

_IN_EVERY_MODULE = "kernels/common/"
_CUDA_ONLY = ("*.cu", "bindings/peer_*", "paddle/stream.cc")


class Sources:
    """The sources as they were when this was made.

    A module that is compiled hours after the import must match the core that is already loaded,
    even if the files were edited or upgraded in between.

    Attributes:
        files: each file's contents, by its path within csrc.
    """

    def __init__(self) -> None:
        self.files = {
            path.relative_to(FOLDER).as_posix(): path.read_bytes()
            for path in sorted(FOLDER.rglob("*"))
            if path.suffix in {".h", ".cc", ".cuh", ".cu"} and not path.name.startswith(".")
        }

    def hash(self) -> str:
        summary = hashlib.sha256()
        for name, contents in self.files.items():
            summary.update(f"\0{name}\0".encode() + contents)
        return summary.hexdigest()

    def of(self, module: Module, with_cuda: bool) -> list[str]:
        """The files to compile for a module."""
        return [
            name
            for name in self.files
            if name.endswith((".cc", ".cu"))
            and (name.startswith(_IN_EVERY_MODULE) or _owner(name) == module.name)
            and (with_cuda or not any(fnmatch(name, pattern) for pattern in _CUDA_ONLY))
        ]


def _owner(name: str) -> str:
    return next((module for module in MODULES if name.startswith(f"kernels/{module}/")), "core")
