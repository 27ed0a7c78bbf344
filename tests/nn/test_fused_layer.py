"""`FusedMoE` on one rank."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import fused_case as case
from support import paddle
from support.arrays import tensor

import paddle_moe_dispatch as pmd

pytestmark = pytest.mark.usefixtures("device")

H, INNER, E, K = 8, 6, 4, 2
EVERYTHING = {"expert_bias": True, "router_bias": True, "aux_loss_weight": 0.5}
EVERYTHING |= {"shared_intermediate_size": 4, "shared_gate": True}


def make(seed=1, kind=pmd.FusedMoE, **options):
    paddle.seed(seed)
    return kind(H, INNER, E, K, **options)


def draw(rng, *leading):
    return [rng.normal(size=(*leading, H)).astype(np.float32) for _ in "xg"]


@pytest.mark.parametrize(("activation", "width"), [("swiglu", 2 * INNER), ("relu", INNER)])
def test_the_parameters(activation, width):
    shapes = {"router.weight": [H, E]}
    shapes |= {"experts.gate_up": [E, H, width], "experts.down": [E, INNER, H]}
    biases = {"experts.gate_up_bias": [E, width], "experts.down_bias": [E, H]}
    for expert_bias, expected in ((False, shapes), (True, shapes | biases)):
        layer = make(activation=activation, expert_bias=expert_bias)
        assert {key: list(one.shape) for key, one in layer.state_dict().items()} == expected
        assert pmd.moe_layers(paddle.nn.Sequential(layer)) == {"0": layer}


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_seed_gives_the_same_model_in_another_default_dtype(dtype):
    paddle.set_default_dtype(dtype)
    try:
        fused, plain = make(), make(kind=pmd.MoELayer)
    finally:
        paddle.set_default_dtype("float32")
    assert fused.experts.down.dtype == getattr(paddle, dtype)
    case.assert_close(case.whole_state(fused), case.whole_state(plain), 0)


def test_deferred_parameters_get_the_range_of_one_expert():
    with paddle.LazyGuard():
        layer = pmd.FusedMoE(64, 32, E, K)
    for parameter in layer.experts.parameters():
        parameter.initialize()
        assert 0.24 < np.abs(parameter.numpy()).max() <= 0.25  # the root of 6 / (64 + 32)


@pytest.mark.parametrize("weights_on_input", [False, True])
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recompute(rng, use_reentrant, weights_on_input):
    from paddle.distributed.fleet.utils import recompute

    layer, inputs = make(weights_on_input=weights_on_input, **EVERYTHING), draw(rng, 2, 5)
    options = {"use_reentrant": use_reentrant, "preserve_rng_state": False}
    found = case.step(layer, *inputs, lambda x: recompute(layer, x, **options))
    case.assert_close(found, case.step(layer, *inputs), 1e-6)


@pytest.mark.parametrize("frozen", ["router", "experts.gate_up", "experts"])
def test_freezing_a_part_leaves_the_other_gradients(rng, frozen):
    layer, inputs = make(**EVERYTHING), draw(rng, 6)
    expected = case.step(layer, *inputs)
    for name, parameter in layer.named_parameters():
        parameter.stop_gradient = name.startswith(frozen)
    found = case.step(layer, *inputs)
    assert found.keys() < expected.keys()
    case.assert_close(found, {name: expected[name] for name in found}, 1e-6)


def test_a_copy_of_a_used_layer_agrees_and_is_apart(rng):
    layer, inputs = make(**EVERYTHING), draw(rng, 5)
    expected, twin = case.step(layer, *inputs), copy.deepcopy(layer)
    assert_array_equal(twin.counts.slots, layer.counts.slots)
    layer.experts.down.set_value(np.zeros((E, INNER, H), np.float32))
    case.assert_close(case.step(twin, *inputs), expected, 0)
    assert twin.set_state_dict(pmd.gather_state_dict(layer)) == ([], [])
    assert not twin.experts.down.numpy().any()


def test_the_counts_drive_the_selection_bias_and_the_load(rng):
    layer, x = pmd.FusedMoE(H, 2, E, 1, selection_bias=True), tensor(draw(rng, 200)[0])
    assert layer.counts is None
    layer.router.selection_bias.set_value(np.array([0.6, 0, 0, 0], np.float32))
    load = pmd.ExpertLoad()
    for _ in range(50):
        layer(x)
        layer.update_selection_bias(0.01)
        load.record(pickle.loads(pickle.dumps(layer.counts)))
    assert load.imbalance_history[0][0] > 2 and load.imbalance_history[-1][0] < 1.25


@pytest.mark.parametrize("weights_on_input", [False, True])
def test_a_nan_stays_in_its_token(rng, weights_on_input):
    layer, (x, grad) = make(weights_on_input=weights_on_input, **EVERYTHING), draw(rng, 9)
    expected, others = case.step(layer, x, grad), np.arange(9) != 5
    x[5, 3] = np.nan
    found = case.step(layer, x, grad)
    assert np.isnan(found["out"][5]).all() and np.isfinite(found["x"][others]).all()
    np.testing.assert_allclose(found["out"][others], expected["out"][others], atol=1e-6)


@pytest.mark.parametrize("weights_on_input", [False, True])
def test_an_invalid_id_from_a_router_of_ones_own(rng, device, weights_on_input):
    ids, weights = np.array([[0, E], [1, 2]]), tensor(np.ones((2, 2), np.float32))
    layer = make(router=lambda _: (tensor(ids), weights), weights_on_input=weights_on_input)
    x = tensor(draw(rng, 2)[0])
    if device == "cpu":
        with pytest.raises(ValueError, match=f"expert_idx is {E} at token 0, slot 1"):
            layer(x)
        return
    found, ids[0, 1] = layer(x).numpy(), -1
    assert_array_equal(found, layer(x).numpy())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "tanh"}, "activation is 'tanh'; expected 'swiglu' or"),
        ({"experts": lambda _: None}, "FusedMoE has no option experts; use MoELayer"),
        ({"norm_topk_prob": 1}, "FusedMoE has no option norm_topk_prob; did you mean renormalize"),
        ({"shared_gate": True}, "shared_gate has no effect without a shared_intermediate_size"),
        ({"router": lambda x: x, "router_bias": True}, "router_bias has no effect on your own"),
        ({"intermediate_size": 0}, "intermediate_size is 0"),
        ({"hidden_size": 1.5}, "hidden_size is of type float"),
        ({"top_k": 5}, "top_k is 5"),
        *(
            ({name: "no"}, f"{name} is 'no'; expected True or False")
            for name in ("expert_bias", "router_bias", "shared_gate", "weights_on_input")
        ),
    ],
)
def test_a_wrong_option_is_named(options, message):
    sizes = {"hidden_size": H, "intermediate_size": INNER, "num_experts": E, "top_k": K}
    with pytest.raises((ValueError, TypeError), match=message):
        pmd.FusedMoE(**sizes | options)


def test_wrong_input_is_named():
    with pytest.raises(ValueError, match=r"x has shape \[3, 5\]; expected \[..., 8\]"):
        make()(paddle.zeros([3, 5]))
    with pytest.raises((ValueError, TypeError), match=r"float32.*float64|float64.*float32"):
        make()(paddle.zeros([3, H], "float64"))


def test_deferred_parameters_take_a_moe_layers_keys(rng):
    source, x = make(kind=pmd.MoELayer), tensor(rng.normal(size=(5, H)).astype(np.float32))
    with paddle.LazyGuard():
        layer = pmd.FusedMoE(H, INNER, E, K)
    layer.router.weight.initialize()
    layer.set_state_dict(source.state_dict())
    np.testing.assert_allclose(layer(x).numpy(), source(x).numpy(), atol=1e-5)


def test_a_subclass_may_use_the_names_of_options_that_are_off(rng):
    layer = make(shared_intermediate_size=4)
    x = tensor(rng.normal(size=(5, H)).astype(np.float32))
    expected = layer(x).numpy()
    layer.router.register_buffer("bias", tensor(np.arange(E, dtype=np.float32)))
    layer.shared_gate = paddle.nn.Linear(H, 1)
    assert_array_equal(layer(x).numpy(), expected)
