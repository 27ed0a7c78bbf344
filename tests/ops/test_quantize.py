"""`quantize`, `dequantize` and the quantising permute give NumPy's bits."""

import ml_dtypes
import numpy as np
import pytest
from support import float8, paddle
from support import reference as ref
from support.arrays import array, assert_bits, poison, tensor
from support.internals import HAS_FLOAT8, call_operator, dtype_name
from support.random_cases import draws, in_any_layout, one_of, size

import paddle_moe_dispatch as pmd

each_float = pytest.mark.parametrize("dtype", ref.FLOATS)
each_rounding = pytest.mark.parametrize("power_of_two", [False, True])
# A multiple of 16 takes the GPU's fast kernel, and any other width the general one.
each_kernel = pytest.mark.parametrize("hidden", [128, 127])


def assert_pair(actual, expected):
    assert dtype_name(actual[0].dtype) == ("float8_e4m3fn" if HAS_FLOAT8 else "uint8")
    assert_bits(actual[1], expected[1])
    assert_bits(actual[0], expected[0])


def assert_quantizes(x, dtype, power_of_two=False):
    expected = float8.quantize(x, dtype, power_of_two)
    assert_pair(pmd.quantize(tensor(x), power_of_two=power_of_two), expected)


def assert_dequantized(actual, expected, dtype):
    """A NaN's bits are free."""
    assert dtype_name(actual.dtype) == dtype
    actual, is_nan = array(actual), np.isnan(ref.widen(expected, dtype))
    assert_bits(np.isnan(ref.widen(actual, dtype)), is_nan)
    assert_bits(actual[~is_nan], expected[~is_nan])


def draw_values(rng, shape, dtype):
    """Any bits at all, or rows of very different sizes with a few special values."""
    if rng.random() < 0.2:
        return ref.random_bits(rng, shape, dtype)
    spread = 4 if dtype == "float16" else 30
    values = rng.standard_normal(shape) * 10 ** rng.uniform(-spread, spread, (*shape[:-1], 1))
    special = rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan], shape)
    return ref.narrow(np.where(rng.random(shape) < 0.002, special, values), dtype)


def draw_width(rng):
    return one_of(rng, size(rng, 1, 1200), 16 * size(rng, 1, 140))


def test_random_permutes(place):
    for rng in draws(120):
        dtype, power_of_two = one_of(rng, *ref.FLOATS), bool(rng.integers(2))
        num_tokens, num_experts, hidden = size(rng, 0, 60), size(rng, 1, 20), draw_width(rng)
        top_k = one_of(rng, 1, 2, size(rng, 1, 70))
        ids = ref.random_ids(rng, num_tokens, top_k, num_experts, one_of(rng, *ref.ROUTINGS))
        options = {
            "padding_alignment": one_of(rng, 1, 4, 128),
            "capacity": one_of(rng, None, size(rng, 0, 30)),
            "max_rows": one_of(rng, None, size(rng, 0, 2000)),
        }
        x, route = (
            draw_values(rng, (num_tokens, hidden), dtype),
            ref.digest(ids, num_experts, **options),
        )
        expected = [ref.permute(part, route) for part in float8.quantize(x, dtype, power_of_two)]

        given = in_any_layout(rng)(x)
        found = pmd.routemap_digest(tensor(ids), num_experts, **options)
        poison(*(part.nbytes for part in expected))
        assert_pair(pmd.permute(given, found, quantize=True, power_of_two=power_of_two), expected)


def test_random_round_trips(place):
    for rng in draws(120):
        dtype, back = one_of(rng, *ref.FLOATS), one_of(rng, *ref.FLOATS)
        shape = (*(size(rng, 0, 9) for _ in range(rng.integers(1, 3))), draw_width(rng))
        x, power_of_two = draw_values(rng, shape, dtype), bool(rng.integers(2))
        rows, scale = float8.quantize(x, dtype, power_of_two)
        laid_out = in_any_layout(rng)
        assert_pair(pmd.quantize(laid_out(x), power_of_two=power_of_two), (rows, scale))
        pair = laid_out(rows, "float8_e4m3fn"), laid_out(scale)
        assert_dequantized(pmd.dequantize(pair, back), float8.dequantize(rows, scale, back), back)


