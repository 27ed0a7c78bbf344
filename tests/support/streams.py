"""CUDA graphs, and streams that lag behind the host."""

import numpy as np

import paddle_moe_dispatch as pmd
from support import paddle
from support.arrays import tensor

# The `xdist_group` of tests that fill much of a GPU's memory or time it. They run one at a time.
GPU_QUEUE = "one_at_a_time"


def capture(body):
    from paddle.device.cuda.graphs import CUDAGraph

    graph = CUDAGraph()
    graph.capture_begin()
    try:
        results = body()
    finally:
        graph.capture_end()
    return graph, results


def slow_work(rounds=20):
    """A function that keeps the current stream busy, long after it returns."""
    ids, priority = (tensor(np.zeros(2**22, dtype)) for dtype in (np.int32, np.float32))
    paddle.device.synchronize()  # side streams do not wait for the uploads

    def delay():
        for _ in range(rounds):  # one block selects among millions of slots
            pmd.routemap_digest(ids, 1, capacity=5, priority=priority, max_rows=5)

    return delay
