"""The compilers, and the GPU architectures to compile for."""

from __future__ import annotations

import ctypes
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

# Code for an architecture also runs on the later ones of the same major version.
DEFAULT_ARCHITECTURES = (70, 75, 80, 90, 100)


class BuildError(ImportError):
    """The operators could not be built."""


def run(command: list[str]) -> str:
    """Run a compiler and return what it printed."""
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode != 0:
        raise BuildError(
            f"building paddle_moe_dispatch failed:\n$ {shlex.join(command)}\n{done.stdout[-6000:]}"
        )
    return done.stdout


def find_cxx() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    if shutil.which(command[0]) is None:
        raise BuildError(
            f"paddle_moe_dispatch needs a C++17 compiler and did not find `{command[0]}`. Install"
            " g++ 8 or later (Debian and Ubuntu: `apt install g++`), or set CXX."
        )
    return command


def find_python_headers() -> str:
    folder = sysconfig.get_path("include", "posix_prefix")
    if not Path(folder, "Python.h").exists():
        raise BuildError(
            f"paddle_moe_dispatch needs Python's headers and did not find Python.h in {folder}."
            " Install them (Debian and Ubuntu: `apt install python3-dev`)."
        )
    return folder


@dataclass(frozen=True)
class Toolkit:
    """A CUDA toolkit, as its nvcc describes it."""

    nvcc: list[str]
    include_flags: list[str]
    library_flags: list[str]
    architectures: list[int]

    def nearest(self, architecture: int) -> int:
        """The newest architecture that this toolkit knows and such a GPU can run."""
        older = [known for known in self.architectures if known <= architecture]
        if not older:
            raise BuildError(
                f"`{shlex.join(self.nvcc)}` cannot compile for sm_{architecture}: it starts at"
                f" sm_{self.architectures[0]}. Install an older CUDA toolkit and set CUDA_HOME."
            )
        return older[-1]


def _find_nvcc() -> list[str]:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if os.environ.get("NVCC"):
        candidates = [shlex.split(os.environ["NVCC"])]
    elif home:
        candidates = [[str(Path(home, "bin", "nvcc"))]]
    else:
        candidates = [["nvcc"], ["/usr/local/cuda/bin/nvcc"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    raise BuildError(
        "This Paddle is a GPU build, so paddle_moe_dispatch needs nvcc, and did not find"
        f" `{candidates[0][0]}`. Install the CUDA toolkit, 11.8 or later, and put nvcc on PATH or"
        " set CUDA_HOME."
    )


def find_toolkit() -> Toolkit:
    nvcc = _find_nvcc()
    # A dry run prints the toolkit's folders, which the path of a wrapper script would not give.
    plan = run([*nvcc, "--dryrun", "-E", "-x", "cu", os.devnull])

    def flags(variable: str) -> list[str]:
        return shlex.split(" ".join(re.findall(rf"^#\$ {variable}=(.*)$", plan, re.MULTILINE)))

    known = re.findall(r"compute_(\d+)\b", run([*nvcc, "--list-gpu-arch"]))
    return Toolkit(
        nvcc,
        flags("INCLUDES") + flags("SYSTEM_INCLUDES"),
        flags("LIBRARIES"),
        sorted({int(name) for name in known if int(name) >= DEFAULT_ARCHITECTURES[0]}),
    )


def wanted_architectures() -> list[int]:
    """Those that PADDLE_CUDA_ARCH_LIST names, or else those of the visible GPUs."""
    listed = os.environ.get("PADDLE_CUDA_ARCH_LIST", "")
    words = re.findall(r"[^\s,;]+", listed)
    if not all(re.fullmatch(r"\d{1,2}\.?\d", word) for word in words):
        raise BuildError(f"PADDLE_CUDA_ARCH_LIST is {listed!r}; expected a list such as '8.0 9.0'")
    wanted = {int(word.replace(".", "")) for word in words}
    if not wanted:
        cuda = paddle.device.cuda
        capabilities = (cuda.get_device_capability(i) for i in range(cuda.device_count()))
        wanted = {10 * major + minor for major, minor in capabilities}
    usable = sorted(one for one in wanted if one >= DEFAULT_ARCHITECTURES[0])
    if wanted and not usable:
        raise BuildError(f"paddle_moe_dispatch needs sm_70 or later; got sm_{max(wanted)}")
    return usable


def load_cuda_file(source: Path) -> ctypes.CDLL:
    """Compile one self-contained file for the current GPU. Tests and benchmarks have such files."""
    major, minor = paddle.device.cuda.get_device_capability()
    toolkit = find_toolkit()
    flags = [
        "-O3",
        f"-arch=sm_{toolkit.nearest(10 * major + minor)}",
        "-shared",
        "-Xcompiler=-fPIC",
    ]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/{source.stem}.so"
        run([*toolkit.nvcc, *flags, str(source), "-o", library])
        return ctypes.CDLL(library)
