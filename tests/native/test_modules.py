"""A saved model that needs a module runs wherever the package is merely imported, and from C++.

The released model holds `pmd_expert_choice`, whose kernels are a module.
"""

import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import paddle, release
from support.builds import cache_with_objects_only, modules_in
from support.capabilities import require_cpu_predictor
from support.processes import output_of
from support.saved_models import by_jit

from paddle_moe_dispatch._native.build.toolchain import find_cxx, run

MODEL = release.RELEASES / "0.1.0" / f"paddle{paddle.__version__[0]}" / "model"
PROLOGUE = """
import os, pathlib, paddle_moe_dispatch as pmd, paddle
paddle.set_device("cpu")
def is_built():
    return any(pathlib.Path(os.environ["PADDLE_MOE_DISPATCH_CACHE"]).glob("expert_choice-*"))
def choose(logits):
    return pmd.expert_choice_route(logits, 1)[0]
logits, chosen = paddle.to_tensor([[[1.0, 0.0], [0.0, 1.0]]]), [[0, -1], [-1, 1]]
assert not is_built()
"""
FIRST_USES = {
    **{
        runner: f"""
from support.capabilities import require_cpu_predictor
from support import release, saved_models
result = saved_models.{runner}({str(MODEL)!r}, release.model_inputs())
assert result.tolist() == saved_models.by_jit({str(MODEL)!r}, release.model_inputs()).tolist()
"""
        for runner in ("by_jit", "by_inference")
    },
    "from_four_threads": """
from concurrent.futures import ThreadPoolExecutor
results = ThreadPoolExecutor(4).map(choose, [logits] * 4)
assert [result.tolist() for result in results] == [chosen] * 4
""",
    "after_a_failed_build": """
compiler, os.environ["CXX"] = os.environ.get("CXX", ""), "no-such-compiler"
try:
    choose(logits)
except RuntimeError as error:
    assert "expert_choice kernels" in str(error) and "Install g++" in str(error), error
assert not is_built()
os.environ["CXX"] = compiler
assert choose(logits).tolist() == chosen
""",
}


@pytest.mark.parametrize("use", FIRST_USES)
def test_a_module_is_built_on_first_use(use, tmp_path):
    if use == "by_inference":
        require_cpu_predictor()
    cache = cache_with_objects_only(tmp_path)
    output_of("-c", PROLOGUE + FIRST_USES[use], **cache)
    assert modules_in(tmp_path) == ["core", "expert_choice"]


def test_a_cpp_program_runs_a_saved_model(tmp_path):
    """The wheel's libpaddle.so stands in for Paddle Inference's library, which is not on PyPI. It
    refers to Python's symbols, so libpython is linked, but no interpreter is ever started."""
    require_cpu_predictor()
    python = Path(*map(sysconfig.get_config_var, ["LIBDIR", "INSTSONAME"]))
    if ".so" not in python.suffixes or not python.exists():
        pytest.skip("this Python has no shared library")
    output_of("setup_ops.py", "server", tmp_path)
    ours, wheel = tmp_path / "libpaddle_moe_dispatch.so", Path(paddle.__file__).parent
    needs = run(["readelf", "--wide", "--dynamic", "--dyn-syms", str(ours)])
    assert "libpaddle.so" not in needs and "UND Py" not in needs

    source, server = Path(__file__).with_name("server.cc"), tmp_path / "server"
    libraries = [ours, wheel / "base/libpaddle.so", python]
    flags = ["-Wl,--no-as-needed", "-Wl,--allow-shlib-undefined", *map(str, libraries)]
    flags += [f"-Wl,-rpath,{library.parent}" for library in libraries]
    flags.append(f"-DPADDLE_MAJOR={paddle.__version__[0]}")
    run([*find_cxx(), "-std=c++17", str(source), "-o", str(server), *flags])

    inputs = release.model_inputs()
    program = MODEL.with_suffix(".pdmodel" if paddle.__version__[0] == "2" else ".json")
    done = subprocess.run(
        [server, program, MODEL.with_suffix(".pdiparams"), tmp_path / "result"],
        input=" ".join(str(number) for one in inputs for number in (*one.shape, *one.ravel())),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert_array_equal(np.fromfile(tmp_path / "result", np.float32), by_jit(str(MODEL), inputs))
