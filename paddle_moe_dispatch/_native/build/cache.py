"""Keeps built libraries. One appears whole or not at all, and one process at a time builds it."""

from __future__ import annotations

import fcntl
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..._paddle import paddle
from .recipe import PACKAGE, Recipe, fingerprint
from .toolchain import BuildError, wanted_architectures

# Where `setup_ops.py install` puts its library.
PREBUILT = PACKAGE / "prebuilt"


def cache_folder() -> Path:
    chosen = os.environ.get("PADDLE_MOE_DISPATCH_CACHE")
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return (Path(chosen) if chosen else Path(root, "paddle_moe_dispatch")).absolute()


def ensure_library() -> Path:
    """The library for these sources, this Paddle and these GPUs, built now if there is none."""
    with_cuda = paddle.is_compiled_with_cuda()
    wanted = wanted_architectures() if with_cuda else []
    key = fingerprint(with_cuda)
    found = _find(key, wanted)
    if found:
        return found
    recipe = Recipe.find(with_cuda, wanted)
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _sole_builder(folder, key):
            return _find(key, wanted) or _build(recipe, folder, key)
    except OSError as error:
        raise BuildError(
            f"paddle_moe_dispatch cannot build its operators in {folder}: {error}. Set"
            " PADDLE_MOE_DISPATCH_CACHE to a folder that can be written."
        ) from error


def _find(key: str, wanted: list[int]) -> Path | None:
    """A library is named after its key and then its architectures: `KEY-80-90.so`."""
    for folder in (PREBUILT, cache_folder()):
        for path in sorted(folder.glob(f"{key}*.so")):
            built = [int(word) for word in path.stem.split("-")[1:]]
            if all(any(b <= w and b // 10 == w // 10 for b in built) for w in wanted):
                return path
    return None


@contextmanager
def _sole_builder(folder: Path, key: str) -> Iterator[None]:
    """The system frees this lock when its holder dies, so a killed build blocks nobody."""
    with (folder / f"{key}.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # Some network file systems have no locks. Each process then builds its own copy.
        else:
            for abandoned in folder.glob(f"{key}.building-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        yield


def _build(recipe: Recipe, folder: Path, key: str) -> Path:
    targets = ", ".join(["the CPU", *(f"sm_{one}" for one in recipe.architectures)])
    print(
        f"paddle_moe_dispatch: compiling its operators for {targets} into {folder} (once)",
        file=sys.stderr,
        flush=True,
    )
    library = folder / f"{'-'.join([key, *map(str, recipe.architectures)])}.so"
    with tempfile.TemporaryDirectory(prefix=f"{key}.building-", dir=folder) as scratch:
        built = Path(scratch, library.name)
        recipe.link(recipe.compile(Path(scratch)), built)
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(library)
    return library
