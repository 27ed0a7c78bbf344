"""The modules. Each is one shared library, which is built when it is first needed.

`core` holds every operator and binding, and the kernels that all users need. Any other module is
the folder csrc/kernels/NAME, knows nothing of Paddle, and is loaded by csrc/ops/modules.cc.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Module:
    """One row of the table below.

    Attributes:
        name: also its folder in csrc/kernels.
        architectures: those to compile for when no GPU is visible, oldest first. The module does
            not run on GPUs older than the first. A specific one, such as "90a", also brings in the
            module's files named `*.sm_90a.cu`, which are compiled for that architecture alone.
        includes: finds more include folders. It is called only to compile the module, and raises
            `BuildError` with advice if they are missing.
        needs_cuda: whether the module is left out with a CPU build of Paddle.
    """

    name: str
    architectures: tuple[str, ...] = ("70", "75", "80", "90", "100", "120")
    includes: Callable[[], Sequence[Path]] = tuple
    needs_cuda: bool = False


_WITH_HOPPER = ("70", "75", "80", "90", "90a", "100", "120")
MODULES = {
    module.name: module
    for module in (
        Module("core"),
        Module("expert_choice"),
        Module("experts", _WITH_HOPPER),
        Module("peer", needs_cuda=True),
        Module("quantize"),
        Module("router", _WITH_HOPPER),
    )
}


def available_modules(with_cuda: bool) -> list[Module]:
    return [module for module in MODULES.values() if with_cuda or not module.needs_cuda]
