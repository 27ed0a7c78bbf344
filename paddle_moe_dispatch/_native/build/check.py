"""Checks that the CUDA code builds, where there may be no GPU and no GPU build of Paddle."""

from __future__ import annotations

from . import workspace
from .architectures import wanted_architectures
from .cache import cache_folder
from .errors import BuildError
from .modules import MODULES
from .recipe import Recipe, Settings
from .sources import Sources
from .toolchain import Toolkit, find_nvcc, run


def check_cuda_build() -> str:
    """Compile and link every module with CUDA, and say what was built. No library is cached."""
    nvcc = find_nvcc()
    settings = Settings.current(with_cuda=True)
    recipe = Recipe(Sources(), settings, Toolkit.of(nvcc), wanted_architectures())
    plans = {module: recipe.library(module) for module in MODULES.values()}
    report = []
    with workspace.locked(cache_folder() / "workspaces" / settings.workspace_name()) as folder:
        workspace.build(folder, recipe.sources, [step for plan in plans.values() for step in plan])
        for module, plan in plans.items():
            # A shared library links even if it lacks functions, and fails only when it is used.
            needed = run(["nm", "-DC", "--undefined-only", str(folder / plan[-1].output)])
            missing = [line.strip() for line in needed.splitlines() if "pmd::" in line]
            if missing:
                raise BuildError("\n".join([f"the module {module.name} lacks:", *missing]))
            targets = ", ".join(f"sm_{one}" for one in recipe.architectures(module))
            version = "{}.{}".format(*nvcc.version)
            report.append(f"built {module.name} with CUDA {version}, for {targets}")
    return "\n".join(report)
