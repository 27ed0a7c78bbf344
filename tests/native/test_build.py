"""The first import's build: its cache, its lock, its toolkits and its messages.

A stand-in compiler logs its calls and hands out the library that is already built, so each case
takes seconds. test_incremental_build.py and test_modules.py use the real compilers.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from support import paddle
from support.builds import MAIN_JOB, modules_in
from support.processes import ROOT

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._native.build import cache, modules, sources, toolchain, workspace

COMPILER = """#!/bin/sh
case "$*" in
  --version) echo "release $(/bin/cat {folder}/release), V0"; exit 0 ;;
  *--dryrun*) echo '#$ LIBRARIES= "-L{folder}/lib64"'; exit 0 ;;
  *--list-gpu-arch*) /bin/cat {folder}/architectures; exit 0 ;;
esac
echo "$*" >> {folder}/calls
[ -e {folder}/fail ] && echo 'error: no such luck' && exit 1
for word; do [ "$previous" = -o ] && out=$word; previous=$word; done
case "$*" in
  *-shared*) head -c 1000 {library} > "$out"
             if rm {folder}/stall 2>/dev/null; then
               exec >> "$out"; touch {folder}/stalled
               while [ -e {folder}/stalled ]; do echo junk; sleep 0.1; done
               exit 1
             fi
             cp {library} "$out" ;;
  *) : > "$out" ;;
esac
"""


class Sandbox:
    def __init__(self, folder, monkeypatch):
        self.folder, self.cache, self.monkeypatch = folder, folder / "cache", monkeypatch
        compiler = folder / "compiler"
        compiler.write_text(COMPILER.format(folder=folder, library=pmd.library_path()))
        compiler.chmod(0o755)
        self.set_toolkit("12.4", [75, 80, 90])
        monkeypatch.setenv("CXX", str(compiler))
        monkeypatch.setenv("NVCC", str(compiler))
        monkeypatch.setenv("PADDLE_MOE_DISPATCH_CACHE", str(self.cache))
        monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", "9.0")
        monkeypatch.setattr(cache, "PREBUILT", folder / "prebuilt")
        self.set_driver(None)

    def set_toolkit(self, release, architectures):
        (self.folder / "release").write_text(release)
        (self.folder / "architectures").write_text("".join(f"compute_{n}\n" for n in architectures))

    def set_driver(self, version):
        """`version` is as the driver gives it: 12080 for CUDA 12.8."""

        def get_version(reference):
            reference._obj.value = version
            return 0

        def load(name):
            assert name == "libcuda.so.1"
            if version is None:
                raise OSError(name)
            return SimpleNamespace(cuDriverGetVersion=get_version)

        stand_in = SimpleNamespace(CDLL=load, c_int=ctypes.c_int, byref=ctypes.byref)
        self.monkeypatch.setattr(toolchain, "ctypes", stand_in)

    def set_gpus(self, wanted):
        self.monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
        self.monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 0)
        self.monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", wanted)

    def library_for(self, wanted, module="core"):
        """What a library's name says after its module and its key."""
        self.set_gpus(wanted)
        return ensure(module).stem.split("-", 2)[2]

    def start(self):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [sys.executable, "-c", MAIN_JOB], cwd=ROOT, text=True, start_new_session=True, **pipes
        )

    def calls(self, word):
        return [line for line in (self.folder / "calls").read_text().splitlines() if word in line]

    def links(self):
        return len(self.calls("-shared"))

    def gencodes(self, source):
        """Of the last time that this file was compiled."""
        words = self.calls(f"{source} -o")[-1].split()
        return [word.removeprefix("-gencode=") for word in words if word.startswith("-gencode")]


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    return Sandbox(tmp_path, monkeypatch)


def ensure(module="core"):
    return cache.Libraries().ensure(module)


def finish(process):
    out, err = process.communicate(timeout=200)
    assert (process.returncode, out.strip()) == (0, "[[2.0], [1.0]]"), err
    return [line for line in err.splitlines() if line.startswith("paddle_moe_dispatch")]


def test_eight_ranks_at_once_build_once(sandbox):
    ranks = [sandbox.start() for _ in range(8)]
    lines = [line for rank in ranks for line in finish(rank)]
    assert sandbox.links() == 1
    assert len(lines) == 1 and "compiling its operators" in lines[0]
    assert modules_in(sandbox.cache) == ["core"]


