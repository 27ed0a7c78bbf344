"""What `to_static` does by default on Paddle 3's GPU builds, as far as a CPU build can do it."""

import contextlib
import importlib
from unittest import mock

from support import paddle
from support.internals import framework


@contextlib.contextmanager
def cinn_backend():
    """Decomposition, recomputation and symbolic shapes run. Only CINN's own kernels are missing."""
    utils = importlib.import_module("paddle.jit.dy2static.utils")
    if utils.cinn_is_available():
        yield
        return
    pir, flag_guard = paddle.base.libpaddle.pir, framework.flag_guard

    def infer_shapes(program):
        passes = pir.PassManager()
        pir.infer_symbolic_shape_pass(passes, program)
        passes.run(program)

    def guard(name, value):
        if name == "FLAGS_use_cinn":
            return mock.patch.object(framework, "in_cinn_mode", lambda: value)
        return flag_guard(name, value)

    with (
        mock.patch.object(utils, "cinn_is_available", lambda: True),
        mock.patch.object(framework, "flag_guard", guard),
        mock.patch.object(pir, "apply_cinn_pass", side_effect=infer_shapes) as applied,
        mock.patch.object(pir, "reduce_as_sum_pass"),
        mock.patch.object(pir, "bind_symbolic_constraints", create=True),
    ):
        yield
    assert applied.called
