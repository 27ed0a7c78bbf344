import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_moe_dispatch.testing.local_ranks import num_gpus

ROOT = Path(__file__).parents[1]
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": ""}


def output_of(*arguments, cwd=ROOT, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("where", ["cpu", "gpu_nccl"] if num_gpus() else ["cpu"])
def test_demo(where):
    printed = output_of("examples/demo.py", **(CPU_ONLY if where == "cpu" else {}))
    assert printed.count("bit for bit") == printed.count(f" on {where[:3]}") == 2
    assert sum(map(int, re.findall(r"got (\d+) rows", printed))) == 2 * 2048 * 2


def test_expert_choice():
    losses = re.findall(r"loss ([\d.]+)", output_of("examples/expert_choice.py", **CPU_ONLY))
    assert float(losses[-1]) < float(losses[0]) / 2


def test_export(tmp_path):
    assert output_of("examples/export.py", tmp_path, **CPU_ONLY).count("agree") == 3


def test_the_readmes_first_program():
    program, expected = re.search(
        r"```python\n(.*?)```\s+```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
    ).groups()
    assert output_of("-c", program, **CPU_ONLY) == expected


@pytest.mark.skipif(num_gpus() > 0, reason="launch would give each rank a GPU")
def test_the_benchmark_runs_under_launch(tmp_path):
    benchmark = [ROOT / "benchmarks/main_job.py", "--shape", 64, 32, 2, 4, "--repeats", 3]
    launch = ["-m", "paddle.distributed.launch", "--nproc_per_node", 2, "--host", "127.0.0.1"]
    output_of(*launch, *benchmark, cwd=tmp_path, PADDLE_DISTRI_BACKEND="gloo")
    assert re.search(
        r"2 rank\(s\).*64, 32, 2, 4 +[\d.]+", (tmp_path / "log/workerlog.0").read_text(), re.DOTALL
    )


def test_the_growth_benchmark_finds_memory_in_step_with_the_bytes_moved():
    printed = output_of("benchmarks/growth.py", "--shape", 256, 512, 2, 20)
    ratios = [float(one) for one in re.findall(r"\d, (\d+\.\d+)", printed)]
    assert len(ratios) == 16 and 0.3 < min(ratios) <= max(ratios) < 0.6


def test_the_sweep():
    printed = output_of("benchmarks/sweep.py", "--hidden", 128, "--max-tokens", 4, "--no-peers")
    assert re.findall(r"^ +(\d+) ", printed, re.MULTILINE) == ["1", "2", "4"]
