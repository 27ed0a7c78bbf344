"""`moe_a2a_dispatch` with no launcher."""

import os
import signal

import numpy as np
import pytest
from support import reference as ref
from support.arrays import assert_bits, backward, tensor

import paddle_moe_dispatch as pmd


def expected_for(x, ids, num_experts):
    return ref.all_to_all([x], [ids], np.zeros(num_experts), 0)


@pytest.mark.parametrize("dtype", ref.DTYPES)
@pytest.mark.parametrize("top_k", [1, 4])
def test_every_dtype(place, rng, dtype, top_k):
    x, ids = ref.random_bits(rng, (70, 24), dtype), ref.random_ids(rng, 70, top_k, 9)
    for actual, expected in zip(
        pmd.moe_a2a_dispatch(tensor(x, dtype), tensor(ids), 9), expected_for(x, ids, 9)
    ):
        assert_bits(actual, expected)


@pytest.mark.parametrize("dtype", ref.FLOATS)
@pytest.mark.parametrize("routing", ref.ROUTINGS)
@pytest.mark.parametrize("top_k", [1, 2, 8])
def test_forward_and_backward(place, rng, dtype, routing, top_k):
    x, ids = ref.random_values(rng, (700, 40), dtype), ref.random_ids(rng, 700, top_k, 64, routing)
    leaf = tensor(x, grad=True)
    y, counts = pmd.moe_a2a_dispatch(leaf, tensor(ids[:, 0] if top_k == 1 else ids), 64)
    for actual, expected in zip((y, counts), expected_for(x, ids, 64)):
        assert_bits(actual, expected)
    assert counts.stop_gradient and counts.place._equals(leaf.place)
    grad = ref.random_values(rng, y.shape, dtype)
    backward(y, grad)
    assert_bits(leaf.grad, ref.sum_back([grad], [ids], np.zeros(64), 0, dtype))


@pytest.mark.parametrize("top_k", [1, 3])
def test_a_pair_gives_a_pair(place, rng, top_k):
    x, scale = ref.random_bits(rng, (30, 256), "uint8"), ref.random_bits(rng, (30, 2), "float32")
    ids = ref.random_ids(rng, 30, top_k, 4)
    (y, y_scale), _ = pmd.moe_a2a_dispatch(
        (tensor(x, "float8_e5m2"), tensor(scale)), tensor(ids), 4
    )
    assert_bits(y, expected_for(x, ids, 4)[0])
    assert_bits(y_scale, expected_for(scale, ids, 4)[0])


@pytest.mark.parametrize("num_tokens", [0, 5])
@pytest.mark.parametrize("top_k", [1, 2])
def test_no_rows(place, num_tokens, top_k):
    leaf = tensor(np.ones((num_tokens, 8), np.float32), grad=True)
    y, counts = pmd.moe_a2a_dispatch(leaf, tensor(np.full((num_tokens, top_k), -1)), 4)
    assert_bits(y, np.empty((0, 8), np.float32))
    assert_bits(counts, np.zeros((1, 4), np.int32))
    backward(y, np.empty((0, 8), np.float32))
    if num_tokens:
        assert_bits(leaf.grad, np.zeros((num_tokens, 8), np.float32))


def test_a_group_of_one(place):
    x = np.array([[1.0], [2.0]])
    y, _ = pmd.moe_a2a_dispatch(tensor(x), tensor(np.array([1, 0])), 2, pmd.new_group([0]))
    assert_bits(y, x[::-1])


def test_threads_work_after_a_fork(rng, monkeypatch):
    monkeypatch.setenv("PADDLE_MOE_DISPATCH_THREADS", "3")
    x, ids = rng.random((70_000, 16), np.float32), ref.random_ids(rng, 70_000, 4, 16)
    expected = ref.permute(x, ref.digest(ids, 16))
    inputs = tensor(x), tensor(ids), 16
    assert_bits(pmd.moe_a2a_dispatch(*inputs)[0], expected)
    child = os.fork()
    if child == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(int(not np.array_equal(pmd.moe_a2a_dispatch(*inputs)[0].numpy(), expected)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