@pytest.mark.parametrize(("top_k", "hidden"), [(1, 2560), (3, 2560), (1, 2561)])
def test_more_tokens_than_a_gpu_takes_at_once(gpu, rng, top_k, hidden):
    x, ids = ref.random_values(rng, (7000, hidden), "bfloat16"), ref.random_ids(rng, 7000, top_k, 9)
    route = ref.digest(ids, 9, 128)
    found = pmd.routemap_digest(tensor(ids), 9, padding_alignment=128)
    expected = [ref.permute(part, route) for part in float8.quantize(x, "bfloat16")]
    assert_pair(pmd.permute(tensor(x), found, quantize=True), expected)


@each_kernel
def test_quotients_beside_a_tie_round_as_a_division_does(place, rng, hidden):
    values = ref.FLOAT8_VALUES["float8_e4m3fn"][:127]
    ties = np.resize((values[1:] + values[:-1]) / 2, hidden - 1).astype(np.float32)
    peaks = (2.0 ** rng.uniform(-33, 127.9, (4000, 1))).astype(np.float32)
    peaks[:2, 0] = 448, np.finfo(np.float32).max
    scales = peaks / np.float32(448)
    beside = (ties * scales).view(np.int32) + rng.integers(-1, 2, (4000, hidden - 1), np.int32)
    x = np.hstack([peaks, beside.view(np.float32)]) * rng.choice(
        np.float32([-1, 1]), (4000, hidden)
    )
    by_reciprocal = (x * (1 / scales)).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    assert (by_reciprocal != float8.quantize(x, "float32")[0]).sum() > 10_000
    assert_quantizes(x, "float32")


@each_rounding
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_precision_value(place, rng, dtype, power_of_two):
    """As the largest of its block, beside 15 that are up to a million times smaller."""
    peaks = np.arange(2**16, dtype=np.int32)[:, None]
    steps = rng.integers(0, 20 << ref.FRACTION_BITS[dtype], (2**16, 16)) * (np.arange(16) > 0)
    bits = np.maximum((peaks & 0x7FFF) - steps, 0) | peaks & 0x8000
    x = bits.astype(np.uint16).view(ref.STORAGE.get(dtype, dtype))
    assert_quantizes(x, dtype, power_of_two)


@each_float
@each_kernel
def test_the_special_values_of_the_manual(place, dtype, hidden):
    blocks = [
        [0.0, -0.0, 0.0],
        [448.0, 2.0**-10, -(2.0**-24)],
        [-np.inf, 5.0, -5.0],
        [-np.nan, 5.0, np.inf],
    ]
    x = np.zeros((4, 128 + hidden))
    x[:, :3], x[:, -1] = blocks, -896.0
    pair = pmd.quantize(tensor(ref.narrow(x, dtype)))
    rows, scale = map(array, pair)
    assert rows[:, :3].tolist() == [[0, 0x80, 0], [0x7E, 0, 0x80], [0x7F, 0, 0x80], [0x7F] * 3]
    least = np.float32(1e-10) / np.float32(448)
    assert_bits(scale, np.float32([[least, 2], [1, 2], [np.inf, 2], [np.nan, 2]]))
    back = array(pmd.dequantize(pair, "float64"))
    assert np.isnan(back[2:, :128]).all() and not np.isnan(back[:2]).any()
    assert_bits(back[:, 128:], x[:, 128:])


def test_a_power_of_two_is_not_rounded_further(place):
    peaks = np.float32([447.99997, 448, 448.00003, 0, np.inf, np.nan])[:, None]
    scale = pmd.quantize(tensor(peaks), power_of_two=True)[1]
    assert_bits(scale, np.float32([1, 1, 2, 2.0**-42, np.inf, np.nan])[:, None])


@each_rounding
def test_the_error_of_a_round_trip(place, rng, power_of_two):
    x = (rng.standard_normal((50, 128)) * 10 ** rng.uniform(-7, 0, (50, 128))).astype(np.float32)
    pair = pmd.quantize(tensor(x), power_of_two=power_of_two)
    error = np.abs(array(pmd.dequantize(pair, paddle.float64)) - x)
    assert (error <= np.maximum(np.abs(x) / 16, array(pair[1]) / 1024)).all()


def test_one_row_with_no_leading_axis(place, rng):
    assert_quantizes(ref.random_values(rng, (300,), "float32"), "float32")


