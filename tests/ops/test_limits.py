"""Input past a limit, and running out of memory."""

import contextlib
import os
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import assert_bits, backward, tensor
from support.internals import InProcessGroup

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.compat import fused_ec_moe, moe_permute

MIB = 2**20


@contextlib.contextmanager
def room_for(size):
    """Any larger allocation by this process fails, even one whose pages are never touched."""
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def ids(*shape):
    """Never written or read, so its size costs nothing."""
    return paddle.empty(shape, "int32")


def rows(count):
    return paddle.empty([count, 1024], "float32")


def few():
    return tensor(np.arange(4))


def digest(expert_idx, num_experts=4, **options):
    return lambda: pmd.routemap_digest(expert_idx, num_experts, **options)


def call(function, *arguments, **options):
    return lambda: function(*arguments, **options)


def floats(*shape):
    return paddle.empty(shape, "float32")


def mlp(expert_idx, num_experts=4):
    x, weights = rows(expert_idx.shape[0]), floats(*expert_idx.shape)
    matrices = floats(num_experts, 1024, 32), floats(num_experts, 16, 1024)
    return call(pmd.expert_mlp, x, expert_idx, weights, *matrices)


def grouped(num_rows, *matrices):
    offsets = ids(matrices[0] + 1)
    return call(pmd.grouped_matmul, floats(num_rows, matrices[1]), floats(*matrices), offsets)


def on_2_25_tokens(layer, **options):
    return call(layer, floats(2**6, 2**19, 4), **options)


TOO_MANY_SLOTS, TOO_MANY_ROWS = r"524288 x 4096 slots; .* 2\^31", r"2\^31 rows"
TOO_MANY_TOKENS = r"33554432 x 64 slots; .* 2\^31"
TOO_LARGE = r"fewer than 2\^31 elements"
# Each makes the inputs, and returns the call that is refused.
PAST_A_LIMIT = [
    ("num_experts is 4097", lambda: digest(ids(2**26, 4), 4097)),
    ("num_experts is 10000000000", lambda: call(pmd.Dispatcher, 10**10)),
    ("num_experts is 10000000000", lambda: call(pmd.MoELayer, 1024, 1024, 10**10, 2)),
    ("num_ranks is 4097", lambda: call(pmd.dispatch_layout, ids(2**26, 1), 4096, 4097)),
    (
        "experts in logits is 4097",
        lambda: call(pmd.expert_choice_route, paddle.empty([8, 2**13, 4097]), 1),
    ),
    (
        TOO_LARGE,
        lambda: call(pmd.expert_choice_route, paddle.empty([2**6, 2**13, 4096], "float16"), 1),
    ),
    ("4097 slots per token", lambda: digest(ids(2**16, 4097))),
    ("4097 slots per token", lambda: call(pmd.moe_a2a_dispatch, rows(2**16), ids(2**16, 4097), 4)),
    (TOO_MANY_SLOTS, lambda: digest(ids(2**19, 4096))),
    (TOO_LARGE, lambda: digest(ids(4096, 2**19).T)),
    (TOO_MANY_SLOTS, lambda: call(pmd.dispatch_layout, ids(2**19, 4096), 4, 2)),
    (TOO_MANY_SLOTS, lambda: call(pmd.moe_a2a_dispatch, rows(2**19), ids(2**19, 4096), 4)),
    (TOO_MANY_SLOTS, lambda: call(pmd.Dispatcher(4).dispatch, rows(2**19), ids(2**19, 4096))),
    (
        TOO_LARGE,
        lambda: call(
            pmd.Dispatcher(4).dispatch, rows(2**19)[None], ids(1, 4096, 2**19).transpose([0, 2, 1])
        ),
    ),
    (
        TOO_MANY_SLOTS,
        lambda: call(moe_permute, rows(2**19), None, ids(2**19, 4096), rows(1), 4, [], 1),
    ),
    ("max_rows is 2147483648", lambda: digest(few(), max_rows=2**31)),
    (TOO_MANY_ROWS, lambda: digest(few(), padding_alignment=2**29)),
    (TOO_MANY_ROWS, lambda: digest(few(), capacity=2**29, pad_to_capacity=True)),
    (
        TOO_MANY_ROWS,
        lambda: call(pmd.Dispatcher(4, padding_alignment=2**29).dispatch, rows(4), few()),
    ),
    (
        "padded sum of tokens_per_expert",
        lambda: call(moe_permute, rows(4), None, few(), rows(1), 4, [2**29] * 4, 1),
    ),
    ("num_experts is 4097; .* 4096", lambda: call(pmd.FusedMoE, 1024, 1024, 4097, 2)),
    ("num_experts is 4097; .* 4096", lambda: call(pmd.TopKRouter, 2**16, 4097, 2)),
    ("num_experts is 4097; .* 4096", lambda: call(pmd.ExpertChoiceRouter, 2**16, 4097, 2)),
    ("top_k is 4097; .* 4096", lambda: call(pmd.FusedMoE, 1024, 1024, 4096, 4097)),
    (
        "overlap_chunks is 65; .* 64",
        lambda: call(pmd.FusedMoE, 1024, 2**14, 64, 2, overlap_chunks=65),
    ),
    ("experts in logits is 4097; .* 4096", lambda: call(pmd.topk_route, floats(2**16, 4097), 2)),
    ("experts in logits is 4097; .* 4096", lambda: call(pmd.topk_route, floats(4097, 2**16).T, 2)),
    ("top_k is 4097; .* 4096", lambda: call(pmd.topk_route, floats(2**16, 4096), 4097)),
    (TOO_MANY_SLOTS, lambda: call(pmd.topk_route, floats(2**19, 4096), 4096)),
    (TOO_MANY_SLOTS, lambda: call(pmd.topk_route, floats(4096, 2**19).T, 4096)),
    (TOO_MANY_TOKENS, lambda: on_2_25_tokens(pmd.TopKRouter(4, 64, 64))),
    (TOO_MANY_TOKENS, lambda: on_2_25_tokens(pmd.ExpertChoiceRouter(4, 64, 1))),
    (TOO_MANY_TOKENS, lambda: on_2_25_tokens(pmd.FusedMoE(4, 1, 64, 64))),
    (TOO_MANY_TOKENS, lambda: on_2_25_tokens(pmd.FusedMoE(4, 1, 64, 64), seq_lens=[1] * 64)),
    ("4097 experts; .* 4096", lambda: mlp(ids(2**16, 2), 4097)),
    ("4097 slots per token; .* 4096", lambda: mlp(ids(2**16, 4097))),
    (TOO_MANY_SLOTS, lambda: mlp(ids(2**19, 4096))),
    (TOO_MANY_SLOTS, lambda: call(pmd.Dispatcher(4).dispatch_async, rows(2**19), ids(2**19, 4096))),
    ("4097 experts; .* 4096", lambda: grouped(2**16, 4097, 16, 1024)),
    ("rows is 2147483648; .* 2147483647", lambda: grouped(2**31, 1, 1, 1)),
    (r"widths from 1 to 2\^30", lambda: grouped(1, 1, 1, 2**30 + 1)),
    ("rows is 2147483648; .* 2147483647", lambda: call(pmd.quantize, floats(2**31, 1))),
    (
        "experts in logits is 4097; .* 4096",
        lambda: call(
            fused_ec_moe,
            *(floats(8, 2**13, 1), floats(8, 2**13, 4097), *[floats(4097, 1, 1)] * 4, "relu"),
        ),
    ),
]


