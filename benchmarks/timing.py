"""Clocks, and the copy bandwidth that sets the floor."""

from __future__ import annotations

import ctypes
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from paddle_moe_dispatch._native.build.toolchain import load_cuda_file
from paddle_moe_dispatch._paddle import paddle


def on_gpu() -> bool:
    return bool(paddle.get_device().startswith("gpu"))


def synchronize() -> None:
    if on_gpu():
        _gpu_library().synchronize()


def wall_us(step: Callable[[int], object], repeats: int, calls: int = 1) -> float:
    """The median time of `calls` steps, from Python until the device is idle, per step."""
    times = []
    for repeat in range(-max(2, repeats // 10), repeats):
        synchronize()
        start = time.perf_counter()
        for i in range(calls):
            step(repeat * calls + i)
        synchronize()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times[-repeats:])


def capture(steps: Callable[[], Any]) -> tuple[Any, Any]:
    """A CUDA graph of `steps`, and their result."""
    from paddle.device.cuda.graphs import CUDAGraph

    graph = CUDAGraph()
    graph.capture_begin()
    result = steps()
    graph.capture_end()
    return graph, result


def graph_us(steps: Callable[[], object], count: int) -> float:
    """Capture `steps`, which does `count` of them, and give the median replay's time for one."""
    graph, results = capture(steps)  # kept, so that each step writes memory of its own
    stream = paddle.device.cuda.current_stream().cuda_stream
    library, times = _gpu_library(), []
    for _ in range(15):
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        library.start_clock(ctypes.c_void_p(stream))
        graph.replay()
        times.append(library.stop_clock(ctypes.c_void_p(stream)) * 1e3 / count)
    del results
    graph.reset()
    return float(statistics.median(times))


@functools.cache
def copy_bytes_per_us() -> float:
    """Bytes read plus bytes written: by a 1 GiB copy kernel, or by NumPy on one CPU core."""
    if on_gpu():
        return float(2 * 2**30 / (_gpu_library().copy_gibibyte_ms() * 1e3))
    source = np.ones(1 << 28, np.uint8)
    target = source.copy()
    return 2 * source.nbytes / wall_us(lambda _: np.copyto(target, source), 5)


def device_name() -> str:
    return str(paddle.device.cuda.get_device_name()) if on_gpu() else "the CPU"


@functools.cache
def _gpu_library() -> ctypes.CDLL:
    library = load_cuda_file(Path(__file__).with_name("timing.cu"))
    library.stop_clock.restype = library.copy_gibibyte_ms.restype = ctypes.c_float
    return library
