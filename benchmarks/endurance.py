"""Trains a `FusedMoE` model on real ranks for long, and exits with 1 if what a rank holds grows.

Each round moves and copies experts, saves and loads a checkpoint, and moves them back.
Each step has its own T. A round ends in the state in which it began, so what is held must not rise.
"""

from __future__ import annotations

import argparse
import gc
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timing
from memory import heap_bytes, tensor_bytes
from numpy.typing import NDArray

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._native.tensors import upload
from paddle_moe_dispatch._paddle import current_place, paddle
from paddle_moe_dispatch.comm.agreement import on_every_rank
from paddle_moe_dispatch.comm.groups import world
from paddle_moe_dispatch.testing.local_ranks import num_gpus, run_local_ranks

dist = paddle.distributed
HIDDEN, INNER, EXPERTS, TOP_K = 64, 32, 16, 2
SEQUENCES, LONGEST = 2, 1024


class Measure(NamedTuple):
    name: str
    read: Callable[[], int]
    allowance: int  # what it may rise by, since caches fill and allocators round


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def empty_lists() -> int:
    """Paddle 3.3 loses one, of 56 bytes, for each piece of a tensor that is saved or moved."""
    return sum(type(one) is list and not one for one in gc.get_objects())


MEASURES = [
    Measure("resident KiB", lambda: resident_bytes() >> 10, 32 << 10),
    Measure("heap KiB", lambda: heap_bytes() >> 10, 64),
    Measure("host tensors B", lambda: tensor_bytes(on_gpu=False), 0),
    Measure("GPU tensors B", lambda: tensor_bytes(on_gpu=True) if timing.on_gpu() else 0, 0),
    Measure("objects", lambda: len(gc.get_objects()) - empty_lists(), 5),
    # Also of strings, numbers and arrays.
    Measure("Python blocks", lambda: sys.getallocatedblocks() - empty_lists(), 300),
    Measure("files", lambda: len(os.listdir("/proc/self/fd")), 0),
]


class Model(paddle.nn.Layer):
    """One plain layer, and one with the options that keep state or use a second stream."""

    def __init__(self, **transport: Any) -> None:
        super().__init__()
        sizes = HIDDEN, INNER, EXPERTS, TOP_K
        self.plain = pmd.FusedMoE(*sizes, aux_loss_weight=0.01, **transport)
        self.elaborate = pmd.FusedMoE(
            *sizes,
            score="sigmoid",
            selection_bias=True,
            aux_loss_weight=0.01,
            z_loss_weight=0.001,
            capacity_factor=1.25,
            shared_intermediate_size=INNER,
            expert_bias=True,
            overlap_chunks=2,
            **transport,
        )

    def forward(self, x: paddle.Tensor, seq_lens: list[int]) -> paddle.Tensor:
        x = x + self.plain(x)
        return x + self.elaborate(x, seq_lens)


