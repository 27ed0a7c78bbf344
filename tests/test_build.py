"""The first import's build: its cache, its lock and its messages.

A stand-in compiler logs its calls and hands out the library that is already built, so each case
takes seconds. test_install.py builds for real.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._native.build import cache, recipe, toolchain
from paddle_moe_dispatch._paddle import paddle

ROOT = Path(__file__).parents[1]
MAIN_JOB = (
    "import paddle_moe_dispatch as pmd, paddle;"
    "x, ids = paddle.to_tensor([[1.], [2.]]), paddle.to_tensor([1, 0]);"
    "print(pmd.moe_a2a_dispatch(x, ids, 2)[0].tolist())"
)
COMPILER = """#!/bin/sh
case "$*" in
  *--dryrun*) exit 0 ;;
  *--list-gpu-arch*) printf 'compute_75\\ncompute_80\\ncompute_90\\n'; exit 0 ;;
esac
echo "$*" >> {folder}/calls
[ -e {folder}/fail ] && echo 'error: no such luck' && exit 1
out=$(echo "$*" | sed 's/.* -o \\([^ ]*\\).*/\\1/')
case "$*" in
  *-shared*) head -c 1000 {library} > "$out"
             while [ -e {folder}/stall ]; do touch {folder}/stalled; sleep 0.1; done
             cp {library} "$out" ;;
  *) touch "$out" ;;
esac
"""


class Sandbox:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        compiler = folder / "compiler"
        compiler.write_text(COMPILER.format(folder=folder, library=pmd.library_path()))
        compiler.chmod(0o755)
        for name, value in [
            ("CXX", compiler),
            ("NVCC", compiler),
            ("PADDLE_MOE_DISPATCH_CACHE", folder / "cache"),
        ]:
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(cache, "PREBUILT", folder / "prebuilt")

    def start(self):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [sys.executable, "-c", MAIN_JOB], cwd=ROOT, text=True, start_new_session=True, **pipes
        )

    def links(self):
        return (self.folder / "calls").read_text().count("-shared")


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    return Sandbox(tmp_path, monkeypatch)


def finish(process):
    out, err = process.communicate(timeout=200)
    assert (process.returncode, out.strip()) == (0, "[[2.0], [1.0]]"), err
    return [line for line in err.splitlines() if line.startswith("paddle_moe_dispatch")]


def test_eight_ranks_at_once_build_once(sandbox):
    ranks = [sandbox.start() for _ in range(8)]
    lines = [line for rank in ranks for line in finish(rank)]
    assert sandbox.links() == 1
    assert len(lines) == 1 and "compiling its operators" in lines[0]


def test_a_build_killed_half_way_blocks_nobody(sandbox):
    (sandbox.folder / "stall").touch()
    first, deadline = sandbox.start(), time.monotonic() + 100
    while not (sandbox.folder / "stalled").exists():
        assert first.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    second = sandbox.start()
    os.killpg(first.pid, signal.SIGKILL)
    first.communicate()
    (sandbox.folder / "stall").unlink()
    finish(second)
    assert sorted(path.suffix for path in (sandbox.folder / "cache").iterdir()) == [".lock", ".so"]


def test_what_causes_a_rebuild(sandbox, monkeypatch):
    sources = shutil.copytree(recipe.SOURCES, sandbox.folder / "csrc")
    libraries = [cache.ensure_library()]
    monkeypatch.setattr(recipe, "SOURCES", sources)
    assert cache.ensure_library() == libraries[0]
    for change in [
        lambda: (sources / "kernels/common/common.h").write_text("// edited"),
        lambda: monkeypatch.setenv("PADDLE_MOE_DISPATCH_CXXFLAGS", "-g"),
        lambda: monkeypatch.setattr(paddle, "__version__", "3.99.0"),
        lambda: monkeypatch.setattr(paddle.version, "commit", "another"),
        lambda: monkeypatch.setattr(paddle.version, "cuda", lambda: "99.9"),
    ]:
        change()
        libraries.append(cache.ensure_library())
    assert len(set(libraries)) == sandbox.links() == 6


def test_a_library_serves_the_gpus_that_it_covers(sandbox, monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    names = []
    for wanted in ["8.0;9.0", "8.6", "9.0", "7.5", "12.0"]:
        monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", wanted)
        names.append(cache.ensure_library().stem.partition("-")[2])
    assert names == ["80-90", "80-90", "80-90", "75", "120"]
    assert "code=compute_90" in (sandbox.folder / "calls").read_text().split("-shared")[-2]
    for wanted, message in [
        ("7.0", "cannot compile for sm_70"),
        ("6.1", "sm_70 or later"),
        ("Ada", "expected a list"),
    ]:
        monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", wanted)
        with pytest.raises(ImportError, match=message):
            cache.ensure_library()


def test_a_gpu_paddle_never_settles_for_a_cpu_library(sandbox, monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: False)
    cache.ensure_library()
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", "9.0")
    monkeypatch.delenv("NVCC")
    monkeypatch.setenv("CUDA_HOME", str(sandbox.folder))
    with pytest.raises(ImportError, match=r"needs nvcc.*Install the CUDA toolkit"):
        cache.ensure_library()


def test_other_failures_say_what_to_do(sandbox, monkeypatch):
    (sandbox.folder / "fail").touch()
    with pytest.raises(ImportError, match="no such luck"):
        cache.ensure_library()
    assert not list((sandbox.folder / "cache").glob("*.so"))
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda *_: str(sandbox.folder))
    with pytest.raises(ImportError, match="python3-dev"):
        cache.ensure_library()
    monkeypatch.setenv("PADDLE_MOE_DISPATCH_CACHE", str(sandbox.folder / "fail" / "cache"))
    with pytest.raises(ImportError, match="Set PADDLE_MOE_DISPATCH_CACHE"):
        cache.ensure_library()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ImportError, match=r"Install g\+\+"):
        cache.ensure_library()


def test_a_missing_paddle_says_what_to_install():
    program = "import sys; sys.modules['paddle'] = None; import paddle_moe_dispatch"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert "Install `paddlepaddle` for the CPU or `paddlepaddle-gpu`" in done.stderr
