"""`MoELayer` on one rank."""

import copy
import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import layer_reference as ref
from support import paddle
from support.arrays import tensor
from support.internals import forced_amp, run_experts
from support.memory import memory_in_use

import paddle_moe_dispatch as pmd

pytestmark = pytest.mark.usefixtures("device")

H, INNER, E = 12, 10, 16
GROUPS = {"num_groups": 4, "top_groups": 2}
ROUTERS = {
    "mixtral": (2, {}),
    "qwen3": (8, {"renormalize": False}),
    "ernie": (6, {"selection_bias": True}),
    "deepseek_v2": (3, {**GROUPS, "group_score": "max", "renormalize": False, "routed_scale": 16}),
    "deepseek_v3": (
        4,
        {**GROUPS, "score": "sigmoid", "selection_bias": True, "routed_scale": 2.5}
        | {"aux_loss_per_sequence": True},
    ),
    "switch": (1, {"renormalize": False}),
}
each_router = pytest.mark.parametrize(("top_k", "routing"), ROUTERS.values(), ids=ROUTERS)


def make(rng, top_k=2, **options):
    paddle.seed(int(rng.integers(1, 1000)))
    layer = pmd.MoELayer(H, INNER, E, top_k, **options)
    if options.get("selection_bias"):  # negative, so that a masked group's zeros would win
        layer.router.selection_bias.set_value(rng.normal(-2, 0.2, E).astype(np.float32))
    return layer


def draw(rng, *shape):
    return rng.normal(size=(*shape, H)).astype(np.float32)


def gradients(layer, x, call=None):
    for parameter in layer.parameters():
        parameter.clear_gradient(False)
    x = tensor(x, grad=True)
    (call or layer)(x).square().sum().backward()
    named = [("x", x), *layer.named_parameters()]
    return {name: one.grad.numpy() for name, one in named if not one.stop_gradient}


@each_router
def test_router_and_output_agree_with_numpy(rng, top_k, routing):
    layer, x = make(rng, top_k, shared_intermediate_size=6, **routing), draw(rng, 3, 11)
    state = ref.state_of(layer)
    ids, weights, aux_loss = ref.route(state, x, top_k, **routing)
    found = layer.router(tensor(x))
    assert_array_equal(found[0].numpy(), ids)
    assert_allclose(found[1].numpy(), weights, rtol=1e-5)
    assert_allclose(layer(tensor(x)).numpy(), ref.mix(state, x, ids, weights), atol=2e-5)
    assert_allclose(float(layer.aux_loss), aux_loss, rtol=1e-5)
    assert_array_equal(layer.counts.slots[0], np.bincount(ids.ravel(), minlength=E))


