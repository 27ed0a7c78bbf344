"""The memory that this process holds."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import timing

from paddle_moe_dispatch._paddle import core, paddle


def tensor_bytes(on_gpu: bool, moment: str = "current") -> int:
    """What Paddle has handed out, at present or at its `"peak"`."""
    if on_gpu:
        device = int(paddle.get_device().partition(":")[2])
        return int(getattr(core, f"device_memory_stat_{moment}_value")("Allocated", device))
    return int(getattr(core, f"host_memory_stat_{moment}_value")("Allocated", 0))


def peak_bytes(work: Callable[[], object]) -> int:
    """Paddle 2.6 cannot reset its peak, so ballast first lifts the present use up to it."""
    on_gpu = timing.on_gpu()
    ballast = paddle.empty([tensor_bytes(on_gpu, "peak") - tensor_bytes(on_gpu) + 1], "uint8")
    before = tensor_bytes(on_gpu)
    work()
    del ballast
    return tensor_bytes(on_gpu, "peak") - before


class _HeapFacts(ctypes.Structure):
    _fields_ = [
        ("unused", ctypes.c_int * 4),
        ("mapped", ctypes.c_uint),
        ("also_unused", ctypes.c_int * 2),
        ("in_heap", ctypes.c_uint),
        ("rest", ctypes.c_int * 2),
    ]


_mallinfo = ctypes.CDLL(None).mallinfo
_mallinfo.restype = _HeapFacts


def heap_bytes() -> int:
    """What `malloc` has handed out and not got back. Each of its two parts wraps at 4 GiB."""
    heap = _mallinfo()
    return int(heap.mapped + heap.in_heap)
