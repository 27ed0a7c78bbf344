"""A refused load names its cause, and changes nothing."""

import json
import re

import pytest
from support import paddle
from support import training_case as case
from support.checkpoints import assert_same, snapshot

import paddle_moe_dispatch as pmd

pytestmark = pytest.mark.usefixtures("device")
lr = paddle.optimizer.lr
SIZES = {"intermediate_size": 3, "num_experts": 4, "top_k": 2, "shared_intermediate_size": 2}


def make(rate=0.1, dtype="bfloat16", **options):
    """In half precision, where a master weight that a refused load had made would do harm."""
    model = pmd.MoELayer(4, **SIZES | options).to(dtype=dtype)
    return model, paddle.optimizer.AdamW(rate, parameters=model.parameters(), multi_precision=True)


def assert_refused(directory, pair, message):
    before = snapshot(*pair)
    with pytest.raises(ValueError, match=message):
        pmd.load_checkpoint(directory, *pair)
    assert_same(snapshot(*pair), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_experts": 2}, "has 4 experts at ''; the model has 2"),
        ({"intermediate_size": 5}, r"experts.0.gate_proj.weight has shape \[4, 3\]"),
        ({"selection_bias": True}, "lacks router.selection_bias"),
        ({"shared_intermediate_size": 0}, "has shared_experts.down_proj.weight, which the model"),
        ({"dtype": "float64"}, "has dtype bfloat16 in the checkpoint; the model has float64"),
        ({"rate": lr.StepDecay(0.1, 2)}, "holds no learning-rate schedule"),
    ],
)
def test_another_model(tmp_path, options, message):
    pmd.save_checkpoint(tmp_path, *make())
    assert_refused(tmp_path, make(**options), message)


SCHEDULES = {
    "StepDecay": lambda: lr.StepDecay(0.1, 2),
    "CosineAnnealingDecay": lambda: lr.CosineAnnealingDecay(0.2, 9),
    "ReduceOnPlateau": lambda: lr.ReduceOnPlateau(0.3),
    "LinearWarmup": lambda: lr.LinearWarmup(0.4, 2, 0.01, 0.4),
    "LinearWarmup(StepDecay)": lambda: lr.LinearWarmup(lr.StepDecay(0.5, 2), 2, 0.02, 0.5),
}


@pytest.mark.parametrize("saved_kind", SCHEDULES)
def test_another_kind_of_schedule(tmp_path, saved_kind):
    saved = SCHEDULES[saved_kind]()
    for epoch in range(5):
        saved.step(epoch)  # a plateau's is the metric
    pmd.save_checkpoint(tmp_path, *make(saved))
    for kind, make_schedule in SCHEDULES.items():
        schedule = make_schedule()
        if kind == saved_kind:
            pmd.load_checkpoint(tmp_path, *make(schedule))
            assert schedule.state_dict() == saved.state_dict()
        else:
            message = f"is {re.escape(saved_kind)}, .* optimizer's {re.escape(kind)} does not"
            assert_refused(tmp_path, make(schedule), message)


@pytest.mark.parametrize("holds", ["weights", "optimizer"])
def test_a_damaged_cut_or_missing_file(tmp_path, rng, holds):
    pmd.save_checkpoint(tmp_path, *make())
    path, pair = next(tmp_path.glob(f"*/*-{holds}.safetensors")), make()
    data = path.read_bytes()
    body = 8 + int.from_bytes(data[:8], "little")
    header = len(data[:body].rstrip())
    for position in [0, 7, *rng.integers(8, header, 20), *rng.integers(body, len(data), 20)]:
        path.write_bytes(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])
        assert_refused(tmp_path, pair, re.escape(str(path)))
    for changed in (b"", data[:-1], data + b"\0"):
        path.write_bytes(changed)
        assert_refused(tmp_path, pair, f"{path.name} is not as it was written: {len(changed)} by")
    path.unlink()
    assert_refused(tmp_path, pair, f"{path.name} is missing")
    if holds == "optimizer":
        pmd.load_checkpoint(tmp_path, pair[0])  # which needs no such file


def test_a_damaged_manifest(tmp_path, rng):
    pmd.save_checkpoint(tmp_path, *make(), extra={"step": 100})
    path, pair = tmp_path / "checkpoint.json", make()
    data = path.read_bytes()
    positions = [data.index(b"100}"), *rng.integers(0, data.rindex(b'"crc32"'), 60)]
    damaged = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in positions]
    fields = {key: one for key, one in json.loads(data).items() if key != "crc32"}
    for name in ("files", "layers", "optimizer"):
        damaged += [json.dumps(fields | {name: one}).encode() for one in (5, {"a": {}}, [1])]
    for changed in [*damaged, b"", b"[]", data[:-9]]:
        path.write_bytes(changed)
        assert_refused(tmp_path, pair, re.escape(str(path)))


def test_other_refusals(tmp_path):
    model, manifest = case.make_model(), tmp_path / "checkpoint.json"
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        pmd.load_checkpoint(tmp_path, model)
    with pytest.raises(TypeError, match="a set cannot be stored"):
        pmd.save_checkpoint(tmp_path, model, extra={1})
    pmd.save_checkpoint(tmp_path, model, paddle.optimizer.SGD(0.1, model.parameters()))
    assert_refused(tmp_path, (model, case.adamw(model)), "state of SGD; expected AdamW")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    before = sorted(tmp_path.rglob("*"))
    for call in (pmd.load_checkpoint, pmd.save_checkpoint):
        with pytest.raises(ValueError, match="format version 99"):
            call(tmp_path, model)
    assert sorted(tmp_path.rglob("*")) == before


def test_experts_that_no_layer_accounts_for(tmp_path):
    model = paddle.nn.Linear(2, 2)
    model.weight.is_expert_slice = True
    for call in (
        lambda: pmd.save_checkpoint(tmp_path, model),
        lambda: pmd.gather_state_dict(model),
    ):
        with pytest.raises(ValueError, match="weight holds only this rank's experts"):
            call()