@each_router
def test_gradients_agree_with_finite_differences(rng, top_k, routing):
    layer = make(rng, top_k, shared_intermediate_size=6, aux_loss_weight=3.0, **routing)
    layer.to(dtype="float64")
    x = draw(rng, 2, 3).astype(np.float64)
    state = ref.state_of(layer) | {"x": x}

    def loss(state):
        ids, weights, aux_loss = ref.route(state, state["x"], top_k, **routing)
        return np.square(ref.mix(state, state["x"], ids, weights)).sum() + 3.0 * aux_loss

    for name, grad in gradients(layer, x).items():
        step = 1e-6 * rng.normal(size=grad.shape)
        up, down = (loss(state | {name: state[name] + sign * step}) for sign in (1, -1))
        assert_allclose((grad * step).sum(), (up - down) / 2, rtol=1e-4, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(
    ("options", "in_training", "in_eval"),
    [({"capacity": 3}, 3, 3), ({"capacity": 0}, 0, 0), ({"capacity_factor": 0.7}, 4, 80)],
)
def test_capacity_keeps_the_highest_weights(rng, options, in_training, in_eval):
    layer, x = make(rng, **options), draw(rng, 40)
    state = ref.state_of(layer)
    ids, weights, _ = ref.route(state, x, 2)
    for capacity in (in_training, in_eval):
        kept = ref.drop(ids, weights, capacity)
        assert_allclose(layer(tensor(x)).numpy(), ref.mix(state, x, kept, weights), atol=1e-5)
        assert layer.counts.dropped[0] == (kept < 0).sum()
        layer.eval()


@pytest.mark.parametrize(("options", "capacity"), [({}, 2), ({"capacity": 5}, 5)])
def test_expert_choice(rng, options, capacity):
    layer, x = make(rng, expert_choice=True, routed_scale=2, **options), draw(rng, 2, 9)
    state = ref.state_of(layer)
    ids, weights = ref.expert_choice(state, x, capacity, [9, 4])
    assert_allclose(
        layer(tensor(x), [9, 4]).numpy(), ref.mix(state, x, ids, 2 * weights), atol=1e-5
    )
    assert gradients(layer, x)["router.weight"].any()


class FirstColumn(paddle.nn.Layer):
    def forward(self, x):
        return (x[..., :1] > 0).astype("int64") * 5, x[..., 1:2]


def test_own_router_and_experts(rng):
    layer = make(rng, 1, router=FirstColumn(), experts=lambda _: paddle.nn.Linear(H, H))
    x, state = draw(rng, 2, 7), ref.state_of(layer)
    low, high = (x @ state[f"experts.{e}.weight"] + state[f"experts.{e}.bias"] for e in (0, 5))
    expected = np.where(x[..., :1] > 0, high, low) * x[..., 1:2]
    assert_allclose(layer(tensor(x)).numpy(), expected, atol=1e-5)
    for name, grad in gradients(layer, x).items():  # an idle expert's is zero, and not None
        assert grad.any() == name.startswith(("x", "experts.0.", "experts.5.")), name


def test_padding_and_rows_that_a_transport_leaves_unspecified(rng):
    plain, x = make(rng), draw(rng, 9)
    padded = make(rng, padding_alignment=4)
    padded.set_state_dict(plain.state_dict())
    dispatch, combine = padded.dispatcher.dispatch, padded.dispatcher.combine

    def with_spare_rows(*arguments):
        sent = dispatch(*arguments)
        sent.tokens = paddle.concat([sent.tokens, paddle.full([5, H], np.nan)])
        return sent

    padded.dispatcher.dispatch = with_spare_rows
    padded.dispatcher.combine = lambda y, handle, **options: combine(y[:-5], handle, **options)
    expected = gradients(plain, x)
    for name, grad in gradients(padded, x).items():
        assert_allclose(grad, expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("num_tokens", [0, 5])
def test_under_amp_busy_and_idle_ranks_return_the_tokens_dtype(rng, num_tokens):
    x, ids = np.ones((num_tokens, H), np.uint16), np.zeros(num_tokens, np.int32)
    sent = pmd.Dispatcher(1).dispatch(tensor(x), tensor(ids))
    with forced_amp("OD", "bfloat16"):
        assert run_experts([paddle.nn.Identity()], sent, 1).dtype == paddle.bfloat16


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0)])
def test_no_tokens_give_zero_gradients(rng, shape):
    model = paddle.nn.Sequential(
        make(rng, aux_loss_weight=1, shared_intermediate_size=4), make(rng)
    )
    out = model(tensor(draw(rng, *shape)))
    assert list(out.shape) == [*shape, H]
    out.backward(out.detach())
    assert not any(one.grad.numpy().any() for one in model.parameters())


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recompute_keeps_the_balancing_loss(rng, use_reentrant):
    from paddle.distributed.fleet.utils import recompute

    layer, x = make(rng, aux_loss_weight=5.0), draw(rng, 6)
    options = {"use_reentrant": use_reentrant, "preserve_rng_state": False}
    found, expected = (
        gradients(layer, x, lambda x: recompute(layer, x, **options)),
        gradients(layer, x),
    )
    for name, grad in found.items():
        assert_allclose(grad, expected[name], atol=1e-6, err_msg=name)
    layer.aux_loss_weight = 0
    assert np.abs(gradients(layer, x)["router.weight"] - found["router.weight"]).max() > 1e-2


