"""A `GradScaler` that works on any place."""

import contextlib
from unittest import mock

from support import paddle


def grad_scaler():
    """On the CPU it would turn itself off, though its kernels run there in float32."""
    on_a_gpu = mock.patch("paddle.amp.grad_scaler._dygraph_tracer")
    with on_a_gpu if paddle.get_device() == "cpu" else contextlib.nullcontext():
        return paddle.amp.GradScaler(init_loss_scaling=256.0, decr_every_n_nan_or_inf=1)


@contextlib.contextmanager
def scalers_stay_on():
    with (
        # A scaler also turns itself off unless the latest `auto_cast` was to float16.
        mock.patch(
            "paddle.amp.grad_scaler.amp_global_state", lambda: mock.Mock(amp_dtype="float16")
        ),
        # Paddle 2.6 prints `float(scale)`, which a recent NumPy refuses for a shape of [1].
        mock.patch.object(paddle.Tensor, "__float__", lambda one: float(one.item())),
    ):
        yield
