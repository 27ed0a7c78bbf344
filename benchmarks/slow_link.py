"""Times a training step of `FusedMoE` on two made-up nodes with a slow link between them.

The ranks run here, in a network namespace of their own, where `tc` limits the rate at which each
node sends to the other. It needs `unshare`, `ip` and `tc`, and the right to use them. Gloo's
transfers block the host, so only NCCL can gain from overlap.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import timing

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import paddle
from paddle_moe_dispatch.comm.agreement import on_every_rank
from paddle_moe_dispatch.comm.groups import dist, world
from paddle_moe_dispatch.testing.local_ranks import num_gpus, run_local_ranks

FIRST_CLASS = 0x10001  # tc's 1:1. As a socket's priority, it puts the socket in that class.


def start_ranks(num_ranks: int, megabits: int) -> None:
    commands = ["ip link set lo up", "tc qdisc add dev lo root handle 1: htb"]
    for node in (1, 2):
        commands.append(
            f"tc class add dev lo parent 1: classid 1:{node} htb rate {megabits}mbit quantum 65536"
        )
    for command in commands:
        subprocess.run(command.split(), check=True)
    run_local_ranks(sys.argv, num_ranks, on_gpu=num_gpus() > 0, timeout=900)


def slow_down_connections(ranks_per_node: int) -> None:
    """Put this rank's connections to the other node into its own node's class."""
    with contextlib.ExitStack() as stack:
        ends = {}
        for descriptor in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):  # most are no connected sockets
                end = stack.enter_context(
                    socket.fromfd(int(descriptor.name), socket.AF_INET, socket.SOCK_STREAM)
                )
                if end.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP:
                    ends[end.getsockname()[1], end.getpeername()[1]] = end
        node = dist.get_rank() // ranks_per_node
        for rank, theirs in enumerate(on_every_rank(world(), "ports", lambda: list(ends))):
            for there, here in theirs if rank // ranks_per_node != node else []:
                if (here, there) in ends:
                    ends[here, there].setsockopt(
                        socket.SOL_SOCKET, socket.SO_PRIORITY, FIRST_CLASS + node
                    )


def step_ms(shape: list[int], ranks_per_node: int, options: dict[str, Any]) -> float:
    tokens, hidden, *sizes = shape
    paddle.seed(0)
    layer = pmd.FusedMoE(hidden, *sizes, **options)
    layer.to(dtype="bfloat16")
    values = np.random.default_rng(dist.get_rank()).normal(size=(tokens, hidden))
    x = paddle.to_tensor(values, "float32").astype("bfloat16")
    x.stop_gradient = False

    def step(_: int) -> None:
        paddle.grad([layer(x)], [x, *layer.parameters()], [x.detach()])

    step(0)  # NCCL connects on first use
    slow_down_connections(ranks_per_node)
    return timing.wall_us(step, 3) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ranks-per-node", type=int, default=2)
    parser.add_argument("--megabits", type=int, default=100, help="a second, in each direction")
    parser.add_argument(
        "--shape", type=int, nargs=5, default=[512, 1024, 64, 32, 8], metavar=tuple("THIEK")
    )
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    size = options.ranks_per_node
    if not options.in_namespace:
        os.execvp("unshare", ["unshare", "--net", sys.executable, *sys.argv, "--in-namespace"])
    if dist.get_world_size() == 1:
        return start_ranks(2 * size, options.megabits)
    dist.init_parallel_env()
    features: dict[str, dict[str, Any]] = {
        "plain": {},
        "two levels": {"ranks_per_node": size},
        "float8": {"float8_dispatch": True},
        "overlap": {"overlap_chunks": 4},
    }
    features["all three"] = {key: one for some in features.values() for key, one in some.items()}
    times = {}
    for name, some in features.items():
        time = times[name] = step_ms(options.shape, size, some)
        if dist.get_rank() == 0:
            print(f"{name:<12}{time:8.0f} ms{times['plain'] / time:6.2f} x", flush=True)


if __name__ == "__main__":
    main()
