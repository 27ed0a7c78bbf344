"""Runs saved models as users do, on the current device.

`python -m support.saved_models FOLDER RUNNER...` runs the inputs in each `MODEL-T.npz` of the
folder through the saved MODEL, and stores each result beside them as `MODEL-T.RUNNER.npy`.
"""

import itertools
import sys
from pathlib import Path

import numpy as np

import paddle_moe_dispatch  # noqa: F401
from support import paddle
from support.capabilities import cpu_predictor_runs, has_gpu_kernel, require_cpu_predictor
from support.processes import output_of, variables_for


def by_jit(prefix, inputs):
    return paddle.jit.load(prefix)(*map(paddle.to_tensor, inputs)).numpy()


def by_inference(prefix, inputs):
    suffix = ".json" if Path(prefix + ".json").exists() else ".pdmodel"
    has_weights = Path(prefix + ".pdiparams").exists()
    config = paddle.inference.Config(prefix + suffix, prefix + ".pdiparams" if has_weights else "")
    config.disable_glog_info()
    if paddle.get_device() != "cpu":
        config.enable_use_gpu(64, 0)
        config.switch_ir_optim(has_gpu_kernel("fc"))  # its passes fuse products into this
    predictor = paddle.inference.create_predictor(config)
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(inputs[int(name.rpartition("_")[2])])
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


RUNNERS = [by_jit, by_inference]


def require_runner(runner):
    if runner is by_inference and paddle.get_device() == "cpu":
        require_cpu_predictor()


def assert_in_a_fresh_process(folder, expected, compare):
    """`expected` maps each case's name to its result. Each runner that can run here must agree."""
    device = paddle.get_device()
    runners = RUNNERS if device != "cpu" or cpu_predictor_runs() else [by_jit]
    names = [runner.__name__ for runner in runners]
    output_of("-m", __name__, folder, *names, **variables_for(device))
    assert expected
    for (case, values), name in itertools.product(expected.items(), names):
        compare(np.load(folder / f"{case}.{name}.npy"), values, err_msg=f"{case}, {name}")
    require_runner(by_inference)  # report what was left out


def _main(folder, *names):
    for case, name in itertools.product(Path(folder).glob("*.npz"), names):
        prefix, inputs = str(case).rpartition("-")[0], list(np.load(case).values())
        np.save(case.with_suffix(f".{name}.npy"), globals()[name](prefix, inputs))


if __name__ == "__main__":
    _main(*sys.argv[1:])
