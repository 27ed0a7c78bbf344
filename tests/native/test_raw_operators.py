"""An exported model reaches the operators with no Python in between, and may bring anything.

Each input lies between guard bytes. `make sanitize` also sees reads, and overruns of results.
"""

import os

import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import array, assert_bits, tensor
from support.internals import call_operator, dtype_name
from support.random_cases import draws

T, H, K, E, W = 6, 8, 3, 4, 2
IDS = np.array([[0, 1, 3], [3, -1, 0], [1, 1, 2], [0, 2, 3], [-1, -1, -1], [2, 0, 1]], np.int32)
ROUTE = ref.digest(IDS, E, padding_alignment=2)
MAP, INDICES, N = ROUTE.row_map, ROUTE.expert_indices, len(ROUTE.expert_indices)
HOMES = np.array([0, 4096, 1, 4097], np.int32)
COPIES = np.array([0, 2, 3, 4, 5, 0, 4096, 4097, 1, 4098], np.int32)
WILD = [-(2**31), -4097, -2, -1, 0, 1, E, N - 1, N, 4096, 2**20, 2**31 - 1]
# In elements. With exact allocations a sanitizer is watching, and guards would only blind it.
GUARD = 0 if "FLAGS_use_system_allocator" in os.environ else 64


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, Y, WEIGHTS = ones(T, H), ones(N, H), ones(T, K)
X8, Y8 = ones(T, H, dtype=np.uint8), ones(N, H, dtype=np.uint8)
GATHER = [MAP, INDICES, ROUTE.expert_offsets, WEIGHTS, ones(E, H), X]
TOP_K = [2, "sigmoid", True, int(np.float64(2.5).view(np.int64)), 2, 1, "top2", False]
# Calls that work: the name, the inputs, the attributes.
CALLS = [
    ("pmd_routemap_digest", [IDS, WEIGHTS, None], [E, 2, 3, True, -1]),
    ("pmd_routemap_digest", [IDS, None, ROUTE.tokens_per_expert], [E, 2, -1, False, N]),
    ("pmd_permute", [X, None, MAP, INDICES], []),
    ("pmd_permute", [X8, ones(T, 1), MAP, INDICES], []),
    ("pmd_quantize", [ones(T, 16)], [False]),
    ("pmd_quantize_permute", [X, MAP, INDICES], [False]),
    ("pmd_quantize_permute", [ones(T, 144), MAP, INDICES], [True]),
    ("pmd_dequantize", [Y8, ones(N, 1)], ["float32"]),
    ("pmd_digest_permute", [X, None, IDS], [E]),
    ("pmd_sum_rows", [Y, MAP, INDICES], []),
    ("pmd_unpermute", [Y, None, *GATHER], [""]),
    ("pmd_unpermute", [Y8, ones(N, 1), *GATHER], ["e4m3"]),
    ("pmd_permute_weights", [WEIGHTS, MAP, INDICES], []),
    ("pmd_unpermute_weights", [ones(N), MAP], []),
    ("pmd_dispatch_layout", [IDS], [E, W]),
    ("pmd_expert_choice", [ones(2, 3, E), np.array([3, 1])], [2]),
    ("pmd_router_logits", [X, ones(H, E), ones(E)], [True]),
    ("pmd_topk_route", [ones(T, E), ones(E), ones(T, dtype=bool)], TOP_K),
    ("pmd_topk_route_with_loss", [ones(T, E), ones(E)], [*TOP_K, 3]),
    ("pmd_clear_padding", [ones(2, 3, H), np.array([3, 1]), None], [False]),
    ("pmd_clear_padding", [X, None, ones(T, dtype=bool)], [True]),
    ("pmd_first_slots", [IDS], []),
    ("pmd_densify_row_map", [MAP, INDICES], [E]),
    ("pmd_sparsify_row_map", [np.resize(MAP, (T, E)), IDS, Y, ones(N)], [E]),
    ("dispatch_on_one_rank", [X, None, IDS, WEIGHTS, WEIGHTS], [E, 2, 3]),
    ("exchange_plan", [X, None, IDS, WEIGHTS, None, HOMES], [E, W, 0, False, -1, [0, E], True]),
    ("exchange_plan", [X, None, IDS, None, None, COPIES], [E, W, 1, True, -1, [0, E], True]),
    ("exchange_pack", [X, None, IDS, WEIGHTS, MAP], [N, False]),
    ("exchange_pack", [X, None, IDS, WEIGHTS, MAP], [N, True]),
    ("exchange_fan_out", [None, X, None, IDS, WEIGHTS], [0, 2, 2, False]),
    ("exchange_fan_out", [ones(T, 64, dtype=np.uint8), X, None, IDS, WEIGHTS], [2, 1, 2, False]),
    (
        "exchange_unpack",
        [ones(T, 64, dtype=np.uint8), X, None, IDS, WEIGHTS, ones(W * 4130, dtype=np.int32), HOMES],
        [E, W, 0, 2, 2, N, False],
    ),
]
each_call = pytest.mark.parametrize(
    ("name", "inputs", "attributes"), CALLS, ids=[one[0] for one in CALLS]
)


def run_between_guards(name, inputs, attributes, grad):
    """Forward, and backward where there is one. No input and no guard may change."""
    blocks, tensors = [], []
    for values in inputs:
        if values is None or values.size == 0 or values.ndim == 0:
            tensors.append(None if values is None else paddle.to_tensor(values))
            continue
        guard = np.full(GUARD, 77).astype(values.dtype)
        block = np.concatenate([guard, values.ravel(), guard])
        blocks.append((tensor(block), block))
        tensors.append(blocks[-1][0]._slice(GUARD, GUARD + values.size).reshape(values.shape))
        tensors[-1].stop_gradient = not (grad and values.dtype.kind == "f")
    try:
        results = call_operator(name, *tensors, *attributes)
        for result in results[: 2 if name.startswith(("pmd_expert_choice", "pmd_topk")) else 1]:
            if not result.stop_gradient and dtype_name(result.dtype) in ref.FLOATS:
                paddle.autograd.backward([result], [result.detach()])
    finally:
        for held, block in blocks:
            assert_bits(held, block)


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


@each_call
def test_spoiled_arguments_are_refused_or_harmless(place, name, inputs, attributes):
    run_between_guards(name, inputs, attributes, grad=False)
    outcomes = []
    for rng in draws(150):
        arguments = [*inputs, *attributes]
        for i in rng.integers(0, len(arguments), rng.integers(1, 3)):
            arguments[i] = (spoil if i < len(inputs) else spoil_attribute)(rng, arguments[i])
        try:
            run_between_guards(
                name, arguments[: len(inputs)], arguments[len(inputs) :], rng.random() < 0.5
            )
            outcomes.append("ran")
        except ValueError:
            outcomes.append("refused")
    if len(outcomes) >= 150:  # fewer are for replaying one seed
        assert set(outcomes) == {"ran", "refused"}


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
