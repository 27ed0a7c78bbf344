"""Inputs on which users of other libraries report faults, with the results written out.

Other modules cover each kind more widely, and those that need ranks, streams, export or a build.
"""

import numpy as np
import pytest
from support import reference as ref
from support.arrays import assert_bits, backward, poison, tensor
from support.op_checks import check_unpermute, routes

import paddle_moe_dispatch as pmd


def floats(values):
    return np.array(values, np.float32)


def test_an_empty_slot_adds_nothing_and_has_no_gradient(place):
    route = pmd.routemap_digest(tensor(np.array([[0, -1], [1, 0]])), 2)
    x = tensor(floats([[1], [10]]), grad=True)
    weights = tensor(floats([[2, np.nan], [3, 4]]), grad=True)
    out = pmd.unpermute(pmd.permute(x, route), route, weights)
    assert_bits(out, floats([[2], [70]]))
    backward(out, floats([[1], [1]]))
    assert_bits(x.grad, floats([[2], [7]]))
    assert_bits(weights.grad, floats([[1, 0], [10, 10]]))


def test_an_id_equal_to_the_number_of_experts(place):
    with pytest.raises(ValueError, match=r"expert_idx is 256 at token 1, slot 0; .* 0 to 255"):
        pmd.moe_a2a_dispatch(tensor(floats([[1], [2]])), tensor(np.array([255, 256])), 256)


@pytest.mark.parametrize(
    ("num_tokens", "hidden", "top_k", "num_experts"),
    [(65_537, 2, 2, 8), (40, 7, 2, 8), (40, 8, 2, 3), (900, 8, 2, 1025), (40, 8, 22, 64)],
)
def test_unusual_sizes_forward_and_backward(place, rng, num_tokens, hidden, top_k, num_experts):
    ids = ref.random_ids(rng, num_tokens, top_k, num_experts)
    check_unpermute(rng, ids, num_experts, hidden, "bfloat16", {"weights": "float32"})
    x, expected = (
        ref.random_bits(rng, (num_tokens, hidden), "bfloat16"),
        ref.digest(ids, num_experts),
    )
    leaf = tensor(x, grad=True)
    y, _ = pmd.moe_a2a_dispatch(leaf, tensor(ids), num_experts)
    assert_bits(y, ref.permute(x, expected))
    grad = ref.random_values(rng, y.shape, "bfloat16")
    backward(y, grad)
    assert_bits(leaf.grad, ref.sum_rows(grad, expected.row_map, "bfloat16"))


def test_one_token_among_padding_full_of_nan(place):
    route, _ = routes(np.array([[1]]), 2, padding_alignment=16)
    x, weights = tensor(floats([[3, 4]]), grad=True), tensor(floats([[2]]), grad=True)
    poison(16 * 2 * 4)
    y = pmd.permute(x, route)
    assert_bits(y, floats([[3, 4]] + [[0, 0]] * 15))
    spoiled = floats([[5, 6]] + [[np.nan] * 2] * 15)
    backward(y, spoiled)
    assert_bits(x.grad, floats([[5, 6]]))

    rows, bias = tensor(spoiled, grad=True), tensor(floats([[np.nan] * 2, [1, 1]]), grad=True)
    out = pmd.unpermute(rows, route, weights, bias=bias)
    assert_bits(out, floats([[12, 14]]))
    poison(16 * 2 * 4)
    backward(out, floats([[1, 1]]))
    assert_bits(rows.grad, floats([[2, 2]] + [[0, 0]] * 15))
    assert_bits(weights.grad, floats([[13]]))
    assert_bits(bias.grad, floats([[0, 0], [2, 2]]))
