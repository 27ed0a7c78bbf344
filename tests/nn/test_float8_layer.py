"""`FusedMoE` with `float8_experts`, and with `float8_weights`."""

import copy
import functools
import pickle
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import float8_experts as model
from support import fused_case as case
from support import paddle
from support import reference as ref
from support.arrays import array, assert_bits, tensor
from support.capabilities import require_gpu_kernel
from support.dispatch_case import PEER
from support.internals import forced_amp
from support.ranks import NCCL, TWO, on_ranks
from support.saved_models import assert_in_a_fresh_process
from support.streams import capture

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._native.functions import FUNCTIONS
from paddle_moe_dispatch._paddle.tensors import overwrite
from paddle_moe_dispatch.dispatch import across_ranks
from paddle_moe_dispatch.ops import float8_weights

H, INNER, E, K = 144, 64, 4, 2


def make(**options):
    paddle.seed(3)
    return pmd.FusedMoE(H, INNER, E, K, **{"float8_experts": True} | options)


def draw(rng, count=40):
    return [rng.normal(size=(count, H)).astype(np.float32) for _ in "xg"]


def for_inference(trained, **options):
    layer = make(float8_weights=True, **options)
    missing, _ = layer.set_state_dict(pmd.gather_state_dict(trained))
    assert not missing
    return layer


def by_the_model(layer, x, grad, dtype="float32"):
    ids, weights = layer.router(tensor(x))[:2]
    values = {name: case.values_of(one) for name, one in layer.experts.named_parameters()}
    x, grad = (ref.widen(ref.narrow(one, dtype), dtype) for one in (x, grad))
    values |= {"x": x, "weights": case.values_of(weights)}
    return model.mlp(values, array(ids), grad, layer.experts.activation, dtype)


def assert_follows_its_weights(layer, x):
    """A new layer has no earlier copy of them. It comes second, since loading it has every layer
    renew its copy."""
    found, fresh = layer(x), make()
    fresh.set_state_dict(layer.state_dict())
    assert_bits(found, array(fresh(x)))


@pytest.mark.parametrize("amp", [None, "bfloat16"])
def test_it_agrees_with_the_model(device, rng, amp):
    layer, (x, grad), dtype = make(expert_bias=True), draw(rng), amp or "float32"
    # Exact in `dtype`, since Paddle 2 casts to bfloat16 on the CPU by cutting bits off.
    x, grad = (ref.widen(ref.narrow(one, dtype), dtype).astype(np.float32) for one in (x, grad))
    with forced_amp("O1" if amp else "O0", "bfloat16"):
        out = layer(tensor(x))
        expected = by_the_model(layer, x, grad, dtype)
        with paddle.no_grad():
            assert_bits(layer(tensor(x)), array(out))
    out.backward(tensor(grad))
    for name, one in [("out", out), *((n, p.grad) for n, p in layer.experts.named_parameters())]:
        assert model.distance(array(one), expected[name]) <= model.tolerance(dtype), name


def test_weights_are_quantised_once_for_each_step(device, rng):
    layer, x = make(), tensor(draw(rng)[0])
    optimizer = paddle.optimizer.SGD(0.1, layer.parameters())
    with mock.patch.dict(FUNCTIONS, requantize=mock.Mock(wraps=FUNCTIONS["requantize"])):
        for _ in range(2):
            for _ in range(3):
                layer(x).backward(x)
            optimizer.step()
        skipped = [call.args[-1] for call in FUNCTIONS["requantize"].call_args_list]
    assert skipped == [False, False, True, True, True, True] * 2
    assert_follows_its_weights(layer, x)


def one_weight_raised(parameter):
    """It is not among those that the device samples."""
    values = array(parameter)
    values[:, 0, 1] = 4
    return tensor(values)


def by_a_step(layer, folder):
    down = layer.experts.down
    down.backward(down.detach() - one_weight_raised(down))
    paddle.optimizer.SGD(1.0, [down]).step()


