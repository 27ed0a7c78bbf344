"""Every name that the tests take from behind the package's public interface, or Paddle's."""

# ruff: noqa: F401

import contextlib
from unittest import mock

from paddle_moe_dispatch._native.build.toolchain import load_cuda_file
from paddle_moe_dispatch._native.functions import (
    FUNCTIONS,
    force_plain_kernels,
    leave_room_for_transfers,
)
from paddle_moe_dispatch._native.functions import call as call_operator
from paddle_moe_dispatch._native.tensors import empty, read
from paddle_moe_dispatch._paddle import HAS_FLOAT8, dtype_name
from paddle_moe_dispatch._paddle.tracing import without_gradient
from paddle_moe_dispatch.comm import agreement, collectives, streams
from paddle_moe_dispatch.comm.groups import world as default_group
from paddle_moe_dispatch.dispatch.handle import Counts
from paddle_moe_dispatch.dispatch.transports import peer_channel
from paddle_moe_dispatch.dispatch.transports.peer_channel import InProcessGroup
from paddle_moe_dispatch.nn.experts import run_experts
from paddle_moe_dispatch.ops.experts import Float8Operands, expert_rows
from paddle_moe_dispatch.ops.float8_weights import quantize_weights
from paddle_moe_dispatch.ops.router import route_for_layer, router_logits
from paddle_moe_dispatch.testing.local_ranks import (
    is_running,
    leave_in_order,
    num_gpus,
    run_local_ranks,
)
from support import paddle

core = paddle.base.core
framework = paddle.base.framework


@contextlib.contextmanager
def forced_amp(level, dtype):
    """What `auto_cast(use_promote=False)` sets on a GPU. On the CPU it turns itself off."""
    tracer = framework._dygraph_tracer()
    before = tracer._amp_level, tracer._amp_dtype, tracer._use_promote
    tracer._amp_level, tracer._amp_dtype = getattr(core.AmpLevel, level), dtype
    tracer._use_promote = False
    try:
        yield
    finally:
        tracer._amp_level, tracer._amp_dtype, tracer._use_promote = before


@contextlib.contextmanager
def counting_collectives():
    """Note, in order, each all-gather, each read by the host, and each all-to-all's rows."""
    calls = []

    def noting(owner, name, note):
        original = getattr(owner, name)

        def wrapper(*arguments):
            calls.append(note(*arguments))
            return original(*arguments)

        return mock.patch.object(owner, name, wrapper)

    with (
        noting(collectives, "all_gather", lambda *_: "all_gather"),
        noting(collectives, "all_to_all", lambda _, rows, *counts: rows.shape[0]),
        noting(paddle.Tensor, "numpy", lambda *_: "read"),
    ):
        yield calls
