"""Inputs in pinned host memory, as `DataLoader` gives them, act as they do on the GPU."""

import itertools

import numpy as np
from support import paddle
from support import reference as ref
from support.arrays import array, assert_bits, backward, tensor
from support.ranks import NCCL, on_one_rank, on_ranks

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.compat import moe_permute


def assert_same_when_pinned(call, *arrays):
    """With each input pinned in turn, and then with all."""
    expected = [array(one) for one in call(*map(tensor, arrays))]
    for pinned in [*({i} for i in range(len(arrays))), range(len(arrays))]:
        inputs = [
            paddle.to_tensor(one, place=paddle.CUDAPinnedPlace()) if i in pinned else tensor(one)
            for i, one in enumerate(arrays)
        ]
        for found, values in zip(call(*inputs), expected):
            assert found.place.is_gpu_place()
            assert_bits(found, values)


def draw(world, *leading):
    rng = np.random.default_rng(world.rank)
    ids = ref.random_ids(rng, int(np.prod(leading)), 2, 4).reshape(*leading, 2)
    return rng.random((*leading, 8), np.float32), ids, rng.random((*leading, 2), np.float32)


def scenario_the_calls_on_one_device(world):
    def permuting(x, ids, weights):
        route = pmd.routemap_digest(ids, 4, capacity=2, priority=weights)
        y = pmd.permute(x, route)
        out = pmd.unpermute(y, route, weights, residual=x)
        return y, out, pmd.permute_weights(weights, route), *pmd.dispatch_layout(ids, 4, 2)

    assert_same_when_pinned(permuting, *draw(world, 6))
    assert_same_when_pinned(
        lambda x, ids, weights: moe_permute(x, None, ids, weights, 4, [6] * 4, 2)[:3],
        *draw(world, 6),
    )
    logits = draw(world, 2, 5)[0]
    assert_same_when_pinned(lambda a, b: pmd.expert_choice_route(a, 2, b), logits, np.array([5, 3]))
    assert_same_when_pinned(lambda a: pmd.expert_choice_route(a, 2, [5, 3]), logits)


def scenario_dispatching(world):
    assert_same_when_pinned(lambda x, ids: pmd.moe_a2a_dispatch(x, ids, 4), *draw(world, 6)[:2])
    peer = {"transport": "peer", "max_tokens": 6}
    for options, leading in itertools.product([{}, peer], [(6,), (2, 3)]):
        dispatcher = pmd.Dispatcher(4, **options)

        def round_trip(x, ids, weights, dispatcher=dispatcher):
            sent = dispatcher.dispatch(x, ids, weights, capacity=2, priority=weights)
            again = dispatcher.dispatch(x, handle=sent.handle)
            return [dispatcher.combine(one.tokens, one.handle) for one in (sent, again)]

        assert_same_when_pinned(round_trip, *draw(world, *leading))


def scenario_gradients_and_strides(world):
    x, ids, _ = draw(world, 6)
    wide = paddle.to_tensor(np.repeat(ids, 2, axis=1), place=paddle.CUDAPinnedPlace())
    leaf, dispatcher = tensor(x, grad=True), pmd.Dispatcher(4)
    sent = dispatcher.dispatch(leaf, wide[:, ::2])
    backward(dispatcher.combine(sent.tokens, sent.handle), np.ones_like(x))
    assert_bits(leaf.grad, np.ones_like(x) * (ids >= 0).sum(axis=1, keepdims=True, dtype="float32"))


def scenario_a_layer(world):
    paddle.seed(1)
    layer = pmd.MoELayer(8, 8, 4, 2, expert_choice=True)
    assert_same_when_pinned(
        lambda *inputs: [layer(*inputs)], draw(world, 2, 5)[0], np.array([5, 3])
    )


test_one_rank = on_one_rank(__name__, gpu_only=True)
test_on_ranks = on_ranks(__name__, NCCL[:1])
