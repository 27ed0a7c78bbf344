"""Published weights in a layer with `float8_weights`."""

import ml_dtypes
import numpy as np
import pytest
from support import float8_experts as model
from support.arrays import array, assert_bits, tensor
from support.published import CASES, arrays_in, assert_same_arrays, changed, stored_in, under
from support.ranks import TWO, on_ranks

import paddle_moe_dispatch as pmd

load = pmd.FusedMoE.from_pretrained
BLOCK, HIDDEN = "model.layers.1.mlp", 144


def publish(folder, rng, version, inner, block):
    """A Qwen3 block in float8. Its scales are not those that quantising its values would give."""
    exact = {}

    def quantize(arrays):
        for name, values in under(BLOCK, arrays).items():
            sizes = [{4: inner, 8: 2 * inner, 12: HIDDEN}.get(size, size) for size in values.shape]
            arrays[name] = rng.normal(size=sizes).astype(np.float32)
            if ".experts." in name:
                rows, columns = (np.arange(n) // size for n, size in zip(sizes[-2:], block))
                scales = rng.uniform(0.01, 0.1, (*sizes[:-2], rows[-1] + 1, columns[-1] + 1))
                arrays[name] = arrays[name].astype(ml_dtypes.float8_e4m3fn)
                arrays[f"{name}_scale_inv"] = scales = scales.astype(np.float32)
                exact[name] = arrays[name].astype(np.float32) * scales[..., rows[:, None], columns]

    config = {"hidden_size": HIDDEN, "moe_intermediate_size": inner}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}
    return changed(f"transformers{version}/qwen3_moe", folder, config, quantize), exact


def stacked(arrays, matrix, suffix=""):
    if f"{BLOCK}.experts.{matrix}_proj" in arrays:
        return arrays[f"{BLOCK}.experts.{matrix}_proj{suffix}"]
    names = [
        [f"{BLOCK}.experts.{e}.{one}_proj.weight" for one in matrix.split("_")] for e in range(6)
    ]
    return np.stack([np.vstack([arrays[name + suffix] for name in row]) for row in names])


@pytest.mark.parametrize(
    ("version", "inner", "block"), [(4, 256, [128, 128]), (5, 80, [128, 128]), (4, 128, [256, 999])]
)
def test_the_published_bits_stay(device, rng, tmp_path, version, inner, block):
    folder, exact = publish(tmp_path, rng, version, inner, block)
    layer, stored = load(folder, 1, float8_weights=True), stored_in(folder)
    for matrix in ("gate_up", "down"):
        codes, scale = map(array, layer.experts.pair(matrix))
        assert_bits(codes, stacked(stored, matrix).view(np.uint8))
        assert_bits(model.dequantize_blocks(codes, scale).astype("f4"), stacked(exact, matrix))
    assert_same_arrays(layer.to_pretrained(), load(folder, 1).to_pretrained())


@pytest.mark.parametrize(("inner", "block"), [(80, [128, 128]), (128, [1, 999]), (128, [64, 128])])
def test_other_blocks_are_quantised_again(device, rng, tmp_path, inner, block):
    folder, exact = publish(tmp_path, rng, 4, inner, block)
    found = load(folder, 1, float8_weights=True).experts.pair("gate_up")
    for one, bits in zip(found, model.quantize_blocks(stacked(exact, "gate_up"))):
        assert_bits(one, bits)


def scenario_each_family_runs_as_with_wide_weights(world):
    for case in ("deepseek_v3", "gpt_oss", "gpt_oss_mxfp4", "llama4"):
        folder = CASES / "transformers5" / case
        expected = arrays_in(folder / "expected.safetensors")
        options = {"dtype": "float32", "group": world.group}
        served = load(folder, 1, float8_weights=True, **options)
        out = array(served(tensor(expected["x"])))
        assert_bits(load(folder, 1, float8_experts=True, **options)(tensor(expected["x"])), out)
        assert 1e-3 < model.distance(out, expected["out"]) < 0.1
        alone = load(folder, 1, float8_weights=True, dtype="float32", expert_parallel=False)
        assert_same_arrays(served.to_pretrained(), alone.to_pretrained())


test_on_ranks = on_ranks(__name__, TWO)
