import gc
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

from support.processes import DEVICES

# Read when Paddle makes its allocator, which would wait 10 s each time that memory runs out.
# In milliseconds; with 0 it makes no allocator for a second stream.
os.environ.setdefault("FLAGS_gpu_allocator_retry_time", "1")
# Tests run side by side, and the idle threads of OpenMP and BLAS spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# For the experts' `Linear` layers, whose float32 operands cuBLAS would round to TF32. The router
# uses no cuBLAS, and tests/nn/test_router.py runs it with TF32 on.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"

import numpy as np
import pytest
from support import paddle
from support.internals import force_plain_kernels, leave_room_for_transfers, num_gpus
from support.processes import ROOT
from support.worlds import World

GPU_PLACES = ["gpu", "gpu_plain"] if num_gpus() else []
# Ranks and examples run in other processes, which must import this checkout and `support` too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
)


@pytest.fixture(autouse=True)
def on_cpu_by_default():
    paddle.set_device("cpu")


def _use(name):
    paddle.set_device("cpu" if name == "cpu" else "gpu:0")
    force_plain_kernels(name == "gpu_plain")
    yield name
    force_plain_kernels(False)
    if name != "cpu" and paddle.device.cuda.memory_reserved() > 2**32:
        paddle.device.cuda.empty_cache()  # for the tests that run beside this process


@pytest.fixture(params=["cpu", *GPU_PLACES])
def place(request, on_cpu_by_default):
    """Each place there is. `gpu_plain` is the GPU without Hopper's instructions."""
    yield from _use(request.param)


@pytest.fixture(params=DEVICES)
def device(request, on_cpu_by_default):
    """Each device there is, for tests of what lies above the kernels."""
    yield from _use(request.param)


@pytest.fixture(params=GPU_PLACES or [pytest.param("gpu", marks=pytest.mark.skip("no GPU"))])
def gpu(request, on_cpu_by_default):
    yield from _use(request.param)


@pytest.fixture(params=[False, True], ids=["all SMs", "beside a transfer"])
def any_sms(request, gpu):
    """Beside a transfer, the blocks of a Hopper product work alone, and not in pairs."""
    leave_room_for_transfers(request.param)
    yield
    leave_room_for_transfers(False)


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


_worlds = {}


def _close_worlds():
    """Every rank must leave with status 0."""
    with ThreadPoolExecutor() as threads:
        list(threads.map(World.close, _worlds.values()))


@pytest.fixture(scope="session")
def world_of():
    """Gives the world that tests of one backend, size and queue share."""

    def find(backend, size, queue=None):
        return _worlds.setdefault((queue, backend, size), World(size, backend != "gloo"))

    yield find
    _close_worlds()


def _queue_of(item):
    return [mark.args for mark in item.iter_markers("xdist_group")]


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Idle ranks hold memory, and gloo's threads poll. A worker never comes back to a queue."""
    if hasattr(item.config, "workerinput") and nextitem and _queue_of(item) != _queue_of(nextitem):
        _close_worlds()


def pytest_collection_finish():
    # Paddle's tracer collects garbage for each frame, and would walk all of Paddle each time.
    gc.freeze()
