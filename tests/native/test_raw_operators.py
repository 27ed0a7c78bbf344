"""An exported model reaches the operators with no Python in between, and may bring anything.

Each input lies between guard bytes. `make sanitize` also sees reads, and overruns of results.
"""

import os

import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import array, assert_bits, tensor
from support.internals import FUNCTIONS, call_operator, dtype_name
from support.random_cases import draws
from support.raw_calls import ALWAYS_REFUSE, CALLS, NOT_CALLED, WRITTEN, E, N, X, ones

WILD = [-(2**31), -4097, -2, -1, 0, 1, E, N - 1, N, 4096, 2**20, 2**31 - 1]
# In elements. With exact allocations a sanitizer is watching, and guards would only blind it.
GUARD = 0 if "FLAGS_use_system_allocator" in os.environ else 64


def each_of(calls):
    return pytest.mark.parametrize(
        ("name", "inputs", "attributes"), calls, ids=[one[0] for one in calls]
    )


def test_every_operator_is_listed():
    listed = {name for name, _, _ in CALLS} | {*ALWAYS_REFUSE, *NOT_CALLED}
    assert set(FUNCTIONS) - listed == set(), "add a working call to CALLS"
    assert {name for name in listed - set(FUNCTIONS) if not name.startswith("peer_")} == set()


@pytest.mark.parametrize("name", ALWAYS_REFUSE)
def test_float8_has_no_gradient(place, name):
    with pytest.raises(ValueError, match="carry no gradient"):
        call_operator(name, tensor(X), tensor(X))


def run_between_guards(name, inputs, attributes, grad):
    """Forward, and backward where there is one. No input and no guard may change."""
    blocks, tensors = [], []
    for i, values in enumerate(inputs):
        if values is None or values.size == 0 or values.ndim == 0:
            tensors.append(None if values is None else paddle.to_tensor(values))
            continue
        guard = np.full(GUARD, 77).astype(values.dtype)
        block = np.concatenate([guard, values.ravel(), guard])
        stays = np.ones(len(block), bool)
        stays[GUARD : GUARD + values.size] = i not in WRITTEN.get(name, [])
        blocks.append((tensor(block), block, stays))
        tensors.append(blocks[-1][0]._slice(GUARD, GUARD + values.size).reshape(values.shape))
        tensors[-1].stop_gradient = not (grad and values.dtype.kind == "f")
    try:
        results = call_operator(name, *tensors, *attributes)
        for result in results[: 2 if name.startswith(("pmd_expert_choice", "pmd_topk")) else 1]:
            if not result.stop_gradient and dtype_name(result.dtype) in ref.FLOATS:
                paddle.autograd.backward([result], [result.detach()])
    finally:
        for held, block, stays in blocks:
            assert_bits(array(held)[stays], block[stays])


def outcome_of(name, inputs, attributes, grad):
    try:
        run_between_guards(name, inputs, attributes, grad)
    except ValueError:
        return "refused"
    return "ran"


def holds_indices(values):
    return values is not None and values.dtype.kind == "i"


def corrupt(rng, values):
    """Values outside any range, or valid ones that repeat and are out of order."""
    choices = [WILD, values.ravel(), np.arange(-1, values.max() + 3)][rng.integers(3)]
    if values.dtype == np.int64 and choices is WILD:
        choices = [*WILD, -(2**40), 2**32, 2**32 + 1, 2**40]
    is_hit = rng.random(values.shape) < rng.choice([0.1, 0.4, 1])
    return np.where(is_hit, rng.choice(choices, values.shape), values).astype(values.dtype)


def spoil(rng, values):
    """Wrong values, another shape, another dtype, or none at all."""
    if values is None:
        return ones(*rng.integers(0, 9, rng.integers(0, 4)), dtype=rng.choice(["int32", "float32"]))
    way = rng.integers(8)
    if way < 4 and values.dtype.kind in "iu":
        return np.where(
            rng.random(values.shape) < 0.4, rng.choice(WILD, values.shape), values
        ).astype(values.dtype)
    if way < 5:
        shape = [rng.choice([0, 1, max(n - 1, 0), n, n, n + 1, 3 * n]) for n in values.shape]
        return np.resize(values, shape)
    if way == 5:
        return np.resize(values, rng.integers(0, 9, rng.integers(0, 5)))
    dtypes = ["bool", "uint8", "int32", "int64", "float16", "float64", "complex64"]
    return None if way == 6 else values.real.clip(0, 99).astype(rng.choice(dtypes))


