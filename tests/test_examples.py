import re

import pytest
from support.capabilities import require_cpu_predictor, require_gpu_kernel
from support.processes import BACKENDS, DEVICES, ROOT, output_of, variables_for
from support.published import CASES, assert_same_arrays, stored_in, under

import paddle_moe_dispatch as pmd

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
def test_the_readmes_programs(where):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    programs, outputs = zip(
        *re.findall(r"```python\n(.*?)```\s+```text\n(.*?)```", readme, re.DOTALL)
    )
    assert len(programs) == readme.count("```python")
    assert output_of("-c", "".join(programs), **variables_for(where)) == "".join(outputs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_fine_tuning_a_published_block(backend, tmp_path):
    source, output, block = (
        CASES / "transformers4/qwen3_moe",
        tmp_path / "tuned",
        "model.layers.1.mlp",
    )
    printed = output_of("examples/fine_tune_pretrained.py", output, **variables_for(backend))
    assert "rank 1 holds experts 3 to 5" in printed
    losses = [float(one) for one in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 4
    before, after = stored_in(source), stored_in(output)
    assert before.keys() == after.keys()
    assert {key for key in before if (before[key] != after[key]).any()} == set(under(block, before))
    assert_same_arrays(pmd.FusedMoE.from_pretrained(output, 1).to_pretrained(), under(block, after))
