"""Compile every module ahead of time.

python setup_ops.py build          into the cache, where an import from this checkout finds them
python setup_ops.py install        the package with its compiled modules, into this environment
python setup_ops.py server FOLDER  as FOLDER/libpaddle_moe_dispatch.so, for a C++ program
python setup_ops.py compile-cuda   only check that the CUDA code builds; any Paddle will do

PADDLE_CUDA_ARCH_LIST, such as "8.0 9.0", names the GPUs. By default they are the visible ones, or
all that the toolkit knows when none is visible.
"""

from __future__ import annotations

import argparse
import ast
import importlib.metadata
import importlib.util
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PIP_INSTALL = [sys.executable, "-m", "pip", "install"]


def missing_dependencies() -> list[str]:
    """Those of pyproject.toml that this environment lacks. Python 3.9 has no TOML reader."""
    project = (ROOT / "pyproject.toml").read_text("utf-8")
    listed = re.findall(r"^dependencies = (\[.*?\])$", project, re.MULTILINE | re.DOTALL)[0]
    return [one for one in ast.literal_eval(listed) if not _is_present(re.split(r"\W", one)[0])]


def _is_present(name: str) -> bool:
    """As a module, or as a program, which does for ninja."""
    return bool(importlib.util.find_spec(name) or shutil.which(name))


def build() -> list[Path]:
    from paddle_moe_dispatch._native.build.cache import Libraries

    libraries = Libraries().ensure_all()
    for library in libraries:
        print(f"built {library}")
    return libraries


def install() -> None:
    if missing := missing_dependencies():  # the build imports the package
        if status := subprocess.run([*PIP_INSTALL, *missing]).returncode:
            sys.exit(status)
        importlib.invalidate_caches()
    libraries = build()
    with tempfile.TemporaryDirectory() as folder:
        stage = Path(folder)
        for name in ("paddle_moe_dispatch", "csrc"):
            shutil.copytree(ROOT / name, stage / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, stage)
        prebuilt = stage / "paddle_moe_dispatch" / "prebuilt"
        prebuilt.mkdir()
        for library in libraries:
            shutil.copy(library, prebuilt)
        pip = [*PIP_INSTALL, "--no-deps", "--force-reinstall"]
        if _has_setuptools(77):  # then pip needs no network
            pip.append("--no-build-isolation")
        sys.exit(subprocess.run([*pip, folder]).returncode)


def _has_setuptools(major: int) -> bool:
    if importlib.util.find_spec("setuptools") is None:
        return False
    return int(importlib.metadata.version("setuptools").split(".")[0]) >= major


def server(folder: Path) -> None:
    from paddle_moe_dispatch._native.build.cache import Libraries

    folder.mkdir(parents=True, exist_ok=True)
    library = folder.absolute() / "libpaddle_moe_dispatch.so"
    Libraries().build_for_server(library)
    print(f"built {library}")


def compile_cuda() -> None:
    from paddle_moe_dispatch._native.build.check import check_cuda_build

    print(check_cuda_build())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("build").set_defaults(run=lambda _: build())
    commands.add_parser("install").set_defaults(run=lambda _: install())
    commands.add_parser("compile-cuda").set_defaults(run=lambda _: compile_cuda())
    for_server = commands.add_parser("server")
    for_server.add_argument("folder", type=Path)
    for_server.set_defaults(run=lambda arguments: server(arguments.folder))
    arguments = parser.parse_args()
    try:
        arguments.run(arguments)
    except (ImportError, OSError) as error:
        missing = missing_dependencies() if isinstance(error, ImportError) else []
        advice = f"\nFor the package's dependencies: pip install {shlex.join(missing)}"
        sys.exit(f"{error}{advice if missing else ''}")


if __name__ == "__main__":
    main()
