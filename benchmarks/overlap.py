"""Traces a training step of `FusedMoE` on two GPU ranks, and shows how much of the experts' time
has a transfer running beside it. The trace is from PyTorch's profiler, which sees every kernel."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

import numpy as np
import timing
import torch

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import paddle
from paddle_moe_dispatch.comm.groups import dist
from paddle_moe_dispatch.testing.local_ranks import run_local_ranks


def overlapped_us(work: Callable[[], object]) -> tuple[float, float]:
    """The time of the experts' products, and the part of it during which NCCL ran too."""
    timing.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        work()
        timing.synchronize()

    def spans(*names: str) -> list[tuple[float, float]]:
        events = (one for one in trace.events() if any(name in one.name for name in names))
        return [(one.time_range.start, one.time_range.end) for one in events]

    products, transfers = spans("HopperJob", "ampere::Kernel"), spans("ncclDevKernel_SendRecv")
    both = (max(min(b, d) - max(a, c), 0) for a, b in products for c, d in transfers)
    return sum(end - start for start, end in products), sum(both)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=5, default=[4096, 1024, 2048, 8, 4], metavar=tuple("THIEK")
    )
    tokens, hidden, *sizes = parser.parse_args().shape
    if not timing.on_gpu():
        parser.error("this benchmark needs a GPU")
    if dist.get_world_size() == 1:
        return run_local_ranks(sys.argv, 2, on_gpu=True, timeout=300)
    dist.init_parallel_env()
    values = np.random.default_rng(dist.get_rank()).normal(size=(tokens, hidden))
    x = paddle.to_tensor(values, "float32").astype("bfloat16")
    x.stop_gradient = False
    for chunks in (1, 4):
        trace_step(pmd.FusedMoE(hidden, *sizes, overlap_chunks=chunks), x)


def trace_step(layer: pmd.FusedMoE, x: paddle.Tensor) -> None:
    layer.to(dtype="bfloat16")
    for _ in range(8):  # a Dispatcher's first calls are checked, which makes the host wait
        layer(x).backward(x.detach())
    outs = []
    passes = {
        "forward": overlapped_us(lambda: outs.append(layer(x))),
        "backward": overlapped_us(lambda: outs[0].backward(x.detach())),
    }
    for name, (products, both) in passes.items() if dist.get_rank() == 0 else []:
        print(
            f"overlap_chunks={layer.overlap_chunks}, {name}: the products take {products:.0f} us,"
            f" {both / products:.0%} of it beside a transfer"
        )


if __name__ == "__main__":
    main()