def by_a_checkpoint(layer, folder):
    other = copy.deepcopy(layer)
    other.experts.down.set_value(one_weight_raised(other.experts.down))
    pmd.save_checkpoint(folder, other)
    layer(paddle.ones([1, H]))
    pmd.load_checkpoint(folder, layer)


def writing(write):
    def change(layer, _):
        with paddle.no_grad():
            write(layer.experts.down, one_weight_raised(layer.experts.down))

    return change


CHANGES = {
    "step": by_a_step,
    "apply_gradients": writing(
        lambda old, new: paddle.optimizer.SGD(1.0, [old]).apply_gradients([(old, old - new)])
    ),
    "checkpoint": by_a_checkpoint,
    "set_value": writing(lambda old, new: old.set_value(new)),
    "copy_": writing(lambda old, new: old.copy_(new, False)),
    "assign": writing(lambda old, new: paddle.assign(new, old)),
    "unseen": writing(lambda old, _: overwrite(old, array(old) * 2)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_the_weights_is_noticed(device, rng, tmp_path, name):
    layer, x = make(), tensor(draw(rng)[0])
    before = array(layer(x))
    CHANGES[name](layer, tmp_path)
    assert_follows_its_weights(layer, x)
    assert model.distance(array(layer(x)), before) > 0.1


@pytest.mark.parametrize("axis", [1, 2])
def test_an_unseen_change_of_any_band_of_rows_or_columns_is_noticed(device, rng, axis):
    values = rng.normal(size=(1, 512, 768)).astype(np.float32)
    parameter, kept = tensor(values), float8_weights.QuantizedCopy()
    kept.of(parameter, False)
    for band in np.split(values, 256, axis)[::15]:
        band *= -1
        overwrite(parameter, values)
        expected = float8_weights.quantize_weights(parameter)[0]
        assert_bits(kept.of(parameter, False)[0], array(expected))


def test_a_backward_pass_has_the_weights_of_its_forward_pass(device, rng):
    layer, inputs = make(), draw(rng)
    expected = case.step(layer, *inputs)

    def with_other_weights_in_between(x):
        out, own = layer(x), {key: array(one) for key, one in layer.experts.state_dict().items()}
        layer.experts.set_state_dict({key: one * 2 for key, one in own.items()})
        with paddle.no_grad():
            layer(x)
        layer.experts.set_state_dict(own)
        return out

    case.assert_close(case.step(layer, *inputs, with_other_weights_in_between), expected, 0)


def test_a_copy_that_a_graph_reads_stays_where_it_is(device):
    experts = make().experts
    experts.eval()
    experts.float8_operands()
    with mock.patch.object(float8_weights, "is_capturing", return_value=True):
        captured = experts.float8_operands().down
    experts.down.set_value(one_weight_raised(experts.down))
    experts.float8_operands()
    for found, expected in zip(captured, float8_weights.quantize_weights(experts.down)):
        assert_bits(found, array(expected))


@pytest.mark.parametrize("is_training", [True, False])
def test_a_graph_follows_the_weights(gpu, rng, is_training):
    layer, x = make(), tensor(draw(rng)[0])
    layer.train() if is_training else layer.eval()
    with paddle.no_grad():
        layer(x)
        paddle.device.synchronize()
        graph, out = capture(lambda: layer(x))
    CHANGES["step" if is_training else "unseen"](layer, None)
    graph.replay()
    found = array(out)
    assert_bits(layer(x), found)
    assert_follows_its_weights(layer, x)
    graph.reset()


def test_copies_and_casts(device, rng):
    trained, x = make(expert_bias=True), tensor(draw(rng)[0])
    expected = array(trained(x))
    for layer in (trained, for_inference(trained, expert_bias=True)):
        assert_bits(copy.deepcopy(layer)(x), expected)
        if paddle.__version__ >= "3":  # Paddle 2 pickles no parameter
            assert_bits(pickle.loads(pickle.dumps(layer))(x), expected)
        for cast in (lambda one: one.to(dtype="float64"), lambda one: one.astype("float64")):
            other = copy.deepcopy(layer)
            cast(other)
            out = other(x.astype(other.router.weight.dtype))  # Paddle 3.3's astype casts nothing
            assert model.distance(array(out), expected) < 0.002


def test_float8_weights_take_a_byte_each_and_pass_gradients_on(device, rng):
    trained, inputs = make(), draw(rng)
    layer = make(float8_weights=True)
    assert layer.set_state_dict(trained.state_dict()) == ([], [])
    held = sum(array(one).nbytes for one in layer.experts.state_dict().values())
    assert E * 3 * H * INNER < held < 1.01 * E * 3 * H * INNER
    expected, found = case.step(trained, *inputs), case.step(layer, *inputs)
    assert found.keys() == {"out", "x", "router.weight"}
    for name, values in found.items():
        assert_bits(values, expected[name])


@pytest.mark.parametrize("is_stacked", [True, False])
@pytest.mark.parametrize("is_quantized", [True, False])
def test_a_matrix_of_another_shape_leaves_the_scales_too(device, is_stacked, is_quantized):
    layer, other = for_inference(make()), pmd.FusedMoE(H, INNER // 2, E, K)
    if is_quantized:
        wide, other = other, pmd.FusedMoE(H, INNER // 2, E, K, float8_weights=True)
        other.set_state_dict(wide.state_dict())
    before = {key: array(one) for key, one in layer.experts.state_dict().items()}
    with pytest.warns(UserWarning, match="shape"):
        layer.set_state_dict(other.state_dict() if is_stacked else pmd.gather_state_dict(other))
    for key, one in layer.experts.state_dict().items():
        assert_bits(one, before[key])


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"float8_weights": True}, {"weights_on_input": True}], ids=str
)
def test_to_static_trains(device, rng, full_graph, options):
    if not full_graph and paddle.__version__ < "3":
        pytest.skip("the bytecode tracer of Paddle 2.6 fails on the layers")
    require_gpu_kernel("sum")
    layer, inputs = make(**options), draw(rng)
    traced = paddle.jit.to_static(paddle.nn.Sequential(layer), full_graph=full_graph)
    for factor in (1, 2):
        layer.set_state_dict({key: one * factor for key, one in make().state_dict().items()})
        case.assert_close(case.step(layer, *inputs, traced), case.step(layer, *inputs))


def test_saved_layers_run_in_a_fresh_process(device, rng, tmp_path):
    trained, expected = make(), {}
    for name, layer in {"trained": trained, "served": for_inference(trained)}.items():
        layer.eval()
        x, _ = draw(rng, 9)
        expected[f"{name}-9"] = by_the_model(trained, x, x)["out"]
        np.savez(tmp_path / f"{name}-9.npz", x)
        spec = [paddle.static.InputSpec([None, H], "float32", "input_0")]
        paddle.jit.save(layer, str(tmp_path / name), spec)
    assert_in_a_fresh_process(tmp_path, expected, functools.partial(assert_allclose, atol=2e-3))


def test_wrong_options_are_named():
    with pytest.raises(TypeError, match="float8_experts"):
        make(float8_experts="e4m3")
    with pytest.raises(ValueError, match="float8_weights needs float8_experts"):
        make(float8_experts=False, float8_weights=True)
    with pytest.raises(TypeError, match="float8_experts"):
        pmd.MoELayer(H, INNER, E, K, float8_experts=True)


def spread(world, **options):
    return make(group=world.group, **getattr(world, "options", {}) | options)


def across_ranks_by_the_model(x, grad):
    """There `combine` applies the weights, so each slot is a token with a weight of 1."""
    whole, leaf = make(expert_parallel=False), tensor(x, grad=True)
    ids, weights = whole.router(leaf)[:2]
    values = {name: case.values_of(one) for name, one in whole.experts.named_parameters()}
    values |= {"x": x.astype(float).repeat(K, 0), "weights": np.ones((ids.size, 1))}
    factors = array(weights)[..., None]
    came = (factors * grad[:, None]).reshape(-1, H).astype(float)
    found = model.mlp(values, array(ids).reshape(-1, 1), came, "swiglu", "float32")
    y, by_slot = (found[name].reshape(-1, K, H) for name in ("out", "x"))
    weights.backward(tensor((y * grad[:, None]).sum(2).astype(np.float32)))
    stacks = case.by_expert(whole, {f"experts.{name}": found[name] for name in ("gate_up", "down")})
    return stacks | {"out": (factors * y).sum(1), "x": by_slot.sum(1) + array(leaf.grad)}


def scenario_ranks_agree_with_the_model(world):
    """An expert's rows come in the order of their tokens, wherever those were."""
    sizes = [0 if rank == 2 else 30 + rank for rank in range(world.size)]
    inputs, mine = draw(world.rng, sum(sizes)), np.repeat(range(world.size), sizes) == world.rank
    plain = across_ranks_by_the_model(*inputs)
    scaled = case.step(make(expert_parallel=False, weights_on_input=True), *inputs)
    variants = [{}, {"float8_dispatch": False}, {"placement": [0] * E}, {"weights_on_input": True}]
    for options in variants + [{"ranks_per_node": 2}] * (world.size == 4):
        layer, expected = (
            spread(world, **options),
            scaled if "weights_on_input" in options else plain,
        )
        with mock.patch.object(across_ranks, "dequantize", side_effect=AssertionError):
            found = case.step(layer, *(one[mine] for one in inputs))
        del found["router.weight"]  # of this rank's tokens alone
        wanted = {name: expected[name][mine if name in ("x", "out") else ...] for name in found}
        case.assert_close(found, wanted, 0.002)
        layer.dispatcher.close()


def scenario_chunks_and_bytes(world):
    x = tensor(draw(world.rng)[0])
    layers = [
        spread(world, **one) for one in ({}, {"float8_dispatch": False}, {"overlap_chunks": 3})
    ]
    with paddle.no_grad():
        first, *others = (array(layer(x)) for layer in layers)
    for other in others:
        assert_bits(other, first)
    if layers[0].dispatcher.traffic:
        narrow, wide = (one.dispatcher.traffic.within_node for one in layers[:2])
        assert narrow < 0.7 * wide  # the sums come back as they are
    for layer in layers:
        layer.dispatcher.close()


def scenario_experts_move_and_are_saved(world):
    x, trained = tensor(draw(world.rng)[0]), spread(world)
    whole = make(expert_parallel=False)
    expected = array(whole(x))
    served = for_inference(trained, group=world.group, **getattr(world, "options", {}))
    for layer in (trained, served):
        for placement in ([1, 1, 1, 1], [1, [0, 1], 0, 0]):
            with paddle.no_grad():
                assert_allclose(array(layer(x)), expected, atol=1e-5)
            pmd.rebalance(layer, None, {"": placement})
        with paddle.no_grad():
            assert_allclose(array(layer(x)), expected, atol=1e-5)
    pmd.save_checkpoint(world.folder, served)
    loaded = make(float8_weights=True, expert_parallel=False)
    pmd.load_checkpoint(world.folder, loaded)
    for layer in (loaded, for_inference(served, expert_parallel=False)):
        assert_bits(layer(x), expected)
    for layer in (trained, served):
        layer.dispatcher.close()


def scenario_one_ranks_wrong_rows_raise_on_all(world):
    layer = spread(world, float8_weights=True, always_check=True)
    x = tensor(np.ones((3, H), np.int32 if world.rank else np.float32))
    with pytest.raises((TypeError, ValueError), match="int32"):
        layer(x)
    layer.dispatcher.close()


test_on_ranks = on_ranks(__name__, [*TWO, ("gloo", 4)])
test_peer = on_ranks(__name__, NCCL[:1], options=PEER | {"max_tokens": 40, "max_token_bytes": 2048})
