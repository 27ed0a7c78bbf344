import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest
from support import paddle
from support.capabilities import cpu_predictor_runs, require_cpu_predictor, require_gpu_embedding
from support.internals import run_local_ranks
from support.processes import BACKENDS, CPU_ONLY, ROOT, output_of, variables_for
from support.training_case import needs_fleet

SCRIPT = str(ROOT / "examples" / "train_moe_lm.py")
# The script without its last part, which samples the model by Paddle's CPU predictor.
TRAIN_ONLY = (
    f"import sys; sys.path.insert(0, {str(ROOT / 'examples')!r}); import support;"
    "import train_moe_lm; train_moe_lm.train(train_moe_lm.parse_arguments());"
    "from support.internals import leave_in_order;"
    "support.paddle.distributed.is_initialized() and leave_in_order()"
)
each_backend = pytest.mark.parametrize("backend", BACKENDS)


@needs_fleet
@each_backend
def test_it_trains_on_two_ranks_and_resumes_on_one(backend, tmp_path):
    def losses():
        return json.loads((tmp_path / "checkpoint/checkpoint.json").read_text())["extra"]["losses"]

    if backend != "gloo":
        require_gpu_embedding()
    program = [SCRIPT] if cpu_predictor_runs() else ["-c", TRAIN_ONLY]
    command = [*program, "--output", str(tmp_path), "--batch", "4"]
    run_local_ranks([*command, "--steps", "10"], 2, on_gpu=backend != "gloo", timeout=120)
    first = losses()
    printed = output_of(*command, "--steps", "20", "--float8", **variables_for(backend))
    assert "resumed at step 10" in printed
    assert losses()[:10] == first and len(losses()) == 20 and losses()[-1] < first[0] - 1
    require_cpu_predictor()
    assert "which writes" in printed
    assert (tmp_path / "training.png").exists() == bool(importlib.util.find_spec("matplotlib"))


@needs_fleet
def test_it_goes_from_one_layout_to_the_next(tmp_path):
    def run(folder, num_ranks, steps, *flags):
        command = ["-c", TRAIN_ONLY, "--output", str(tmp_path / folder), "--batch", "8", *flags]
        run_local_ranks([*command, "--steps", str(steps)], num_ranks, on_gpu=False, timeout=120)
        manifest = json.loads((tmp_path / folder / "checkpoint/checkpoint.json").read_text())
        return manifest["extra"]["losses"]

    if paddle.__version__.startswith("2."):
        pytest.skip("Paddle 2 runs no pipeline on the CPU")
    run(
        "split",
        4,
        2,
        "--pipeline",
        "2",
        "--tensor",
        "2",
        "--sequence-parallel",
        "--accumulate",
        "2",
    )
    run("whole", 1, 2)
    found, expected = run("split", 2, 4, "--sharding", "2"), run("whole", 1, 4)
    # The balancing loss sees only a rank's own tokens.
    assert found == pytest.approx(expected, abs=1e-3) and found[3] < found[0] - 0.03


@needs_fleet
@each_backend
def test_the_manuals_recipe_runs(backend, tmp_path, monkeypatch):
    manual = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    recipe = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    run_local_ranks(["-c", recipe], 2, on_gpu=backend != "gloo", timeout=120)
    manifest = json.loads((tmp_path / "checkpoint/checkpoint.json").read_text())
    assert manifest["extra"] == {"step": 10} and len(manifest["files"]) == 4


def test_a_short_text_is_named(tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    command = [sys.executable, SCRIPT, "--text", tmp_path / "short.txt"]
    done = subprocess.run(
        command, env=os.environ | CPU_ONLY, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 2 and "short.txt has 9 bytes" in done.stderr
