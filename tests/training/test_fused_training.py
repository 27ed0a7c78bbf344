"""`FusedMoE` trains as `MoELayer` does, on one rank and on several."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import fused_case as case
from support import paddle
from support import reference as ref
from support import training_case as training
from support.arrays import array, backward, tensor
from support.internals import dtype_name, forced_amp
from support.ranks import GLOO, NCCL, on_one_rank, on_ranks

import paddle_moe_dispatch as pmd

T, H, INNER, E, K = 24, 16, 8, 4, 2


def scenario_a_seed_gives_the_same_model(world):
    for options in ({}, {"activation": "relu", "expert_bias": True}):
        paddle.seed(3)
        fused = training.Model(kind=pmd.FusedMoE, placement=[0] * 7 + [world.size - 1], **options)
        whole = training.make_model(3, kind=case.looped, expert_parallel=False, **options)
        case.assert_close(case.whole_state(fused), case.whole_state(whole), 0)


def scenario_the_losses_are_those_of_a_moe_layer_on_one_rank(world):
    # With the default epsilon, AdamW magnifies the rounding of a gradient that is close to zero.
    adamw = functools.partial(training.adamw, epsilon=1e-4)
    steps, whole = range(3), training.make_model(expert_parallel=False)
    expected = training.train(whole, adamw(whole), steps)
    layouts = [{"group": pmd.expert_groups(2)[0]}] if world.size == 4 else [{}]
    layouts += [{"placement": [1] * training.E, "recompute": False}] * (world.size == 2)
    for options in layouts:
        model = training.make_model(kind=pmd.FusedMoE, **options)
        wrapped = paddle.DataParallel(model) if world.size > 1 else model
        optimizer = pmd.distributed_optimizer(adamw(model), wrapped)
        found = training.train(wrapped, optimizer, steps, world.rank, world.size)
        assert_allclose(found, expected, rtol=1e-5)
        training.assert_same_model(model, whole)


def scenario_a_wrong_dtype_on_one_rank_raises_on_all(world):
    if world.size == 1:
        pytest.skip("needs two ranks")
    layer, x = pmd.FusedMoE(H, INNER, E, K), paddle.ones([3, H])
    expected = array(layer(x))
    layer.experts.to(dtype="float64" if world.rank == 1 else "float32")
    with pytest.raises(TypeError, match=r"rank 1: x is float32, but experts\.gate_up is float64"):
        layer(x)
    layer.experts.to(dtype="float32")
    assert_allclose(array(layer(x)), expected, rtol=0)


def scenario_the_bytecode_tracer(world):
    if paddle.__version__ < "3":
        pytest.skip("the bytecode tracer of Paddle 2.6 fails on the layers")
    layer, x = pmd.FusedMoE(H, INNER, E, K), paddle.randn([5, H])
    expected = array(layer(x))
    assert_allclose(array(paddle.jit.to_static(layer, full_graph=False)(x)), expected, rtol=0)


def exact_in(dtype, rng, deviation, shape):
    return ref.widen(ref.narrow(rng.normal(0, deviation, shape), dtype), dtype).astype(np.float32)


def half_precision_case(world, dtype):
    """A layer, `x` and a gradient that are exact in `dtype`, and the layer's step in float32."""
    layer, rng = pmd.FusedMoE(H, INNER, E, K, expert_bias=True), np.random.default_rng(world.rank)
    for parameter in layer.parameters():
        parameter.set_value(exact_in(dtype, rng, 0.25, parameter.shape))
    x, grad = (exact_in(dtype, rng, 1, (T, H)) for _ in "xg")
    expected = case.step(layer, x, grad)
    for parameter in layer.parameters():
        parameter.clear_gradient(False)
    return layer, x, grad, expected


def assert_within_rounding(found, expected, dtype):
    # A gradient passes about ten roundings, of operands and of results.
    case.assert_close(found, expected, 10 * 2.0 ** -(ref.FRACTION_BITS[dtype] + 1))
    assert np.abs(found["out"] - expected["out"]).max() > 2e-5  # so float32 did not run


def scenario_auto_cast(world):
    def amp(level, dtype):
        if paddle.get_device() == "cpu":
            return forced_amp(level, dtype)
        return paddle.amp.auto_cast(level=level, dtype=dtype)

    for level, dtype in (("O1", "bfloat16"), ("O1", "float16"), ("O2", "bfloat16")):
        layer, x, grad, expected = half_precision_case(world, dtype)
        if level == "O2":
            if paddle.get_device() == "cpu":
                continue  # `decorate` does nothing there
            paddle.amp.decorate(layer, level="O2", dtype=dtype)
            x, grad = ref.narrow(x, dtype), ref.narrow(grad, dtype)
        kept = dtype if level == "O2" else "float32"

        def call(x, layer=layer, level=level, dtype=dtype, kept=kept):
            with amp(level, dtype):
                out = layer(x)
            assert dtype_name(out.dtype) == kept
            return out

        assert_within_rounding(case.step(layer, x, grad, call), expected, dtype)
        assert {dtype_name(one.grad.dtype) for one in layer.experts.parameters()} == {kept}


def scenario_gradients_reach_main_grad(world):
    from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

    layer, x, grad, expected = half_precision_case(world, "bfloat16")
    layer.experts.to(dtype="bfloat16")
    out = MixPrecisionLayer(layer, "bfloat16")(tensor(ref.narrow(x, "bfloat16")))
    backward(out, ref.narrow(grad, "bfloat16"))
    grads = {name: array(one.main_grad) for name, one in layer.named_parameters()}
    assert {one.dtype for one in grads.values()} == {np.dtype(np.float32)}
    found = {"out": case.values_of(out), **case.by_expert(layer, grads)}
    del expected["x"]
    assert_within_rounding(found, expected, "bfloat16")


test_one_rank = on_one_rank(__name__)
test_on_ranks = on_ranks(__name__, [GLOO[0], GLOO[2], *NCCL[:1]])
