"""The benchmarks run, at small sizes."""

import re

import pytest
from support.internals import num_gpus
from support.processes import ROOT, output_of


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


@pytest.mark.skipif(num_gpus() == 0, reason="no GPU")
def test_the_float8_benchmark():
    printed = output_of("benchmarks/float8.py", "--shape", 64, 256, 2, 4)
    assert re.search(r"^given( +\d+\.\d+){10}$", printed, re.MULTILINE)


def test_a_layers_memory_grows_with_its_bytes():
    printed = output_of("benchmarks/layer_growth.py", "--shape", 128, 64, 32, 20, 2, "--repeats", 1)
    lines = [line.split()[-4:] for line in printed.splitlines() if line.startswith("peak/bytes")]
    assert len(lines) == 3 and all(0.5 < float(one) < 2 for line in lines for one in line)


def test_training_with_saves_and_moves_leaks_nothing():
    assert "no leak" in output_of("benchmarks/endurance.py", "--steps", 24, "--rounds", 4)
