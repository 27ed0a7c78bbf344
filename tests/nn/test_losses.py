"""The z-loss, the scale of both losses, and their capture in a CUDA graph, on one rank."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import balancing_case as case
from support import fused_case, paddle
from support import router_reference as routing
from support.arrays import array, assert_bits, backward, tensor
from support.balancing_case import KINDS, E, H
from support.internals import counting_collectives
from support.random_cases import draws, one_of, size
from support.streams import capture

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.ops.balancing import count_slots, router_losses

each_kind = pytest.mark.parametrize("kind", KINDS)
LOSSES = {"aux_loss_weight": 2.0, "z_loss_weight": 0.5}


def test_losses_of_any_size_and_their_gradients(place):
    for rng in draws(25):
        sequences, length, experts = size(rng, 1, 5), size(rng, 1, 600), size(rng, 1, 300)
        top_k, score = min(size(rng, 1, 8), experts), one_of(rng, *routing.SCORES)
        dtype = one_of(rng, "float32", "float64")
        logits = rng.normal(0, 2, (sequences * length, experts)).astype(dtype).astype(float)
        mask = (rng.random(len(logits)) < one_of(rng, 0.02, 0.6, 1)) | (np.arange(len(logits)) == 0)
        ids = np.where(mask[:, None], routing.choose(logits, top_k, score)[0], -1)
        runs = [one[mask[one]] for one in np.split(np.arange(len(logits)), sequences)]
        runs = [one for one in runs if len(one)]

        def per_token(z, runs=runs, ids=ids, score=score, mask=mask):
            terms = np.zeros((2, len(z)), complex)
            for run in runs:
                terms[0, run] = routing.loss_terms(z[run], ids[run], 1, score) / len(runs)
            terms[1] = np.log(np.exp(z).sum(axis=1)) ** 2 * mask / mask.sum()
            return terms

        leaf = tensor(np.where(mask[:, None], logits, np.nan).astype(dtype), grad=True)
        tally = count_slots(tensor(ids), tensor(mask), experts, sequences)
        found = router_losses(leaf, tensor(mask), tally, top_k, score)
        error = 1e-5 if dtype == "float32" else 1e-11
        assert_allclose([array(one) for one in found], per_token(logits).real.sum(axis=1), error)
        seeds = np.array(one_of(rng, (3, 0), (0, 2), (3, 2)), dtype)
        used = np.flatnonzero(seeds)
        paddle.autograd.backward(
            [found[i] for i in used], [paddle.full([], float(seeds[i]), dtype) for i in used]
        )
        columns = rng.integers(experts, size=3)
        expected = routing.gradient(lambda z, w=seeds, f=per_token: w @ f(z), logits, columns)
        noise = 10 * error * (np.abs(expected).max() + 1 / mask.sum())
        assert_allclose(array(leaf.grad)[:, columns], expected, 0, noise)


@each_kind
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_the_z_loss_with_no_padding(device, rng, kind, score):
    options = {"z_loss_weight": 0.5, "score": score}
    layer, (x, grad) = case.make(kind, **options), rng.normal(size=(2, 9, H))
    found, state = fused_case.step(layer, x, grad), fused_case.whole_state(layer)

    def total(state):
        out, _, z_loss, _ = case.forward(state, state["x"], np.ones(9, bool), options)
        return (out * grad).sum() + 0.5 * z_loss

    assert layer.attaches_loss and not case.make(kind).attaches_loss
    case.assert_gradients(rng, found, state | {"x": x}, total)


@pytest.mark.parametrize("level", [-1000, 1000])
def test_the_z_loss_of_large_logits(place, level):
    layer = case.identity_layer(pmd.FusedMoE, 2, score="sigmoid", **LOSSES)
    layer(tensor(np.array([[level, level - 1]] * 4, np.float32)))
    assert_allclose(array(layer.z_loss), (level + np.log(1 + np.exp(-1))) ** 2, 1e-6)
    assert_allclose(array(layer.aux_loss), 1 if level > 0 else 2 / (1 + np.exp(-1)), 1e-6)


@each_kind
def test_a_nan_token_reaches_no_other_through_the_losses(device, rng, kind):
    layer, (x, grad) = case.make(kind, **LOSSES), rng.normal(size=(2, 9, H))
    x[4] = np.nan
    found = fused_case.step(layer, x, grad)
    for name in ("out", "x"):
        assert np.isnan(found[name]).any(axis=1).nonzero()[0].tolist() == [4]


@each_kind
@pytest.mark.parametrize("options", [LOSSES, {"aux_loss_weight": 2.0}], ids=["both", "balancing"])
def test_the_losses_follow_a_factor_and_a_scalers_present_scale(device, rng, kind, options):
    layer, (x, grad) = case.make(kind, **options), rng.normal(size=(2, 9, H))
    expected, scaler = fused_case.step(layer, x, grad), case.scaler_at(1024)
    model = paddle.nn.Sequential(layer)

    def check(factor):
        found = fused_case.step(layer, x, grad * factor)
        for name in expected.keys() - {"out"}:
            assert_allclose(found[name] / factor, expected[name], 1e-10, 1e-12, err_msg=name)

    assert layer.aux_loss_scale is None
    with pytest.raises(AssertionError):
        check(1024)
    pmd.set_aux_loss_scale(model, 0.25)
    check(0.25)
    pmd.set_aux_loss_scale(model, 0.25, scaler)
    check(256)
    scaler._scale = scaler._scale * 0.5  # as `update` does after an overflow
    check(128)
    pmd.set_aux_loss_scale(model, scaler=paddle.amp.GradScaler(enable=False))
    check(1)


@each_kind
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recompute_keeps_the_losses_of_a_padded_batch(device, rng, kind, use_reentrant):
    from paddle.distributed.fleet.utils import recompute

    layer, (x, grad) = case.make(kind, **LOSSES), rng.normal(size=(2, 9, H))
    pmd.set_aux_loss_scale(layer, 0.5, case.scaler_at(8))
    mask = tensor(np.arange(9) % 3 > 0)
    options = {"use_reentrant": use_reentrant, "preserve_rng_state": False}
    expected = fused_case.step(layer, x, grad, lambda x: layer(x, None, mask))
    found = fused_case.step(layer, x, grad, lambda x: recompute(layer, x, None, mask, **options))
    for name, values in expected.items():
        assert_bits(found[name], values)


def everything_layer():
    paddle.seed(1)
    options = {"selection_bias": True, "capacity_factor": 0.8, "aux_loss_global": True}
    layer = pmd.FusedMoE(16, 8, E, 2, **options, **LOSSES)
    pmd.set_aux_loss_scale(layer, 0.25, scaler := case.scaler_at(64))
    return layer, scaler


def test_the_host_reads_nothing(device, rng):
    layer, x = everything_layer()[0], rng.normal(size=(2, 5, 16)).astype(np.float32)
    with counting_collectives() as calls:
        backward(layer(tensor(x, grad=True), tensor(np.array([5, 2]))), x)
    assert calls == []


def test_a_graph_replays_masks_losses_a_scale_and_the_bias_counts(gpu, rng):
    def draw():
        arrays = rng.normal(size=(60, 16)).astype(np.float32), rng.random(60) < 0.7
        return [tensor(one) for one in (*arrays, rng.integers(1, 999, 1).astype(np.float32))]

    def step(layer):
        leaf = x.detach()
        leaf.stop_gradient = False
        for parameter in layer.parameters():
            parameter.clear_gradient(False)
        paddle.autograd.backward([out := layer(leaf, mask=mask)], [grad])
        grads = [one.grad for one in (leaf, *layer.parameters())]
        return [out, layer.aux_loss, layer.z_loss, *grads]

    (x, mask, scale), grad = draw(), draw()[0]
    (captured, first), (eager, second) = everything_layer(), everything_layer()
    first._scale = second._scale = scale
    for layer in (captured, eager):
        step(layer)
    for parameter in captured.parameters():
        parameter.clear_gradient(False)
    paddle.device.synchronize()
    graph, results = capture(lambda: step(captured))
    for _ in range(3):
        for _ in range(2):
            for target, values in zip((x, mask, scale), draw()):
                target.copy_(values, True)
            graph.replay()
            for found, expected in zip(results, step(eager)):
                assert_bits(found, array(expected))
            assert_array_equal(captured.counts.dropped, eager.counts.dropped)
        for layer in (captured, eager):
            layer.update_selection_bias(0.02)
        assert_bits(captured.router.selection_bias, array(eager.router.selection_bias))
    assert array(captured.router.selection_bias).any()
    graph.reset()


def test_a_router_that_cannot_learn_is_warned_of(device):
    logits = tensor(np.zeros((2, E), np.float32), grad=True)
    makers = [lambda kind=kind, **options: kind(H, 2, E, 1, **options) for kind in KINDS]
    makers += [lambda **options: pmd.TopKRouter(H, E, 1, **options)]
    for make in [*makers, lambda **options: pmd.topk_route(logits, 1, **options)]:
        with pytest.warns(UserWarning, match="renormalize=False"):
            make()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*renormalize")
            make(renormalize=False)
            pmd.TopKRouter(H, E, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"z_loss_weight": -1}, "z_loss_weight is -1"),
        ({"aux_loss_global": "no"}, "aux_loss_global is 'no'"),
        ({"aux_loss_global": True, "aux_loss_per_sequence": True}, "both on"),
        ({"z_loss_weight": 1, "router": paddle.nn.Identity()}, "z_loss_weight has no effect"),
        ({"aux_loss_global": True, "router": paddle.nn.Identity()}, "aux_loss_global has no"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pmd.MoELayer(H, 2, E, 2, **options)


def test_a_bad_scale_is_named():
    layer = pmd.MoELayer(H, 2, E, 2)
    with pytest.raises(TypeError, match="scaler is of type float"):
        pmd.set_aux_loss_scale(layer, scaler=1024.0)
    with pytest.raises(ValueError, match="factor is 0"):
        pmd.set_aux_loss_scale(layer, 0)


def test_the_z_loss_cannot_be_traced():
    layer = paddle.jit.to_static(pmd.FusedMoE(H, 2, E, 2, z_loss_weight=1), full_graph=True)
    with pytest.raises(RuntimeError, match="z_loss_weight cannot be traced"):
        layer(paddle.ones([3, H]))
