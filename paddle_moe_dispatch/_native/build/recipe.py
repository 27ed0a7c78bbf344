"""What goes into the library, and the commands that compile and link it."""

from __future__ import annotations

import hashlib
import os
import shlex
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ..._paddle import STREAMS_SHARE_A_POOL, paddle
from .toolchain import (
    DEFAULT_ARCHITECTURES,
    Toolkit,
    find_cxx,
    find_python_headers,
    find_toolkit,
    run,
)

PACKAGE = Path(__file__).resolve().parents[2]
# Inside the package in a wheel, and beside it in a checkout.
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"

_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden"]
# Without contraction, a sum has the same bits on every CPU.
_KERNEL_FLAGS = ["-O3", "-ffp-contract=off", "-Wall"]
_ADAPTER_FLAGS = ["-O1", "-w", "-DNDEBUG", "-DPADDLE_WITH_CUSTOM_KERNEL"]
_CUDA_ONLY = {"stream.cc", "peer_channels.cc", "peer_rounds.cc"}
_NVCC_FLAGS = ["-O3", "--extended-lambda"]


def _user_flags(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def fingerprint(with_cuda: bool) -> str:
    """A digest of the sources, the flags, and the builds of Paddle and Python, but of no path."""
    facts = [
        paddle.__version__,
        paddle.version.commit,
        paddle.version.cuda(),
        sysconfig.get_config_var("SOABI"),
        with_cuda,
        _user_flags("PADDLE_MOE_DISPATCH_CXXFLAGS"),
        _user_flags("PADDLE_MOE_DISPATCH_NVCCFLAGS"),
    ]
    digest = hashlib.sha256(repr(facts).encode() + Path(__file__).read_bytes())
    for path in sorted(SOURCES.rglob("*")):
        if path.suffix in {".h", ".cc", ".cuh", ".cu"}:
            digest.update(f"\0{path.relative_to(SOURCES)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:20]


@dataclass(frozen=True)
class Recipe:
    cxx: list[str]
    toolkit: Toolkit | None
    architectures: list[int]

    @classmethod
    def find(cls, with_cuda: bool, architectures: list[int]) -> Recipe:
        """Locate the compilers. No architectures means all that the toolkit has."""
        cxx = find_cxx()
        if not with_cuda:
            return cls(cxx, None, [])
        toolkit = find_toolkit()
        every = [one for one in DEFAULT_ARCHITECTURES if one in toolkit.architectures]
        return cls(cxx, toolkit, architectures or every)

    def compile(self, folder: Path) -> list[Path]:
        """Compile every source into `folder`, on all cores."""
        sources = sorted(SOURCES.rglob("*.cu")) if self.toolkit else []
        sources += [
            path
            for path in sorted(SOURCES.rglob("*.cc"), reverse=True)
            if self.toolkit or path.name not in _CUDA_ONLY
        ]
        objects = [folder / f"{path.parent.name}_{path.name}.o" for path in sources]
        commands = [
            [
                *self._compiler_for(source),
                "-std=c++17",
                f"-I{SOURCES}",
                "-c",
                str(source),
                "-o",
                str(out),
            ]
            for source, out in zip(sources, objects)
        ]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(run, commands))
        return objects

    def link(self, objects: list[Path], library: Path) -> None:
        # No run path: the libraries that it needs are those that Paddle has already loaded.
        command = [*self.cxx, "-shared", "-pthread", *map(str, objects), "-o", str(library)]
        command += [f"-L{Path(paddle.__file__).parent / 'base'}", "-Wl,--no-as-needed"]
        command += ["-l:libpaddle.so", "-Wl,--exclude-libs,ALL"]
        if self.toolkit:
            command += [*self.toolkit.library_flags, "-lcudart_static", "-ldl", "-lrt"]
        run(command + _user_flags("PADDLE_MOE_DISPATCH_CXXFLAGS"))

    def _compiler_for(self, source: Path) -> list[str]:
        if self.toolkit and source.suffix == ".cu":
            return self._nvcc(self.toolkit)
        flags = _KERNEL_FLAGS
        if source.parent.name in {"ops", "paddle", "bindings"}:
            include = Path(paddle.sysconfig.get_include())
            flags = [
                *_ADAPTER_FLAGS,
                f"-I{include}",
                f"-I{include / 'third_party'}",
                f"-I{find_python_headers()}",
            ]
            if self.toolkit:
                flags += ["-DPMD_WITH_CUDA", *self.toolkit.include_flags]
                flags += ["-DPMD_STREAMS_SHARE_A_POOL"] * STREAMS_SHARE_A_POOL
        return [*self.cxx, *_HOST_FLAGS, *flags, *_user_flags("PADDLE_MOE_DISPATCH_CXXFLAGS")]

    def _nvcc(self, toolkit: Toolkit) -> list[str]:
        targets = sorted({toolkit.nearest(one) for one in self.architectures})
        return [
            *toolkit.nvcc,
            *_NVCC_FLAGS,
            f"-Xcompiler={','.join(_HOST_FLAGS)}",
            *(["-ccbin", self.cxx[-1]] if os.environ.get("CXX") and len(self.cxx) == 1 else []),
            *(f"-gencode=arch=compute_{one},code=sm_{one}" for one in targets),
            # PTX lets GPUs newer than the toolkit run it too.
            f"-gencode=arch=compute_{targets[-1]},code=compute_{targets[-1]}",
            *_user_flags("PADDLE_MOE_DISPATCH_NVCCFLAGS"),
        ]
