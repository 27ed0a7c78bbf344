"""The commands that compile and link the modules. Their paths are relative to a workspace."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._paddle import STREAMS_SHARE_A_POOL, paddle
from .architectures import Architecture
from .modules import Module
from .sources import Sources
from .toolchain import Toolkit, find_cxx, find_python_headers, run

_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden"]
# Without contraction, a sum has the same bits on every CPU.
_KERNEL_FLAGS = ["-O3", "-ffp-contract=off", "-Wall"]
_ADAPTER_FLAGS = ["-O1", "-w", "-DNDEBUG", "-DPADDLE_WITH_CUSTOM_KERNEL"]
_NVCC_FLAGS = ["-O3", "--extended-lambda"]
_NEED_PYTHON = ("csrc/bindings/", "csrc/paddle/eager_")


def short_hash(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Settings:
    """What a library depends on, apart from its sources, its toolkit and its architectures.

    It holds no path, so a library stays valid when its environment is moved.
    """

    with_cuda: bool
    paddle_build: tuple[str, ...]
    python_abi: str
    cxx_flags: list[str]
    nvcc_flags: list[str]

    @classmethod
    def current(cls, with_cuda: bool) -> Settings:
        return cls(
            with_cuda,
            (paddle.__version__, paddle.version.commit, paddle.version.cuda()),
            sysconfig.get_config_var("SOABI"),
            shlex.split(os.environ.get("PADDLE_MOE_DISPATCH_CXXFLAGS", "")),
            shlex.split(os.environ.get("PADDLE_MOE_DISPATCH_NVCCFLAGS", "")) if with_cuda else [],
        )

    def workspace_name(self) -> str:
        """Builds that could share no object get separate folders, so that they can run at once."""
        return short_hash(self.with_cuda, self.paddle_build, self.python_abi, self.cxx_flags)


@dataclass(frozen=True)
class Step:
    """One command, which makes `output` from `inputs`."""

    output: str
    inputs: list[str]
    command: list[str]
    depfile: str = ""  # where a compiler lists the headers that it read


class Recipe:
    """The steps for these GPUs. With none wanted, each module's own architectures are used."""

    def __init__(
        self,
        sources: Sources,
        settings: Settings,
        toolkit: Toolkit | None,
        wanted: Sequence[Architecture],
    ) -> None:
        self.sources, self.settings, self.toolkit, self.wanted = sources, settings, toolkit, wanted
        self._cxx = find_cxx()
        self._cxx_version = run([*self._cxx, "--version"])

    def architectures(self, module: Module) -> list[Architecture]:
        """The GPUs that the module is built for."""
        if not self.toolkit:
            return []
        own = [Architecture(Architecture.parse(word).number) for word in module.architectures]
        if self.wanted:
            # A module that no wanted GPU can run is still built, for its CPU kernels.
            return [one for one in self.wanted if one >= own[0]] or own[:1]
        return sorted(set(filter(self.toolkit.knows, own))) or own[:1]

    def library(self, module: Module) -> list[Step]:
        """The steps that make a module's library. The last one links it."""
        steps = self._objects(module)
        flags = []
        if module.name == "core":
            # No run path: the libraries that it needs are those that Paddle has already loaded.
            flags = [f"-L{Path(paddle.__file__).parent / 'base'}", "-Wl,--no-as-needed"]
            flags += ["-l:libpaddle.so"]
        return [*steps, self._link(f"{module.name}.so", steps, flags)]

    def server_library(self, modules: Iterable[Module]) -> list[Step]:
        """The steps that make one library of all these modules, without the Python bindings.

        Paddle's symbols are left for the program that loads it to provide.
        """
        by_source: dict[str, Step] = {}
        for module in modules:
            for step in self._objects(module):
                by_source.setdefault(step.inputs[0], step)
        steps = [step for name, step in by_source.items() if not name.startswith(_NEED_PYTHON)]
        return [*steps, self._link("server.so", steps, [])]

    def _link(self, output: str, objects: list[Step], flags: list[str]) -> Step:
        inputs = [step.output for step in objects]
        command = [*self._cxx, "-shared", "-pthread", *inputs, "-o", output, *flags]
        if self.toolkit:
            command += [*self.toolkit.library_flags, "-lcudart_static", "-lrt"]
        command += ["-ldl", "-Wl,--exclude-libs,ALL", *self.settings.cxx_flags]
        return Step(output, inputs, command)

    def _objects(self, module: Module) -> list[Step]:
        specific = self._specific_architectures(module)
        module_flags = [f"-I{folder}" for folder in module.includes()]
        module_flags += [f"-DPMD_WITH_SM_{str(one).upper()}" for one in specific]
        steps = []
        names = self.sources.of(module, self.settings.with_cuda)
        for name in sorted(names, key=lambda name: not name.endswith(".cu")):  # the slow ones first
            only_for = re.search(r"\.sm_(\d+a)\.cu$", name)
            if only_for and Architecture.parse(only_for[1]) not in specific:
                continue
            if only_for:
                compiler = self._nvcc([_gencode(Architecture.parse(only_for[1]))])
            elif name.endswith(".cu"):
                compiler = self._nvcc(self._gencodes(module))
            else:
                compiler = self._host_compiler(name)
            steps.append(self._compile(name, [*compiler, *module_flags]))
        return steps

    def _compile(self, name: str, compiler: list[str]) -> Step:
        # An object is named after its command. So modules share the ones that they have in common,
        # and going back to an earlier toolkit or architecture compiles nothing.
        nvcc = self.toolkit.nvcc if self.toolkit and not name.endswith(".cc") else None
        output = f"objects/{name}.{short_hash(compiler, self._cxx_version, nvcc)}.o"
        source, depfile = f"csrc/{name}", f"{output}.d"
        command = [*compiler, "-std=c++17", "-Icsrc", "-MD", "-MF", depfile, "-MT", output]
        return Step(output, [source], [*command, "-c", source, "-o", output], depfile)

    def _host_compiler(self, name: str) -> list[str]:
        flags = list(_KERNEL_FLAGS)
        if not name.startswith("kernels/"):
            include = Path(paddle.sysconfig.get_include()).resolve()
            flags = [*_ADAPTER_FLAGS, f"-I{include}", f"-I{include / 'third_party'}"]
            flags.append(f"-I{find_python_headers()}")
            if self.toolkit and STREAMS_SHARE_A_POOL:
                flags.append("-DPMD_STREAMS_SHARE_A_POOL")
        if self.toolkit:
            flags.append("-DPMD_WITH_CUDA")
            if name.startswith("paddle/"):
                flags += self.toolkit.include_flags
        return [*self._cxx, *_HOST_FLAGS, *flags, *self.settings.cxx_flags]

    def _nvcc(self, gencodes: list[str]) -> list[str]:
        assert self.toolkit
        return [
            *self.toolkit.nvcc.command,
            *_NVCC_FLAGS,
            "-DPMD_WITH_CUDA",
            f"-Xcompiler={','.join(_HOST_FLAGS)}",
            *(["-ccbin", *self._cxx] if os.environ.get("CXX") and len(self._cxx) == 1 else []),
            *gencodes,
            *self.settings.nvcc_flags,
        ]

    def _gencodes(self, module: Module) -> list[str]:
        assert self.toolkit
        targets = sorted(set(map(self.toolkit.nearest, self.architectures(module))))
        newest = targets[-1].number
        # The driver compiles this PTX for GPUs that are newer than all the machine code.
        return [*map(_gencode, targets), f"-gencode=arch=compute_{newest},code=compute_{newest}"]

    def _specific_architectures(self, module: Module) -> list[Architecture]:
        """The module's specific architectures that are wanted and that nvcc knows."""
        numbers = {one.number for one in self.architectures(module)}
        return [
            one
            for one in map(Architecture.parse, module.architectures)
            if one.specific and one.number in numbers and self.toolkit and self.toolkit.knows(one)
        ]


def _gencode(architecture: Architecture) -> str:
    return f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
