"""Runs a program as several ranks on this machine, for demos and tests."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from .._paddle import paddle
from ..comm.agreement import on_every_rank
from ..comm.groups import world
from ..dispatch.transports.peer_channel import close_all


def num_gpus() -> int:
    return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0


def run_local_ranks(
    arguments: Sequence[str], num_ranks: int, *, on_gpu: bool, timeout: float, quiet: bool = False
) -> None:
    """Run `python *arguments` once per rank, over loopback. The first failure ends them all.

    Unlike `paddle.distributed.launch`, this lets ranks share a GPU when there are too few. With
    `quiet`, what the ranks write to stderr, such as Paddle's log, is shown only if one fails.
    """
    if not quiet:
        return _run(arguments, num_ranks, on_gpu, timeout, None)
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        try:
            _run(arguments, num_ranks, on_gpu, timeout, log)
        except (RuntimeError, TimeoutError):
            log.seek(0)
            sys.stderr.write(log.read())
            raise


def _run(
    arguments: Sequence[str], num_ranks: int, on_gpu: bool, timeout: float, log: IO[str] | None
) -> None:
    ranks: list[subprocess.Popen[bytes]] = []
    try:
        for environment in _environments(num_ranks, on_gpu):
            ranks.append(
                subprocess.Popen([sys.executable, *arguments], env=environment, stderr=log)
            )
        deadline = time.monotonic() + timeout
        while True:
            codes = [rank.poll() for rank in ranks]
            if any(codes):
                raise RuntimeError(f"a rank failed; the exit codes by rank are {codes}")
            if None not in codes:
                return
            if time.monotonic() > deadline:
                raise TimeoutError(f"after {timeout} s, the exit codes by rank are {codes}")
            time.sleep(0.05)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def leave_in_order() -> None:
    """Close every peer transport, and wait for the other ranks. Every rank may call this last."""
    close_all()
    on_every_rank(world(), "leave_in_order", lambda: None)


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def _environments(num_ranks: int, on_gpu: bool) -> list[dict[str, str]]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(num_ranks + 1)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        master, *endpoints = (f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes)
    inherited = {k: v for k, v in os.environ.items() if k not in {"MASTER_ADDR", "MASTER_PORT"}}
    environments = []
    for rank in range(num_ranks):
        own = {
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_TRAINERS_NUM": str(num_ranks),
            "PADDLE_MASTER": master,
            "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            "PADDLE_DISTRI_BACKEND": "nccl" if on_gpu else "gloo",
        }
        if on_gpu:
            own["FLAGS_selected_gpus"] = str(rank % num_gpus())
        else:
            own |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        if on_gpu and num_gpus() < num_ranks:
            # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
            own |= {
                "NCCL_HOSTID": f"rank{rank}",
                "NCCL_SOCKET_IFNAME": "lo",
                "NCCL_IB_DISABLE": "1",
            }
        environments.append({"GLOG_minloglevel": "2", **inherited, **own})
    return environments
