"""Programs for test_peer_processes.py that need processes of their own."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import array, assert_bits, tensor
from support.dispatch_case import Case
from support.internals import InProcessGroup, load_cuda_file
from support.streams import capture

import paddle_moe_dispatch as pmd


def on_cpu():
    paddle.distributed.init_parallel_env()
    with pytest.raises(RuntimeError, match=r'not a GPU.*transport="collective"'):
        pmd.Dispatcher(4, transport="peer", max_tokens=8)
    y, _ = pmd.moe_a2a_dispatch(tensor(np.ones((2, 1))), tensor(np.array([0, 2])), 4)
    assert y.shape[0] == 2


def killed():
    """Rank 1 runs as a child, so that its death does not end the launcher."""
    if os.environ["PADDLE_TRAINER_ID"] == "1" and "child" not in sys.argv:
        assert subprocess.run([sys.executable, *sys.argv, "child"]).returncode == -signal.SIGKILL
        return
    paddle.distributed.init_parallel_env()
    rank = paddle.distributed.get_rank()
    options = {"transport": "peer", "max_tokens": 24, "timeout": 4}
    world = SimpleNamespace(
        rank=rank, size=3, rng=np.random.default_rng(0), group=None, options=options
    )
    case = Case(world)
    case.round_trip()
    Case(SimpleNamespace(**{**vars(world), "options": {}})).round_trip()  # all have finished
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(2)
    start, x, ids = time.monotonic(), tensor(case.xs[rank]), tensor(case.ids[rank])
    with pytest.raises(RuntimeError, match="rank 1 did not reach"):
        case.dispatcher.dispatch(x, ids).check()
    assert time.monotonic() - start < 7
    route = ref.digest(case.ids[rank], 9)
    assert_bits(pmd.permute(x, pmd.routemap_digest(ids, 9)), ref.permute(case.xs[rank], route))


def stress(rounds=10_000):
    """Each rank replays a graph on its stream: draw, wait a while, dispatch, check, combine, check.
    The checks are kernels of stress.cu, so that no rank ever waits for the host."""
    ranks, tokens, hidden, top_k, experts = 8, 48, 136, 4, 32
    kernels = load_cuda_file(Path(__file__).with_name("stress.cu"))

    members = []
    for rank, group in enumerate(
        InProcessGroup.create(ranks, max_tokens=tokens, max_token_bytes=1024, timeout=20, num_sms=4)
    ):
        me = SimpleNamespace(stream=paddle.device.Stream(), tally=tensor(np.zeros(3, np.int64)))
        me.x, me.ids = (
            tensor(np.zeros((tokens, hidden), np.float32)),
            tensor(np.zeros((tokens, top_k), np.int32)),
        )
        dispatcher = pmd.Dispatcher(experts, group, transport="peer")

        def body(me=me, rank=rank, dispatcher=dispatcher):
            def launch(name, *tensors):
                pointers = [
                    me.stream.stream_base.cuda_stream,
                    me.tally.data_ptr(),
                    *(one.data_ptr() for one in tensors),
                ]
                assert getattr(kernels, name)(rank, *map(ctypes.c_void_p, pointers)) == 0

            launch("draw", me.x, me.ids)
            sent = dispatcher.dispatch(me.x, me.ids)
            launch("check_rows", sent.tokens, sent.expert_offsets)
            out = dispatcher.combine(sent.tokens, sent.handle)
            launch("check_sums", out)
            return sent, out

        with paddle.device.stream_guard(me.stream), paddle.no_grad():
            me.graph, (me.sent, me.out) = capture(body)
        members.append(me)

    paddle.device.synchronize()  # side streams do not wait for the uploads
    for _ in range(rounds):
        for me in members:
            me.graph.replay()
    paddle.device.synchronize()
    xs, ids = [array(me.x) for me in members], [array(me.ids) for me in members]
    checked = 0
    for rank, me in enumerate(members):
        me.sent.check()
        done, rows, wrong = array(me.tally).tolist()
        assert (done, wrong) == (rounds, 0), f"rank {rank}: {done} rounds, {wrong} wrong values"
        checked += rows
        expected = ref.all_to_all(xs, ids, np.arange(experts) // (experts // ranks), rank)[0]
        assert_bits(array(me.sent.tokens)[: len(expected)], expected)
    assert checked > rounds * ranks * tokens
    print(f"{rounds} rounds, {checked} rows, none wrong")


if __name__ == "__main__":
    {"on_cpu": on_cpu, "killed": killed, "stress": stress}[sys.argv[1]]()
