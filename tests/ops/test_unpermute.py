import itertools

import numpy as np
import pytest
from support import reference as ref
from support.arrays import array, assert_bits, backward, offset_tensor, tensor
from support.op_checks import OPERANDS, TOP_K_EDGES, check_unpermute, routes

import paddle_moe_dispatch as pmd

SUBSETS = [names for size in range(4) for names in itertools.combinations(OPERANDS, size)]


@pytest.mark.parametrize("dtype", ref.FLOATS)
@pytest.mark.parametrize("names", SUBSETS, ids="+".join)
@pytest.mark.parametrize("hidden", [7, 1064])
def test_every_operand(place, rng, dtype, names, hidden):
    ids = ref.random_ids(rng, 45, 3, 5)
    check_unpermute(rng, ids, 5, hidden, dtype, dict.fromkeys(names, dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("in_float32", SUBSETS[1:], ids="+".join)
@pytest.mark.parametrize("hidden", [5, 264])
def test_the_dtype_mixes_of_amp(place, rng, dtype, in_float32, hidden):
    operands = {name: "float32" if name in in_float32 else dtype for name in OPERANDS}
    check_unpermute(rng, ref.random_ids(rng, 45, 4, 9), 9, hidden, dtype, operands)


@pytest.mark.parametrize("top_k", TOP_K_EDGES)
def test_every_top_k_bucket(place, rng, top_k):
    ids = ref.random_ids(rng, 11, top_k, 385)
    check_unpermute(rng, ids, 385, 4360, "bfloat16", {"weights": "float32"}, alignment=1)


@pytest.mark.parametrize("num_experts", [64, 4096])
def test_a_dense_map(place, rng, num_experts):
    ids = np.where(rng.random((23, num_experts)) < 5 / num_experts, np.arange(num_experts), -1)
    check_unpermute(rng, ids, num_experts, 72, "float32", dict.fromkeys(OPERANDS, "float32"))


def test_mostly_padding_and_one_hot_expert(place, rng):
    operands = dict.fromkeys(OPERANDS, "float32")
    check_unpermute(rng, np.array([[1]]), 3, 40, "bfloat16", operands, alignment=200)
    check_unpermute(rng, np.ones((3000, 2), int), 3, 40, "bfloat16", operands)


@pytest.mark.parametrize("dtype", ref.FLOAT8S)
@pytest.mark.parametrize("scale_dtype", [None, "float32", "int32"])
@pytest.mark.parametrize(("top_k", "hidden"), [(1, 1024), (2, 648), (8, 640), (40, 131)])
def test_float8_rows(place, rng, dtype, scale_dtype, top_k, hidden):
    ids = ref.random_ids(rng, 20, top_k, 5)
    for operands in [{}, {"weights": "float32"}, dict.fromkeys(OPERANDS, "bfloat16")]:
        check_unpermute(rng, ids, 5, hidden, dtype, operands, scale_dtype)


@pytest.mark.parametrize("dtype", [*ref.FLOAT8S, "float16", "bfloat16"])
def test_every_value_of_a_narrow_type(place, dtype):
    is_float8 = dtype in ref.FLOAT8S
    codes = np.arange(256, dtype=np.uint8) if is_float8 else np.arange(65536, dtype=np.uint16)
    y, result_dtype = (
        codes.view(ref.STORAGE.get(dtype, dtype))[None],
        "bfloat16" if is_float8 else dtype,
    )
    route, _ = routes(np.array([0]), 1)
    out = array(
        pmd.unpermute(tensor(y, dtype), route, float8_format=dtype[7:11] if is_float8 else None)
    )
    np.testing.assert_array_equal(ref.widen(out, result_dtype), ref.widen(y, dtype))
    assert np.signbit(ref.widen(out, result_dtype))[0, len(codes) // 2]


def test_float16_sums_round_to_nearest_even(place, rng):
    y = ref.random_bits(rng, (2, 200_000), "float16")
    y[~np.isfinite(y)] = 0
    route, expected = routes(np.array([[0, 1]]), 2)
    assert_bits(pmd.unpermute(tensor(y), route), ref.sum_rows(y, expected.row_map, "float16"))


def test_the_ends_of_ue8m0(place):
    route, _ = routes(np.array([0]), 1)
    y = tensor(np.full((1, 512), 0x40, np.uint8), "float8_e4m3fn")  # 2.0
    scale = tensor(np.array([[0, 127, 253, 255]], np.uint8).view(np.int32))
    out = ref.widen(array(pmd.unpermute((y, scale), route)), "bfloat16")
    np.testing.assert_array_equal(out[0, ::128], [2.0**-126, 2, 2.0**127, np.nan])


def test_bfloat16_is_summed_in_float32(place):
    route, _ = routes(np.arange(8)[None], 8)
    y = ref.narrow(np.array([[256.0]] + [[1.0]] * 7), "bfloat16")
    assert_bits(pmd.unpermute(tensor(y), route), ref.narrow([[264.0]], "bfloat16"))


def test_no_rows_unpermute_to_zeros(place):
    route, _ = routes(np.full((5, 2), -1), 3)
    y, weights = (
        tensor(np.empty((0, 8), np.float32), grad=True),
        tensor(np.ones((5, 2), np.float32), grad=True),
    )
    out = pmd.unpermute(y, route, weights)
    assert_bits(out, np.zeros((5, 8), np.float32))
    backward(out, np.ones((5, 8), np.float32))
    assert_bits(weights.grad, np.zeros((5, 2), np.float32))


@pytest.mark.parametrize("moved", ["y", "bias", "residual", "grad"])
def test_an_operand_at_an_odd_offset(place, rng, moved):
    route, expected = routes(ref.random_ids(rng, 12, 2, 3), 3)
    shapes = {"y": (len(expected.expert_indices), 64), "bias": (3, 64)}
    shapes |= dict.fromkeys(["residual", "grad"], (12, 64))
    stored = {name: ref.random_values(rng, shape, "bfloat16") for name, shape in shapes.items()}
    clean = {name: tensor(values) for name, values in stored.items()}
    odd = {**clean, moved: offset_tensor(stored[moved], 1)}
    assert odd[moved].data_ptr() % 16
    weights, results = ref.random_values(rng, (12, 2), "float32"), []
    for operands in (clean, odd):
        leaf, grad = tensor(weights, grad=True), operands.pop("grad")
        out = pmd.unpermute(route=route, weights=leaf, **operands)
        out.register_hook(lambda _, grad=grad: grad)  # `backward` would copy it
        backward(out, np.zeros_like(stored["grad"]))
        assert array(leaf.grad).any()
        results.append([array(out), array(leaf.grad)])
    for from_clean, from_odd in zip(*results):
        assert_bits(from_odd, from_clean)
