"""What only Paddle 3's GPU builds do to a layer, as far as other places can do the same."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import paddle
from support.cinn import cinn_backend
from support.internals import without_gradient

import paddle_moe_dispatch as pmd

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.skipif(paddle.__version__ < "3", reason="this is about Paddle 3"),
]

H, E = 8, 4
KINDS = [pmd.FusedMoE, pmd.MoELayer]


class Block(paddle.nn.Layer):
    """Its own steps are of the kinds that CINN decomposes and computes again."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        hidden = paddle.nn.functional.silu(x)
        return (hidden + 2 * self.layer(hidden, mask=x[..., 0] > -0.5)).tanh()


def step(model, values, hook=lambda grad: grad):
    model.clear_gradients(set_to_zero=False)
    x = paddle.to_tensor(values, "float32", stop_gradient=False)
    out = model(x)
    out.register_hook(hook)
    out.square().sum().backward()
    return [one.numpy() for one in (out, x.grad, *(one.grad for one in model.parameters()))]


@pytest.mark.parametrize("kind", KINDS)
def test_training_under_the_default_backend_of_to_static(rng, kind):
    model = Block(kind(H, 6, E, 2, capacity=3, shared_intermediate_size=4, router_bias=True))
    inputs = [rng.normal(size=(2, length, H)) for length in (5, 9)]
    expected = [step(model, x) for x in inputs]
    with cinn_backend():
        spec = paddle.static.InputSpec([None, None, H], stop_gradient=False)
        traced = paddle.jit.to_static(model, [spec], full_graph=True)
        for x, eager in zip(inputs, expected):
            for pair in zip(step(traced, x), eager):
                assert_allclose(*pair, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_with_a_stride_of_zero(rng, kind):
    """That of a sum along an axis is such a view."""
    layer, x = kind(H, 6, E, 2), rng.normal(size=(5, H))
    column = rng.normal(size=5).astype(np.float32)
    view = paddle.as_strided(paddle.to_tensor(column), [5, H], [1, 0])
    copy = paddle.to_tensor(np.repeat(column[:, None], H, 1))
    for pair in zip(step(layer, x, lambda _: view), step(layer, x, lambda _: copy)):
        assert_array_equal(*pair)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_traced_constant_outlives_its_source(is_frozen):
    """With `detach`, the addition overwrites the constant."""

    def product(x):
        doubled = x * 2
        constant, raised = without_gradient(doubled), doubled + 1
        return raised * raised * constant

    x = paddle.to_tensor([1.0], stop_gradient=is_frozen)
    out = paddle.jit.to_static(product, full_graph=True)(x)
    assert out.item() == 18
    if not is_frozen:
        out.backward()
        assert x.grad.item() == 24
