import inspect

import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import assert_bits, assert_rounded, backward, tensor

from paddle_moe_dispatch.compat import moe_permute, moe_unpermute


def first_slots(ids):
    repeats = np.triu(ids[:, :, None] == ids[:, None, :], 1).any(axis=1)
    return np.where(repeats, -1, ids)


def dense_map(ids, route, num_experts):
    dense = np.full((len(ids), num_experts), -1, np.int32)
    tokens, slots = np.nonzero(route.row_map >= 0)
    dense[tokens, ids[tokens, slots]] = route.row_map[tokens, slots]
    return dense


@pytest.mark.parametrize("ours", [moe_permute, moe_unpermute])
def test_signatures_are_paddles(ours):
    if not hasattr(paddle.nn.functional, ours.__name__):
        pytest.skip("this Paddle has no such function")

    def outline(function):
        return [
            (p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()
        ]

    assert outline(ours) == outline(getattr(paddle.nn.functional, ours.__name__))


@pytest.mark.parametrize("dtype", ref.FLOATS)
@pytest.mark.parametrize(("num_experts", "top_k", "alignment"), [(4, 8, 128), (500, 20, 3)])
@pytest.mark.parametrize("buffer_size", [-1, 100, 2000])
def test_moe_permute(place, rng, dtype, num_experts, top_k, alignment, buffer_size):
    ids = ref.random_ids(rng, 30, top_k, num_experts).astype(np.int32)
    max_rows = None if buffer_size < 0 else buffer_size
    route = ref.digest(first_slots(ids), num_experts, alignment, max_rows=max_rows)
    x, probs = ref.random_values(rng, (30, 24), dtype), rng.random(ids.shape, np.float32)
    x_leaf, probs_leaf = tensor(x, grad=True), tensor(probs, grad=True)
    counts = route.tokens_per_expert.tolist() if buffer_size < 0 else []
    y, row_map, row_probs, scale, indices = moe_permute(
        *(x_leaf, None, tensor(ids), probs_leaf, num_experts, counts, alignment),
        return_expert_indices=True,
        override_buffer_size=buffer_size,
    )
    assert_bits(y, ref.permute(x, route))
    assert_bits(row_map, dense_map(ids, route, num_experts))
    assert_bits(row_probs, ref.permute_weights(probs, route))
    assert_bits(scale, np.empty(0, np.float32))
    assert_bits(indices, route.expert_indices)

    grad, probs_grad = ref.random_values(rng, y.shape, dtype), rng.random(len(indices), np.float32)
    backward(y, grad)
    backward(row_probs, probs_grad)
    assert_bits(x_leaf.grad, ref.sum_rows(grad, route.row_map, dtype))
    assert_bits(probs_leaf.grad, probs_grad[route.row_map] * (route.row_map >= 0))


@pytest.mark.parametrize("scale_dtype", ["float32", "int32"])
def test_float8_and_do_gather(place, rng, scale_dtype):
    ids = ref.random_ids(rng, 30, 4, 6)
    route = ref.digest(first_slots(ids), 6, 16)
    x, scale = ref.random_bits(rng, (30, 256), "uint8"), ref.random_bits(rng, (30, 2), scale_dtype)
    counts = [paddle.to_tensor(int(count)) for count in route.tokens_per_expert]
    probs = tensor(np.ones(ids.shape, np.float32))
    arguments = (tensor(x, "float8_e4m3fn"), tensor(scale), tensor(ids), probs, 6, counts, 16)
    y, _, _, y_scale = moe_permute(*arguments, using_ue8m0_scale=scale_dtype == "int32")
    assert_bits(y, ref.permute(x, route))
    assert_bits(y_scale, ref.permute(scale, route))

    y, row_map, _, y_scale = moe_permute(*arguments, False, scale_dtype == "int32")
    assert (list(y.shape), list(y_scale.shape)) == ([0, 256], [0])
    assert_bits(row_map, dense_map(ids, route, 6))
    with pytest.raises(ValueError, match="using_ue8m0_scale"):
        moe_permute(*arguments, using_ue8m0_scale=scale_dtype != "int32")


def test_tokens_per_expert_places_the_experts_and_may_not_lose_tokens(place):
    x, probs = tensor(np.array([[1], [2], [3]], np.float32)), tensor(np.ones((3, 1), np.float32))
    ids = tensor(np.array([[0], [1], [0]]))
    y, *_ = moe_permute(x, None, ids, probs, 2, [3, 1], 1)
    assert_bits(y, np.array([[1], [3], [0], [2]], np.float32))
    with pytest.raises(ValueError, match="tokens_per_expert leaves 1 slots without a row"):
        moe_permute(x, None, ids, probs, 2, [1, 2], 1)
    with pytest.raises(ValueError, match="tokens_per_expert has 1 counts; expected 2"):
        moe_permute(x, None, ids, probs, 2, [3], 1)
    with pytest.raises(ValueError, match=r"expert_routemap_topk is 1 at token 1, slot 0"):
        moe_permute(x, None, ids, probs, 1, [3], 1)


@pytest.fixture
def permuted(rng):
    ids = ref.random_ids(rng, 40, 6, 7)
    route = ref.digest(first_slots(ids), 7, 8)
    return ids, route, dense_map(ids, route, 7)


@pytest.mark.parametrize("dtype", ref.FLOATS)
def test_moe_unpermute(place, rng, permuted, dtype):
    ids, route, dense = permuted
    num_rows = len(route.expert_indices)
    y, probs = ref.random_values(rng, (num_rows, 24), dtype), rng.random(num_rows, np.float32)
    y_leaf, probs_leaf = tensor(y, grad=True), tensor(probs[:, None], grad=True)
    tokens, slot_probs = moe_unpermute(y_leaf, tensor(dense), tensor(ids), probs_leaf, 40, 7, False)
    assert_bits(tokens, ref.sum_rows(y, dense, dtype))
    rows = np.take_along_axis(dense, ids, axis=1)
    assert_bits(slot_probs, probs[rows] * (ids >= 0))

    grad, probs_grad = ref.random_values(rng, (40, 24), dtype), rng.integers(1, 9, ids.shape)
    backward(tokens, grad)
    backward(slot_probs, probs_grad.astype(np.float32))
    assert_bits(y_leaf.grad, ref.permute(grad, route))
    summed = np.bincount(rows[ids >= 0], probs_grad[ids >= 0], num_rows)
    assert_bits(probs_leaf.grad, summed.astype(np.float32)[:, None])


def test_weighted_combine_weights_a_lone_row_too(place, rng, permuted):
    ids, route, dense = permuted
    num_rows = len(route.expert_indices)
    y, probs = ref.random_values(rng, (num_rows, 24), "bfloat16"), rng.random(num_rows, np.float32)
    probs_leaf = tensor(probs, grad=True)
    tokens, _ = moe_unpermute(tensor(y), tensor(dense), tensor(ids), probs_leaf, 40, 7, True, True)
    wide, weights = ref.widen(y, "bfloat16"), probs[route.row_map].astype(np.float64)
    exact, size = (ref.unpermute(one, route, weights) for one in (wide, np.abs(wide)))
    assert_rounded(tokens, exact, "bfloat16", size, 6)
    backward(tokens, ref.narrow(np.ones((40, 24)), "bfloat16"))
    used = route.expert_indices >= 0
    assert_rounded(
        probs_leaf.grad, wide.sum(axis=1) * used, "float32", np.abs(wide).sum(axis=1), 24
    )

    lone = [
        np.array([[4.0]], np.float32),
        np.array([[0]], np.int32),
        np.array([[0]]),
        np.array([0.5], np.float32),
    ]
    tokens, _ = moe_unpermute(*map(tensor, lone), 1, 1, using_weighted_combine=True)
    assert_bits(tokens, np.array([[2.0]], np.float32))
