"""What `patch` puts into a block, on every place, without PaddleFormers."""

import copy
import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from support import paddle
from support.arrays import tensor
from support.formers_blocks import (
    BLOCKS,
    MLP,
    DeepseekV3MoE,
    H,
    Qwen3MoeSparseMoeBlock,
    route,
    weighted_sum,
)
from support.formers_case import (
    assert_same,
    fill,
    lie_end_to_end,
    own_part,
    state_of,
    sum_experts,
    wide,
)
from support.processes import output_of
from support.ranks import TWO_AND_FOUR, on_ranks

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.compat import patch

LISTED = [Qwen3MoeSparseMoeBlock, DeepseekV3MoE]


def model_of(kind, seed=0):
    return fill(paddle.nn.LayerDict({"mlp": kind()}), seed)


def pair(kind, **options):
    original, patched = model_of(kind), model_of(kind)
    assert patch(patched, **options) == 1
    return original, patched


def results_of(model, values):
    x = tensor(values.astype("float32"), grad=True)
    out = model.mlp(x)
    out = out[0] if isinstance(out, tuple) else out
    out.square().sum().backward()
    grads = {name: wide(one.grad) for name, one in model.named_parameters() if one.trainable}
    return {"out": wide(out), "x": wide(x.grad), **grads}


def compare(original, patched, values, tolerance=1e-5):
    found, expected = (results_of(one, values) for one in (patched, original))
    assert_same(found, expected, type(patched.mlp).__name__, tolerance)


@pytest.mark.parametrize("kind", BLOCKS)
def test_results_and_summed_gradients(place, rng, kind):
    original, patched = pair(kind)
    for shape in ([1, 1], [3, 7], [int(rng.integers(2, 200))]):
        compare(original, patched, rng.normal(size=[*shape, H]))


@pytest.mark.parametrize("kind", LISTED)
def test_the_parameters_stay_and_train(device, rng, kind):
    original, patched = model_of(kind), model_of(kind)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizers = [
        paddle.optimizer.AdamW(0.1, epsilon=0.1, parameters=one.parameters(), grad_clip=clip)
        for one in (original, patched)
    ]
    before = patched.state_dict()
    patch(patched)
    for step in range(3):
        compare(original, patched, rng.normal(size=[9, H]), 1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad(set_to_zero=step == 0)
        assert lie_end_to_end(patched.mlp)
    after = patched.state_dict()
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)


def test_loading_saving_casting_and_copying(device, rng, tmp_path):
    values, (original, patched) = rng.normal(size=[9, H]), pair(DeepseekV3MoE)
    patched.mlp(tensor(values.astype("float32")))
    original = model_of(DeepseekV3MoE, seed=1)
    patched.set_state_dict(original.state_dict())
    paddle.save(patched.state_dict(), str(tmp_path / "state"))
    loaded = model_of(DeepseekV3MoE)
    loaded.set_state_dict(paddle.load(str(tmp_path / "state")))
    twin = copy.deepcopy(patched)
    assert twin.mlp.mixer.experts is twin.mlp.experts
    compare(loaded, twin, values)
    patched.to(dtype="float64").to(dtype="float32")
    compare(original, patched, values)
    assert lie_end_to_end(patched.mlp) and lie_end_to_end(twin.mlp)


def test_parameters_in_anothers_buffer_stay_there(device, rng):
    """As a sharding optimizer keeps them, which then updates only its buffer."""
    original, patched = pair(Qwen3MoeSparseMoeBlock)
    with paddle.no_grad():
        buffer, begin = paddle.concat([one.flatten() for one in patched.parameters()]), 0
    for one in patched.parameters():
        buffer._slice(begin, begin := begin + int(one.size))._share_buffer_to(one)
    for _ in range(2):
        compare(original, patched, rng.normal(size=[9, H]))
        with paddle.no_grad():
            for one in (buffer, *original.parameters()):
                one.scale_(0.5)
    assert not lie_end_to_end(patched.mlp)


def test_frozen_and_tied_experts(device, rng):
    models = model_of(Qwen3MoeSparseMoeBlock), model_of(Qwen3MoeSparseMoeBlock)
    for experts in (one.mlp.experts for one in models):
        experts[1].up_gate_proj.weight.trainable = False
        experts[3].down_proj.weight = experts[0].down_proj.weight
    patch(models[1])
    compare(*models, rng.normal(size=[9, H]))
    assert models[1].mlp.experts[1].up_gate_proj.weight.grad is None


