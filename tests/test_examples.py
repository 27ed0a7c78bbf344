import re

import pytest
from support.internals import num_gpus
from support.processes import CPU_ONLY, ROOT, output_of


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
