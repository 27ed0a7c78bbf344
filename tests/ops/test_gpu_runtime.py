"""Streams, CUDA graphs and memory."""

import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import array, assert_bits, assert_rounded, backward, tensor
from support.internals import empty, num_gpus, read
from support.memory import available_memory
from support.op_checks import assert_route
from support.streams import GPU_QUEUE, capture, slow_work

import paddle_moe_dispatch as pmd

pytestmark = pytest.mark.xdist_group(GPU_QUEUE)


@pytest.fixture(autouse=True)
def return_memory_to_the_gpu():
    yield
    if num_gpus():
        paddle.device.cuda.empty_cache()


@pytest.mark.parametrize("num_tokens", [64, 3000])
@pytest.mark.parametrize(
    "options",
    [{"max_rows": 13_000, "padding_alignment": 16}, {"capacity": 20, "pad_to_capacity": True}],
)
def test_a_graph_replays_on_new_ids(gpu, rng, num_tokens, options):
    x, weights = rng.random((num_tokens, 64), np.float32), rng.random((num_tokens, 4), np.float32)
    ids_tensor, x_tensor, weights_tensor = (
        tensor(np.zeros((num_tokens, 4), np.int32)),
        tensor(x),
        tensor(weights),
    )
    ranked = "capacity" in options

    def body():
        route = pmd.routemap_digest(
            ids_tensor, 16, priority=weights_tensor if ranked else None, **options
        )
        y = pmd.permute(x_tensor, route)
        return route, y, pmd.unpermute(y, route, weights_tensor)

    body()
    graph, (route, y, out) = capture(body)
    for routing in ref.ROUTINGS:
        ids = ref.random_ids(rng, num_tokens, 4, 16, routing).astype(np.int32)
        ids_tensor.copy_(tensor(ids), True)
        graph.replay()
        expected = ref.digest(ids, 16, priority=weights if ranked else None, **options)
        assert_route(route, expected)
        assert_bits(y, ref.permute(x, expected))
        exact = ref.unpermute(ref.permute(x, expected).astype(np.float64), expected, weights)
        assert_rounded(out, exact, "float32", exact, 4)
        route.check()
    ids_tensor.copy_(tensor(np.full_like(ids, 16)), True)
    graph.replay()
    with pytest.raises(ValueError, match=r"expert_idx is 16 at token 0, slot 0"):
        route.check()
    graph.reset()


def test_a_call_that_reads_refuses_capture(gpu):
    ids = tensor(np.array([0, 1]))

    def body():
        with pytest.raises(RuntimeError, match="max_rows or pad_to_capacity"):
            pmd.routemap_digest(ids, 2)
        return pmd.routemap_digest(ids, 2, max_rows=2)

    capture(body)[0].reset()
    assert_bits(pmd.routemap_digest(ids, 2).row_map, np.array([[0], [1]], np.int32))


def test_a_side_stream_does_not_wait_for_the_default_one(gpu, rng):
    x, ids = rng.random((500, 64), np.float32), ref.random_ids(rng, 500, 4, 16)
    x_tensor, ids_tensor = tensor(x), tensor(ids)
    delay = slow_work()
    default, side = paddle.device.current_stream(), paddle.device.Stream()
    for _ in range(2):  # the first round fills the allocator, which may wait for the device
        paddle.device.synchronize()
        delay()
        with paddle.device.stream_guard(side):
            y, _ = pmd.moe_a2a_dispatch(x_tensor, ids_tensor, 16)
        side.synchronize()
        default_was_busy = not default.query()
    assert default_was_busy
    assert_bits(y, ref.permute(x, ref.digest(ids, 16)))


def test_a_side_stream_takes_no_memory_that_the_default_one_has_freed(gpu):
    """Work that is still queued there may use it."""
    x, route = tensor(np.ones((64, 64), np.float32)), pmd.routemap_digest(tensor(np.arange(64)), 64)

    def addresses():
        held = [pmd.permute(x, route) for _ in range(8)]
        held += [empty([64, 64], x.dtype, x.place) for _ in range(8)]
        paddle.device.synchronize()
        return {one.data_ptr() for one in held}

    freed = addresses()
    assert freed & addresses()
    side = paddle.device.Stream()
    with paddle.device.stream_guard(side):
        assert not freed & addresses()


