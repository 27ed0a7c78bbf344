"""`python -m paddle_moe_dispatch`."""

import subprocess
import sys

import pytest
from support.arrays import tensor
from support.processes import BACKENDS, output_of, variables_for

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch import __main__ as self_check


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_passes(backend):
    where = "cpu" if backend == "gloo" else "gpu"
    printed = output_of("-m", "paddle_moe_dispatch", "--ranks", 2, **variables_for(where))
    assert printed.count(f"on {where}") == printed.count("equal to NumPy") >= 3
    assert ("No GPU is checked" in printed) == (where == "cpu")
    assert printed.count("peer, on gpu") == (0 if where == "cpu" else 2)
    assert printed.endswith("All checks passed.\n")


def test_a_wrong_result_is_named(place, monkeypatch):
    def one_value_off(*arguments):
        y, counts = pmd.moe_a2a_dispatch(*arguments)
        values = y.numpy()
        values[-1, -1] += 1
        return tensor(values), counts

    monkeypatch.setattr(self_check, "moe_a2a_dispatch", one_value_off)
    with pytest.raises(SystemExit, match=r"WRONG, in moe_a2a_dispatch$"):
        self_check.check(pmd.Dispatcher(self_check.LOCAL_EXPERTS), "one rank")


def test_ranks_that_do_not_finish_fail_the_check():
    command = [sys.executable, "-m", "paddle_moe_dispatch", "--timeout", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "The check across ranks failed: after 0.0 s" in done.stderr
