"""`FusedMoE` adds no read by the host, so a CUDA graph captures its forward and backward passes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import paddle
from support import reference as ref
from support.arrays import array, assert_bits, backward, tensor
from support.dispatch_case import PEER
from support.internals import counting_collectives
from support.ranks import TWO, on_ranks
from support.streams import capture

import paddle_moe_dispatch as pmd

T, H, INNER, E, K = 24, 64, 32, 8, 2
OPTIONS = {
    "plain": {},
    "biases_and_capacity": {"expert_bias": True, "activation": "gelu", "capacity": 5},
    "weights_on_input": {"weights_on_input": True},
    "float8": {"float8_experts": True},
}


def check_replays(rng, dtype, **options):
    """A replay on other tokens gives the bits of an eager step on them."""

    def draw():
        return tensor(ref.narrow(rng.normal(size=(T, H)), dtype))

    paddle.seed(1)
    layer, x, grad = pmd.FusedMoE(H, INNER, E, K, **options), draw(), draw()
    layer.experts.to(dtype=dtype)

    def step():
        leaf = x.detach()
        leaf.stop_gradient = False
        out = layer(leaf)
        paddle.autograd.backward([out], [grad])
        return [out, leaf.grad, *(one.grad for one in layer.parameters())]

    def forget_gradients():
        for parameter in layer.parameters():
            parameter.clear_gradient(False)

    batches, expected = [draw() for _ in range(3)], []
    for batch in batches:
        x.copy_(batch, True)
        expected.append(([array(one) for one in step()], layer.counts.slots))
        forget_gradients()
    assert len({slots.tobytes() for _, slots in expected}) == len(batches)
    paddle.device.synchronize()
    graph, results = capture(step)
    for batch, (arrays, slots) in zip(batches, expected):
        x.copy_(batch, True)
        graph.replay()
        assert_array_equal(layer.counts.slots, slots)
        for found, values in zip(results, arrays):
            assert_bits(found, values)
    graph.reset()
    layer.dispatcher.close()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_graph_replays_a_step(gpu, rng, options, dtype):
    check_replays(rng, dtype, **options)


def test_a_capture_straight_after_a_reset(gpu, rng):
    """The layer's counts and loss are then all that is left of the first graph's memory."""
    layer = pmd.FusedMoE(H, INNER, E, K, aux_loss_weight=0.01)
    x = tensor(rng.normal(size=(T, H)).astype(np.float32))
    with paddle.no_grad():
        expected = array(layer(x))
        held = paddle.device.cuda.memory_allocated()
        for _ in range(3):
            graph, out = capture(lambda: layer(x))
            graph.replay()
            assert_bits(out, expected)
            del out
            graph.reset()
        layer(x)
    assert paddle.device.cuda.memory_allocated() <= held


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_one_rank_reads_the_counts_only_when_asked(device, rng, options):
    layer = pmd.FusedMoE(H, INNER, E, K, **options)
    x = rng.normal(size=(T, H)).astype(np.float32)
    with counting_collectives() as calls:
        backward(layer(tensor(x, grad=True)), x)
        # On the CPU, where a read waits for nothing, this option has the ids checked.
        assert calls == ["read"] * (device == "cpu" and "weights_on_input" in options)
        calls.clear()
        assert layer.counts.slots.sum() + layer.counts.dropped.sum() == T * K and "read" in calls


def scenario_it_adds_nothing_to_a_bare_exchange(world):
    paddle.seed(1)
    layer, dispatcher = pmd.FusedMoE(H, INNER, E, K), pmd.Dispatcher(E)
    x = np.random.default_rng(world.rank).normal(size=(T, H)).astype(np.float32)

    def bare(x):
        sent = dispatcher.dispatch(x, *layer.router(x)[:2])
        return dispatcher.combine(sent.tokens, sent.handle)

    def calls_of(function):
        with paddle.no_grad():
            for _ in range(8):  # a Dispatcher checks its first calls
                function(tensor(x))
        with counting_collectives() as calls:
            backward(function(tensor(x, grad=True)), x)
        return calls

    assert calls_of(layer) == calls_of(bare) != []


def scenario_a_graph_replays_a_step_over_the_peer_transport(world):
    if paddle.get_device() == "cpu":
        pytest.skip("needs a GPU")
    rng = np.random.default_rng(world.rank)
    check_replays(rng, "bfloat16", **PEER)
    check_replays(rng, "bfloat16", **PEER, float8_experts=True)
    check_replays(rng, "float32", **PEER, weights_on_input=True, expert_bias=True, capacity=5)


test_on_ranks = on_ranks(__name__, TWO)