def test_check_waits_for_a_side_stream(gpu):
    good, bad, delay = tensor(np.array([0, 1])), tensor(np.array([0, 2])), slow_work()
    with paddle.device.stream_guard(paddle.device.Stream()):
        pmd.routemap_digest(good, 2, max_rows=2).check()  # its memory is the next route's
        delay()
        with pytest.raises(ValueError, match="expert_idx is 2 at token 1"):
            pmd.routemap_digest(bad, 2, max_rows=2).check()


@pytest.mark.skipif(num_gpus() < 2, reason="needs two GPUs")
def test_results_lie_on_the_inputs_gpu_and_not_the_current_one(gpu, rng):
    x, ids = rng.random((50, 64), np.float32), ref.random_ids(rng, 50, 4, 16)
    inputs = [paddle.to_tensor(one, place=paddle.CUDAPlace(1)) for one in (x, ids)]
    tensor(x).clone()  # makes GPU 0 current again
    y, counts = pmd.moe_a2a_dispatch(*inputs, 16)
    assert y.place.gpu_device_id() == counts.place.gpu_device_id() == 1
    assert_bits(read(y), ref.permute(x, ref.digest(ids, 16)))


@pytest.mark.parametrize("top_k", [1, 8])
def test_memory_beyond_the_result_is_a_few_integers_per_slot(gpu, rng, top_k):
    cuda = paddle.device.cuda
    ids = ref.random_ids(rng, 8192, top_k, 256, "uniform" if top_k == 1 else "empty_slots")
    x, ids_tensor = paddle.empty([8192, 2048], "float32"), tensor(ids)
    # Paddle 2.6 cannot reset its peak, so ballast lifts the present use above it.
    ballast = paddle.empty([cuda.max_memory_allocated() - cuda.memory_allocated() + 1], "uint8")
    before = cuda.memory_allocated()
    y, _ = pmd.moe_a2a_dispatch(x, ids_tensor, 256)
    extra = cuda.max_memory_allocated() - before - y.shape[0] * 2048 * 4
    assert 0 <= extra <= 4 * (3 * ids.size + 4 * 256) + 4096
    del ballast


def test_a_chain_of_overlapping_launches(gpu, rng):
    """Each kernel reads what the one before wrote, in memory that was just freed."""
    ids = ref.random_ids(rng, 6000, 1, 64, "uniform").astype(np.int32)
    start = tensor(ids)

    def body():
        current = first
        for _ in range(50):
            current = pmd.permute(start, pmd.routemap_digest(current, 64, max_rows=6000))
        return current

    expected = np.roll(ids, 1)
    first = tensor(expected)
    for _ in range(50):
        expected = ref.permute(ids, ref.digest(expected, 64))
    graph, result = capture(body)
    graph.replay()
    assert_bits(result, expected)
    assert_bits(body(), expected)
    graph.reset()


def test_more_than_two_billion_elements(place, rng):
    num_tokens, top_k, hidden = 37_450, 8, 7168
    if place == "cpu" and available_memory() < 12 << 30:
        pytest.skip("needs 12 GiB")
    ids = ref.random_ids(rng, num_tokens, top_k, 256, "uniform")
    pattern = ref.narrow(rng.integers(-8, 8, (61, hidden)), "bfloat16")
    x = pattern[np.arange(num_tokens) % 61]
    route = pmd.routemap_digest(tensor(ids), 256)
    leaf, weights = tensor(x, grad=True), tensor(np.full(ids.shape, 0.125, np.float32), grad=True)
    y = pmd.permute(leaf, route)
    assert y.shape[0] * hidden > 2**31
    last_tokens = np.argsort(ids.ravel(), kind="stable")[-9:] // top_k
    assert_bits(y.detach()[-9:].clone(), x[last_tokens])  # reading a view copies its base
    out = pmd.unpermute(y, route, weights)
    assert_bits(out, x)
    backward(out, x)
    assert_bits(leaf.grad, x)
    norms = (ref.widen(pattern, "bfloat16") ** 2).sum(axis=1)[np.arange(num_tokens) % 61]
    assert (array(weights.grad) == norms[:, None]).all()
