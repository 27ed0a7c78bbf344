"""Under `paddle.distributed.launch`, a killed rank ends the job with an error."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import paddle
from support.arrays import backward, tensor
from support.internals import collectives, is_running, num_gpus

import paddle_moe_dispatch as pmd


@pytest.mark.skipif(num_gpus() == 1, reason="launch would give each rank a GPU")
@pytest.mark.parametrize(("victim", "step"), [(1, "all_to_all"), (0, "all_gather")])
def test_the_job_ends_and_no_rank_is_left(tmp_path, victim, step):
    devices = ["--gpus", "0,1"] if num_gpus() else ["--nproc_per_node", "2"]
    launch = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", *devices]
    variables = {
        "PADDLE_DISTRI_BACKEND": "nccl" if num_gpus() else "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, *launch, __file__, str(victim), step]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | variables, capture_output=True, timeout=120
    )
    assert (tmp_path / "killed").exists(), (done.stdout + done.stderr)[-3000:]
    assert done.returncode != 0
    pids, deadline = [int(one.stem) for one in tmp_path.glob("*.pid")], time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert list(map(is_running, pids)) == [False, False]


def train_until_killed(victim, step):
    """The victim dies in its third round, just as the other rank waits for it in `step`."""

    def die(*_):
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    paddle.distributed.init_parallel_env()
    Path(f"{os.getpid()}.pid").touch()
    dispatcher, ones = pmd.Dispatcher(2), np.ones((8, 4), np.float32)
    for number in range(3):
        if number == 2 and dispatcher.rank == int(victim):
            setattr(collectives, step, die)
        sent = dispatcher.dispatch(tensor(ones, grad=True), tensor(np.arange(8) % 2))
        backward(dispatcher.combine(sent.tokens, sent.handle), ones)
    time.sleep(600)  # if this rank noticed nothing, the launcher must end it


if __name__ == "__main__":
    train_until_killed(*sys.argv[1:])
