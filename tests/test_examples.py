import re

import pytest
from support.capabilities import require_cpu_predictor, require_gpu_kernel
from support.processes import BACKENDS, DEVICES, ROOT, output_of, variables_for

each_device = pytest.mark.parametrize("where", DEVICES)


@pytest.mark.parametrize("backend", BACKENDS)
def test_demo(backend):
    printed = output_of("examples/demo.py", **variables_for(backend))
    where = "cpu" if backend == "gloo" else "gpu"
    assert printed.count("bit for bit") == printed.count(f" on {where}") == 2
    assert sum(map(int, re.findall(r"got (\d+) rows", printed))) == 2 * 2048 * 2


@each_device
def test_expert_choice(where):
    losses = re.findall(
        r"loss ([\d.]+)", output_of("examples/expert_choice.py", **variables_for(where))
    )
    assert float(losses[-1]) < float(losses[0]) / 2


@each_device
def test_export(where, tmp_path):
    require_gpu_kernel("top_k_v2", where)
    require_cpu_predictor()
    assert output_of("examples/export.py", tmp_path, **variables_for(where)).count("agree") == 3


@each_device
def test_the_readmes_first_program(where):
    program, expected = re.search(
        r"```python\n(.*?)```\s+```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
    ).groups()
    assert output_of("-c", program, **variables_for(where)) == expected
