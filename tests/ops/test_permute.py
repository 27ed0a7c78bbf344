import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import assert_bits, backward, offset_tensor, poison, tensor
from support.op_checks import TOP_K_EDGES, routes

import paddle_moe_dispatch as pmd


@pytest.mark.parametrize("dtype", ref.DTYPES)
@pytest.mark.parametrize("hidden", [1, 7, 24, 1000])
def test_rows_move_bit_for_bit(place, rng, dtype, hidden):
    route, expected = routes(ref.random_ids(rng, 61, 3, 5), 5, padding_alignment=4)
    x = ref.random_bits(rng, (61, hidden), dtype)
    y, x_tensor = ref.permute(x, expected), tensor(x, dtype)
    poison(y.nbytes)
    assert_bits(pmd.permute(x_tensor, route), y)
    assert_bits(x_tensor, x)


@pytest.mark.parametrize("top_k", TOP_K_EDGES)
@pytest.mark.parametrize(("dtype", "hidden"), [("bfloat16", 1032), ("float32", 7)])
def test_every_top_k_bucket_with_its_gradient(place, rng, top_k, dtype, hidden):
    route, expected = routes(ref.random_ids(rng, 19, top_k, 385), 385, padding_alignment=2)
    x = ref.random_values(rng, (19, hidden), dtype)
    x_tensor = tensor(x, grad=True)
    y = pmd.permute(x_tensor, route)
    assert_bits(y, ref.permute(x, expected))
    grad = ref.random_values(rng, y.shape, dtype)
    grad[expected.expert_indices < 0] = ref.narrow(np.nan, dtype)
    backward(y, grad)
    assert_bits(x_tensor.grad, ref.sum_rows(grad, expected.row_map, dtype))


@pytest.mark.parametrize("offset", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("row_bytes", [16, 4104, 4112])
def test_any_alignment(place, rng, offset, row_bytes):
    route, expected = routes(ref.random_ids(rng, 30, 2, 4), 4, padding_alignment=8)
    x = ref.random_bits(rng, (30, row_bytes), "uint8")
    view = offset_tensor(x, offset)
    assert view.data_ptr() % 16 == offset % 16
    assert_bits(pmd.permute(view, route), ref.permute(x, expected))


def test_strided_inputs_and_gradients(place, rng):
    ids = ref.random_ids(rng, 20, 3, 4)
    route, expected = pmd.routemap_digest(tensor(ids.T).T, 4), ref.digest(ids, 4)
    x = ref.random_values(rng, (20, 16), "float32")
    assert_bits(pmd.permute(tensor(x)[:, 1::2], route), ref.permute(x[:, 1::2], expected))
    columns = tensor(x.T, grad=True)
    y = pmd.permute(columns.T, route)
    assert_bits(y, ref.permute(x, expected))
    grad = ref.random_values(rng, y.shape, "float32")
    backward(y.T, grad.T)
    assert_bits(columns.grad, ref.sum_rows(grad, expected.row_map, "float32").T)


@pytest.mark.parametrize("dtype", ref.FLOAT8S)
@pytest.mark.parametrize(("scale_dtype", "width"), [("float32", 56), ("int32", 14), ("int32", 70)])
@pytest.mark.parametrize(("top_k", "hidden"), [(8, 7168), (40, 130)])
def test_float8_rows_move_with_their_scales(place, rng, dtype, scale_dtype, width, top_k, hidden):
    route, expected = routes(ref.random_ids(rng, 21, top_k, 6), 6, padding_alignment=128)
    x, scale = (
        ref.random_bits(rng, (21, hidden), dtype),
        ref.random_bits(rng, (21, width), scale_dtype),
    )
    pair, results = (
        (tensor(x, dtype), tensor(scale)),
        [ref.permute(one, expected) for one in (x, scale)],
    )
    poison(*(one.nbytes for one in results))
    for actual, wanted in zip(pmd.permute(pair, route), results):
        assert_bits(actual, wanted)


@pytest.mark.parametrize("num_tokens", [0, 1])
@pytest.mark.parametrize("options", [{"padding_alignment": 16}, {"max_rows": 999}, {"max_rows": 0}])
def test_padding_is_zero_when_there_are_few_tokens(place, rng, num_tokens, options):
    route, expected = routes(np.full((num_tokens, 1), 2), 4, **options)
    x = ref.random_values(rng, (num_tokens, 40), "float16")
    x_tensor, y = tensor(x), ref.permute(x, expected)
    poison(y.nbytes)
    assert_bits(pmd.permute(x_tensor, route), y)


@pytest.mark.parametrize("dtype", ref.FLOATS)
@pytest.mark.parametrize("shape", [(50,), (50, 1), (50, 6)])
def test_permute_weights(place, rng, dtype, shape):
    ids = ref.random_ids(rng, 50, shape[1] if len(shape) == 2 else 1, 7)
    route, expected = routes(ids, 7, padding_alignment=8, capacity=9)
    weights = ref.random_bits(rng, shape, dtype)
    weights_tensor = tensor(weights, grad=True)
    poison(len(expected.expert_indices) * weights.itemsize)
    out = pmd.permute_weights(weights_tensor, route)
    assert_bits(out, ref.permute_weights(weights, expected))
    grad = ref.random_values(rng, out.shape, dtype)
    backward(out, grad)
    wanted = np.where(expected.row_map >= 0, grad[expected.row_map], grad.dtype.type(0))
    assert_bits(weights_tensor.grad, wanted.reshape(shape))


def test_complex_rows_have_a_gradient(place, rng):
    route, expected = routes(ref.random_ids(rng, 9, 3, 4), 4)
    x = tensor(ref.random_values(rng, (9, 10), "float32").view(np.complex64), grad=True)
    y = pmd.permute(x, route)
    grad = ref.random_values(rng, (y.shape[0], 10), "float32")
    backward(y, grad.view(np.complex64))
    assert_bits(x.grad, ref.sum_rows(grad, expected.row_map, "float32").view(np.complex64))


def test_a_second_backward_pass_says_that_the_graph_is_freed(place):
    route = pmd.routemap_digest(tensor(np.array([0, 1])), 2)
    y = pmd.permute(tensor(np.ones((2, 3), np.float32), grad=True), route)
    backward(y, np.ones((2, 3), np.float32))
    with pytest.raises(Exception, match="retain_graph"):
        backward(y, np.ones((2, 3), np.float32))


def test_no_grad_records_nothing(place):
    route = pmd.routemap_digest(tensor(np.array([0, 1])), 2)
    x = tensor(np.ones((2, 3), np.float32), grad=True)
    with paddle.no_grad():
        assert pmd.permute(x, route).stop_gradient
    assert not pmd.permute(x, route).stop_gradient
