"""A dispatch on two ranks, on GPUs if there are any: what moved, a check, and the speed."""

from __future__ import annotations

import os
import sys
import time
import warnings

import numpy as np
from numpy.typing import NDArray

# Paddle logs and warns as it starts, about things that this demo does not use.
os.environ.setdefault("GLOG_minloglevel", "2")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import paddle_moe_dispatch as pmd
    from paddle_moe_dispatch.testing.local_ranks import num_gpus, run_local_ranks

    import paddle  # isort: skip

RANKS, TOKENS, HIDDEN, TOP_K, EXPERTS = 2, 2048, 1024, 2, 8
REPEATS = 20


def inputs_of(rank: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    rng = np.random.default_rng(rank)
    ids = rng.random((TOKENS, EXPERTS)).argsort(axis=1)[:, :TOP_K]
    return rng.standard_normal((TOKENS, HIDDEN), np.float32), np.ascontiguousarray(ids)


def expected_rows(rank: int) -> NDArray[np.float32]:
    everyone, per_rank = [inputs_of(source) for source in range(RANKS)], EXPERTS // RANKS
    experts = range(rank * per_rank, (rank + 1) * per_rank)
    return np.concatenate([x[np.nonzero(ids == e)[0]] for e in experts for x, ids in everyone])


def run_rank() -> None:
    paddle.distributed.init_parallel_env()
    rank = paddle.distributed.get_rank()
    x, expert_idx = map(paddle.to_tensor, inputs_of(rank))

    y, recv_counts = pmd.moe_a2a_dispatch(x, expert_idx, EXPERTS)

    if y.numpy().tobytes() != expected_rows(rank).tobytes():
        sys.exit(f"rank {rank}: the rows differ from NumPy's")
    start = time.perf_counter()
    for _ in range(REPEATS):
        y, recv_counts = pmd.moe_a2a_dispatch(x, expert_idx, EXPERTS)
    counts = recv_counts.numpy().tolist()  # waits for the device
    seconds = (time.perf_counter() - start) / REPEATS
    speed = y.shape[0] * HIDDEN * 4 / seconds / 1e9
    lines = [
        f"rank {rank} on {paddle.get_device()}: sent {TOKENS} tokens, got {y.shape[0]} rows",
        f"  rows per source rank and local expert: {counts}",
        "  equal to NumPy's, bit for bit",
        f"  {seconds * 1e3:.2f} ms a call, {speed:.2f} GB/s delivered",
    ]
    print("\n".join(lines) + "\n", end="", flush=True)  # one write, so that ranks do not interleave


if __name__ == "__main__":
    if "PADDLE_TRAINER_ID" in os.environ:
        run_rank()
    else:
        if num_gpus() == 1:
            print("The two ranks share one GPU, so their rows cross a loopback socket.", flush=True)
        run_local_ranks([__file__], RANKS, on_gpu=num_gpus() > 0, timeout=600, quiet=True)
