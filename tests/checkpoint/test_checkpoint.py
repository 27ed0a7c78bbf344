"""Checkpoints on one rank."""

import json
import warnings
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import paddle
from support import training_case as case
from support.capabilities import require_gpu_kernel
from support.checkpoints import assert_same, snapshot, stored

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.checkpoint import saving

pytestmark = pytest.mark.usefixtures("device")

OPTIMIZERS = {
    "AdamW": case.adamw,
    "SGD": lambda model: paddle.optimizer.SGD(0.1, model.parameters()),
    "Momentum": lambda model: paddle.optimizer.Momentum(
        0.01, parameters=[{"params": model.parameters()}]
    ),
    "RMSProp": lambda model: paddle.optimizer.RMSProp(0.01, parameters=model.parameters()),
}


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
        model = pmd.MoELayer(4, 4, 2, 2).to(dtype="bfloat16")
        return model, paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)

    saved, loaded = make(1), make(2)
    pmd.save_checkpoint(tmp_path, *saved)
    pmd.load_checkpoint(tmp_path, *loaded)
    for ours, theirs in zip(saved[0].parameters(), loaded[0].parameters()):
        assert theirs.dtype == paddle.bfloat16
        assert_array_equal(ours.numpy(), theirs.numpy())
        masters = saved[1]._master_weights[ours.name], loaded[1]._master_weights[theirs.name]
        assert_array_equal(masters[0].numpy(), masters[1].numpy())


def test_the_files_are_as_documented(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "FILE_BYTES", 4000)
    model = case.make_model()
    optimizer = case.adamw(model)
    case.train(model, optimizer, range(1))
    pmd.save_checkpoint(tmp_path, model, optimizer)
    found = stored(tmp_path)
    assert "moe.0.experts.7.up_proj.weight" in found and "moe.1.router.selection_bias" in found
    for key, tensor in model.state_dict().items():
        assert_array_equal(found[key], tensor.numpy())
        if not tensor.stop_gradient:
            moment = optimizer._accumulators["moment1"][tensor.name]
            assert_array_equal(found[f"{key}/moment1"], moment.numpy())
    manifest = json.loads((tmp_path / "checkpoint.json").read_text())
    fields = [manifest[one] for one in ("extra", "optimizer", "layers", "files")]
    assert manifest["crc32"] == zlib.crc32(json.dumps(fields, sort_keys=True).encode())
    assert manifest["version"] == 2 and len(manifest["files"]) > 10
    assert {one.suffix for one in tmp_path.glob("*/*") if one.stat().st_size} == {".safetensors"}
    fresh = case.make_model(seed=1)
    pmd.load_checkpoint(tmp_path, fresh)
    assert_same(snapshot(fresh), snapshot(model))


def test_buffers_of_every_dtype_and_shape(tmp_path, device):
    dtypes = ["bool", "uint8", "int8", "int64", "float16", "float64", "complex64", "complex128"]
    shapes = [[], [1], [2, 3], [2, 300_000]]  # the last has rows longer than one read
    shapes += [[0, 3]] * (device == "cpu")

    def make(seed):
        layer, random = paddle.nn.Layer(), np.random.default_rng(seed)
        for dtype in [*dtypes, "uint16"]:  # which Paddle takes for bfloat16
            for number, shape in enumerate(shapes):
                values = random.uniform(0, 2, shape) * (1 + 2j if "complex" in dtype else 60)
                tensor = paddle.to_tensor(np.asarray(values).astype(dtype))
                layer.register_buffer(f"{dtype}_{number}", tensor)
        layer.register_buffer("strided", layer.float64_2.clone().transpose([1, 0]))
        layer.register_buffer("on_cpu", paddle.to_tensor([seed], place=paddle.CPUPlace()))
        if hasattr(paddle, "float8_e4m3fn"):
            layer.register_buffer("float8", layer.uint8_2.clone().view("float8_e4m3fn"))
        return layer

    saved, loaded = make(1), make(2)
    expected = snapshot(saved)
    pmd.save_checkpoint(tmp_path, saved)
    pmd.load_checkpoint(tmp_path, loaded)
    assert_same(snapshot(loaded), expected)
    assert loaded.on_cpu.place.is_cpu_place()
    for key, tensor in pmd.gather_state_dict(saved).items():
        assert tensor.dtype == getattr(saved, key).dtype == getattr(loaded, key).dtype
        assert tensor.place.is_cpu_place() and tensor.shape == getattr(saved, key).shape
        assert_array_equal(tensor.numpy(), expected[key])


