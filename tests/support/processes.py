"""Runs a program in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.internals import num_gpus

ROOT = Path(__file__).parents[2]
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": ""}
DEVICES = ["cpu", "gpu"] if num_gpus() else ["cpu"]
BACKENDS = ["gloo", "gpu_nccl"] if num_gpus() else ["gloo"]


def variables_for(where):
    """What makes a new process use one of `DEVICES` or `BACKENDS`."""
    return {} if "gpu" in where else CPU_ONLY


def in_one_worker(name, values):
    """Parameters for a costly fixture. Under `pytest -n`, one worker runs all tests of each."""
    return [pytest.param(one, marks=pytest.mark.xdist_group(f"{name}-{one}")) for one in values]


def output_of(*arguments, cwd=ROOT, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | variables,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout
