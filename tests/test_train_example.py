import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from support.internals import run_local_ranks
from support.training_case import needs_fleet

SCRIPT = str(Path(__file__).parents[1] / "examples" / "train_moe_lm.py")


def run(*arguments):
    return subprocess.run(
        [sys.executable, SCRIPT, *arguments],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )


@needs_fleet
def test_it_trains_on_two_ranks_and_resumes_on_one(tmp_path):
    def losses():
        return json.loads((tmp_path / "checkpoint/checkpoint.json").read_text())["extra"]["losses"]

    options = ["--output", str(tmp_path), "--batch", "4"]
    run_local_ranks([SCRIPT, *options, "--steps", "10"], 2, on_gpu=False, timeout=120)
    first = losses()
    done = run(*options, "--steps", "20")
    assert done.returncode == 0, done.stderr[-3000:]
    assert "resumed at step 10" in done.stdout and "which writes" in done.stdout
    assert losses()[:10] == first and len(losses()) == 20 and losses()[-1] < first[0] - 1
    assert (tmp_path / "training.png").exists() == bool(importlib.util.find_spec("matplotlib"))


@needs_fleet
def test_the_manuals_recipe_runs(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs/training.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    recipe = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    run_local_ranks(["-c", recipe], 2, on_gpu=False, timeout=120)
    manifest = json.loads((tmp_path / "checkpoint/checkpoint.json").read_text())
    assert manifest["extra"] == {"step": 10} and len(manifest["files"]) == 4


def test_a_short_text_is_named(tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    done = run("--text", str(tmp_path / "short.txt"))
    assert done.returncode == 2 and "short.txt has 9 bytes" in done.stderr