def test_a_build_killed_half_way_blocks_nobody(sandbox):
    """Its linker lives on and keeps writing, as ninja gives each command a process group."""
    (sandbox.folder / "stall").touch()
    first, deadline = sandbox.start(), time.monotonic() + 100
    while not (sandbox.folder / "stalled").exists():
        assert first.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    try:
        assert modules_in(sandbox.cache) == []
        second = sandbox.start()
        os.killpg(first.pid, signal.SIGKILL)
        first.communicate()
        finish(second)
    finally:
        (sandbox.folder / "stalled").unlink()
    (library,) = sandbox.cache.glob("*.so")
    assert library.stat().st_size == os.path.getsize(pmd.library_path())
    assert sorted(path.suffix for path in sandbox.cache.glob("*/*")) == ["", ".lock"]
    assert not list(sandbox.cache.rglob("*/*/*.so"))


def test_a_file_system_without_locks(sandbox, monkeypatch):
    def flock(*_):
        raise OSError("No locks available")

    monkeypatch.setattr(workspace.fcntl, "flock", flock)
    assert ensure().exists()
    assert [path.suffix for path in sandbox.cache.glob("*/*")] == [".lock"]


def test_what_causes_a_rebuild(sandbox, monkeypatch):
    copy = shutil.copytree(sources.FOLDER, sandbox.folder / "csrc")
    libraries = [ensure()]
    monkeypatch.setattr(sources, "FOLDER", copy)
    assert ensure() == libraries[0]
    for change in [
        lambda: (copy / "kernels/common/common.h").write_text("// edited"),
        lambda: monkeypatch.setenv("PADDLE_MOE_DISPATCH_CXXFLAGS", "-g"),
        lambda: monkeypatch.setattr(paddle, "__version__", "3.99.0"),
        lambda: monkeypatch.setattr(paddle.version, "commit", "another"),
        lambda: monkeypatch.setattr(paddle.version, "cuda", lambda: "99.9"),
    ]:
        change()
        libraries.append(ensure())
    assert len(set(libraries)) == sandbox.links() == 6


def test_a_library_serves_the_gpus_that_it_covers(sandbox):
    names = [sandbox.library_for(wanted) for wanted in ["8.0;9.0", "8.6", "9.0", "7.5", "12.0"]]
    assert names == [f"cuda12.4-{one}" for one in ["80-90", "80-90", "80-90", "75", "120"]]
    assert "arch=compute_90,code=compute_90" in sandbox.gencodes("scatter.cu")
    for wanted, message in [
        ("7.0", "cannot compile for sm_70"),
        ("10.0a", "cannot compile for sm_100a"),
        ("8.0a", "cannot compile for sm_80a"),
        ("6.1", "sm_70 or later"),
        ("Ada", "expected a list"),
    ]:
        with pytest.raises(ImportError, match=message):
            sandbox.library_for(wanted)


def test_a_specific_architecture_can_be_asked_for(sandbox):
    assert sandbox.library_for("9.0a") == sandbox.library_for("9.0") == "cuda12.4-90a"
    assert sandbox.gencodes("scatter.cu") == [
        "arch=compute_90a,code=sm_90a",
        "arch=compute_90,code=compute_90",
    ]
    sandbox.set_toolkit("12.9", [90, 100, 103])
    assert sandbox.library_for("10.0a") == "cuda12.9-100a"
    assert sandbox.library_for("10.3") == "cuda12.9-103"


@pytest.mark.parametrize(
    ("release", "known", "code"),
    [("13.0", [75, 80, 90, 100, 120], "code=sm_120"), ("12.4", [70, 80, 90], "code=compute_90")],
)
def test_a_library_built_with_no_gpu_runs_on_sm_120(sandbox, monkeypatch, release, known, code):
    sandbox.set_toolkit(release, known)
    sandbox.library_for("9.0")  # is in the cache, but must not be shipped in place of a full one
    sandbox.set_gpus("")
    shipped = cache.Libraries().ensure_all()
    assert any(one.endswith(code) for one in sandbox.gencodes("scatter.cu"))
    monkeypatch.setenv("NVCC", "no-such-compiler")
    sandbox.set_gpus("12.0")
    assert [ensure(module) for module in modules.MODULES] == shipped