@pytest.mark.parametrize("kind", LISTED)
def test_bfloat16(device, rng, kind):
    if device == "cpu" and kind is DeepseekV3MoE:
        pytest.skip("Paddle has no bfloat16 silu on the CPU")
    original, patched = pair(kind)
    values = wide(tensor(rng.normal(size=[33, H]).astype("float32")).astype("bfloat16"))
    original.mlp.experts.to(dtype="bfloat16").to(dtype="float32")
    mix = patched.mlp.experts.to(dtype="bfloat16").forward
    patched.mlp.experts.forward = lambda x, *rest: mix(x.astype("bfloat16"), *rest).astype(x.dtype)
    compare(original, patched, values, 3e-2)


def check_float8_dispatch(kind, rng, **options):
    """The experts get rounded tokens, and the router the exact ones."""
    original, patched = (one.mlp for one in pair(kind, float8_dispatch=True, **options))
    x = tensor(rng.normal(size=[9, H]).astype("float32"))
    rounded = pmd.dequantize(pmd.quantize(x), "float32")
    expected = weighted_sum([one(rounded) for one in original.experts], route(original.gate(x))[2])
    assert_same({"out": wide(patched(x))}, {"out": wide(expected)}, kind.__name__)


@pytest.mark.parametrize("kind", LISTED)
def test_float8_dispatch(device, rng, kind):
    check_float8_dispatch(kind, rng)


def test_the_peer_transport(gpu, rng):
    for kind in LISTED:
        original, patched = pair(kind, transport="peer", max_tokens=16)
        compare(original, patched, rng.normal(size=[9, H]))
        patched.mlp.mixer.dispatcher.close()


@pytest.mark.parametrize("kind", BLOCKS[:3])
def test_export(rng, kind, tmp_path):
    original, patched = pair(kind)
    x = tensor(rng.normal(size=[9, H]).astype("float32"))
    path, spec = str(tmp_path / "model"), paddle.static.InputSpec([None, H])
    paddle.jit.save(paddle.nn.Sequential(patched.mlp), path, [spec])
    np.testing.assert_allclose(paddle.jit.load(path)(x).numpy(), original.mlp(x).numpy(), atol=1e-5)


def test_under_auto_cast(gpu, rng):
    original, patched = pair(Qwen3MoeSparseMoeBlock)
    x = tensor(rng.normal(size=[33, H]).astype("float32"))
    weights, ids = paddle.nn.functional.softmax(original.mlp.gate(x)).topk(2)
    with paddle.amp.auto_cast(dtype="float16"):
        out = patched.mlp.experts(x, ids, weights.detach())
    out.sum().backward()
    assert out.dtype == patched.mlp.experts[0].down_proj.weight.grad.dtype == paddle.float32
    assert_same({"out": wide(out)}, {"out": wide(original.mlp(x))}, "float16", 5e-3)


class OwnExpert(MLP):
    def forward(self, x):
        return 2 * super().forward(x)


class OwnBlock(Qwen3MoeSparseMoeBlock):
    pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.__setitem__(1, OwnBlock()), "1 is a .*OwnBlock; expected one of"),
        (lambda model: model[1].experts.__setitem__(2, OwnExpert()), "1.experts.2 is a OwnExpert"),
        (lambda model: model[1].experts.__setitem__(2, MLP(bias=True)), "1.experts.2 differs from"),
        (lambda model: model[1].experts.__setitem__(2, None), r"holds the experts \[0, 1, 3\]"),
        (lambda model: model[1].experts[2].register_forward_pre_hook(print), "2 has a hook"),
        (lambda model: setattr(model[1], "forward", print), "1 has a replaced forward"),
        (
            lambda model: setattr(model[1].experts[2], "down_proj", paddle.nn.Identity()),
            "1.experts.2.down_proj is a Identity; expected a plain Linear",
        ),
    ],
)
def test_a_refusal_leaves_every_block_unchanged(change, message):
    model = paddle.nn.LayerList([Qwen3MoeSparseMoeBlock(), Qwen3MoeSparseMoeBlock()])
    change(model)
    before = set(vars(model[0]))
    with pytest.raises(ValueError, match=message):
        patch(model)
    assert set(vars(model[0])) == before


def test_mistakes_are_named():
    model = model_of(DeepseekV3MoE)
    for options, kind, message in (
        ({"capacity": 3}, TypeError, "patch has no option capacity"),
        ({"overlap_chunks": 0}, ValueError, "overlap_chunks is 0"),
        ({"transport": "nccl"}, ValueError, "transport"),
        ({"group": 2}, TypeError, "group is of type int"),
        ({"replica_group": pmd.new_group([0])}, ValueError, "replica_group has no effect"),
    ):
        with pytest.raises(kind, match=message):
            patch(model, **options)
    with pytest.raises(TypeError, match="model is of type str"):
        patch("model")
    with paddle.LazyGuard():
        lazy = DeepseekV3MoE()
    with pytest.raises(ValueError, match="has no values yet"):
        patch(lazy)
    assert [patch(model), patch(model), patch(pmd.FusedMoE(4, 4, 2, 2))] == [1, 0, 0]
    with pytest.raises(ValueError, match="mlp is patched already"):
        patch(model, always_check=True)


