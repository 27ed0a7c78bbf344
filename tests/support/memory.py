"""Measures the memory that this process holds."""

import ctypes

from support import paddle


class _HeapFacts(ctypes.Structure):
    _fields_ = [
        ("unused", ctypes.c_int * 4),
        ("mapped", ctypes.c_uint),
        ("also_unused", ctypes.c_int * 2),
        ("in_heap", ctypes.c_uint),
        ("rest", ctypes.c_int * 2),
    ]


def memory_in_use():
    """Bytes that are allocated and not freed, on the host and the GPU."""
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = _HeapFacts
    heap = mallinfo()
    on_gpu = paddle.device.cuda.memory_allocated() if paddle.get_device() != "cpu" else 0
    return heap.mapped + heap.in_heap + on_gpu


def available_memory():
    with open("/proc/meminfo") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if "MemAvailable" in line)
