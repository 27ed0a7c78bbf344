"""`FusedMoE` and `MoELayer` load each other's checkpoints and states."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import fused_case as case
from support import paddle, release
from support import training_case as training
from support.checkpoints import stored
from support.ranks import GLOO, NCCL, on_one_rank, on_ranks

import paddle_moe_dispatch as pmd

H, INNER, E = 4, 3, 4


def start(world, seed, kind, **options):
    model = training.make_model(seed, kind=kind, **options)
    is_spread = world.size > 1 and options.get("expert_parallel", True)
    wrapped = paddle.DataParallel(model) if is_spread else model
    return wrapped, pmd.distributed_optimizer(training.adamw(model), wrapped)


def scenario_each_class_resumes_the_other_at_another_placement(world):
    def train(run, steps):
        return training.train(*run, steps, world.rank, world.size)

    placements = [world.rng.integers(0, world.size, training.E).tolist() for _ in range(2)]
    biased = {"activation": "gelu", "expert_bias": True}
    for number, options in enumerate([biased, {}][: 1 if world.is_slow else 2]):
        first, second = (world.folder / f"{name}{number}" for name in ("first", "second"))
        fused = start(world, 1, pmd.FusedMoE, placement=placements[0], **options)
        train(fused, range(1))
        pmd.save_checkpoint(first, *fused)
        expected = train(fused, range(1, 3))

        plain = start(world, 2, case.looped, placement=[world.size - 1] * training.E, **options)
        pmd.load_checkpoint(first, *plain)
        pmd.save_checkpoint(second, *plain)
        case.assert_close(stored(second), stored(first), 0)
        assert_allclose(train(plain, range(1, 3)), expected, rtol=1e-5)

        moved = start(world, 3, pmd.FusedMoE, placement=placements[1], **options)
        pmd.load_checkpoint(second, *moved)
        assert_allclose(train(moved, range(1, 3)), expected, rtol=1e-5)

        alone = start(world, 4, pmd.FusedMoE, expert_parallel=False, **options)
        pmd.load_checkpoint(first, *alone)  # each stack from every rank's file
        assert_allclose(training.train(*alone, range(1, 3)), expected, rtol=1e-5)


def scenario_a_hook_that_copies_the_state_loses_no_expert(world):
    paddle.seed(1)
    layer = pmd.FusedMoE(H, INNER, E, 1)
    layer.register_state_dict_hook(lambda state: {key: one.clone() for key, one in state.items()})
    pmd.save_checkpoint(world.folder, layer)
    paddle.seed(1)
    expected = case.whole_state(pmd.MoELayer(H, INNER, E, 1, expert_parallel=False))
    case.assert_close(stored(world.folder), expected, 0)
    other = pmd.FusedMoE(H, INNER, E, 1)
    other.register_state_dict_hook(lambda state: {key: one.clone() for key, one in state.items()})
    pmd.load_checkpoint(world.folder, other)
    case.assert_close(case.whole_state(other), expected, 0)


test_one_rank = on_one_rank(__name__, is_slow=False)
test_on_gloo = on_ranks(__name__, GLOO[:1], is_slow=False)
test_on_nccl = on_ranks(__name__, NCCL[:1], is_slow=True)


@pytest.mark.parametrize("folder", release.CHECKPOINTS, ids=release.name_of)
def test_a_released_checkpoint_resumes(device, folder):
    options = {"selection_bias": True, "shared_intermediate_size": 2}
    layer = pmd.FusedMoE(release.H, 2, release.E, release.K, **options)
    rate = paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)
    optimizer = paddle.optimizer.AdamW(rate, parameters=layer.parameters())
    pmd.load_checkpoint(folder / "checkpoint", layer, optimizer)
    outputs = [release.train_step(layer, optimizer) for _ in range(2)]
    assert_allclose(outputs, json.loads((folder / "next_outputs.json").read_text()), atol=1e-5)


def test_half_precision_keeps_its_master_weights(device, tmp_path):
    def make(seed, kind):
        paddle.seed(seed)
        model = kind(H, INNER, E, 1).to(dtype="bfloat16")
        return model, paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)

    loaded = make(2, pmd.FusedMoE)
    pmd.save_checkpoint(tmp_path / "plain", *make(1, pmd.MoELayer))
    pmd.load_checkpoint(tmp_path / "plain", *loaded)
    pmd.save_checkpoint(tmp_path / "fused", *loaded)
    expected = stored(tmp_path / "plain")
    assert "experts.3.up_proj.weight/master_weight" in expected
    case.assert_close(stored(tmp_path / "fused"), expected, 0)


def test_a_layer_that_a_model_holds_twice(device, tmp_path):
    saved, loaded, given = (paddle.nn.LayerList([pmd.FusedMoE(H, INNER, E, 1)] * 2) for _ in "abc")
    pmd.save_checkpoint(tmp_path, saved)
    pmd.load_checkpoint(tmp_path, loaded)
    assert given.set_state_dict(stored(tmp_path)) == ([], [])
    assert "1.experts.3.down_proj.weight" in stored(tmp_path)
    for model in (loaded, given):
        case.assert_close(case.whole_state(model), case.whole_state(saved), 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intermediate_size": 5}, r"experts.0.gate_proj.weight has shape \[4, 3\].*\[4, 5\]"),
        ({"expert_bias": True}, "lacks experts.0.gate_proj.bias"),
        ({"activation": "relu"}, "has experts.0.gate_proj.weight, which the model lacks"),
    ],
)
def test_another_structure_is_refused_by_name(tmp_path, options, message):
    sizes = {"intermediate_size": INNER, "num_experts": E, "top_k": 1}
    pmd.save_checkpoint(tmp_path, pmd.FusedMoE(H, **sizes))
    with pytest.raises(ValueError, match=message):
        pmd.load_checkpoint(tmp_path, pmd.FusedMoE(H, **sizes | options))


def test_state_for_only_some_of_a_stacks_experts_is_refused(tmp_path):
    plain, fused = pmd.MoELayer(H, INNER, E, 1), pmd.FusedMoE(H, INNER, E, 1)
    plain.experts["2"].up_proj.weight.stop_gradient = True
    pmd.save_checkpoint(tmp_path, plain, training.adamw(plain))
    with pytest.raises(ValueError, match=r"lacks experts\.2\.up_proj\.weight/"):
        pmd.load_checkpoint(tmp_path, fused, training.adamw(fused))


@pytest.mark.parametrize("method", ["set_state_dict", "set_dict", "load_dict"])
def test_a_model_takes_either_classs_keys(device, method):
    plain, fused = training.make_model(1), training.make_model(1, kind=pmd.FusedMoE)
    for source in (plain, fused):
        model, state = training.make_model(2, kind=pmd.FusedMoE), source.state_dict()
        keys = list(state)
        assert getattr(model, method)(state_dict=state) == ([], []) and list(state) == keys
        case.assert_close(case.whole_state(model), case.whole_state(plain), 0)


def test_set_state_dict_reports_parts_as_a_moe_layer_does():
    state = pmd.gather_state_dict(pmd.MoELayer(H, INNER, E + 1, 1))
    del state["router.weight"], state["experts.1.up_proj.weight"]
    state["experts.2.down_proj.weight"] = np.zeros((1, 1), np.float32)
    reports, states = [], []
    for kind in (pmd.FusedMoE, pmd.MoELayer):
        paddle.seed(1)
        layer = kind(H, INNER, E, 1)
        with pytest.warns(UserWarning) as warned:
            reports.append([sorted(keys) for keys in layer.set_state_dict(state)])
        assert len(warned) == 3
        states.append(case.whole_state(layer))
    assert_array_equal(reports[0][0], reports[1][0])
    assert_array_equal(reports[0][1], reports[1][1])
    case.assert_close(*states, 0)
    with pytest.raises(
        ValueError, match=r"experts\.0\.up_proj\.weight is float64; expected float32"
    ):
        pmd.FusedMoE(H, INNER, 1, 1).set_state_dict(
            state | {"experts.0.up_proj.weight": np.zeros((H, INNER))}
        )