def spoil_attribute(rng, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return int(rng.choice([-(2**63), -2, -1, 0, 1, 3, 4096, 4097, 2**31, 2**32 + 4, 2**63 - 1]))
    return [0] * 99 if isinstance(value, list) else str(rng.choice(["", "e5m2", "e"]))


@each_of(CALLS)
def test_spoiled_arguments_are_refused_or_harmless(place, name, inputs, attributes):
    run_between_guards(name, inputs, attributes, grad=False)
    outcomes = []
    for rng in draws(150):
        arguments = [*inputs, *attributes]
        for i in rng.integers(0, len(arguments), rng.integers(1, 3)):
            arguments[i] = (spoil if i < len(inputs) else spoil_attribute)(rng, arguments[i])
        spoiled = arguments[: len(inputs)], arguments[len(inputs) :]
        outcomes.append(outcome_of(name, *spoiled, rng.random() < 0.5))
    if len(outcomes) >= 150:  # fewer are for replaying one seed
        assert set(outcomes) == {"ran", "refused"}


@each_of(CALLS)
def test_a_missing_input_is_refused_or_harmless(place, name, inputs, attributes):
    outcomes = {
        outcome_of(name, [*inputs[:i], None, *inputs[i + 1 :]], attributes, grad=True)
        for i in range(len(inputs))
    }
    assert "refused" in outcomes


def test_a_missing_input_is_named():
    offsets = tensor(np.array([0, 1], np.int32))
    with pytest.raises(ValueError, match="the input Weight of pmd_grouped_matmul is missing"):
        call_operator("pmd_grouped_matmul", tensor(X), None, offsets, None, -1)
    with pytest.raises(ValueError, match="the input Offsets of pmd_grouped_matmul is missing"):
        call_operator("pmd_grouped_matmul", tensor(X), tensor(ones(1, 8, 8)))


@pytest.mark.parametrize("factor", [np.nan, np.inf, 0.0])
def test_a_capacity_that_is_no_count_is_refused(factor):
    inputs = next(inputs for name, inputs, _ in CALLS if name == "limit_slots")
    with pytest.raises(ValueError, match=f"capacity_factor is {factor:g}"):
        call_operator("limit_slots", *map(tensor, inputs), int(np.float64(factor).view(np.int64)))


@each_of([one for one in CALLS if any(map(holds_indices, one[1]))])
def test_corrupt_indices_stay_in_bounds(place, name, inputs, attributes):
    """With all else in order, so that no other check keeps them from the kernels. A crash or a
    changed guard fails it."""
    positions = [i for i, values in enumerate(inputs) if holds_indices(values)]
    for rng in draws(30):
        chosen = rng.choice(positions, rng.integers(1, len(positions) + 1))
        corrupted = [corrupt(rng, one) if i in chosen else one for i, one in enumerate(inputs)]
        outcome_of(name, corrupted, attributes, grad=True)


@pytest.mark.parametrize("hidden", [2**40, 2**61, 2**62])
def test_a_result_whose_size_overflows_is_refused(place, hidden):
    """Rows of no elements may be of any width."""
    no_rows, none = paddle.empty([0, hidden], "float32"), tensor(np.empty((0, 1), np.int32))
    nowhere = tensor(np.full(2**24, -1, np.int32))
    with pytest.raises(ValueError, match=r"2\^63 bytes"):
        call_operator("pmd_permute", no_rows, None, none, nowhere)
    with pytest.raises(ValueError, match=r"2\^63 bytes"):
        call_operator(
            "pmd_sum_rows", no_rows, nowhere.reshape([-1, 1]), tensor(np.empty(0, np.int32))
        )


def test_a_row_outside_the_rows_counts_as_empty(place, rng):
    row_map = np.array([[0, 2**31 - 1], [4, 1], [-(2**31), 3]], np.int32)
    indices = np.array([0, 2**31 - 1, -1, 1], np.int32)
    clean = ref.digest(np.zeros((3, 2), int), 2)
    clean.row_map = np.where((row_map >= 0) & (row_map < 4), row_map, -1)
    clean.expert_indices = indices
    x = rng.random((3, 8), np.float32)
    y, _ = call_operator("pmd_permute", tensor(x), None, tensor(row_map), tensor(indices))
    assert_bits(y, ref.permute(x, clean))

    offsets, bias = tensor(np.array([-5, 2**31 - 1, 3], np.int32)), tensor(ones(2, 8), grad=True)
    inputs = (y, None, tensor(row_map), tensor(indices), offsets, tensor(ones(3, 2)), bias, None)
    out = call_operator("pmd_unpermute", *inputs, "")[0]
    assert_bits(out, x + np.array([[1], [0], [1]], np.float32))
    paddle.autograd.backward([out], [tensor(ones(3, 8))])
    assert np.isfinite(array(bias.grad)).all()
