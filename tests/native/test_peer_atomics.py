"""The peer transport refuses GPUs that have no native atomics between them."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import paddle
from support.internals import call_operator
from support.processes import ROOT

from paddle_moe_dispatch._native.build.toolchain import find_cxx, run

CHECK = """
#include <cstdio>
#include "kernels/peer/atomics.cc"
int main(int, char** arguments) try {
  pmd::RequireNativeAtomics(arguments[1], arguments[2], 1);
} catch (const std::runtime_error& error) {
  std::printf("%s", error.what());
}
"""


def test_which_pairs_of_gpus_are_refused(tmp_path):
    driver = Path(__file__).with_name("fake_driver.cc")
    run([*find_cxx(), "-shared", "-fPIC", str(driver), "-o", f"{tmp_path}/libcuda.so.1"])
    (tmp_path / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    check = tmp_path / "check"
    check.with_suffix(".cc").write_text(CHECK)
    run([*find_cxx(), "-std=c++17", f"-I{ROOT}/csrc", f"{check}.cc", "-o", str(check), "-ldl"])

    def refusal(mine, theirs):
        variables = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
        return subprocess.check_output([check, mine, theirs], env=variables, text=True)

    assert refusal("a-pcie", "a-pcie") == ""
    for theirs in ("b", "hidden"):
        assert refusal("a-nvlink", f"{theirs}-nvlink") == ""
        expected = f"GPU a-pcie has no native atomics to GPU {theirs}-pcie of rank 1"
        assert refusal("a-pcie", f"{theirs}-pcie") == expected
    assert "cannot be confirmed" in refusal("a-nvlink", "foreign-nvlink")


def test_connecting_checks_the_other_ranks_gpu(gpu):
    number = 2**30
    (export,) = call_operator("peer_open", number, -1, 0, 0, 2, 4, 64, 10**9, 0, -1)
    try:
        mine = export.numpy().tobytes()
        theirs = (mine[:128] + b"FFFF:FF:1F.0").ljust(len(mine), b"\0")
        both = paddle.to_tensor(np.frombuffer(mine + theirs, np.uint8), place=paddle.CPUPlace())
        with pytest.raises(RuntimeError, match=r"FFFF:FF:1F\.0 of rank 1 .* native atomics"):
            call_operator("peer_connect", number, both)
    finally:
        call_operator("peer_disconnect", number)
        call_operator("peer_close", number, paddle.to_tensor([0]), 0)
