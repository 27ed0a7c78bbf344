"""Float8 calls under autograd, the tracers, export and CUDA graphs."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import float8, paddle
from support import reference as ref
from support.arrays import array, assert_bits, backward, tensor
from support.internals import call_operator
from support.processes import ROOT
from support.saved_models import RUNNERS, require_runner
from support.streams import capture

import paddle_moe_dispatch as pmd

NUM_EXPERTS, HIDDEN = 4, 144
OPTIONS = {"padding_alignment": 4, "max_rows": 80}


def in_one_pass(ids, x):
    route = pmd.routemap_digest(ids, NUM_EXPERTS, **OPTIONS)
    return pmd.dequantize(pmd.permute(x, route, quantize=True, power_of_two=True), "float32")


def in_two_passes(ids, x):
    route = pmd.routemap_digest(ids, NUM_EXPERTS, **OPTIONS)
    return pmd.dequantize(pmd.permute(pmd.quantize(x, power_of_two=True), route), x.dtype)


def pairs(ids, x):
    route = pmd.routemap_digest(ids, NUM_EXPERTS, **OPTIONS)
    return [*pmd.quantize(x), *pmd.permute(x, route, quantize=True)]


each_model = pytest.mark.parametrize("model", [in_one_pass, in_two_passes])


def draw_case(rng, num_tokens, power_of_two=True):
    """The ids, the tokens, and the experts' rows after a round trip."""
    ids = ref.random_ids(rng, num_tokens, 3, NUM_EXPERTS)
    x = ref.random_values(rng, (num_tokens, HIDDEN), "float32")
    rounded = float8.dequantize(*float8.quantize(x, "float32", power_of_two), "float32")
    return ids, x, ref.permute(rounded, ref.digest(ids, NUM_EXPERTS, **OPTIONS))


@each_model
def test_a_gradient_is_never_dropped_unasked(device, rng, model):
    ids, x, expected = draw_case(rng, 5)
    ids, x = tensor(ids), tensor(x, grad=True)
    for form in (model, paddle.jit.to_static(model, full_graph=True)):
        with pytest.raises(ValueError, match="float8 rows carry no gradient"):
            form(ids, x)
        with paddle.no_grad():
            knows_no_grad = form is model or paddle.__version__ >= "3"
            unrecorded = form(ids, x if knows_no_grad else x.detach())
        for out in (unrecorded, form(ids, x.detach())):
            assert out.stop_gradient
            assert_bits(out, expected)


def test_a_traced_function_returns_pairs(device, rng):
    ids, x, _ = draw_case(rng, 5)
    pair, route = float8.quantize(x, "float32"), ref.digest(ids, NUM_EXPERTS, **OPTIONS)
    expected = [*pair, *(ref.permute(part, route) for part in pair)]
    found = paddle.jit.to_static(pairs, full_graph=True)(tensor(ids), tensor(x))
    assert len(found) == 4
    for one, other in zip(found, expected):
        assert_bits(one, other)


def test_the_bare_operator_refuses_a_backward_pass(device):
    scale = call_operator("pmd_quantize", tensor(np.ones((1, 4), np.float32), grad=True), False)[1]
    with pytest.raises(ValueError, match="carry no gradient"):
        backward(scale, np.ones((1, 1), np.float32))


def test_the_manuals_layer_trains(device, rng):
    manual, names = (ROOT / "docs/float8.md").read_text("utf-8"), {"paddle": paddle, "pmd": pmd}
    exec(re.search(r"```python\n(class .*?)```", manual, re.DOTALL)[1], names)
    ids, x, expected = draw_case(rng, 6, power_of_two=False)
    leaf = tensor(x, grad=True)
    route = pmd.routemap_digest(tensor(ids), NUM_EXPERTS, **OPTIONS)
    y = names["PermuteAsFloat8"].apply(leaf, route)
    assert_bits(y, expected)
    backward(y, np.ones_like(expected))
    assert_bits(leaf.grad, np.ones_like(x) * (ids >= 0).sum(1, np.float32, keepdims=True))


class Scaled(paddle.nn.Layer):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, x, factor):
        # The bytecode tracer leaves a graph of few operators eager.
        return self.model(ids, (x * 2 * 0.5).detach()) * factor * 2 * 0.5


@each_model
@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_trains_what_lies_around(device, rng, model, full_graph):
    if not full_graph and paddle.__version__ < "3":
        pytest.skip("this Paddle has no bytecode tracer for this Python")

    traced = paddle.jit.to_static(Scaled(model), full_graph=full_graph)
    for num_tokens in (5, 8):
        ids, x, expected = draw_case(rng, num_tokens)
        factor = tensor(np.ones_like(expected), grad=True)
        out = traced(tensor(ids), tensor(x, grad=True), factor)
        assert_bits(out, expected)
        backward(out, np.ones_like(expected))
        assert_bits(factor.grad, expected)


@each_model
@pytest.mark.parametrize("runner", RUNNERS)
def test_a_saved_model(device, rng, tmp_path, model, runner):
    require_runner(runner)
    specs = [
        paddle.static.InputSpec([None, 3], "int64", "input_0"),
        paddle.static.InputSpec([None, HIDDEN], "float32", "input_1", stop_gradient=True),
    ]
    paddle.jit.save(paddle.jit.to_static(model, specs, full_graph=True), str(tmp_path / "model"))
    for num_tokens in (1, 13):
        ids, x, expected = draw_case(rng, num_tokens)
        assert_array_equal(runner(str(tmp_path / "model"), [ids, x]), expected)


@each_model
def test_a_graph_replays_on_new_inputs(gpu, rng, model):
    inputs = [tensor(one) for one in draw_case(rng, 20)[:2]]
    model(*inputs)
    graph, out = capture(lambda: model(*inputs))
    for _ in range(3):
        *values, expected = draw_case(rng, 20)
        for held, value in zip(inputs, values):
            held.copy_(tensor(value), True)
        graph.replay()
        assert_bits(array(out), expected)
    graph.reset()
