"""Keeps built libraries. One appears whole or not at all, and one process at a time builds it.

A library is named `MODULE-KEY.so`, or with CUDA `MODULE-KEY-cuda13.0-80-90.so`: its toolkit, then
its architectures. A last word `newer` marks one that was built for no GPU in particular.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..._paddle import paddle
from . import workspace
from .architectures import Architecture, wanted_architectures
from .errors import BuildError
from .modules import MODULES, Module, available_modules
from .recipe import Recipe, Settings, Step, short_hash
from .sources import PACKAGE, Sources
from .toolchain import CudaVersion, Toolkit, driver_runs, find_nvcc

# Where `setup_ops.py install` puts its libraries.
PREBUILT = PACKAGE / "prebuilt"


def cache_folder() -> Path:
    chosen = os.environ.get("PADDLE_MOE_DISPATCH_CACHE")
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return (Path(chosen) if chosen else Path(root, "paddle_moe_dispatch")).absolute()


class Libraries:
    """The libraries for the sources, the Paddle and the GPUs that there were when this was made."""

    def __init__(self) -> None:
        self._folder = cache_folder()
        self._sources = Sources()
        self._settings = Settings.current(paddle.is_compiled_with_cuda())
        self._wanted = wanted_architectures() if self._settings.with_cuda else []
        rules = [
            Path(__file__).with_name(f"{name}.py") for name in ("modules", "recipe", "sources")
        ]
        self._key = short_hash(self._settings, self._sources.hash(), *map(Path.read_bytes, rules))

    def ensure(self, name: str) -> Path:
        """One module's library, built now if there is none."""
        return self._ensure([MODULES[name]], to_ship=False)[0]

    def ensure_all(self) -> list[Path]:
        """Every module's library. With no GPU named or visible, they are for all GPUs."""
        return self._ensure(available_modules(self._settings.with_cuda), to_ship=True)

    def build_for_server(self, destination: Path) -> None:
        """Make one library of all the modules, which needs no Python."""
        recipe = self._recipe()
        steps = recipe.server_library(available_modules(self._settings.with_cuda))
        with self._workspace() as folder:
            workspace.build(folder, self._sources, steps)
            built = folder / steps[-1].output
            # A server that is running keeps the file that it has mapped.
            staged = Path(shutil.move(built, destination.with_suffix(".partial")))
            _publish(staged, destination)

    def _ensure(self, modules: Sequence[Module], to_ship: bool) -> list[Path]:
        found = {module: self._find(module, to_ship) for module in modules}
        if not all(found.values()):
            recipe = self._recipe()
            with self._workspace() as folder:
                found = {module: self._find(module, to_ship) for module in modules}
                missing = [module for module in modules if not found[module]]
                if missing:  # or else another process built them while this one waited
                    found.update(self._build(recipe, folder, missing))
        return [path for path in found.values() if path]

    def _recipe(self) -> Recipe:
        toolkit = None
        if self._settings.with_cuda:
            nvcc = find_nvcc()
            nvcc.require_driver()
            toolkit = Toolkit.of(nvcc)
        return Recipe(self._sources, self._settings, toolkit, self._wanted)

    @contextmanager
    def _workspace(self) -> Iterator[Path]:
        name = self._settings.workspace_name()
        try:
            with workspace.locked(self._folder / "workspaces" / name) as folder:
                yield folder
        except OSError as error:
            raise BuildError(
                f"paddle_moe_dispatch cannot build its operators in {self._folder}: {error}. Set"
                " PADDLE_MOE_DISPATCH_CACHE to a folder that can be written."
            ) from error

    def _build(self, recipe: Recipe, folder: Path, modules: list[Module]) -> dict[Module, Path]:
        plans: dict[Module, list[Step]] = {module: recipe.library(module) for module in modules}
        for module in modules:
            what = "its operators" if module.name == "core" else f"its {module.name} kernels"
            targets = ", ".join(["the CPU", *(f"sm_{one}" for one in recipe.architectures(module))])
            print(
                f"paddle_moe_dispatch: compiling {what} for {targets} into {self._folder} (once)",
                file=sys.stderr,
                flush=True,
            )
        workspace.build(folder, self._sources, [step for plan in plans.values() for step in plan])
        libraries = {module: self._folder / self._name(recipe, module) for module in modules}
        for module, library in libraries.items():
            _publish(folder / plans[module][-1].output, library)
        return libraries

    def _name(self, recipe: Recipe, module: Module) -> str:
        words = [module.name, self._key]
        if recipe.toolkit:
            words.append("cuda{}.{}".format(*recipe.toolkit.nvcc.version))
            words += map(str, self._wanted or recipe.architectures(module))
            words += [] if self._wanted else ["newer"]
        return f"{'-'.join(words)}.so"

    def _find(self, module: Module, to_ship: bool) -> Path | None:
        for folder in (PREBUILT, self._folder):
            for path in sorted(folder.glob(f"{module.name}-{self._key}*.so")):
                if not self._settings.with_cuda:
                    return path
                toolkit, *targets = path.stem.split("-")[2:]
                major, minor = map(int, toolkit.removeprefix("cuda").split("."))
                if (
                    self._covers(module, targets, to_ship)
                    and driver_runs((major, minor))
                    and (folder == PREBUILT or _usable_nvcc_version() in (None, (major, minor)))
                ):
                    return path
        return None

    def _covers(self, module: Module, targets: list[str], to_ship: bool) -> bool:
        has_newer = "newer" in targets
        if not self._wanted:
            return has_newer or not to_ship
        built = [Architecture.parse(word) for word in targets if word != "newer"]
        return all(
            any(one.serves(wanted) for one in built)
            or (has_newer and wanted > built[-1] and not wanted.specific)  # through its PTX
            or wanted.number < Architecture.parse(module.architectures[0]).number
            for wanted in self._wanted
        )


def _usable_nvcc_version() -> CudaVersion | None:
    """None if nothing could be compiled here. A library from any toolkit is then welcome."""
    with suppress(BuildError):
        version = find_nvcc().version
        return version if driver_runs(version) else None
    return None


def _publish(built: Path, library: Path) -> None:
    with built.open("rb") as file:
        os.fsync(file.fileno())
    built.replace(library)