def test_a_module_has_its_own_architectures_and_include_folders(sandbox, monkeypatch):
    copy = shutil.copytree(sources.FOLDER, sandbox.folder / "csrc")
    (copy / "kernels/matrix").mkdir()
    for name in ("any.cu", "mma.sm_90a.cu", "mma.sm_100a.cu"):
        (copy / "kernels/matrix" / name).touch()
    row = modules.Module("matrix", ("80", "90a", "100a"), lambda: ["/more/headers"])
    monkeypatch.setitem(modules.MODULES, row.name, row)
    monkeypatch.setattr(sources, "FOLDER", copy)
    sandbox.set_toolkit("13.0", [75, 80, 90, 100])

    sandbox.library_for("7.5 8.0 9.0")
    assert sandbox.calls("matrix") == sandbox.calls("/more/headers") == []
    sandbox.library_for("7.5 8.0 9.0", "matrix")
    assert sandbox.gencodes("mma.sm_90a.cu") == ["arch=compute_90a,code=sm_90a"]
    assert sandbox.gencodes("any.cu") == [
        "arch=compute_80,code=sm_80",
        "arch=compute_90,code=sm_90",
        "arch=compute_90,code=compute_90",
    ]
    assert {"-I/more/headers", "-DPMD_WITH_SM_90A"} <= set(sandbox.calls("any.cu -o")[0].split())
    assert sandbox.calls("100a") == sandbox.calls("100A") == []
    sandbox.library_for("10.0", "matrix")
    assert sandbox.gencodes("mma.sm_100a.cu") == ["arch=compute_100a,code=sm_100a"]

    sandbox.set_toolkit("11.8", [70, 80, 90])  # which has no sm_90a
    sandbox.library_for("9.0", "matrix")
    assert "sm_90a" not in sandbox.calls("-shared")[-1]


def test_an_nvcc_newer_than_the_driver_is_refused(sandbox):
    sandbox.set_toolkit("13.0", [90])
    sandbox.set_driver(12080)
    with pytest.raises(ImportError, match=r"CUDA 13\.0, but the GPU driver .* CUDA 12\.8"):
        sandbox.library_for("9.0")
    assert modules_in(sandbox.cache) == []
    sandbox.set_toolkit("12.9", [90])
    assert sandbox.library_for("9.0") == "cuda12.9-90"


def test_the_toolkit_is_in_the_key(sandbox, monkeypatch):
    sandbox.set_toolkit("13.0", [90])
    assert sandbox.library_for("9.0") == "cuda13.0-90"
    # As on another host that shares the cache.
    sandbox.set_driver(12080)
    with pytest.raises(ImportError, match="GPU driver"):
        sandbox.library_for("9.0")
    sandbox.set_driver(13000)
    sandbox.set_toolkit("12.4", [90])
    assert sandbox.library_for("9.0") == "cuda12.4-90"
    assert len({line.split()[-1] for line in sandbox.calls("scatter.cu -o")}) == 2
    monkeypatch.setenv("NVCC", "no-such-compiler")
    assert sandbox.library_for("9.0") and sandbox.links() == 2


def test_a_toolkit_from_wheels_has_lib_for_lib64(sandbox):
    sandbox.library_for("9.0")
    assert f"-L{sandbox.folder}/lib" in sandbox.calls("-shared")[0].split()


def test_a_gpu_paddle_never_settles_for_a_cpu_library(sandbox, monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: False)
    ensure()
    monkeypatch.delenv("NVCC")
    monkeypatch.setenv("CUDA_HOME", str(sandbox.folder))
    with pytest.raises(ImportError, match=r"needs nvcc.*Install the CUDA toolkit"):
        sandbox.library_for("9.0")


def test_other_failures_say_what_to_do(sandbox, monkeypatch):
    (sandbox.folder / "fail").touch()
    with pytest.raises(ImportError, match="no such luck"):
        ensure()
    assert modules_in(sandbox.cache) == []
    with monkeypatch.context() as patch, pytest.raises(ImportError, match="pip install ninja"):
        patch.setitem(sys.modules, "ninja", None)
        patch.setenv("PATH", str(sandbox.folder))
        ensure()
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda *_: str(sandbox.folder))
    with pytest.raises(ImportError, match="python3-dev"):
        ensure()
    monkeypatch.setenv("PADDLE_MOE_DISPATCH_CACHE", str(sandbox.folder / "fail" / "cache"))
    with pytest.raises(ImportError, match="Set PADDLE_MOE_DISPATCH_CACHE"):
        ensure()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ImportError, match=r"Install g\+\+"):
        ensure()


@pytest.mark.parametrize("on_terminal", [True, False])
def test_progress_is_shown_on_a_terminal_only(sandbox, monkeypatch, capsys, on_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    ensure()
    steps = len(sandbox.calls("-o"))
    assert (f"[{steps}/{steps}] core.so" in capsys.readouterr().err) == on_terminal


def test_a_missing_paddle_says_what_to_install():
    program = "import sys; sys.modules['paddle'] = None; import paddle_moe_dispatch"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert "Install `paddlepaddle` for the CPU or `paddlepaddle-gpu`" in done.stderr