def test_extra_comes_back_as_json_gives_it(tmp_path):
    extra = {1: (2, "\u00e9\ud800"), "a": np.arange(2), None: paddle.ones([1]), "b": float("inf")}
    pmd.save_checkpoint(tmp_path, paddle.nn.Layer(), extra=extra)
    expected = {"1": [2, "\u00e9\ud800"], "a": [0, 1], "null": [1.0], "b": float("inf")}
    assert pmd.load_checkpoint(tmp_path, paddle.nn.Layer()) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_has_saved_again(tmp_path, encoding):
    model, path = pmd.MoELayer(4, 4, 2, 2), tmp_path / "checkpoint.json"
    pmd.save_checkpoint(tmp_path, model, extra=1)
    fields = json.loads(path.read_text()) | {"note": "a field that no release knows"}
    path.write_bytes(json.dumps(fields, indent=2, sort_keys=True).encode(encoding))
    next(tmp_path.glob("*/lock")).unlink()  # as a copy that skips empty files does
    assert pmd.load_checkpoint(tmp_path, model) == 1
    del fields["crc32"]
    path.write_text(json.dumps(fields | {"extra": 2}))
    assert pmd.load_checkpoint(tmp_path, model) == 2


@pytest.mark.parametrize("kind", [pmd.MoELayer, pmd.FusedMoE])
def test_a_model_that_has_no_values_yet(tmp_path, kind):
    saved = pmd.MoELayer(4, 4, 3, 2)
    pmd.save_checkpoint(tmp_path, saved)
    with paddle.LazyGuard():
        loaded = kind(4, 4, 3, 2)
    pmd.load_checkpoint(tmp_path, loaded)
    assert_same({k: v.numpy() for k, v in pmd.gather_state_dict(loaded).items()}, snapshot(saved))


def test_a_model_whose_state_dict_casts(tmp_path):
    """As `amp.decorate` makes it with `save_dtype`."""
    saved, loaded = (paddle.nn.Linear(3, 3).to(dtype="float64") for _ in range(2))
    expected = snapshot(saved)
    for model in (saved, loaded):
        model.register_state_dict_hook(lambda s: {k: v.astype("float32") for k, v in s.items()})
    pmd.save_checkpoint(tmp_path, saved)
    pmd.load_checkpoint(tmp_path, loaded)
    assert_array_equal(loaded.weight.numpy(), expected["weight"])
    assert pmd.gather_state_dict(loaded)["weight"].dtype == paddle.float32


def test_a_parameter_that_was_frozen_starts_with_fresh_state(tmp_path):
    frozen = case.make_model(frozen="first")
    pmd.save_checkpoint(tmp_path, frozen, case.adamw(frozen))
    runs = []
    for steps in (0, 2):
        model = case.make_model(seed=1)
        optimizer = case.adamw(model)
        case.train(model, optimizer, range(steps))
        pmd.load_checkpoint(tmp_path, model, optimizer)
        runs.append(case.train(model, optimizer, range(3)))
    assert runs[0] == runs[1]


def test_another_learning_rate_is_kept_with_a_warning(tmp_path):
    model = pmd.MoELayer(4, 4, 2, 2)
    saved, loaded = (paddle.optimizer.SGD(0.01, model.parameters()) for _ in range(2))
    saved.set_lr(0.001)
    pmd.save_checkpoint(tmp_path, model, saved)
    with pytest.warns(UserWarning, match=r"rate of 0\.001, .* its own, 0\.01\b") as caught:
        pmd.load_checkpoint(tmp_path, model, loaded)
    assert loaded.get_lr() == 0.01 and caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        pmd.load_checkpoint(tmp_path, model, saved)
    saved.set_lr_scheduler(paddle.optimizer.lr.StepDecay(0.5, 1))
    pmd.save_checkpoint(tmp_path, model, saved)
    with pytest.warns(UserWarning, match=r"rate of 0\.5, from a schedule"):
        pmd.load_checkpoint(tmp_path, model, loaded)


def test_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(saving, "FILE_BYTES", 4000)
    model = case.make_model()
    size = sum(one.nbytes for one in snapshot(model).values())
    for call, total in ((pmd.save_checkpoint, size), (pmd.load_checkpoint, 2 * size)):
        seen = []
        call(tmp_path, model, progress=lambda *pair, seen=seen: seen.append(pair))
        assert len(seen) > 5 and seen == sorted(set(seen)) and seen[-1] == (total, total)
        assert capsys.readouterr() == ("", "")
        call(tmp_path, model, progress=True)
        assert f"{call.__name__}: 100% of " in capsys.readouterr().err
        with pytest.raises(TypeError, match="progress is of type str"):
            call(tmp_path, model, progress="yes")
