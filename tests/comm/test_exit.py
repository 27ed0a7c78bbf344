"""A script that just ends leaves with status 0 on every rank."""

import pytest
from support.internals import num_gpus, run_local_ranks

# Rank 0 is held up after Paddle's static objects are gone, and rank 1 leaves during that time. A
# store that NCCL groups use is never freed; the extra reference does the same for gloo's.
PROGRAM = """
import ctypes, os, sys, time
libc, is_first = ctypes.CDLL(None), os.environ["PADDLE_TRAINER_ID"] == "0"
flag = sys.argv[1].encode()
if is_first:
    libc.strdup.restype = ctypes.c_void_p
    libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(2_500_000), None)
    libc.__cxa_atexit(libc.unlink, ctypes.c_void_p(libc.strdup(flag)), None)
    open(flag, "w").close()

import paddle_moe_dispatch as pmd, paddle
paddle.distributed.init_parallel_env()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(paddle.base.core.create_or_get_global_tcp_store()))
options = {"transport": "peer", "max_tokens": 4} if sys.argv[2] == "peer" else {}
dispatcher = pmd.Dispatcher(2, **options)
sent = dispatcher.dispatch(paddle.ones([2, 3]), paddle.to_tensor([0, 1]))
assert dispatcher.combine(sent.tokens, sent.handle).tolist() == [[1] * 3] * 2
dispatcher.combine_async(sent.tokens, sent.handle).wait()
pending = dispatcher.combine_async(sent.tokens, sent.handle)  # and never waited for
deadline = time.monotonic() + 20
while not (is_first or options) and os.path.exists(flag) and time.monotonic() < deadline:
    time.sleep(0.01)
"""
CASES = [("gloo", "collective")]
CASES += [("gpu_nccl", "collective"), ("gpu_nccl", "peer")] if num_gpus() else []


@pytest.mark.parametrize(("backend", "transport"), CASES)
def test_a_rank_leaves_while_the_first_is_exiting(tmp_path, backend, transport):
    flag = tmp_path / "first_rank_runs"
    run_local_ranks(["-c", PROGRAM, str(flag), transport], 2, on_gpu=backend != "gloo", timeout=120)
    assert not flag.exists()
