"""A parameter whose dtype changed in place gets gradients of its new dtype."""

import pytest
from support import paddle
from support.arrays import array, assert_bits
from support.published import CASES

import paddle_moe_dispatch as pmd


def assert_gradients_of_a_layer_built_so(layer, dtype):
    paddle.set_default_dtype(dtype)
    try:
        built = type(layer)(12, 4, 6, 2)
    finally:
        paddle.set_default_dtype("float32")
    built.set_state_dict(layer.state_dict())
    x = paddle.randn([9, 12]).astype(dtype)
    for one in (layer, built):
        one(x).backward(x)
    for found, expected in zip(layer.parameters(), built.parameters()):
        assert found.grad.dtype == found.dtype
        assert_bits(found.grad, array(expected.grad))


@pytest.mark.parametrize("kind", [pmd.MoELayer, pmd.FusedMoE])
@pytest.mark.parametrize("dtypes", [["float64"], ["float16", "float32"]], ids="-".join)
def test_after_to(device, kind, dtypes):
    layer = kind(12, 4, 6, 2)
    for dtype in dtypes:
        layer.to(dtype=dtype)
    assert_gradients_of_a_layer_built_so(layer, dtypes[-1])


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_after_from_pretrained(device, dtype):
    layer = pmd.FusedMoE.from_pretrained(CASES / "transformers4/qwen3_moe", 1, dtype=dtype)
    assert_gradients_of_a_layer_built_so(layer, dtype)
