"""`grouped_matmul` and its gradients against float64."""

import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import array, assert_bits, offset_tensor, tensor
from support.expert_checks import check_matmul
from support.random_cases import draws
from support.streams import GPU_QUEUE

import paddle_moe_dispatch as pmd

# Around the heights of every kernel's tiles.
COUNTS = [0, 1, 63, 64, 65, 0, 127, 128, 129, 300, 0]


@pytest.mark.parametrize("dtype", ref.FLOATS)
@pytest.mark.parametrize("sizes", [(64, 256), (328, 264), (8, 8), (37, 51), (1, 1)], ids=str)
def test_rows_and_widths_around_the_tiles(place, rng, dtype, sizes):
    offsets = np.cumsum([0, *COUNTS])
    check_matmul(rng, offsets, offsets[-1] + 70, sizes, dtype, has_bias=sizes[0] != 64)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("offsets", "num_rows"),
    [
        ([0, 0, 0], 0),
        ([0, 0, 0], 5),
        ([0, 0, 700, 700], 700),
        ([3, 5, 9], 12),
        ([0, 150, 20, 200], 220),
        ([-5, 10, 2**31 - 1, 7], 140),
        ([2**31 - 1, -(2**31), 0], 9),
        (range(0, 1201), 1200),
        (range(0, 601 * 40, 40), 600 * 40),
    ],
    ids=lambda value: str(value)[:24],
)
def test_odd_offsets(place, rng, dtype, offsets, num_rows):
    check_matmul(rng, offsets, num_rows, (32, 40), dtype)


def test_the_queue_of_tiles_wraps(any_sms, rng):
    """With two tiles down each expert's weight, pairs of blocks take its gradient."""
    check_matmul(rng, range(266), 265, (136, 8), "bfloat16")


@pytest.mark.parametrize("frozen", [("x",), ("weight",), ("x", "weight")], ids=str)
def test_frozen_inputs(place, rng, frozen):
    check_matmul(rng, [0, 90, 200], 200, (32, 40), "bfloat16", frozen=frozen)


def test_inputs_at_any_address(place, rng):
    def shifted(values, grad=False):
        leaf = offset_tensor(values, 1).detach()
        leaf.stop_gradient = not grad
        return leaf

    check_matmul(rng, [0, 90, 200], 200, (32, 40), "float16", layout=shifted)


def test_a_nan_stays_with_its_expert(place):
    x, weight = np.ones((200, 64), np.float16), np.ones((3, 64, 64), np.float16)
    x[70:130], weight[1] = np.nan, np.nan
    x, weight = tensor(x, grad=True), tensor(weight, grad=True)
    out = pmd.grouped_matmul(x, weight, tensor(np.array([0, 70, 130, 200], np.int32)))
    paddle.autograd.backward([out], [out.detach()])
    others = np.r_[:70, 130:200]
    assert (array(out)[others] == 64).all() and (array(x.grad)[others] == 64 * 64).all()
    assert (array(weight.grad)[::2] == 70 * 64).all()


def test_random_cases(place):
    for rng in draws(12):
        check_a_random_case(rng)


def check_a_random_case(rng):
    counts = rng.integers(0, rng.choice([4, 40, 400]), rng.integers(1, 12))
    offsets, sizes = np.cumsum([0, *counts]), rng.integers(1, 40, 2) * rng.choice([1, 8, 8])
    dtype = rng.choice([*ref.FLOATS, "bfloat16"])
    check_matmul(rng, offsets, offsets[-1] + rng.integers(3), sizes, dtype, rng.random() < 0.5)


@pytest.mark.xdist_group(GPU_QUEUE)
def test_more_than_two_billion_elements(gpu, rng):
    """Only the last expert's rows, and its matrix, lie past 2^31 elements."""
    width, experts, tail = 1024, 2050, 130
    num_rows = 2**21 + tail
    values = [rng.integers(-1, 2, (n, width)).astype(np.float16) for n in (tail, width, tail)]

    def ending_in(last, height):
        whole = paddle.zeros([height, width], "float16")
        last = tensor(last)
        whole._slice(height - last.shape[0], height).copy_(last, True)
        return whole

    x, grad = (ending_in(one, num_rows) for one in values[::2])
    weight = ending_in(values[1], experts * width).reshape([experts, width, width]).detach()
    x.stop_gradient = weight.stop_gradient = False
    offsets = np.append(np.linspace(0, 2**21, experts).astype(np.int32), num_rows)
    out = pmd.grouped_matmul(x, weight, tensor(offsets.astype(np.int32)))
    paddle.autograd.backward([out], [grad])
    a, b, g = (one.astype(np.float32) for one in values)
    for found, expected in [(out, a @ b), (x.grad, g @ b.T), (weight.grad, (a.T @ g)[None])]:
        last = found.detach()._slice(found.shape[0] - len(expected), found.shape[0])
        np.testing.assert_array_equal(array(last.clone()), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones(4, np.float32)}, r"x has shape \[4\]"),
        ({"x": np.ones((4, 2), np.int32)}, "x has dtype int32"),
        ({"x": None}, "x is of type NoneType"),
        ({"weight": np.ones((2, 5, 3), np.float32)}, r"weight has shape \[2, 5, 3\]"),
        ({"weight": np.ones((2, 2, 3))}, "weight has dtype float64"),
        ({"expert_offsets": np.array([0, 4], np.int32)}, r"expert_offsets has shape \[2\]"),
        ({"expert_offsets": np.array([0, 1, 4])}, "expert_offsets has dtype int64"),
        ({"bias": np.ones(3, np.float32)}, r"bias has shape \[3\]"),
    ],
)
def test_a_wrong_argument_is_named(device, change, message):
    good = {
        "x": np.ones((4, 2), np.float32),
        "weight": np.ones((2, 2, 3), np.float32),
        "expert_offsets": np.array([0, 1, 4], np.int32),
    }
    with pytest.raises((TypeError, ValueError), match=message):
        pmd.grouped_matmul(**{name: tensor(one) for name, one in (good | change).items()})
    out = pmd.grouped_matmul(**{name: tensor(one) for name, one in good.items()})
    assert_bits(out, np.full((4, 3), 2, np.float32))
