"""Checkpoints on one rank."""

import json
import os
import zlib
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import layer_reference as ref
from support import paddle
from support import training_case as case
from support.capabilities import require_gpu_kernel

import paddle_moe_dispatch as pmd

pytestmark = pytest.mark.usefixtures("device")

OPTIMIZERS = {
    "AdamW": case.adamw,
    "SGD": lambda model: paddle.optimizer.SGD(0.1, model.parameters()),
    "Momentum": lambda model: paddle.optimizer.Momentum(
        0.01, parameters=[{"params": model.parameters()}]
    ),
    "RMSProp": lambda model: paddle.optimizer.RMSProp(0.01, parameters=model.parameters()),
}


def assert_state(model, expected):
    for key, values in ref.state_of(model).items():
        assert_array_equal(values, expected[key], key)


@pytest.mark.parametrize("saved_at", [0, 3])
@pytest.mark.parametrize("make_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_resumed_run_repeats_bit_for_bit(tmp_path, make_optimizer, saved_at):
    if make_optimizer is OPTIMIZERS["RMSProp"]:
        require_gpu_kernel("rmsprop")
    model, fresh = case.make_model(), case.make_model(seed=1)
    optimizer = make_optimizer(model)
    case.train(model, optimizer, range(saved_at))
    pmd.save_checkpoint(tmp_path, model, optimizer, extra={"step": np.int64(saved_at)})
    expected = case.train(model, optimizer, range(3))
    for pair in ((fresh, make_optimizer(fresh)), (model, optimizer)):
        assert pmd.load_checkpoint(tmp_path, *pair) == {"step": saved_at}
        assert case.train(*pair, range(3)) == expected


def test_half_precision_keeps_its_master_weights(tmp_path):
    def make(seed):
        paddle.seed(seed)
        model = pmd.MoELayer(4, 4, 2, 1).to(dtype="bfloat16")
        return model, paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)

    saved, loaded = make(1), make(2)
    pmd.save_checkpoint(tmp_path, *saved)
    pmd.load_checkpoint(tmp_path, *loaded)
    for ours, theirs in zip(saved[0].parameters(), loaded[0].parameters()):
        assert theirs.dtype == paddle.bfloat16
        assert_array_equal(ours.numpy(), theirs.numpy())
        masters = saved[1]._master_weights[ours.name], loaded[1]._master_weights[theirs.name]
        assert_array_equal(masters[0].numpy(), masters[1].numpy())


def test_version_1_as_documented_opens(tmp_path):
    """Written by hand. Stored checkpoints must keep opening, so never edit what this writes."""
    weights = {"router.weight": [[1, 2]], "experts.0.weight": [[3]], "experts.1.weight": [[4]]}
    state = {f"{key}/velocity": np.negative(values) for key, values in weights.items()}
    files = {}
    for name, tensors in (("rank-00000.pdparams", weights), ("rank-00003.pdopt", state)):
        path = tmp_path / "save-000009" / name
        paddle.save({k: paddle.to_tensor(v, "float32") for k, v in tensors.items()}, str(path))
        files[f"save-000009/{name}"] = {
            "bytes": path.stat().st_size,
            "crc32": zlib.crc32(path.read_bytes()),
            "tensors": {k: {"shape": np.shape(v), "dtype": "float32"} for k, v in tensors.items()},
        }
    manifest = {"format": "paddle_moe_dispatch.checkpoint", "version": 1, "extra": [5]}
    manifest |= {"layers": {"": {"num_experts": 2}}, "files": files}
    manifest |= {"optimizer": {"type": "Momentum", "schedule": None}}
    (tmp_path / "checkpoint.json").write_text(json.dumps(manifest))
    model = pmd.MoELayer(1, 1, 2, 1, experts=lambda _: paddle.nn.Linear(1, 1, bias_attr=False))
    optimizer = paddle.optimizer.Momentum(1.0, 0.5, model.parameters())
    assert pmd.load_checkpoint(tmp_path, model, optimizer) == [5]
    assert_state(model, weights)
    (model(paddle.ones([1, 1])).sum() * 0).backward()
    optimizer.step()
    assert_state(model, {key: np.multiply(values, 1.5) for key, values in weights.items()})


def test_paddle_reads_the_weights_by_path_and_expert_id(tmp_path):
    model = case.make_model()
    pmd.save_checkpoint(tmp_path, model)
    stored = paddle.load(str(tmp_path / "save-000001/rank-00000.pdparams"), return_numpy=True)
    assert_state(model, stored)
    for key in ("experts.7.gate_proj", "experts.7.up_proj", "shared_experts.down_proj", "router"):
        assert f"moe.0.{key}.weight" in stored
    assert "moe.1.router.selection_bias" in stored


@pytest.mark.parametrize("call", ["paddle.save", "os.fsync", "os.replace"])
def test_a_save_cut_short_keeps_the_previous_one(tmp_path, call):
    first, model = case.make_model(), case.make_model(seed=1)
    pmd.save_checkpoint(tmp_path, first, extra=1)
    (tmp_path / "notes").mkdir()
    with mock.patch(call, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        pmd.save_checkpoint(tmp_path, model, extra=2)
    assert pmd.load_checkpoint(tmp_path, model) == 1
    assert_state(model, ref.state_of(first))
    pmd.save_checkpoint(tmp_path, model, extra=3)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.json", "notes", "save-000003"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_experts": 2}, "has 4 experts at ''; the model has 2"),
        ({"intermediate_size": 5}, r"experts.0.gate_proj.weight has shape \[4, 3\]"),
        ({"selection_bias": True}, "lacks router.selection_bias"),
        ({"shared_intermediate_size": 0}, "has shared_experts.down_proj.weight, which the model"),
    ],
)
def test_another_shape_is_refused_by_name(tmp_path, options, message):
    sizes = {"intermediate_size": 3, "num_experts": 4, "top_k": 1, "shared_intermediate_size": 2}
    pmd.save_checkpoint(tmp_path, pmd.MoELayer(4, **sizes))
    model = pmd.MoELayer(4, **sizes | options)
    before = ref.state_of(model)
    with pytest.raises(ValueError, match=message):
        pmd.load_checkpoint(tmp_path, model)
    assert_state(model, before)


def test_other_refusals(tmp_path):
    model, manifest = case.make_model(), tmp_path / "checkpoint.json"
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        pmd.load_checkpoint(tmp_path, model)
    with pytest.raises(TypeError, match="a set cannot be stored"):
        pmd.save_checkpoint(tmp_path, model, extra={1})
    pmd.save_checkpoint(tmp_path, model, OPTIMIZERS["SGD"](model))
    with pytest.raises(ValueError, match="state of SGD; expected AdamW"):
        pmd.load_checkpoint(tmp_path, model, case.adamw(model))
    with pytest.raises(ValueError, match="has dtype float32 in the checkpoint"):
        pmd.load_checkpoint(tmp_path, case.make_model().to(dtype="float64"))
    weights = next(tmp_path.glob("*/*.pdparams"))
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(ValueError, match="pdparams is not as it was written"):
        pmd.load_checkpoint(tmp_path, model)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    for call in (pmd.load_checkpoint, pmd.save_checkpoint):
        with pytest.raises(ValueError, match="format version 99"):
            call(tmp_path, model)