@pytest.mark.parametrize("frozen", ["router", "experts"])
def test_freezing_a_part_leaves_the_other_gradients(rng, frozen):
    layer, x = make(rng, aux_loss_weight=0.5), draw(rng, 6)
    expected = gradients(layer, x)
    for parameter in getattr(layer, frozen).parameters():
        parameter.stop_gradient = True
    found = gradients(layer, x)
    assert set(found) == {name for name in expected if not name.startswith(frozen)}
    for name, grad in found.items():
        assert_allclose(grad, expected[name], atol=1e-6, err_msg=name)


def test_a_seed_fixes_the_model_and_experts_differ():
    states = []
    for seed in (3, 3, 4):
        paddle.seed(seed)
        states.append(ref.state_of(paddle.nn.Sequential(*(pmd.MoELayer(4, 4, 3, 1) for _ in "ab"))))
    same, again, other = ([one.tobytes() for one in state.values()] for state in states)
    assert same == again and len(set(same + other)) == 2 * len(same)


def test_a_copy_of_a_used_layer_agrees(rng):
    layer, x = make(rng), tensor(draw(rng, 5))
    expected = layer(x).numpy()
    assert_array_equal(copy.deepcopy(layer)(x).numpy(), expected)


def test_the_selection_bias_evens_the_load(rng):
    layer, x = pmd.MoELayer(H, 2, 4, 1, selection_bias=True), tensor(draw(rng, 200))
    layer.router.selection_bias.set_value(np.array([0.6, 0, 0, 0], np.float32))
    load = pmd.ExpertLoad()
    for _ in range(50):
        layer(x)
        layer.update_selection_bias(0.01)
        load.record(layer.counts)
    assert load.imbalance_history[0][0] > 2 and load.imbalance_history[-1][0] < 1.25


def test_a_thousand_steps_hold_memory_flat(rng):
    layer = pmd.MoELayer(64, 8, 4, 2, aux_loss_weight=0.01, shared_intermediate_size=8)
    optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
    batches = [tensor(rng.normal(size=(n, 64)).astype(np.float32)) for n in (256, 1, 100)]

    def memory_after(steps):
        for step in range(steps):
            layer(batches[step % 3]).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
        gc.collect()
        return memory_in_use()

    warm = memory_after(100)
    assert memory_after(1000) - warm < 2 << 20  # keeping each step's output would take 30 MiB


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 17}, "top_k is 17"),
        ({"score": "tanh"}, "score is 'tanh'"),
        ({"num_groups": 3}, "num_groups is 3"),
        ({"num_groups": 16, "top_groups": 1}, "top_k is 2; expected at most the 1"),
        ({"aux_loss_weight": -1}, "aux_loss_weight is -1"),
        ({"capacity": 1, "capacity_factor": 1}, "both given"),
        ({"capacity_factor": float("nan")}, "capacity_factor is nan"),
        ({"expert_choice": True, "score": "sigmoid"}, "score has no effect"),
        ({"router": FirstColumn(), "renormalize": False}, "renormalize has no effect"),
        ({"router": FirstColumn(), "aux_loss_weight": 1}, "gave no aux_loss"),
        ({"router": paddle.nn.ReLU()}, "the router gave a Tensor"),
        ({"experts": paddle.nn.ReLU()}, "experts is of type ReLU"),
        ({"experts": lambda _: 3}, r"experts\(0\) is of type int"),
        ({"experts": lambda _: paddle.nn.Linear(H, 3)}, "an expert gave shape"),
        ({"transport": "pigeon"}, "transport is 'pigeon'"),
        ({"renormalise": True}, "renormalise"),
    ],
)
def test_bad_options_are_named(rng, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(rng, **options)(tensor(draw(rng, 3)))


def test_bad_input_is_named(rng):
    layer = make(rng)
    with pytest.raises(ValueError, match=r"x has shape \[3, 5\]; expected \[..., 12\]"):
        layer(paddle.zeros([3, 5]))
    with pytest.raises(TypeError, match="x is of type ndarray"):
        layer(draw(rng, 3))
