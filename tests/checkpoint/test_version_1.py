"""Checkpoints of version 1 open whole, and run no code."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import paddle, release
from support.checkpoints import assert_same, snapshot, write_version_1

import paddle_moe_dispatch as pmd

pytestmark = pytest.mark.usefixtures("device")
WEIGHTS = "rank-00000.pdparams"


def test_as_documented(tmp_path):
    weights = {"router.weight": [[1, 2]], "experts.0.weight": [[3]], "experts.1.weight": [[4]]}
    weights = {key: np.float32(values) for key, values in weights.items()}
    files = {
        WEIGHTS: {key: paddle.to_tensor(one) for key, one in weights.items()},
        "rank-00003.pdopt": {f"{k}/velocity": paddle.to_tensor(-v) for k, v in weights.items()},
    }
    fields = {"layers": {"": {"num_experts": 2}}, "extra": [5]}
    write_version_1(tmp_path, files, optimizer={"type": "Momentum", "schedule": None}, **fields)
    model = pmd.MoELayer(1, 1, 2, 1, experts=lambda _: paddle.nn.Linear(1, 1, bias_attr=False))
    optimizer = paddle.optimizer.Momentum(1.0, 0.5, model.parameters())
    assert pmd.load_checkpoint(tmp_path, model, optimizer) == [5]
    assert_same(snapshot(model), weights)
    (model(paddle.ones([1, 1])).sum() * 0).backward()
    optimizer.step()
    assert_same(snapshot(model), {key: values * 1.5 for key, values in weights.items()})


def test_every_dtype_shape_and_order(tmp_path, device):
    shapes = [[], [1], [2, 3], [300, 400]] + [[0]] * (device == "cpu")

    def make(seed):
        layer, random = paddle.nn.Layer(), np.random.default_rng(seed)
        for dtype in ["bool", "uint8", "int64", "uint16", "float16", "float32", "complex128"]:
            for number, shape in enumerate(shapes):
                values = np.asarray(random.integers(0, 99, shape)).astype(dtype)
                layer.register_buffer(f"{dtype}_{number}", paddle.to_tensor(values))
        return layer

    def in_fortran_order(tensors, path):
        arrays = {key: np.asarray(one.numpy(), order="F") for key, one in tensors.items()}
        Path(path).write_bytes(pickle.dumps(arrays, 4))

    for name, save in [("paddle", paddle.save), ("fortran", in_fortran_order)]:
        saved, loaded = make(1), make(2)
        write_version_1(tmp_path / name, {WEIGHTS: dict(saved.state_dict())}, save)
        pmd.load_checkpoint(tmp_path / name, loaded)
        assert_same(snapshot(loaded), snapshot(saved))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_a_selection_bias_in_the_layers_dtype(tmp_path, dtype):
    layer = pmd.MoELayer(4, 4, 2, 2, selection_bias=True)
    bias = paddle.to_tensor([1.5, -0.25]).astype(dtype)
    write_version_1(tmp_path, {WEIGHTS: {**layer.state_dict(), "router.selection_bias": bias}})
    pmd.load_checkpoint(tmp_path, layer)
    assert layer.router.selection_bias.dtype == paddle.float32
    assert_array_equal(layer.router.selection_bias.numpy(), [1.5, -0.25])


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("where", ["file", "value", "array"])
def test_a_pickle_runs_nothing(tmp_path, where):
    model, trace = paddle.nn.Linear(1, 1, bias_attr=False), tmp_path / "ran"
    call = Call(os.mkdir, (str(trace),))
    content = {"file": call, "value": {"weight": call}, "array": {"weight": np.array([[call]])}}
    data, before = pickle.dumps(content[where], 4), snapshot(model)
    files = {WEIGHTS: model.state_dict()}
    write_version_1(tmp_path, files, lambda _, path: Path(path).write_bytes(data))
    with pytest.raises(ValueError, match=f"{WEIGHTS} is not a file .* would run posix.mkdir"):
        pmd.load_checkpoint(tmp_path, model)
    assert not trace.exists()
    assert_same(snapshot(model), before)
    pickle.loads(data)
    assert trace.exists()


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(release.RELEASES / "0.1.0/paddle3/checkpoint", tmp_path / "copy")


def test_damage_and_another_schedule_are_refused(released):
    layer, optimizer = release.layer_and_optimizer(seed=2)
    plateau = paddle.optimizer.lr.ReduceOnPlateau(0.1)
    warm_up = paddle.optimizer.lr.LinearWarmup(optimizer._learning_rate, 2, 0, 0.1)
    for schedule in (plateau, warm_up):
        other = paddle.optimizer.AdamW(schedule, parameters=layer.parameters())
        before = snapshot(layer, other)
        with pytest.raises(ValueError, match="schedule is of another kind"):
            pmd.load_checkpoint(released, layer, other)
        assert_same(snapshot(layer, other), before)
    path, before = next(released.glob("*/*.pdopt")), snapshot(layer, optimizer)
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(ValueError, match="pdopt is not as it was written"):
        pmd.load_checkpoint(released, layer, optimizer)
    assert_same(snapshot(layer, optimizer), before)


def test_a_save_replaces_it_but_not_under_a_load(released):
    layer, optimizer = release.layer_and_optimizer(seed=2)
    other = release.layer_and_optimizer(seed=3)

    def save(*_):
        pmd.save_checkpoint(released, *other, extra=2)

    assert pmd.load_checkpoint(released, layer, progress=save) == {"step": 1}
    save()
    assert pmd.load_checkpoint(released, layer, optimizer) == 2
    assert list(released.glob("*/*.pd*")) == []
