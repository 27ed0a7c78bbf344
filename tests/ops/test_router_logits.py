"""The router's logits and their gradients are true float32, on each kernel."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import reference as ref
from support.arrays import array, assert_bits, backward, offset_tensor, poison, tensor
from support.internals import dtype_name, forced_amp, router_logits
from support.random_cases import draws, in_any_layout, one_of, size

TYPES = [(one, one) for one in ref.FLOATS] + [("bfloat16", "float32"), ("float16", "float32")]
each_pair = pytest.mark.parametrize(("x_dtype", "weight_dtype"), TYPES)


def assert_close(name, found, dtype, exact, bound):
    """Names the rows and columns that are off, which tells a tile's fault from a lane's."""
    assert dtype_name(found.dtype) == dtype and tuple(found.shape) == exact.shape, name
    rounding = 2.0 ** -(ref.FRACTION_BITS[dtype] + 1) * (np.abs(exact) + bound)
    values = ref.widen(array(found), dtype)
    allowed = bound + rounding + (2.0**-25 if dtype == "float16" else 0)
    wrong = ~(np.abs(values - exact) <= allowed)
    assert not wrong.any(), (
        f"{name}: {wrong.sum()} of {wrong.size} are off, at indices"
        f" {[np.unique(axis)[:40].tolist() for axis in np.nonzero(wrong)]}:"
        f" {values[wrong][:4]} for {exact[wrong][:4]}, within {allowed[wrong][:4]}"
    )


def check(rng, num_tokens, hidden, num_experts, x_dtype, weight_dtype, biased=True, put=tensor):
    print(f"T {num_tokens}, H {hidden}, E {num_experts}, {x_dtype} by {weight_dtype}")
    wide = "float64" if x_dtype == "float64" else "float32"
    shapes = [
        (num_tokens, hidden),
        (hidden, num_experts),
        (num_experts,),
        (num_tokens, num_experts),
    ]
    dtypes = [x_dtype, weight_dtype, weight_dtype, wide]
    stored = [ref.narrow(rng.normal(size=at), dtype) for at, dtype in zip(shapes, dtypes)]
    x, weight, bias, grad = map(ref.widen, stored, dtypes)
    leaves = [put(one, dtype, grad=True) for one, dtype in zip(stored[: 2 + biased], dtypes)]
    poison(*(one.nbytes for one in stored))
    logits = router_logits(*leaves)
    backward(logits, stored[3])

    # TF32 would be off by some 2^-11 of the terms' root sum of squares, and two terms by 2^-18.
    def bound(left, right, unit=2.0 ** (-52 if wide == "float64" else -24)):
        return unit * (16 + 4 * len(right) ** 0.5) * np.sqrt(left**2 @ right**2)

    exact = x @ weight + bias * biased
    assert_close("logits", logits, wide, exact, bound(x, weight) + bound(np.ones(1), bias[None]))
    slack = 2.0**-15 * np.abs(grad) @ np.abs(weight.T) * (x_dtype == "bfloat16")
    assert_close("x.grad", leaves[0].grad, x_dtype, grad @ weight.T, bound(grad, weight.T) + slack)
    assert_close("weight.grad", leaves[1].grad, weight_dtype, x.T @ grad, bound(x.T, grad))
    if biased:
        limit = bound(np.ones(num_tokens), grad)
        assert_close("bias.grad", leaves[2].grad, weight_dtype, grad.sum(axis=0), limit)


@each_pair
@pytest.mark.parametrize(
    "sizes",
    [
        (0, 8, 4),
        (1, 1, 1),
        (32, 2048, 128),  # decoding: the depth is split into many parts
        (65, 8, 1),  # the least that tensor cores take
        (256, 128, 64),  # whole tiles, in one part
        (301, 328, 75),  # ragged tiles, an odd width, and several parts in both passes
        (130, 77, 130),  # rows that are not aligned
        (4200, 16, 8),  # the weight's gradient is split into many parts
    ],
    ids=str,
)
def test_against_numpy(place, rng, sizes, x_dtype, weight_dtype):
    check(rng, *sizes, x_dtype, weight_dtype)


@pytest.mark.parametrize("sizes", [(8192, 2048, 128), (8192, 2048, 512), (1024, 7168, 32)], ids=str)
def test_the_sizes_of_published_models(gpu, rng, sizes):
    check(rng, *sizes, "bfloat16", "float32", biased=False)


@pytest.mark.parametrize(
    ("sizes", "dtype"), [((257, 392, 2824), "bfloat16"), ((1, 8449, 1), "float32")], ids=str
)
def test_a_block_refills_its_stages(place, rng, sizes, dtype):
    check(rng, *sizes, dtype, dtype)


def test_random_cases(place):
    for rng in draws(40):
        hidden = size(rng, 1, 40) * one_of(rng, 1, 8)
        sizes = size(rng, 0, 300) + one_of(rng, 0, 64), hidden, size(rng, 1, 200)
        dtypes = one_of(rng, *TYPES, *[("bfloat16", "float32")] * 4)
        check(rng, *sizes, *dtypes, rng.random() < 0.5, in_any_layout(rng))


@pytest.mark.parametrize("num_tokens", [8, 80])
def test_every_bit_of_a_float32_operand_counts(place, rng, num_tokens):
    weight = rng.normal(size=(num_tokens, 24)).astype(np.float32)
    weight[0, :3] = np.finfo(np.float32).max, np.finfo(np.float32).min, 2.0**-100 * (1 + 2.0**-23)
    leaf = tensor(weight, grad=True)
    logits = router_logits(tensor(ref.narrow(np.eye(num_tokens), "bfloat16")), leaf)
    backward(logits, weight[::-1])
    assert_bits(logits, weight)
    assert_bits(leaf.grad, weight[::-1])


@pytest.mark.parametrize("num_tokens", [8, 80])
def test_infinities_and_nans_act_as_in_float32(place, rng, num_tokens):
    x, weight = rng.integers(1, 9, (num_tokens, 16)) * 1.0, rng.integers(1, 9, (16, 6)) * 1.0
    x[1, 3], x[2, 0], x[5, 15] = np.inf, -np.inf, np.nan
    weight[2, 1], weight[4, 2] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        exact = (x[:, :, None] * weight).sum(axis=1)
    stored = ref.narrow(np.nan_to_num(x, nan=np.inf, posinf=np.inf, neginf=-np.inf), "bfloat16")
    stored[5, 15] = 0x7FC0
    weight = weight.astype(np.float32)
    weight.view(np.uint32)[4, 2] = 0x7F800001  # its first 16 bits alone are an infinity
    assert_array_equal(array(router_logits(tensor(stored), tensor(weight))), exact)


@each_pair
def test_a_tokens_bits_are_the_same_beside_any_others(place, rng, x_dtype, weight_dtype):
    x = ref.narrow(rng.normal(size=(100, 520)), x_dtype)
    weight = tensor(ref.narrow(rng.normal(size=(520, 20)), weight_dtype))
    first, order = array(router_logits(tensor(x), weight)), rng.permutation(100)
    assert_bits(router_logits(tensor(x[order]), weight), first[order])


def test_an_x_that_is_not_aligned(place, rng):
    def put(values, dtype, grad):
        leaf = offset_tensor(values, 1, dtype).detach()
        leaf.stop_gradient = not grad
        return leaf

    check(rng, 70, 64, 16, "bfloat16", "bfloat16", put=put)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_amp_changes_nothing(device, rng, level):
    x, weight = (tensor(rng.normal(size=at).astype(np.float32)) for at in [(5, 9), (9, 4)])
    with forced_amp(level, "bfloat16"):
        logits = router_logits(x, weight)
    assert_bits(logits, array(router_logits(x, weight)))


@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype", "dtype"),
    [("float64", "float32", "float64"), ("float32", "float64", "float32")],
)
def test_other_mixes_follow_x(device, x_dtype, weight_dtype, dtype):
    weight = tensor(np.full((3, 2), 2, weight_dtype), grad=True)
    logits = router_logits(tensor(np.ones((2, 4, 3), x_dtype)), weight)
    backward(logits, np.ones((2, 4, 2), dtype))
    assert_bits(logits, np.full((2, 4, 2), 6, dtype))
    assert_bits(weight.grad, np.full((3, 2), 8, weight_dtype))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 5), (4, 3)], r"x has shape \[2, 5\]; expected \[..., 4\]"),
        ([(2, 4), (4,)], r"weight has shape \[4\]"),
        ([(2, 4), (4, 4097)], "experts in weight is 4097"),
        ([(2, 4), (4, 3), (2,)], r"bias has shape \[2\]"),
    ],
)
def test_bad_input_is_named(device, shapes, message):
    with pytest.raises(ValueError, match=message):
        router_logits(*(tensor(np.ones(shape, np.float32)) for shape in shapes))