class Training:
    def __init__(self, transport: str, folder: Path) -> None:
        paddle.seed(0)
        peer = {"max_tokens": SEQUENCES * LONGEST} if transport == "peer" else {}
        self.bare = Model(transport=transport, **peer)
        clip = paddle.nn.ClipGradByGlobalNorm(1.0)
        optimizer = paddle.optimizer.AdamW(parameters=self.bare.parameters(), grad_clip=clip)
        self.model = paddle.DataParallel(self.bare) if dist.get_world_size() > 1 else self.bare
        self.optimizer = pmd.distributed_optimizer(optimizer, self.model)
        self.layers, self.folder = pmd.moe_layers(self.model), folder
        self.rng = np.random.default_rng(dist.get_rank())

    def step(self, length: int) -> float:
        tokens = self.rng.standard_normal((SEQUENCES, length, HIDDEN), np.float32)
        # Not by `paddle.to_tensor`, which leaks.
        x, target = (upload(one, current_place()) for one in (tokens, tokens + np.tanh(tokens) / 2))
        seq_lens = [length, *self.rng.integers(0, length + 1, SEQUENCES - 1).tolist()]
        with paddle.amp.auto_cast(timing.on_gpu(), dtype="bfloat16"):
            error = self.model(x, seq_lens) - target
        loss = (error * error).mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        self.bare.elaborate.update_selection_bias()
        return float(loss)

    def steps(self, count: int) -> dict[str, pmd.ExpertLoad]:
        loads = {path: pmd.ExpertLoad() for path in self.layers}
        for _ in range(count):
            self.step(int(self.rng.integers(1, LONGEST + 1)))
            for path, layer in self.layers.items():
                loads[path].record(layer.counts)
        return loads

    def round(self, count: int) -> float:
        """`count` steps. The last has the same T in each round, and gives the loss."""
        loads, spare = self.steps(count // 2), min(dist.get_world_size() - 1, 1) * 2
        moved = {path: pmd.balanced_placement(load, spare=spare) for path, load in loads.items()}
        pmd.rebalance(self.model, self.optimizer, moved)
        self.steps(count - count // 2 - 1)
        pmd.save_checkpoint(self.folder, self.model, self.optimizer)
        pmd.rebalance(self.model, self.optimizer, dict.fromkeys(moved))
        pmd.load_checkpoint(self.folder, self.model, self.optimizer)
        return self.step(LONGEST)


def rises(samples: NDArray[np.int64]) -> NDArray[np.int64]:
    """From the least of the second quarter of `[rounds, measures]` to the least of the last. The
    first quarter warms up, and the least leaves out what is held only for a time."""
    quarter = len(samples) // 4
    risen: NDArray[np.int64] = samples[-quarter:].min(0) - samples[quarter : 2 * quarter].min(0)
    return risen


def show(label: object, cells: Any, end: str = "") -> None:
    if dist.get_rank() == 0:
        print(f"{label:<14}" + "".join(f"{cell:>16}" for cell in cells), end, flush=True)


def run(options: argparse.Namespace) -> list[str]:
    """Every rank's leaks."""
    training, count = Training(options.transport, options.folder), options.steps // options.rounds
    for power in range(LONGEST.bit_length()):  # a GPU loads a kernel when a size first needs it
        training.step(2**power)
    samples = np.zeros((options.rounds, len(MEASURES)), np.int64)
    show(f"{timing.device_name()}, {dist.get_world_size()} rank(s); what rank 0 holds", [])
    show("step", [one.name for one in MEASURES], "  loss")
    for number, sample in enumerate(samples, 1):
        loss = training.round(count)
        sys._clear_type_cache()  # it keeps up to 4,096 names of attributes
        gc.collect()
        sample[:] = [one.read() for one in MEASURES]
        show(number * count, sample, f"{loss:6.3f}")
    leaks = []
    for rank, risen in enumerate(on_every_rank(world(), "endurance", rises(samples).tolist)):
        show(f"rank {rank} rose by", risen)
        leaks += [
            f"rank {rank} leaks: {one.name} rose by {rise}; expected at most {one.allowance}"
            for one, rise in zip(MEASURES, risen)
            if rise > one.allowance
        ]
    return leaks


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=2, help="start this many ranks here")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--transport", choices=["collective", "peer"], default="collective")
    parser.add_argument("--folder", type=Path, help="for the checkpoint; all ranks must share it")
    options = parser.parse_args()
    if options.rounds < 4 or options.steps < 2 * options.rounds:
        parser.error("expected at least 4 rounds, and 2 steps for each")
    if options.ranks < 1 or EXPERTS % options.ranks:
        parser.error(f"--ranks must divide the {EXPERTS} experts")
    if dist.get_world_size() > 1 and not options.folder:
        parser.error("ranks that a launcher has started need a --folder")
    # On some processors MKL keeps 4 MiB from the first product of a certain size, whenever that is.
    os.environ["MKL_DISABLE_FAST_MM"] = "1"
    # cuBLAS would remember its choice of kernel for each T that the shared expert meets.
    os.environ["CUBLASLT_HEURISTICS_CACHE_CAPACITY"] = "0"
    with tempfile.TemporaryDirectory() as temporary:
        options.folder = options.folder or Path(temporary)
        if dist.get_world_size() > 1:
            dist.init_parallel_env()
        elif options.ranks > 1:
            arguments = [*sys.argv, "--folder", str(options.folder)]
            try:
                return run_local_ranks(arguments, options.ranks, on_gpu=num_gpus() > 0, timeout=1e5)
            except RuntimeError as error:
                sys.exit(str(error))
        leaks = run(options)
    show("\n".join(leaks) or "no leak", [])
    sys.exit(bool(leaks) and dist.get_rank() == 0)  # any other would end rank 0 before it prints


if __name__ == "__main__":
    main()