def test_the_package_does_not_import_paddleformers():
    code = "import sys, paddle_moe_dispatch; print('paddleformers' in sys.modules)"
    assert output_of("-c", code).split()[-1] == "False"


def scenario_spread_experts(world):
    for kind in BLOCKS:
        original, patched = pair(kind, group=paddle.distributed.get_group())
        values = world.rng.normal(size=[world.size, 9, H])[world.rank, world.rank :]
        found, expected = results_of(patched, values), sum_experts(results_of(original, values))
        assert_same(found, own_part(world, expected, found), kind.__name__)
        assert all(one.no_sync for one in patched.mlp.experts.parameters())


def scenario_overlapped_chunks(world):
    """Rank 0 has fewer tokens than chunks."""
    for kind in BLOCKS[:3]:
        original, patched = pair(kind, group=paddle.distributed.get_group(), overlap_chunks=3)
        values = world.rng.normal(size=[world.size, 20, H])[world.rank, : 2 + 5 * world.rank]
        dispatcher = patched.mlp.mixer.dispatcher
        with mock.patch.object(
            dispatcher, "dispatch_async", wraps=dispatcher.dispatch_async
        ) as spy:
            found = results_of(patched, values)
        expected = sum_experts(results_of(original, values))
        assert_same(found, own_part(world, expected, found), kind.__name__)
        assert spy.call_count == 3


def scenario_float8_dispatch(world):
    for kind in LISTED:
        check_float8_dispatch(kind, world.rng, group=paddle.distributed.get_group())


def scenario_idle_ranks(world):
    for kind, chunks in itertools.product(LISTED, [1, 2]):
        original, patched = pair(kind, group=paddle.distributed.get_group(), overlap_chunks=chunks)
        for model in (original, patched):
            model.mlp.gate.weight.set_value(np.tile(np.float32([0.2, 0.1, 0, 0]), (H, 1)))
        values = np.abs(world.rng.normal(size=[world.size, 5, H])[world.rank])
        found, expected = results_of(patched, values), sum_experts(results_of(original, values))
        assert_same(found, own_part(world, expected, found), kind.__name__)


def scenario_distributed_optimizer_makes_one_ranks_update(world):
    group, _ = pmd.expert_groups(2)
    for kind, is_copy in itertools.product(BLOCKS[:3], [False, True]):
        original, patched = pair(kind, group=group)
        patched = copy.deepcopy(patched) if is_copy else patched
        values = world.rng.normal(size=[world.size, 6, H]).astype("float32")
        for model, x in ((original, values), (patched, values[world.rank])):
            clip = paddle.nn.ClipGradByGlobalNorm(0.1)
            optimizer = paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=clip)
            block = paddle.DataParallel(model.mlp) if model is patched else model.mlp
            optimizer = pmd.distributed_optimizer(optimizer, block)
            block(tensor(x)).square().mean().backward()
            optimizer.step()
        found, expected = state_of(patched), state_of(original)
        run = SimpleNamespace(rank=group.rank, size=2)
        assert_same(found, own_part(run, expected, found), kind.__name__)


def scenario_data_parallel_with_every_expert_on_each_rank(world):
    original, patched = pair(DeepseekV3MoE)
    values = world.rng.normal(size=[world.size, 6, H]).astype("float32")
    wrapped = paddle.DataParallel(patched.mlp)
    wrapped(tensor(values[world.rank])).square().mean().backward()
    original.mlp(tensor(values)).square().mean().backward()
    grads = [{k: wide(v.grad) for k, v in one.named_parameters()} for one in (patched, original)]
    assert_same(*grads, "DataParallel")
    assert lie_end_to_end(patched.mlp)


def scenario_one_ranks_error_raises_on_all(world):
    original, patched = pair(Qwen3MoeSparseMoeBlock, group=paddle.distributed.get_group())
    values = world.rng.normal(size=[3, H])
    with pytest.raises(ValueError, match="rank 1"):
        patched.mlp(paddle.ones([3, H + (world.rank == 1)]))
    patched.mlp.experts.to(dtype="float64" if world.rank == 1 else "float32")
    with pytest.raises(TypeError, match=r"rank 1.*mlp.experts are float64"):
        results_of(patched, values)
    patched.mlp.experts.to(dtype="float32")
    found, expected = results_of(patched, values), results_of(original, values)
    np.testing.assert_allclose(found["out"], expected["out"], atol=1e-5)
    with pytest.raises(ValueError, match="spread the experts before wrapping"):
        patch(paddle.DataParallel(original), group=paddle.distributed.get_group())


test_on_ranks = on_ranks(__name__, TWO_AND_FOUR)
