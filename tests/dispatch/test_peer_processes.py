"""`transport="peer"` in programs that need processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.internals import run_local_ranks
from support.ranks import NCCL
from support.streams import GPU_QUEUE

PROGRAMS = Path(__file__).with_name("peer_programs.py")


def test_cpu_ranks_all_raise_at_once():
    run_local_ranks([str(PROGRAMS), "on_cpu"], 2, on_gpu=False, timeout=120)


@pytest.mark.xdist_group(GPU_QUEUE)
@pytest.mark.skipif(not NCCL, reason="no GPU")
def test_a_gpu_nccl_rank_killed_between_calls():
    run_local_ranks([str(PROGRAMS), "killed"], 3, on_gpu=True, timeout=120)


@pytest.mark.xdist_group(GPU_QUEUE)
@pytest.mark.skipif(not NCCL, reason="no GPU")
def test_eight_gpu_ranks_in_one_process_run_ten_thousand_rounds():
    # Streams that shared a hardware queue would wait for each other.
    variables = {**os.environ, "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    done = subprocess.run(
        [sys.executable, PROGRAMS, "stress"],
        env=variables,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "10000 rounds" in done.stdout
