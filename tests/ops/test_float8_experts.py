"""The experts' float8 operators, against a NumPy model of the same quantising."""

import numpy as np
import pytest
from support import expert_checks, paddle
from support import float8_experts as model
from support import reference as ref
from support.arrays import array, assert_bits, backward, poison, tensor
from support.expert_checks import ACTIVATIONS, draw_mlp
from support.random_cases import draws

from paddle_moe_dispatch.ops.experts import Float8Operands, expert_rows, routed_mlp
from paddle_moe_dispatch.ops.float8_weights import quantize_weights


def operands(leaves):
    return Float8Operands(*(quantize_weights(leaves[name]) for name in ("gate_up", "down")))


def run(stored, ids, grad, activation="swiglu", frozen=()):
    leaves = {name: tensor(one, grad=name not in frozen) for name, one in stored.items()}
    float8 = operands(leaves)
    poison(grad.nbytes, *(one.nbytes for one in stored.values()))
    out, _ = routed_mlp(**leaves, expert_idx=tensor(ids), activation=activation, float8=float8)
    backward(out, grad)
    grads = {name: array(one.grad) for name, one in leaves.items() if name not in frozen}
    return grads | {"out": array(out)}


def draw(rng, ids, sizes, dtype, activation="swiglu", biases=True):
    """Blocks of unlike sizes, so that a wrong scale shows. Coarse values would give sums of
    exactly 0, where the model's rounding decides the side of a kink."""
    values = draw_mlp(rng, ids, *sizes, activation, biases)
    for name in ("x", "gate_up", "down"):
        values[name] = rng.normal(
            0, values[name].std() if values[name].size else 1, values[name].shape
        )
        for axis in (-2, -1):
            steps = np.arange(values[name].shape[axis]) // (1 if (name, axis) == ("x", -2) else 128)
            factors = rng.uniform(0.4, 1.6, (*values[name].shape[:-2], len(steps) + 1))[..., steps]
            values[name] = values[name] * np.expand_dims(factors, -3 - axis)
    stored = {name: ref.narrow(one, dtype) for name, one in values.items()}
    return stored, ref.narrow(rng.standard_normal(values["x"].shape), dtype)


def check(rng, ids, sizes, dtype, activation="swiglu", biases=True, frozen=()):
    stored, grad = draw(rng, ids, sizes, dtype, activation, biases)
    exact = {name: ref.widen(one, dtype) for name, one in stored.items()}
    unsure = model.near_a_kink(exact, ids, activation, dtype)
    assert unsure.mean() < 0.5
    stored["weights"][unsure] = exact["weights"][unsure] = 0
    expected = model.mlp(exact, ids, ref.widen(grad, dtype), activation, dtype)
    found, again = (run(stored, ids, grad, activation, frozen) for _ in "12")
    for name, values in found.items():
        assert_bits(again[name], values)
        distance = model.distance(ref.widen(values, dtype), expected[name])
        assert distance <= model.tolerance(dtype), name
    return found


@pytest.mark.parametrize("dtype", ref.FLOATS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 128, 256), (2, 130, 7), (2, 48, 400)], ids=str)
def test_the_weights_bits(place, rng, dtype, shape):
    values = rng.standard_normal(shape) * 2.0 ** rng.integers(-12, 6, shape[2])
    if shape[2] > 128:
        values[0, 0, 0], values[0, -1, -1], values[1, :, :128] = np.inf, np.nan, -0.0
    stored = ref.narrow(values, dtype)
    expected = model.quantize_blocks(ref.widen(stored, dtype).swapaxes(1, 2))
    for found, bits in zip(quantize_weights(tensor(stored)), expected):
        assert_bits(found, np.ascontiguousarray(bits))


@pytest.mark.parametrize(
    ("dtype", "activation"),
    [*(("bfloat16", one) for one in ACTIVATIONS), *zip(ref.FLOATS, ACTIVATIONS[::-1])],
)
def test_results_and_gradients(place, rng, dtype, activation):
    """Experts of no rows, of few, and of more than one tile's."""
    ids = rng.choice([-1, 0, 2, 3], (110, 2), p=[0.1, 0.7, 0.17, 0.03])
    found = check(rng, ids, (272, 192, 4), dtype, activation)
    assert not any(found[name][1].any() for name in ("gate_up", "down", "down_bias"))


def test_more_tiles_than_a_gpu_has_blocks(place, rng):
    """So that a block's stages and unwritten sums pass from one tile to the next."""
    check(rng, rng.integers(0, 300, (600, 2)), (144, 64, 300), "bfloat16")


@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_the_queue_of_tiles_wraps(any_sms, rng, activation):
    """It has four places, and each product has more than four tiles for each of 132 SMs."""
    check(rng, np.arange(529)[:, None], (144, 64, 529), "bfloat16", activation)


