"""`FusedMoE` on one rank, traced, saved, and run in a fresh process."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import fused_case as case
from support import paddle
from support.arrays import tensor
from support.capabilities import require_gpu_kernel
from support.saved_models import assert_in_a_fresh_process

import paddle_moe_dispatch as pmd

H, INNER, E, K = 8, 6, 4, 2
LAYERS = {
    "plain": ({}, [None]),
    "biased": ({"expert_bias": True, "activation": "gelu", "capacity": 3}, [None]),
    "scaled": ({"weights_on_input": True, "capacity": 3, "score": "sigmoid"}, [None]),
    "gated": (
        {"shared_intermediate_size": 4, "shared_gate": True, "router_bias": True},
        [None] * 2,
    ),
    "choice": ({"expert_choice": True, "capacity": 2}, [None] * 2),
}
OUR_OPERATORS_ALONE = ("plain", "biased", "scaled")


def spec(leading):
    return [paddle.static.InputSpec([*leading, H], "float32", "input_0")]


def make(rng, kind=pmd.FusedMoE, **options):
    layer = kind(H, INNER, E, K, **options)
    for parameter in layer.parameters():  # biases start at zero
        parameter.set_value(rng.normal(0, 0.5, parameter.shape).astype(np.float32))
    return layer


def test_saved_layers_run_in_a_fresh_process(device, rng, tmp_path):
    expected = {}
    for name in LAYERS if device == "cpu" else OUR_OPERATORS_ALONE:
        options, leading = LAYERS[name]
        layer = make(rng, **options)
        layer.eval()
        state = case.whole_state(layer)
        for length in (1, 30):  # one token leaves two experts empty
            x = rng.normal(size=(*[2] * (len(leading) - 1), length, H)).astype(np.float32)
            expected[f"{name}-{length}"] = case.forward(state, x.astype(np.float64), K, options)[0]
            np.savez(tmp_path / f"{name}-{length}.npz", x)
        paddle.jit.save(layer, str(tmp_path / name), spec(leading))
    assert_in_a_fresh_process(tmp_path, expected, functools.partial(assert_allclose, atol=1e-4))


def test_the_program_does_not_grow_with_the_experts(tmp_path):
    def count_operators(kind, num_experts):
        layer, prefix = kind(H, INNER, num_experts, K), str(tmp_path / "model")
        layer.eval()
        paddle.jit.save(layer, prefix, spec([None]))
        program = paddle.jit.load(prefix).program()  # its blocks do not keep it alive
        return len(program.global_block().ops)

    few = count_operators(pmd.FusedMoE, 8)
    assert few == count_operators(pmd.FusedMoE, 256) < count_operators(pmd.MoELayer, 2)


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize(
    ("kind", "name"),
    [*((pmd.FusedMoE, name) for name in ("plain", "biased", "scaled")), (pmd.MoELayer, "scaled")],
)
def test_to_static_trains(device, rng, full_graph, kind, name):
    if not full_graph and paddle.__version__.startswith("2."):
        pytest.skip("the bytecode tracer of Paddle 2.6 does not run on every Python")
    require_gpu_kernel("sum")  # which adds the router's and the experts' gradients of x
    layer = make(rng, kind, **LAYERS[name][0])
    inputs = [rng.normal(size=(10, H)).astype(np.float32) for _ in "xg"]
    expected = case.step(layer, *inputs)
    traced = paddle.jit.to_static(paddle.nn.Sequential(layer), full_graph=full_graph)
    case.assert_close(case.step(layer, *inputs, traced), expected)
    if not full_graph:  # the bytecode tracer keeps the counts up to date
        for x in (inputs[0], inputs[0][:3]):
            traced(tensor(x))
            assert layer.counts.slots.sum() + layer.counts.dropped.sum() == len(x) * K


def test_what_cannot_be_traced_is_named(rng):
    traced = paddle.jit.to_static(make(rng, capacity_factor=1.0), spec([None]), full_graph=True)
    with pytest.raises(RuntimeError, match="capacity_factor cannot be traced"):
        traced(tensor(np.ones((3, H), np.float32)))


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("kind", [pmd.FusedMoE, pmd.MoELayer])
def test_no_tokens_under_to_static(rng, kind, full_graph):
    if not full_graph and paddle.__version__ < "3":
        pytest.skip("the bytecode tracer of Paddle 2.6 fails on the layers")
    traced = paddle.jit.to_static(make(rng, kind), full_graph=full_graph)
    assert list(traced(paddle.zeros([0, H])).shape) == [0, H]
