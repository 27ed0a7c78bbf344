"""Programs, models and checkpoints from each release keep working. Never edit releases/."""

import json
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import paddle, release, release_models
from support import reference as ref
from support.float8_experts import distance
from support.saved_models import RUNNERS, by_jit, require_runner

import paddle_moe_dispatch as pmd

each_release = pytest.mark.parametrize(
    "folder", sorted(release.RELEASES.glob("[0-9]*")), ids=lambda path: path.name
)
each_stored = pytest.mark.parametrize(
    "folder", sorted(release.RELEASES.glob("*/paddle*")), ids=release.name_of
)


def still_takes(promised, present):
    """Whether every call that the promised parameters allowed still means the same."""
    if promised is None or present is None:
        return promised == present
    # A required parameter may gain a default.
    present = [name if (name := one.partition("=")[0]) in promised else one for one in present]
    old, new = ([one for one in both if one[0] != "*"] for both in (promised, present))
    added = set(present) - set(promised)
    is_optional = all("=" in one or one.startswith("**") for one in added)
    return set(promised) <= set(present) and new[: len(old)] == old and is_optional


@pytest.mark.parametrize(
    ("later", "is_fine"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: None, True),
        (lambda a=0, b=1, *, d=3: None, True),
        (lambda a, b, *, d=3: None, False),
        (lambda a, c=2, b=1, *, d=3: None, False),
        (lambda a, b=2, *, d=3: None, False),
        (lambda x, b=1, *, d=3: None, False),
        (lambda a, b=1, *, d=3, e: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_what_counts_as_a_break(later, is_fine):
    promised = release.parameters_of(lambda a, b=1, *, d=3: None)
    assert still_takes(promised, release.parameters_of(later)) == is_fine


@each_release
def test_the_public_interface(folder):
    promised, present = (
        json.loads((folder / "interface.json").read_text()),
        release.public_interface(),
    )
    broken = [
        name
        for name in promised
        if name not in present or not still_takes(promised[name], present[name])
    ]
    assert broken == []


@each_release
def test_the_operators(folder):
    promised, present = (
        json.loads((folder / "operators.json").read_text()),
        release.exported_operators(),
    )
    assert {name: present.get(name) for name in promised} == promised


def expected_of_the_model(ids, x, weights):
    experts = release.E
    route = ref.digest(ids, experts, padding_alignment=2, capacity=2, priority=weights)
    y, bias = ref.permute(x, route), np.arange(experts * release.H).reshape(experts, -1)
    chosen = ref.expert_choice(ref.softmax(x[None].astype(np.float64)), 2)[0]
    parts = [
        ref.unpermute(y, route, weights, bias, x),
        ref.unpermute(y, route),
        ref.permute_weights(weights, route),
        ref.permute(x, ref.digest(ids, experts)),
        np.array([(ids // 2 == rank).any(axis=1).sum() for rank in range(2)]),
        np.where(chosen, np.arange(experts), -1),
        x * (ids >= 0).sum(axis=1, keepdims=True),
        weights * (ids >= 0),
    ]
    return np.concatenate([part.ravel() for part in parts])


def require_reader(folder, runner):
    this = f"paddle{paddle.__version__[0]}"
    if folder.name > this or (folder.name < this and runner is by_jit):
        pytest.skip("Paddle itself does not read that version's programs this way")
    require_runner(runner)


@each_stored
@pytest.mark.parametrize("runner", RUNNERS)
def test_the_exported_model(device, folder, runner):
    require_reader(folder, runner)
    inputs = release.model_inputs()
    assert_array_equal(runner(str(folder / "model"), inputs), expected_of_the_model(*inputs))


@pytest.mark.parametrize(
    "folder",
    sorted(path.parent for path in release.RELEASES.glob("*/paddle*/*/model.pdiparams")),
    ids=release.name_of,
)
@pytest.mark.parametrize("runner", RUNNERS)
def test_an_exported_model_with_experts(device, folder, runner):
    require_reader(folder.parent, runner)
    model = release_models.MODELS[folder.name]()
    found = runner(str(folder / "model"), model.inputs())
    tolerance = 0.01 if "float8" in folder.name and device != "cpu" else 1e-5
    assert distance(found, model.expected(*model.inputs())) <= tolerance


@each_stored
def test_the_models_hold_every_operator(folder):
    programs = b" ".join(path.read_bytes() for path in folder.rglob("model.*"))
    held = set(re.findall(rb"pmd_\w+", programs))  # whole names, since some start with others
    operators = json.loads((folder.parent / "operators.json").read_text())
    assert [name for name in operators if name.encode() not in held] == []


@each_release
@pytest.mark.skipif(paddle.__version__.startswith("2."), reason="Paddle 2 pickles no layer")
def test_the_pickled_layers(folder):
    paddle.set_device("cpu")
    x = paddle.to_tensor(release.model_inputs()[1])
    for layer, expected in pickle.loads((folder / "paddle3/layers.pickle").read_bytes()):
        assert_allclose(layer(x.unsqueeze(0)).numpy(), expected, rtol=1e-5, atol=1e-6)


def assert_resumes(folder, kind):
    layer, optimizer = release.layer_and_optimizer(2, kind)
    assert pmd.load_checkpoint(folder / "checkpoint", layer, optimizer) == {"step": 1}
    outputs = [release.train_step(layer, optimizer) for _ in range(2)]
    assert_allclose(outputs, json.loads((folder / "next_outputs.json").read_text()), atol=1e-5)


@pytest.mark.parametrize("folder", release.CHECKPOINTS, ids=release.name_of)
def test_the_checkpoint_resumes(device, folder):
    assert_resumes(folder, pmd.MoELayer)


@pytest.mark.parametrize("folder", release.FUSED_CHECKPOINTS, ids=release.name_of)
@pytest.mark.parametrize("kind", [pmd.FusedMoE, pmd.MoELayer])
def test_the_checkpoint_of_a_fused_layer_resumes(device, folder, kind):
    assert_resumes(folder, kind)


def test_the_checkpoint_that_two_tensor_parallel_ranks_saved(device):
    first = paddle.nn.Linear(release.H, release.H)
    model, optimizer = release.half_precision_pair(first, pmd.MoELayer(release.H, 2, release.E, 2))
    pmd.load_checkpoint(release.RELEASES / "checkpoint-2/slices", model, optimizer)
    for key, parameter in model.named_parameters():
        expected = release.counting(parameter.shape, key)
        assert_array_equal(parameter.astype("float32").numpy(), expected)
        assert_array_equal(optimizer._master_weights[parameter.name].numpy(), expected)