def test_blocks_that_work_in_pairs(gpu, rng):
    """Experts of an odd and an even number of tiles, of part of one, and of none."""
    counts = [1300, 0, 1100, 30, 1024, 129, 2000]
    ids = rng.permutation(np.repeat(np.arange(len(counts)), counts))[:, None]
    check(rng, ids, (512, 256, len(counts)), "bfloat16", biases=False)


def test_the_model_tells_float8_from_its_absence(rng):
    ids = rng.integers(0, 2, (150, 2))
    values, grad = draw(rng, ids, (144, 80, 2), "float64")
    wide, narrow = (
        f(values, ids, grad, "swiglu", "float64") for f in (expert_checks.mlp, model.mlp)
    )
    for name in wide.keys() - {"down_bias"}:
        assert 2 * model.tolerance("bfloat16") < model.distance(narrow[name], wide[name]) < 0.1


def test_random_shapes(place):
    for rng in draws(12):
        dtype = rng.choice(["bfloat16", "float16", "float32"])
        step = rng.choice([1, 16, 64])  # tensor cores take multiples of 16
        hidden, inner = (step * int(n) for n in rng.integers(-(-32 // step), 260 // step + 1, 2))
        experts = int(rng.integers(1, 6))
        ids = rng.integers(-1, experts, (rng.integers(20, 200), rng.integers(1, 3)))
        frozen = [name for name in ("x", "weights", "gate_up") if rng.random() < 0.3]
        activation, biases = rng.choice(ACTIVATIONS), rng.random() < 0.5
        check(rng, ids, (hidden, inner, experts), str(dtype), str(activation), biases, frozen)


@pytest.mark.parametrize("ids", [np.zeros((0, 2), int), np.full((3, 2), -1)], ids=["T=0", "empty"])
def test_no_rows(place, rng, ids):
    stored, grad = draw(rng, ids, (32, 16, 2), "bfloat16")
    found = run(stored, ids, grad, frozen=["x", "weights"] * (not ids.size))
    assert found["out"].shape == grad.shape and not any(one.any() for one in found.values())


def test_a_nan_stays_with_its_token_and_its_expert(place, rng):
    ids = np.repeat([[0], [1]], 20, axis=0)
    stored, grad = draw(rng, ids, (64, 64, 2), "float16")
    clean = run(stored, ids, grad)
    stored["x"][20, 3] = np.nan
    found = run(stored, ids, grad)
    assert np.isnan(found["out"][20]).all() and np.isnan(found["gate_up"][1]).all()
    for name in ("out", "x"):
        assert_bits(np.delete(found[name], 20, 0), np.delete(clean[name], 20, 0))
    for name in ("gate_up", "down"):
        assert_bits(found[name][0], clean[name][0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_grouped_rows_leave_those_of_no_expert_alone(place, rng, dtype):
    offsets = np.array([2, 140, 140, 150], np.int32)
    ids = np.repeat([-1, 0, 2, -1], [2, 138, 10, 5])[:, None]
    stored, grad = draw(rng, ids, (144, 64, 3), dtype)
    exact = {name: ref.widen(one, dtype) for name, one in stored.items()}
    exact["weights"] = np.ones(ids.shape)
    expected = model.mlp(exact, ids, ref.widen(grad, dtype), "swiglu", dtype)
    stored["x"][ids[:, 0] < 0] = grad[ids[:, 0] < 0] = ref.narrow(np.array(np.nan), dtype)
    leaves = {name: tensor(one, grad=True) for name, one in stored.items() if name != "weights"}
    matrices = {name: one for name, one in leaves.items() if name != "x"}
    out = expert_rows(leaves["x"], tensor(offsets), **matrices, float8=operands(leaves))
    backward(out, grad)
    for name, found in {"out": out, **{name: one.grad for name, one in leaves.items()}}.items():
        distance = model.distance(ref.widen(array(found), dtype), expected[name])
        assert distance <= model.tolerance(dtype), name


def test_operands_that_do_not_fit_are_named(device):
    x, ids, weights = paddle.ones([3, 8]), tensor(np.zeros((3, 1), int)), paddle.ones([3, 1])
    gate_up, down = paddle.ones([2, 8, 12]), paddle.ones([2, 6, 8])
    first, second = quantize_weights(gate_up), quantize_weights(down)
    for float8, message in [
        (Float8Operands(second, second), r"gate_up_codes has shape \[2, 8, 6\]"),
        (Float8Operands(first, (down, second[1])), "down_codes has dtype float32"),
        (Float8Operands(first, (second[0], weights)), r"down_scale has shape \[3, 1\]"),
        (Float8Operands(first, second, (x, weights)), "rows has dtype float32"),
    ]:
        with pytest.raises(ValueError, match=message):
            routed_mlp(x, ids, weights, gate_up, down, float8=float8)
