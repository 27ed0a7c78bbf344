"""`compat.fused_ec_moe` against NumPy."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import paddle
from support import reference as ref
from support.arrays import backward, tensor
from support.fused_case import activate, values_of

from paddle_moe_dispatch.compat import fused_ec_moe

B, H, INNER, E = 2, 8, 16, 3


def draw(rng, length, dtype="float32"):
    shapes = [
        (B, length, H),
        (B, length, E),
        (E, H, INNER),
        (E, 1, INNER),
        (E, INNER, H),
        (E, 1, H),
    ]
    return [ref.narrow(rng.normal(0, 0.5, shape), dtype) for shape in shapes]


def expected_of(x, gate, first, first_bias, second, second_bias, activation):
    out, scores = x.copy(), ref.softmax(gate)
    for b, e in np.ndindex(B, E):
        for token in np.argsort(-scores[b, :, e], kind="stable")[: x.shape[1] // 16]:
            inner = activate(activation, None, x[b, token] @ first[e] + first_bias[e, 0])
            out[b, token] += scores[b, token, e] * (inner @ second[e] + second_bias[e, 0])
    return out


@pytest.mark.parametrize("length", [15, 47, 128])
@pytest.mark.parametrize(("activation", "dtype"), [("gelu", "float32"), ("relu", "float16")])
def test_the_result(place, rng, length, activation, dtype):
    arrays = draw(rng, length, dtype)
    out = fused_ec_moe(*map(tensor, arrays), activation)
    assert out.dtype == getattr(paddle, dtype)
    expected = expected_of(*(ref.widen(one, dtype) for one in arrays), activation)
    assert_allclose(values_of(out), expected, atol=1e-5 if dtype == "float32" else 1e-2)


def test_the_gradients(device, rng):
    arrays, grad = draw(rng, 40, "float64"), rng.normal(size=(B, 40, H))
    leaves = [tensor(one, grad=True) for one in arrays]
    backward(fused_ec_moe(*leaves, "gelu"), grad)
    for i, leaf in enumerate(leaves):
        step = 1e-6 * rng.normal(size=leaf.shape)
        up, down = (
            expected_of(*arrays[:i], arrays[i] + sign * step, *arrays[i + 1 :], "gelu")
            for sign in (1, -1)
        )
        assert_allclose((values_of(leaf.grad) * step).sum(), ((up - down) * grad).sum() / 2, 1e-5)


def test_it_traces_for_any_batch_size(rng):
    arrays = draw(rng, 32)
    specs = [paddle.static.InputSpec([None, *one.shape[1:]]) for one in arrays[:2]]
    specs += [paddle.static.InputSpec(one.shape) for one in arrays[2:]]

    def layer(x, gate, first, first_bias, second, second_bias):
        return fused_ec_moe(x, gate, first, first_bias, second, second_bias, "relu")

    out = paddle.jit.to_static(layer, specs, full_graph=True)(*map(tensor, arrays))
    assert_allclose(values_of(out), expected_of(*arrays, "relu"), atol=1e-5)


def test_the_arguments_are_paddles():
    original = getattr(paddle.incubate.nn.functional, "fused_ec_moe", None)
    if original is None:
        pytest.skip("this Paddle has no fused_ec_moe")
    ours, theirs = (list(inspect.signature(one).parameters) for one in (fused_ec_moe, original))
    assert ours == theirs


def test_wrong_arguments_are_named(rng):
    tensors = list(map(tensor, draw(rng, 16)))
    with pytest.raises(ValueError, match="act_type is 'swiglu'; expected 'gelu' or 'relu'"):
        fused_ec_moe(*tensors, "swiglu")
    with pytest.raises(
        ValueError, match=r"bmm1_weight has shape \[3, 8, 16\]; expected \[3, 16, 8"
    ):
        fused_ec_moe(*tensors[:4], tensors[2], tensors[5], "relu")
    with pytest.raises(TypeError, match="gate is of type NoneType"):
        fused_ec_moe(tensors[0], None, *tensors[2:], "relu")
