"""Paddle itself, and what differs between its versions.

This package is the only user of Paddle's private names, and holds every patch to Paddle.
"""

from __future__ import annotations

import zlib  # noqa: F401 (loaded after Paddle 2.6, which exports its own, it crashes on first use)
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

try:
    import paddle
except ModuleNotFoundError as error:
    if error.name != "paddle":
        raise
    raise ModuleNotFoundError(
        "paddle_moe_dispatch needs PaddlePaddle 2.6 or later. Install `paddlepaddle` for the CPU or"
        " `paddlepaddle-gpu` for NVIDIA GPUs; this package's extras [cpu] and [gpu] do that.",
        name="paddle",
    ) from None

from paddle import Tensor as Tensor
from paddle.base import core, framework
from paddle.distributed.communication.group import Group as Group
from paddle.utils.cpp_extension import extension_utils

IS_PADDLE_2 = paddle.__version__.startswith("2.")
# Paddle 2 allocates from the default stream's pool even under `stream_guard`.
STREAMS_SHARE_A_POOL = IS_PADDLE_2
HAS_FLOAT8 = hasattr(paddle, "float8_e4m3fn")
TENSOR_TYPES: tuple[type, ...] = (
    core.eager.Tensor,
    framework.Variable,
    *(getattr(paddle.pir, name) for name in ("Value", "OpResult") if hasattr(paddle.pir, name)),
)

# Keyed by class and hash, since comparing two of Paddle's dtypes takes a microsecond.
_DTYPE_NAMES = {
    (type(getattr(paddle, name)), hash(getattr(paddle, name))): name
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
        *("complex64", "complex128"),
    )
    if hasattr(paddle, name)
}


def dtype_name(dtype: Any) -> str:
    """The name that Paddle's own functions accept for `dtype`."""
    return _DTYPE_NAMES.get((type(dtype), hash(dtype))) or str(dtype).rpartition(".")[2].lower()


def load_operators(library: str) -> None:
    extension_utils.load_op_meta_info_and_register_op(library)


_amp_state = getattr(core, "_get_amp_attrs", framework._dygraph_tracer)


def amp_dtype() -> str | None:
    """The dtype in which `auto_cast` has matrix products run, or None if it is off."""
    state = _amp_state()
    return None if state is None or state._amp_level == core.AmpLevel.O0 else str(state._amp_dtype)


@contextmanager
def without_amp() -> Iterator[None]:
    """`auto_cast(enable=False)` without its setting up of lists, and in 2.6's static mode too."""
    state = _amp_state()
    if state is None:
        yield
        return
    level, state._amp_level = state._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        state._amp_level = level


def current_place() -> Any:
    return framework._current_expected_place()


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured."""
    return bool(core.is_cuda_graph_capturing())


def allocator_knows_streams() -> bool:
    """Whether it keeps a pool of GPU memory for each stream, as it does by default."""
    flags = core.globals()
    is_growing = flags["FLAGS_allocator_strategy"] == "auto_growth"
    return bool(is_growing and flags["FLAGS_use_stream_safe_cuda_allocator"])


def keep_random_state() -> Callable[[], None]:
    """A function that puts the CPU's and the current device's generators back as they are now."""
    on_cpu, on_device = core.default_cpu_generator().get_state(), paddle.get_rng_state()

    def restore() -> None:
        paddle.set_rng_state(on_device)
        core.default_cpu_generator().set_state(on_cpu)

    return restore
