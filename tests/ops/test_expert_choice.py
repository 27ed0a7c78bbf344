import numpy as np
import pytest
from support import reference as ref
from support.arrays import array, assert_bits, tensor
from support.op_checks import check_choice, well_separated_logits

import paddle_moe_dispatch as pmd


@pytest.mark.parametrize("dtype", ref.FLOATS)
@pytest.mark.parametrize("capacity", [0, 1, 17, 500])
def test_ragged_sequences(place, rng, dtype, capacity):
    logits = well_separated_logits(rng, (4, 75, 9), dtype)
    check_choice(rng, logits, dtype, capacity, np.array([75, 0, 16, 40], np.int32))
    check_choice(rng, logits, dtype, capacity)


@pytest.mark.parametrize(
    "shape",
    [
        (0, 5, 2),
        (2, 0, 2),
        (3, 1, 1),
        (2, 2048, 33),
        (1, 2049, 385),
        (1, 40, 4096),
        (2, 131_073, 8),
    ],
)
def test_shapes(place, rng, shape):
    check_choice(rng, well_separated_logits(rng, shape, "float32"), "float32", shape[1] // 3 + 1)


def test_distinct_scores_in_float64(place, rng):
    seq_lens = np.array([5000, 4321])
    check_choice(rng, rng.standard_normal((2, 5000, 6)), "float64", 777, seq_lens)


def test_scores_are_ranked_before_they_are_rounded(place):
    logits = ref.narrow([[[0.0, 0.0], [2.0**-9, 0.0]]], "bfloat16")
    ids, weights = pmd.expert_choice_route(tensor(logits), 1)
    assert_bits(ids, np.array([[-1, 1], [0, -1]], np.int32))
    assert_bits(weights, ref.narrow([[0, 0.5], [0.5, 0]], "bfloat16"))


def test_the_same_logits_in_another_order_tie(place, rng):
    others = rng.standard_normal(100)
    logits = np.array([[[1.0, *rng.permutation(others)] for _ in range(200)]], np.float32)
    ids, _ = pmd.expert_choice_route(tensor(logits), 20, [200])
    assert np.flatnonzero(array(ids)[:, 0] == 0).tolist() == list(range(20))


def test_nan_is_chosen_last(place):
    logits = np.array([[[np.nan, 0.0], [-50.0, 0.0], [0.0, 1.0]]], np.float32)
    assert_bits(pmd.expert_choice_route(tensor(logits), 2)[0][:1], np.full((1, 2), -1, np.int32))
