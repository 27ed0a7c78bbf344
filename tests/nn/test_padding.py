"""`seq_lens` and `mask` on one rank: padding takes no expert, and counts in nothing."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import balancing_case as case
from support import fused_case, paddle
from support import reference as ref
from support.arrays import array, assert_bits, backward, tensor
from support.balancing_case import KINDS, E, H
from support.random_cases import draws, in_any_layout, one_of, size
from support.saved_models import assert_in_a_fresh_process

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.ops.padding import clear_padding

each_kind = pytest.mark.parametrize("kind", KINDS)
LOSSES = {"aux_loss_weight": 2.0, "z_loss_weight": 0.5}
SHARED = {"shared_intermediate_size": 3, "shared_gate": True}
OPTIONS = {
    "losses": LOSSES | SHARED,
    "per_sequence": LOSSES | {"aux_loss_per_sequence": True, "score": "sigmoid"},
    "capacity": {"capacity": 3, "aux_loss_weight": 1.0},
    "capacity_factor": {"capacity_factor": 0.8, "renormalize": False},
    "weights_on_input": {"capacity_factor": 0.5, "weights_on_input": True},
    "expert_choice": {"expert_choice": True, "capacity": 3, "z_loss_weight": 0.5} | SHARED,
}


def test_hooks_and_a_replaced_forward_get_the_lengths(rng):
    layer, seen = pmd.FusedMoE(H, 3, E, 2, expert_choice=True, capacity=2), []
    x, forward = tensor(rng.normal(size=(2, 5, H)).astype(np.float32)), layer.router.forward
    layer.router.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    expected = array(layer(x, [5, 3]))
    layer.router.forward = lambda x, lengths: forward(x, lengths)
    assert_bits(layer(x, [5, 3]), expected)
    assert seen == [[5, 3]] * 2


@each_kind
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("way", ["mask", "list", "tensor"])
def test_against_numpy(device, rng, kind, options, way):
    layer, (x, grad) = case.make(kind, **options), rng.normal(size=(2, 4, 7, H))
    lengths = np.array([7, 0, 2, 5], np.int32)
    mask = np.arange(7) < lengths[:, None]
    if way == "mask":
        mask = rng.permuted(mask, axis=1)
    seq_lens = {"mask": None, "list": lengths.tolist(), "tensor": tensor(lengths)}[way]
    found, state = case.padded_step(layer, x, grad, mask, seq_lens), fused_case.whole_state(layer)
    out, aux_loss, z_loss, ids = case.forward(state, x, mask, options)
    assert_allclose(found["out"], out, atol=1e-12)
    assert not found["x"][~mask].any()
    if ids is not None:
        assert_allclose(float(layer.aux_loss), aux_loss, 1e-12)
        assert_array_equal(layer.counts.slots[0], np.bincount(ids[ids >= 0], minlength=E))
        assert layer.counts.dropped[0] == (ids < 0).sum()
        assert (ids < 0).any() == any("capacity" in name for name in options)
    if "z_loss_weight" in options:
        assert_allclose(float(layer.z_loss), z_loss, 1e-12)

    def total(state):
        out, aux_loss, z_loss, _ = case.forward(state, state["x"], mask, options)
        weighted = layer.aux_loss_weight * (aux_loss or 0) + layer.z_loss_weight * z_loss
        return (out * grad).sum() + weighted

    case.assert_gradients(rng, found, state | {"x": x}, total)
    for name, again in case.padded_step(layer, x, grad, mask, seq_lens).items():
        assert_bits(again, found[name])


@each_kind
def test_two_tokens_that_balance_and_two_of_padding(device, kind):
    layer = case.identity_layer(kind, 2)
    layer(tensor(np.array([[[2, 0], [0, 2], [9, 0], [9, 0]]], np.float32)), seq_lens=[2])
    assert_allclose(float(layer.aux_loss), 1, 1e-6)
    assert layer.counts.slots.tolist() == [[1, 1]]


@each_kind
@pytest.mark.parametrize("shape", [(2, 3), (0, 3)], ids=["all_padding", "no_tokens"])
def test_with_no_real_token_all_is_zero(device, kind, shape):
    layer, x = case.make(kind, capacity_factor=1, **OPTIONS["losses"]), np.ones((*shape, H))
    found = case.padded_step(layer, x, x, np.zeros(shape, bool))
    assert [name for name, values in found.items() if values.any()] == []
    assert float(layer.aux_loss) == float(layer.z_loss) == layer.counts.dropped[0] == 0


@pytest.mark.parametrize("router", [pmd.TopKRouter, pmd.ExpertChoiceRouter])
def test_a_router_alone(device, rng, router):
    options = {"capacity": 4} if router is pmd.ExpertChoiceRouter else {}
    router, x = router(H, E, 2, **options), rng.normal(size=(1, 9, H)).astype(np.float32)
    mask = np.array([[0, 1, 0, 0, 1, 1, 0, 1, 1]], bool)

    def run(x, **padding):
        router.clear_gradients()
        ids, weights, *loss = router(tensor(x), **padding)
        backward([weights, *loss], [array(weights), *(array(one) for one in loss)])
        return array(ids), array(weights), array(router.weight.grad), *map(array, loss)

    found = run(np.where(mask[..., None], x, np.nan), mask=tensor(mask))
    assert (found[0][~mask[0]] == -1).all() and not found[1][~mask[0]].any()
    real = [found[0][mask[0]], found[1][mask[0]], *found[2:]]
    for values, expected in zip(real, run(x[:, mask[0]])):
        assert_allclose(values, expected, 1e-5, 1e-6)


def test_the_capacity_of_real_tokens_keeps_what_an_unpadded_batch_does(place):
    for rng in draws(12):
        experts, tokens = size(rng, 2, 40), one_of(rng, size(rng, 1, 300), 2500)
        options = {"capacity_factor": one_of(rng, 0.1, 0.7, 1, 1.1), "renormalize": False}
        layer = pmd.FusedMoE(4, 2, experts, min(size(rng, 1, 4), experts), **options)
        x = rng.integers(-1, 2, (tokens, 4)).astype(np.float32)  # so that weights tie
        mask = (rng.random(tokens) < rng.random()) | (np.arange(tokens) == 0)
        layer.router.weight.set_value(rng.integers(-8, 8, (4, experts)).astype(np.float32) / 8)
        found, counts = array(layer(tensor(x), mask=tensor(mask))), layer.counts
        assert_allclose(found[mask], array(layer(tensor(x[mask]))), 1e-5, 1e-6)
        assert_array_equal(counts.slots, layer.counts.slots)
        assert_array_equal(counts.dropped, layer.counts.dropped)


def test_rows_of_any_width_dtype_and_layout_are_cleared(place):
    for rng in draws(30):
        dtype, put = one_of(rng, "float16", "float32", "float64"), in_any_layout(rng)
        shape = (size(rng, 1, 9), size(rng, 1, 40), size(rng, 1, 70))
        values, mask = ref.narrow(rng.normal(size=shape), dtype), rng.random(shape[:2]) < 0.6
        x = put(np.where(mask[..., None], values, np.nan).astype(dtype), grad=True)
        cleared, is_token = clear_padding(x, None, tensor(mask))
        backward(cleared, values)
        assert_bits(is_token, mask.ravel())
        for found in (cleared, x.grad):
            assert_bits(found, np.where(mask[..., None], values, 0).astype(dtype))


class ByLength(paddle.nn.Layer):
    def forward(self, x, seq_lens=None, mask=None):
        self.given = [seq_lens, mask]
        return (x[..., :1] > 0).astype("int64"), x[..., 1:2]


def test_a_router_of_ones_own_gets_the_padding_as_it_was_given(device):
    layer, x = pmd.MoELayer(H, 2, E, 1, router=ByLength()), paddle.ones([1, 2, H])
    layer(x, "anything")
    assert layer.router.given == ["anything", None]
    layer(x, mask=(mask := tensor(np.ones((1, 2), bool))))
    assert layer.router.given[0] is None and layer.router.given[1] is mask


@pytest.mark.parametrize("expert_choice", [False, True])
def test_a_hook_on_the_router_sees_its_usual_results(device, expert_choice):
    layer, shapes = pmd.MoELayer(H, 2, E, 2, expert_choice=expert_choice), []
    layer.router.register_forward_post_hook(
        lambda _, __, results: shapes.append([one.ndim for one in results])
    )
    layer(paddle.ones([1, 2, H]), [1])
    layer(tensor(np.ones((0, 2, H), np.float32)))
    assert shapes == [[2, 2] if expert_choice else [2, 2, 0]] * 2


@each_kind
@pytest.mark.parametrize(
    ("padding", "message"),
    [
        ({"seq_lens": [3, 4]}, r"seq_lens\[1\] is 4; expected 0 to 3"),
        ({"seq_lens": [3]}, r"seq_lens has shape \[1\]"),
        ({"seq_lens": np.array([1, -1])}, r"seq_lens\[1\] is -1"),
        ({"seq_lens": np.ones(2, np.float32)}, "seq_lens has dtype float32"),
        ({"mask": np.ones((2, 3), np.int64)}, "mask has dtype int64; expected bool"),
        ({"mask": np.ones((3, 2), bool)}, r"mask has shape \[3, 2\]; expected x's leading shape"),
        ({"mask": [True] * 6}, "mask is of type list"),
        ({"seq_lens": [1, 1], "mask": np.ones((2, 3), bool)}, "both given"),
    ],
)
def test_bad_padding_is_named(kind, padding, message):
    given = {k: tensor(v) if isinstance(v, np.ndarray) else v for k, v in padding.items()}
    with pytest.raises((ValueError, TypeError), match=message):
        kind(H, 2, E, 2)(paddle.ones([2, 3, H]), **given)


def test_padding_in_pinned_memory(gpu, rng):
    layer, x = pmd.FusedMoE(H, 2, E, 2), tensor(rng.normal(size=(2, 3, H)).astype(np.float32))
    expected, lengths = array(layer(x, [3, 1])), np.array([3, 1])
    for name, values in {"seq_lens": lengths, "mask": np.arange(3) < lengths[:, None]}.items():
        pinned = paddle.to_tensor(values, place=paddle.CUDAPinnedPlace())
        assert_bits(layer(x, **{name: pinned}), expected)


class Padded(paddle.nn.Layer):
    def __init__(self, layer, name):
        super().__init__()
        self.layer, self.by_mask = layer, name == "mask"

    def forward(self, x, padding):
        return self.layer(x, None, padding) if self.by_mask else self.layer(x, padding)


def padded_batch(rng, name, length):
    lengths = np.array([length, length // 2])
    mask = np.arange(length) < lengths[:, None]
    x = np.where(mask[..., None], rng.normal(size=(2, length, H)), np.nan).astype(np.float32)
    return x, mask if name == "mask" else lengths


def test_saved_layers_take_padding(device, rng, tmp_path):
    expected, spec = {}, paddle.static.InputSpec
    models = {"mask": pmd.FusedMoE(H, 4, E, 2, **LOSSES)}
    if device == "cpu":  # these hold operators of Paddle's own too
        models["seq_lens"] = pmd.FusedMoE(H, 4, E, 2, expert_choice=True, capacity=2)
        models["looped"] = pmd.MoELayer(H, 4, E, 2, **SHARED)
    for name, layer in models.items():
        model = Padded(layer, name)
        model.eval()
        for length in (1, 9):
            x, padding = padded_batch(rng, name, length)
            if name == "mask":
                x, padding = x.reshape(-1, H), padding.ravel()
            expected[f"{name}-{length}"] = array(model(tensor(x), tensor(padding)))
            np.savez(tmp_path / f"{name}-{length}.npz", x, padding)
        second = spec([None] * padding.ndim, padding.dtype.name, "input_1")
        specs = [spec([None] * (x.ndim - 1) + [H], "float32", "input_0"), second]
        paddle.jit.save(model, str(tmp_path / name), specs)
    close = functools.partial(assert_allclose, atol=1e-5, equal_nan=False)
    assert_in_a_fresh_process(tmp_path, expected, close)


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("name", ["mask", "seq_lens"])
def test_to_static_trains_with_padding(rng, full_graph, name):
    if not full_graph and paddle.__version__ < "3":
        pytest.skip("the bytecode tracer of Paddle 2.6 does not run on every Python")
    options = {"expert_choice": True, "capacity": 2} if name == "seq_lens" else {}
    if not full_graph:
        options = options | {"z_loss_weight": 1} if options else LOSSES | {"capacity_factor": 0.7}
    model, runs = Padded(pmd.FusedMoE(H, 4, E, 2, **SHARED, **options), name), []
    x, padding = padded_batch(rng, name, 6)
    for _ in range(2):
        leaf = tensor(x, grad=True)
        backward(model(leaf, tensor(padding)), x)
        runs.append([array(one.grad) for one in (leaf, *model.parameters())])
        model.clear_gradients()
        model = paddle.jit.to_static(model, full_graph=full_graph)
    for eager, traced in zip(*runs):
        assert_allclose(traced, eager, 1e-4, 1e-6, equal_nan=False)