@pytest.mark.parametrize(("message", "prepare"), PAST_A_LIMIT, ids=range(len(PAST_A_LIMIT)))
def test_a_limit_is_refused_at_once_and_with_no_large_allocation(message, prepare):
    refused, started = prepare(), time.thread_time()
    with room_for(64 * MIB), pytest.raises(ValueError, match=message):
        refused()
    assert time.thread_time() - started < 1


def test_the_peer_transport_refuses_more_than_64_ranks(gpu):
    started = time.thread_time()
    with pytest.raises(ValueError, match="number of ranks is 65; expected 1 to 64"):
        InProcessGroup.create(65, max_tokens=1)
    assert time.thread_time() - started < 1


def check_round_trip(rng):
    x, expert_idx = rng.random((50, 8), np.float32), ref.random_ids(rng, 50, 3, 4)
    leaf, expected = tensor(x, grad=True), ref.digest(expert_idx, 4)
    y, _ = pmd.moe_a2a_dispatch(leaf, tensor(expert_idx), 4)
    assert_bits(y, ref.permute(x, expected))
    backward(y, ref.permute(x, expected))
    assert_bits(leaf.grad, ref.sum_rows(ref.permute(x, expected), expected.row_map, "float32"))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("top_k", [1, 4096])
def test_out_of_memory_raises_and_the_next_call_works(place, rng, grad, top_k):
    """Each result is of 4 TiB."""
    x = paddle.empty([256 if top_k > 1 else 1, 2**20], "float32")
    x.stop_gradient = not grad
    expert_idx = tensor(np.zeros((x.shape[0], top_k), np.int32))
    alignment = 2**20
    too_large = [
        lambda: pmd.permute(x, pmd.routemap_digest(expert_idx, 1, padding_alignment=alignment)),
        lambda: pmd.Dispatcher(1, padding_alignment=alignment).dispatch(x, expert_idx),
        *[lambda: pmd.moe_a2a_dispatch(x, expert_idx, 1)] * (top_k > 1),
    ]
    for attempt in too_large:
        with (
            room_for(2**40) if place == "cpu" else contextlib.nullcontext(),
            pytest.raises(MemoryError),
        ):
            attempt()
        check_round_trip(rng)


def test_a_cpu_kernel_works_with_no_memory_for_more_threads():
    """In a new process, which has no stacks of earlier threads to use again."""
    variables = os.environ | {"PADDLE_MOE_DISPATCH_THREADS": "4", "CUDA_VISIBLE_DEVICES": ""}
    command = ["sh", "-c", 'ulimit -s 8192 && exec "$0" "$1"', sys.executable, __file__]
    subprocess.run(command, env=variables, check=True, timeout=120)


def dispatch_without_threads(rng):
    x, expert_idx = rng.random((2048, 256), np.float32), ref.random_ids(rng, 2048, 2, 4)
    inputs, thread = (tensor(x), tensor(expert_idx)), threading.Thread()
    with room_for(7 * MIB):  # less than a thread's stack
        with pytest.raises(RuntimeError, match="start new thread"):
            thread.start()
        y, _ = pmd.moe_a2a_dispatch(*inputs, 4)
    assert_bits(y, ref.permute(x, ref.digest(expert_idx, 4)))


if __name__ == "__main__":
    dispatch_without_threads(np.random.default_rng(0))
