"""What an edit recompiles, with the real compilers on a module of a few lines."""

import ctypes
import os
import shutil

import pytest
from support import paddle

from paddle_moe_dispatch._native.build import cache, check, modules, sources, toolchain

FILES = {
    "value.h": "constexpr int kValue = 1;",
    "value.cc": '#include "value.h"\n'
    'extern "C" __attribute__((visibility("default"))) int Value() { return kValue; }',
    "other.cc": "int Other() { return 0; }",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The sources of the module `tiny`, in a checkout whose path needs quoting."""
    folder = tmp_path / "a $checkout" / "kernels" / "tiny"
    folder.mkdir(parents=True)
    for name, text in FILES.items():
        (folder / name).write_text(text)
    monkeypatch.setattr(sources, "FOLDER", folder.parents[1])
    monkeypatch.setitem(modules.MODULES, "tiny", modules.Module("tiny", ("80", "90a")))
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: False)
    monkeypatch.setenv("PADDLE_MOE_DISPATCH_CACHE", str(tmp_path / "a $cache"))
    return folder


def object_times():
    return {path: path.stat().st_mtime_ns for path in cache.cache_folder().rglob("*.o")}


def compiled_by(action):
    before = object_times()
    result = action()
    changed = [path for path, time in object_times().items() if before.get(path) != time]
    return result, sorted(path.name.rsplit(".", 2)[0] for path in changed)


def build(libraries=None):
    """The library's value, and the files that were compiled for it."""
    library, compiled = compiled_by(lambda: (libraries or cache.Libraries()).ensure("tiny"))
    return ctypes.CDLL(str(library)).Value(), compiled


def test_an_edit_recompiles_only_what_it_touches(folder):
    assert build() == (1, ["other.cc", "value.cc"])
    (folder / "value.h").write_text("constexpr int kValue = 2;")
    assert build() == (2, ["value.cc"])
    (folder / "other.cc").write_text("int Other() { return 1; }")
    assert build() == (2, ["other.cc"])
    (folder / "value.h").unlink()
    with pytest.raises(ImportError, match=r"csrc/kernels/tiny/value\.cc:1.*value\.h"):
        build()
    (folder / "value.h").write_text("constexpr int kValue = 3;")
    assert build() == (3, ["value.cc"])


def test_checkouts_share_objects_whatever_their_dates(folder, tmp_path, monkeypatch):
    build()
    other = shutil.copytree(sources.FOLDER, tmp_path / "other", copy_function=shutil.copy)
    (other / "kernels/tiny/value.h").write_text("constexpr int kValue = 2;")
    os.utime(other / "kernels/tiny/value.h", (0, 0))
    monkeypatch.setattr(sources, "FOLDER", other)
    assert build() == (2, ["value.cc"])
    monkeypatch.setattr(sources, "FOLDER", folder.parents[1])
    assert build() == (1, [])


def test_a_late_module_is_built_from_the_sources_of_the_import(folder):
    at_import = cache.Libraries()
    (folder / "value.h").write_text("constexpr int kValue = 2;")
    assert build(at_import)[0] == 1


def test_nvcc_builds_a_file_that_only_sm_90a_can_run(folder, monkeypatch):
    try:
        if toolchain.find_nvcc().version < (12, 0):
            pytest.skip("sm_90a needs CUDA 12")
    except ImportError:
        pytest.skip("no nvcc")
    monkeypatch.setattr(check, "MODULES", {"tiny": modules.MODULES["tiny"]})
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", "8.0 9.0")
    kernel = '__global__ void Fence() { asm volatile("wgmma.fence.sync.aligned;"); }'
    (folder / "fence.sm_90a.cu").write_text(f'#include "value.h"\n{kernel}')
    assert "fence.sm_90a.cu" in compiled_by(check.check_cuda_build)[1]
    assert compiled_by(check.check_cuda_build)[1] == []
    (folder / "value.h").write_text("constexpr int kValue = 2;")
    assert compiled_by(check.check_cuda_build)[1] == ["fence.sm_90a.cu", "value.cc"]
    (folder / "other.cc").write_text("namespace pmd { int Gone(); int Use() { return Gone(); } }")
    with pytest.raises(ImportError, match=r"tiny lacks:\s+U pmd::Gone"):
        check.check_cuda_build()
