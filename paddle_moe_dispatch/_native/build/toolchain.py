"""Finds the compilers, ninja and the GPU driver."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..._paddle import paddle
from .architectures import OLDEST, Architecture
from .errors import BuildError

CudaVersion = tuple[int, int]


def run(command: list[str]) -> str:
    """Run a tool and return what it printed."""
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode != 0:
        raise BuildError(
            f"building paddle_moe_dispatch failed:\n$ {shlex.join(command)}\n{done.stdout[-6000:]}"
        )
    return done.stdout


def _with_full_path(command: list[str]) -> list[str] | None:
    """The command as it can be run from any folder, or None if there is no such program."""
    found = shutil.which(command[0])
    return [os.path.abspath(found), *command[1:]] if found else None


def find_cxx() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    found = _with_full_path(command)
    if found is None:
        raise BuildError(
            f"paddle_moe_dispatch needs a C++17 compiler and did not find `{command[0]}`. Install"
            " g++ 8 or later (Debian and Ubuntu: `apt install g++`), or set CXX."
        )
    return found


def find_ninja() -> list[str]:
    # pip's ninja is not on PATH unless its environment is activated.
    from_pip = importlib.import_module("ninja").BIN_DIR if importlib.util.find_spec("ninja") else ""
    found = _with_full_path([os.path.join(from_pip, "ninja")])
    if found is None:
        raise BuildError("paddle_moe_dispatch needs ninja to build. Run `pip install ninja`.")
    return found


def find_python_headers() -> str:
    folder = sysconfig.get_path("include", "posix_prefix")
    if not Path(folder, "Python.h").exists():
        raise BuildError(
            f"paddle_moe_dispatch needs Python's headers and did not find Python.h in {folder}."
            " Install them (Debian and Ubuntu: `apt install python3-dev`)."
        )
    return folder


def driver_version() -> CudaVersion | None:
    """The newest CUDA that the GPU driver supports, or None without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000, version.value % 1000 // 10


def driver_runs(version: CudaVersion) -> bool:
    """A driver runs what any toolkit of its own major version, or of an older one, compiled."""
    driver = driver_version()
    return driver is None or version[0] <= driver[0]


@dataclass(frozen=True)
class Nvcc:
    command: list[str]
    version: CudaVersion

    def require_driver(self) -> None:
        driver = driver_version()
        if driver and not driver_runs(self.version):
            raise BuildError(
                f"`{shlex.join(self.command)}` is from CUDA {self.version[0]}.{self.version[1]},"
                f" but the GPU driver supports only CUDA {driver[0]}.{driver[1]}, so nothing that"
                f" it compiles would run. Set CUDA_HOME to a CUDA {driver[0]} toolkit, or upgrade"
                " the driver."
            )


def find_nvcc() -> Nvcc:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if os.environ.get("NVCC"):
        candidates = [shlex.split(os.environ["NVCC"])]
    elif home:
        candidates = [[str(Path(home, "bin", "nvcc"))]]
    else:
        candidates = [["nvcc"], ["/usr/local/cuda/bin/nvcc"]]
    command = next(filter(None, map(_with_full_path, candidates)), None)
    if command is None:
        raise BuildError(
            "This Paddle is a GPU build, so paddle_moe_dispatch needs nvcc, and did not find"
            f" `{candidates[0][0]}`. Install the CUDA toolkit, 11.8 or later, and put nvcc on PATH"
            " or set CUDA_HOME."
        )
    release = re.search(r"release (\d+)\.(\d+)", run([*command, "--version"]))
    if release is None:
        raise BuildError(f"`{shlex.join(command)} --version` names no CUDA release. Is it nvcc?")
    return Nvcc(command, (int(release[1]), int(release[2])))


@dataclass(frozen=True)
class Toolkit:
    """A CUDA toolkit, as its nvcc describes it."""

    nvcc: Nvcc
    include_flags: list[str]
    library_flags: list[str]
    numbers: list[int]  # of the architectures that it compiles for

    @classmethod
    def of(cls, nvcc: Nvcc) -> Toolkit:
        # A dry run prints the toolkit's folders, which the path of a wrapper script would not give.
        plan = run([*nvcc.command, "--dryrun", "-E", "-x", "cu", os.devnull])

        def flags(variable: str) -> list[str]:
            return shlex.split(" ".join(re.findall(rf"^#\$ {variable}=(.*)$", plan, re.MULTILINE)))

        libraries = flags("LIBRARIES")
        # The nvcc of NVIDIA's wheels names lib64, but the wheels have lib.
        libraries += [flag.removesuffix("64") for flag in libraries if flag.endswith("/lib64")]
        known = re.findall(r"compute_(\d+)\b", run([*nvcc.command, "--list-gpu-arch"]))
        return cls(
            nvcc,
            flags("INCLUDES") + flags("SYSTEM_INCLUDES"),
            libraries,
            sorted({int(name) for name in known if int(name) >= OLDEST}),
        )

    def knows(self, architecture: Architecture) -> bool:
        has_specific = architecture.number >= 90 and self.nvcc.version >= (12, 0)
        return architecture.number in self.numbers and (has_specific or not architecture.specific)

    def nearest(self, wanted: Architecture) -> Architecture:
        """The newest architecture that this toolkit knows and such a GPU can run."""
        if self.knows(wanted):
            return wanted
        refusal = f"`{shlex.join(self.nvcc.command)}` cannot compile for sm_{wanted}"
        if wanted.specific:
            raise BuildError(f"{refusal}. sm_90a needs CUDA 12.0, and sm_100a CUDA 12.8.")
        older = [number for number in self.numbers if number < wanted.number]
        if not older:
            raise BuildError(
                f"{refusal}: it starts at sm_{self.numbers[0]}. Install an older CUDA toolkit and"
                " set CUDA_HOME."
            )
        return Architecture(older[-1])


def load_cuda_file(source: Path) -> ctypes.CDLL:
    """Compile one self-contained file for the current GPU. Tests and benchmarks have such files."""
    major, minor = paddle.device.cuda.get_device_capability()
    nvcc = find_nvcc()
    nvcc.require_driver()
    toolkit = Toolkit.of(nvcc)
    target = toolkit.nearest(Architecture(10 * major + minor))
    flags = ["-O3", f"-arch=sm_{target}", "-shared", "-Xcompiler=-fPIC", *toolkit.library_flags]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/{source.stem}.so"
        run([*nvcc.command, *flags, str(source), "-o", library])
        return ctypes.CDLL(library)