@each_float
@pytest.mark.parametrize("hidden", [640, 641])
@pytest.mark.parametrize("form", [*ref.FLOAT8S[: 1 + HAS_FLOAT8], "uint8"])
def test_dequantizing_pairs_from_elsewhere(place, rng, dtype, hidden, form):
    rows, count = ref.random_bits(rng, (40, hidden), "uint8"), -(-hidden // 128)
    meaning = form.replace("uint8", "float8_e4m3fn")
    scale = ref.random_bits(rng, (40, count), "float32")
    exponents = rng.integers(0, 256, (40, 8), np.uint8)
    exponents[0, :2] = 0, 255
    powers = exponents[:, :count].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    for given, values in [(scale, scale), (exponents.view(np.int32), powers)]:
        found = pmd.dequantize((tensor(rows, form), tensor(given)), dtype)
        assert_dequantized(found, float8.dequantize(rows, values, dtype, meaning), dtype)


def test_unpermute_sums_what_dequantize_gives(place, rng):
    x = tensor(ref.random_values(rng, (9, 200), "bfloat16"))
    route = pmd.routemap_digest(tensor(rng.integers(0, 3, 9)), 3, padding_alignment=4)
    out = pmd.unpermute(pmd.permute(x, route, quantize=True), route)
    assert_bits(out, array(pmd.dequantize(pmd.quantize(x))))


@each_kernel
@pytest.mark.parametrize("top_k", [2, 3, 40])
def test_a_row_outside_the_rows_counts_as_empty(place, rng, hidden, top_k):
    route = ref.digest(ref.random_ids(rng, 7, top_k, 3), 3, padding_alignment=4)
    count = len(route.expert_indices)
    wild = rng.choice([-(2**31), -2, count, count + 1, 2**31 - 1], route.row_map.shape)
    row_map = np.where(route.row_map < 0, wild, route.row_map).astype(np.int32)
    x = ref.random_values(rng, (7, hidden), "float32")
    inputs = map(tensor, (x, row_map, route.expert_indices))
    expected = [ref.permute(part, route) for part in float8.quantize(x, "float32")]
    assert_pair(call_operator("pmd_quantize_permute", *inputs, False), expected)


def ones(*shape, dtype=np.float32):
    return tensor(np.ones(shape, dtype))


def pair(scale_shape=(2, 2), scale_dtype=np.float32):
    return ones(2, 130, dtype=np.uint8), ones(*scale_shape, dtype=scale_dtype)


def permute(x, **options):
    return pmd.permute(x, pmd.routemap_digest(tensor(np.array([1, 0])), 2), **options)


REFUSED = {
    "x is of type ndarray": lambda: pmd.quantize(np.ones((2, 3))),
    "x has dtype int32; expected float16 or": lambda: pmd.quantize(ones(2, 3, dtype=np.int32)),
    "x has shape [2, 0]; expected [..., H]": lambda: pmd.quantize(ones(2, 0)),
    "x has shape []; expected [..., H]": lambda: pmd.quantize(paddle.to_tensor(1.0)),
    "power_of_two is 'no'": lambda: pmd.quantize(ones(2, 3), power_of_two="no"),
    "x is a pair (rows, scale); expected floats": lambda: permute(pair(), quantize=True),
    "x has dtype uint8": lambda: permute(pair()[0], quantize=True),
    "x has shape [3, 4]; expected [T, H] = [2, any]": lambda: permute(ones(3, 4), quantize=True),
    "quantize is 'False'": lambda: permute(ones(2, 4), quantize="False"),
    "power_of_two has no effect without": lambda: permute(ones(2, 4), power_of_two=True),
    "x is one tensor; expected (rows, scale)": lambda: pmd.dequantize(pair()[0]),
    "rows has dtype float32": lambda: pmd.dequantize((ones(2, 130), ones(2, 2))),
    "expected [..., ceil(H / 128)] = [2, 2]": lambda: pmd.dequantize(pair((2, 1))),
    "expected [..., ceil(H / 512)] = [2, 1]": lambda: pmd.dequantize(pair((2, 2), np.int32)),
    "scale has dtype float64": lambda: pmd.dequantize(pair((2, 2), np.float64)),
    "dtype is 'int32'; expected 'float16' or": lambda: pmd.dequantize(pair(), paddle.int32),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_named(device, message):
    with pytest.raises((TypeError, ValueError)) as raised:
        REFUSED[message]()
    assert message in str(raised.value)
