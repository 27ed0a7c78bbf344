"""Compile the operators ahead of time.

python setup_ops.py build         into the cache, where an import from this checkout finds them
python setup_ops.py install       the package with its compiled operators, into this environment
python setup_ops.py compile-cuda  only check that the CUDA code compiles; any Paddle will do

PADDLE_CUDA_ARCH_LIST, such as "8.0 9.0", names the GPUs. By default they are the visible ones, or
all that the toolkit knows when none is visible.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def build() -> Path:
    from paddle_moe_dispatch import library_path

    print(f"built {library_path()}")
    return Path(library_path())


def install() -> None:
    library = build()
    with tempfile.TemporaryDirectory() as folder:
        stage = Path(folder)
        for name in ("paddle_moe_dispatch", "csrc"):
            shutil.copytree(ROOT / name, stage / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, stage)
        prebuilt = stage / "paddle_moe_dispatch" / "prebuilt"
        prebuilt.mkdir()
        shutil.copy(library, prebuilt)
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--force-reinstall"]
        if _has_setuptools(77):  # then pip needs no network
            pip.append("--no-build-isolation")
        sys.exit(subprocess.run([*pip, folder]).returncode)


def _has_setuptools(major: int) -> bool:
    if importlib.util.find_spec("setuptools") is None:
        return False
    return int(importlib.metadata.version("setuptools").split(".")[0]) >= major


def compile_cuda() -> None:
    from paddle_moe_dispatch._native.build.recipe import Recipe
    from paddle_moe_dispatch._native.build.toolchain import wanted_architectures

    recipe = Recipe.find(with_cuda=True, architectures=wanted_architectures())
    with tempfile.TemporaryDirectory() as folder:
        objects = recipe.compile(Path(folder))
    targets = ", ".join(f"sm_{one}" for one in recipe.architectures)
    print(f"compiled {len(objects)} files with CUDA, for {targets}")


def main() -> None:
    commands = {"build": build, "install": install, "compile-cuda": compile_cuda}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    try:
        commands[parser.parse_args().command]()
    except ImportError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
