"""Skips what the installed Paddle cannot do, with or without this package."""

import functools
import os
import subprocess
import sys
import tempfile

import pytest

from support import paddle
from support.internals import core
from support.processes import CPU_ONLY

_PREDICT = """
import numpy.random, zlib, paddle
spec = paddle.static.InputSpec([None, 4], "float32", "x")
model = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.Softmax())
paddle.jit.save(model, "model", [spec])
program = "model.pdmodel" if paddle.__version__ < "3" else "model.json"
predictor = paddle.inference.create_predictor(paddle.inference.Config(program, "model.pdiparams"))
predictor.get_input_handle("x").copy_from_cpu(numpy.ones((1, 4), "float32"))
predictor.run()
"""


@functools.cache
def has_gpu_kernel(operator):
    """Without one, Paddle copies the operands to the CPU and runs the operator there."""
    keys = core._get_all_register_op_kernels("phi")[operator]
    return any("Place(gpu" in key and "STRIDED" not in key for key in keys)  # those make views


def require_gpu_kernel(operator, device=None):
    """On the CPU this skips nothing. The device is the current one by default."""
    if (device or paddle.get_device()) != "cpu" and not has_gpu_kernel(operator):
        pytest.skip(f"this Paddle has no GPU kernel for {operator}")


def require_gpu_embedding():
    paddle.set_device("gpu")
    embedding = paddle.nn.Embedding(2, 2)
    embedding(paddle.to_tensor([0])).sum().backward()
    if not embedding.weight.grad.place.is_gpu_place():
        pytest.skip("this Paddle leaves the gradient of a GPU's Embedding on the CPU")


def require_cpu_predictor():
    if not cpu_predictor_runs():
        pytest.skip("this Paddle's CPU predictor cannot run even a Linear layer")


@functools.cache
def cpu_predictor_runs():
    """In a process of its own, since a build that lacks oneDNN aborts."""
    if not paddle.is_compiled_with_cuda():
        return True  # a CPU build has no other predictor
    with tempfile.TemporaryDirectory() as folder:
        command, variables = [sys.executable, "-c", _PREDICT], os.environ | CPU_ONLY
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, timeout=120)
    return done.returncode == 0
