"""A second backward pass, and a second derivative, are right or raise."""

import contextlib
import sys

import numpy as np
import pytest
from support import paddle
from support.arrays import assert_bits, backward, tensor
from support.ranks import NCCL, TWO, on_one_rank, on_ranks

import paddle_moe_dispatch as pmd

# With leading axes, Paddle's reshape comes first, and raises in its own words.
FREED = "an earlier backward pass freed this graph|TensorWrappers of ReshapeGradNode do not exist"


def round_trip(world, shape, experts=lambda rows: rows):
    """Each token has one slot, of weight 3."""
    options = {"transport": "peer", "max_tokens": 8} if world.peer else {}
    dispatcher = pmd.Dispatcher(world.size, **options)
    x = tensor(np.ones(shape, np.float32), grad=True)
    weights = tensor(np.full(shape[:-1], 3, np.float32), grad=True)
    ids = tensor(np.full(shape[:-1], (world.rank + 1) % world.size))
    sent = dispatcher.dispatch(x, ids, weights)
    return x, weights, sent, dispatcher.combine(experts(sent.tokens), sent.handle), dispatcher


@contextlib.contextmanager
def keeping_frames():
    """As some profilers and debuggers do. Their locals then live on too."""
    kept = []
    sys.setprofile(lambda frame, *_: kept.append((frame, dict(frame.f_locals))))
    try:
        yield
    finally:
        sys.setprofile(None)


def scenario_retain_graph(world):
    for shape in [(2, 3), (2, 2, 3), (2, 0, 3), (0, 3)]:
        for tool in (contextlib.nullcontext, keeping_frames):
            with tool():
                x, weights, _, out, _ = round_trip(world, shape)
                grad = np.ones(shape, np.float32)
                paddle.autograd.backward([out], [tensor(grad)], retain_graph=True)
                backward(out, grad)
                with pytest.raises((ValueError, SystemError), match=FREED):
                    backward(out, grad)
            if x.size:
                assert_bits(x.grad, 6 * grad)
                assert_bits(weights.grad, np.full(shape[:-1], 6, np.float32))


def scenario_a_used_handle_under_a_tool_that_keeps_frames(world):
    with keeping_frames():
        x, _, sent, out, dispatcher = round_trip(world, (2, 3))
        backward(out, np.ones((2, 3), np.float32))
        y = sent.tokens.detach()
        y.stop_gradient = False
        backward(dispatcher.combine(y, sent.handle), np.ones((2, 3), np.float32))
    assert_bits(y.grad.numpy()[:2], np.full((2, 3), 3, np.float32))
    assert_bits(x.grad, np.full((2, 3), 3, np.float32))


def scenario_a_second_derivative_raises(world):
    x, _, _, out, _ = round_trip(world, (1, 1), lambda rows: rows * rows * rows)
    (first,) = paddle.grad(out + x * x * x, x, create_graph=True)
    assert first.item() == 12
    with pytest.raises(RuntimeError, match="no second derivative"):
        paddle.grad(first, x)


test_one_rank = on_one_rank(__name__, peer=False)
test_on_ranks = on_ranks(__name__, TWO, peer=False)
test_on_ranks_with_the_peer_transport = on_ranks(__name__, NCCL[:1], peer=True)
