"""Each family's block computes what transformers' does, and gives its weights back."""

import numpy as np
import pytest
from support import paddle
from support.arrays import array, tensor
from support.published import CASES, NAMES, arrays_in, assert_same_arrays, stored_in, under
from support.ranks import TWO, on_ranks

import paddle_moe_dispatch as pmd


def labelled(label, arrays):
    return {name.removeprefix(label): one for name, one in arrays.items() if name.startswith(label)}


def check_results(case, rank=0, size=1, **options):
    """Each rank takes its share of the case's two sequences."""
    expected = arrays_in(CASES / case / "expected.safetensors")
    layer = pmd.FusedMoE.from_pretrained(CASES / case, 1, dtype="float32", **options)
    x = tensor(expected["x"][rank::size], grad=True)
    out = layer(x)
    out.backward(tensor(expected["out_grad"][rank::size]))

    def compare(actual, wanted, name):
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(actual, wanted, 0, 1e-5, err_msg=f"{name} of {case}")

    compare(array(out), expected["out"][rank::size], "the output")
    compare(array(x.grad), expected["x_grad"][rank::size], "the gradient of x")
    # In the weights' place, the gradients come out under transformers' names.
    for key, parameter in layer.named_parameters():
        grad = tensor(array(parameter.grad))
        if size > 1 and not key.startswith("experts."):
            paddle.distributed.all_reduce(grad)
        parameter.set_value(array(grad))
    grads = layer.to_pretrained(1, dtype="float32")
    wanted = labelled("grad/", expected)
    assert sorted(wanted) == sorted(name for name in grads if "e_score" not in name)
    for name, values in wanted.items():
        compare(grads[name], values, f"the gradient of {name}")


def check_bits(case, **options):
    layer = pmd.FusedMoE.from_pretrained(CASES / case, 1, **options)
    dequantized = labelled("weight/", arrays_in(CASES / case / "expected.safetensors"))
    stored = under(layer.origin.prefix, stored_in(CASES / case))
    if dequantized:
        assert layer.experts.down.dtype == paddle.bfloat16
    assert_same_arrays(layer.to_pretrained(layer.origin.prefix), dequantized or stored)


def test_every_family_has_a_case_of_each_version():
    families = set(pmd.MODEL_FAMILIES) - {"llama4_text"}
    assert len(families) == 10
    assert {f"transformers{version}/{one}" for version in "45" for one in families} <= set(NAMES)


@pytest.mark.parametrize("case", NAMES)
def test_the_output_and_all_gradients(device, case):
    check_results(case)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("transformers4/deepseek_v2", {"group_score": "top2"}),
        ("transformers4/deepseek_v2", {"top_groups": 3}),
        ("transformers4/deepseek_v3", {"group_score": "max"}),
        ("transformers5/glm4_moe", {"top_groups": 4}),
        ("transformers4/ernie4_5_moe", {"score": "sigmoid"}),
        ("transformers4/llama4", {"weights_on_input": False}),
    ],
)
def test_the_cases_tell_similar_routings_apart(case, options):
    with pytest.raises(AssertionError, match="the output of"):
        check_results(case, **options)


@pytest.mark.parametrize("case", NAMES)
def test_the_sources_bits_come_back(device, case):
    check_bits(case)


@pytest.mark.parametrize("case", ["transformers4/olmoe", "transformers5/deepseek_v3"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_sources_bits_come_back_from_a_wider_layer(device, case, dtype):
    check_bits(case, dtype=dtype)


@pytest.mark.parametrize("case", ["transformers4/qwen3_moe", "transformers5/gpt_oss_mxfp4"])
def test_a_block_runs_in_bfloat16(device, case):
    expected = arrays_in(CASES / case / "expected.safetensors")
    out = pmd.FusedMoE.from_pretrained(CASES / case, 1)(tensor(expected["x"]).astype("bfloat16"))
    assert out.dtype == paddle.bfloat16
    errors = np.abs(array(out.astype("float32")) - expected["out"]).max(axis=-1)
    assert np.median(errors) < 2**-6 * np.abs(expected["out"]).max()  # rounding x may reroute one


def scenario_the_output_and_all_gradients(world):
    for case in NAMES:
        check_results(case, world.rank, world.size)


def scenario_the_sources_bits_come_back(world):
    for case in NAMES:
        check_bits(case)


def scenario_any_placement(world):
    for placement in ([1, 0, 0, 1], [1, 1, 1, 1]):
        for case in ("transformers4/mixtral", "transformers5/gpt_oss"):
            check_results(case, world.rank, world.size, placement=placement)
            check_bits(case, placement=placement)


def scenario_an_expert_with_copies_comes_back_once(world):
    check_bits("transformers5/mixtral", placement=[[0, 1], 0, 1, [0, 1]])


test_on_ranks = on_ranks(__name__, TWO)
