"""The forms that a published model's files take, and `from_pretrained`'s options."""

import copy
import dataclasses
import json
import pickle
import shutil
import tracemalloc
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import paddle
from support.arrays import array, assert_bits, tensor
from support.internals import dtype_name
from support.published import CASES, arrays_in, assert_same_arrays, changed, stored_in, under
from support.ranks import TWO, on_ranks

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.checkpoint.tensor_files import TensorFile

load = pmd.FusedMoE.from_pretrained
BLOCK = "model.layers.1.mlp"
QWEN3, MIXTRAL = "transformers4/qwen3_moe", "transformers4/mixtral"


def assert_computes(layer, case):
    expected = arrays_in(CASES / case / "expected.safetensors")
    np.testing.assert_allclose(array(layer(tensor(expected["x"]))), expected["out"], 0, 1e-5)


def dtypes_of(layer):
    return {key: dtype_name(one.dtype) for key, one in layer.state_dict().items()}


@pytest.mark.parametrize(
    "prefix", [1, np.int64(1), "model.layers.1.block_sparse_moe.", "model.layers.1.mlp"]
)
def test_ways_to_name_a_block(prefix):
    stored = under("model.layers.1.block_sparse_moe", stored_in(CASES / MIXTRAL))
    layer = load(str(CASES / MIXTRAL), prefix)
    assert_same_arrays(layer.to_pretrained(prefix), stored)
    assert_same_arrays(layer.to_pretrained(), stored)
    assert "model.layers.12.block_sparse_moe.gate.weight" in layer.to_pretrained(12)
    assert "moe.experts.3.w2.weight" in layer.to_pretrained("moe")


def test_an_index_means_a_layer_of_the_decoder(tmp_path):
    def rename(arrays):
        block = under(BLOCK, arrays)
        arrays.clear()
        for name, values in block.items():
            arrays[name.removeprefix("model.")] = values  # as a model without its head saves
            arrays[name.replace("model.", "mtp.")] = arrays[name.replace(".1.m", ".11.m")] = -values

    assert_computes(load(changed(QWEN3, tmp_path, tensors=rename), 1, dtype="float32"), QWEN3)


def test_a_model_in_hugging_faces_cache(tmp_path):
    snapshot = tmp_path / "snapshots/0123abc"
    for folder in (snapshot, tmp_path / "blobs", tmp_path / "refs"):
        folder.mkdir(parents=True)
    (tmp_path / "refs/main").write_text("0123abc")
    for i, path in enumerate((CASES / QWEN3).iterdir()):
        shutil.copy(path, tmp_path / f"blobs/{i}")
        (snapshot / path.name).symlink_to(f"../../blobs/{i}")
    for folder in (snapshot, tmp_path):
        assert_computes(load(folder, 1, dtype="float32"), QWEN3)


def test_only_the_blocks_own_shards_are_needed(tmp_path):
    folder = changed("transformers4/deepseek_v3", tmp_path)
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    others = set(files.values()) - set(under(BLOCK, files).values())
    assert others
    for name in others:
        (folder / name).unlink()
    assert_computes(load(folder, 1, dtype="float32"), "transformers4/deepseek_v3")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_windows_saved(tmp_path, encoding):
    for path in changed(QWEN3, tmp_path).glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert_computes(load(tmp_path, 1, dtype="float32"), QWEN3)


@pytest.mark.parametrize(
    ("case", "config", "without"),
    [
        # Keys of the publishers' own configs, which transformers does not write.
        ("4/deepseek_v3", {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "ep_size": 1}, []),
        ("4/deepseek_v2", {"scoring_func": "softmax", "moe_layer_freq": 1}, ["mlp_bias"]),
        ("4/ernie4_5_moe", {"moe_use_aux_free": True, "moe_capacity": [6] * 3}, ["moe_norm_min"]),
        ("4/ernie4_5_moe", {"moe_gate": "topk", "sinkhorn_2gate": True}, []),
        ("4/gpt_oss", {"swiglu_limit": 7, "experts_per_token": 2}, []),
        # Absent keys have transformers' defaults.
        ("4/deepseek_v3", {}, ["norm_topk_prob", "routed_scaling_factor", "n_shared_experts"]),
        ("4/glm4_moe", {}, ["norm_topk_prob", "n_group", "topk_group", "hidden_act"]),
        ("4/qwen2_moe", {}, ["norm_topk_prob"]),
        ("4/olmoe", {}, ["norm_topk_prob"]),
        ("5/qwen3_moe", {}, ["norm_topk_prob"]),
        ("5/deepseek_v2", {"n_group": None, "topk_group": None}, ["topk_method"]),
        ("5/deepseek_v3", {"norm_topk_prob": None}, []),
        ("5/ernie4_5_moe", {"moe_num_shared_experts": None}, []),
        ("4/qwen3_moe", {"num_local_experts": 6, "quantization_config": None}, []),
        # A model that was dequantised, and kept its config.
        ("4/qwen3_moe", {"quantization_config": {"quant_method": "fp8"}}, []),
    ],
)
def test_other_spellings_of_a_config(tmp_path, case, config, without):
    case = f"transformers{case}"
    assert_computes(load(changed(case, tmp_path, config, None, without), 1, dtype="float32"), case)


@pytest.mark.parametrize(
    ("case", "key"),
    [
        ("transformers4/glm4_moe", "n_shared_experts"),
        ("transformers4/qwen2_moe", "shared_expert_intermediate_size"),
    ],
)
def test_a_shared_expert_of_no_width(tmp_path, case, key):
    """Transformers still saves its matrices, with no elements, and Qwen2's gate."""

    def narrow(arrays):
        for name, values in under(BLOCK, arrays).items():
            if ".shared_expert" in name and "_proj" in name:
                arrays[name] = values[:, :0] if "down" in name else values[:0]

    layer, whole = load(changed(case, tmp_path, {key: 0}, narrow), 1), load(CASES / case, 1)
    assert_same_arrays(layer.to_pretrained(), under(BLOCK, stored_in(tmp_path)))
    whole.shared_experts.down_proj.weight.detach().zero_()
    x = paddle.randn([5, 12])
    np.testing.assert_array_equal(array(layer(x)), array(whole(x)))
    with pytest.raises(ValueError, match=r"shared_experts?\.down_proj.* has no use for"):
        load(CASES / case, 1, config={key: 0})


def test_a_family_of_ones_own(tmp_path, monkeypatch):
    def rename(arrays):
        for name in list(arrays):
            arrays[name.replace(".gate.", ".chooser.").replace("up_proj", "v")] = arrays.pop(name)

    family = dataclasses.replace(
        pmd.MODEL_FAMILIES["qwen3_moe"],
        config_keys={"top_k": "k", "renormalize": "norm_topk_prob"},
        router="chooser",
        projections=("gate_proj", "v", "down_proj"),
    )
    monkeypatch.setitem(pmd.MODEL_FAMILIES, "mine", family)
    config = {"model_type": "mine", "k": 2, "num_experts_per_tok": 1}
    layer = load(changed(QWEN3, tmp_path, config, rename), 1, dtype="float32")
    assert_computes(layer, QWEN3)
    assert_same_arrays(layer.to_pretrained(), under(BLOCK, stored_in(tmp_path)))


def test_options_override_the_config(tmp_path):
    changed(QWEN3, tmp_path, {"model_type": "other", "num_experts_per_tok": 1})
    options = {"top_k": 2, "aux_loss_weight": 0.5, "dtype": paddle.float32}
    layer = load(tmp_path, 1, config={"model_type": "qwen3_moe"}, **options)
    assert layer.aux_loss_weight == 0.5
    assert_computes(layer, QWEN3)


@pytest.mark.parametrize(
    ("case", "dtype", "router", "experts"),
    [
        ("transformers4/deepseek_v3", None, "bfloat16", "bfloat16"),
        ("transformers4/deepseek_v3", np.float16, "float16", "float16"),
        ("transformers5/deepseek_v3", None, "float32", "bfloat16"),
        ("transformers5/deepseek_v3", "float16", "float32", "float16"),
        ("transformers5/deepseek_v3", "float64", "float64", "float64"),
        ("transformers4/glm4_moe", paddle.bfloat16, "bfloat16", "bfloat16"),
    ],
    ids=str,
)
def test_dtypes(device, case, dtype, router, experts):
    found = dtypes_of(load(CASES / case, 1, dtype=dtype))
    assert (found.pop("router.weight"), found.pop("router.selection_bias")) == (router, "float32")
    assert set(found.values()) == {experts} and paddle.get_default_dtype() == "float32"


@pytest.mark.parametrize("seed", range(12))
def test_float8_with_any_block_and_scale(tmp_path, seed):
    """Blocks that do not divide the matrix, each dtype of scale, and both layouts of experts."""
    rng = np.random.default_rng(seed)
    case = ["transformers4/qwen3_moe", "transformers5/qwen3_moe"][seed % 2]
    block, wanted = rng.integers(1, 7, 2).tolist(), {}

    def quantize(arrays):
        for name, values in under(BLOCK, arrays).items():
            wanted[name] = values
            if ".experts." in name:
                rows, columns = (np.arange(n) // size for n, size in zip(values.shape[-2:], block))
                powers = rng.integers(-9, 3, (*values.shape[:-2], rows[-1] + 1, columns[-1] + 1))
                scales = (2.0**powers * (1 if seed % 3 == 0 else 1.375)).astype(np.float32)
                forms = [(powers + 127).astype(np.uint8), scales, scales.astype(ml_dtypes.bfloat16)]
                arrays[name] = (values * 100).astype(ml_dtypes.float8_e4m3fn)
                arrays[f"{name}_scale_inv"] = forms[seed % 3]
                exact = arrays[name].astype(np.float32) * scales[..., rows[:, None], columns]
                wanted[name] = exact.astype(ml_dtypes.bfloat16)

    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    assert_same_arrays(load(changed(case, tmp_path, config, quantize), 1).to_pretrained(), wanted)


def test_llama4_in_float8_comes_back_stacked(tmp_path):
    """It is published with a `Linear` for each projection. Here each has a single scale."""
    experts, wanted = "language_model.model.layers.1.feed_forward.experts", {}

    def quantize(arrays):
        gate_up, down = (
            arrays.pop(f"{experts}.{one}_proj").astype(ml_dtypes.float8_e4m3fn)
            for one in ("gate_up", "down")
        )
        wanted.update(under(experts.removesuffix(".experts"), arrays))
        for name, values in (("gate_up", gate_up), ("down", down)):
            wanted[f"{experts}.{name}_proj"] = (values.astype("f4") * 3).astype(ml_dtypes.bfloat16)
        for name, stack in zip(("gate", "up", "down"), (*np.split(gate_up, 2, -1), down)):
            for i, values in enumerate(stack):
                linear = f"{experts}.{i}.{name}_proj"
                arrays[f"{linear}.weight"] = values.T
                arrays[f"{linear}.weight_scale"] = arrays[f"{linear}.input_scale"] = np.float32(3)

    quantization = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    changed("transformers4/llama4", tmp_path, {"quantization_config": quantization}, quantize)
    assert_same_arrays(load(tmp_path, 1).to_pretrained(), wanted)


def test_every_bit_pattern_comes_back(device, tmp_path):
    """NaNs, infinities and subnormals too, in matrices wide enough to be transposed in strips."""

    def widen(arrays):
        bits = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16)
        for name, values in under(f"{BLOCK}.experts", arrays).items():
            arrays[name] = np.resize(bits, [5501 if n == 4 else n for n in values.shape])

    changed(QWEN3, tmp_path, {"moe_intermediate_size": 5501}, widen)
    layer, stored = load(tmp_path, 1), under(BLOCK, stored_in(tmp_path))
    assert_same_arrays(layer.to_pretrained(), stored)
    down = stored[f"{BLOCK}.experts.4.down_proj.weight"]
    assert_bits(array(layer.experts.down)[4], down.T.view(np.uint16))


def test_loading_draws_nothing_and_holds_one_expert_at_a_time(device, tmp_path):
    def enlarge(arrays):
        arrays[f"{BLOCK}.gate.weight"] = np.ones((64, 256), np.float32)
        arrays[f"{BLOCK}.experts.gate_up_proj"] = np.ones((64, 256, 256), np.float32)
        arrays[f"{BLOCK}.experts.down_proj"] = np.ones((64, 256, 128), np.float32)

    config = {"hidden_size": 256, "moe_intermediate_size": 128, "num_local_experts": 64}
    changed("transformers5/qwen3_moe", tmp_path, config, enlarge)
    tracemalloc.start()  # it sees NumPy's memory, and not Paddle's
    try:
        with mock.patch.object(paddle.nn.initializer.XavierUniform, "forward") as draw:
            layer = load(tmp_path, 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert not draw.called and array(layer.experts.gate_up).min() == 1
    assert peak < 4 * 4 * 256 * 256


def test_in_a_model_that_is_built_lazily(device):
    with paddle.LazyGuard():
        layer = load(CASES / "transformers4/qwen2_moe", 1)
        model = paddle.nn.Sequential(layer, paddle.nn.Linear(12, 2))
    for parameter in model.parameters():
        parameter.initialize()
    assert_computes(layer, "transformers4/qwen2_moe")


def test_a_subclass_with_a_parameter_of_its_own():
    class Scaled(pmd.FusedMoE):
        def __init__(self, **options):
            super().__init__(**options)
            self.scale = self.create_parameter([3], is_bias=True)

    layer = Scaled.from_pretrained(CASES / QWEN3, 1)
    assert layer.scale.tolist() == [0, 0, 0]
    assert_same_arrays(layer.to_pretrained(), under(BLOCK, stored_in(CASES / QWEN3)))


def test_copies_keep_the_sources_form(device):
    layer = load(CASES / "transformers4/gpt_oss", 1)
    assert_same_arrays(copy.deepcopy(layer).to_pretrained(), layer.to_pretrained())
    assert pickle.loads(pickle.dumps(layer.origin)) == layer.origin


def test_a_trained_block_is_checkpointed_and_written_back(device, tmp_path):
    case = "transformers4/glm4_moe"
    layer, x = load(CASES / case, 1), tensor(np.linspace(-2, 2, 48, dtype="f4").reshape(4, 12))
    before = array(layer(x))
    layer(x).sum().backward()
    paddle.optimizer.AdamW(0.1, parameters=layer.parameters()).step()
    assert np.abs(array(layer(x)) - before).max() > 0.1
    pmd.save_checkpoint(tmp_path / "checkpoint", layer)
    resumed = load(CASES / case, 1)
    pmd.load_checkpoint(tmp_path / "checkpoint", resumed)
    save_file(resumed.to_pretrained(), changed(case, tmp_path / "model") / "model.safetensors")
    assert_bits(load(tmp_path / "model", 1)(x), array(layer(x)))


def scenario_each_rank_reads_only_its_own_experts(world):
    for case in (QWEN3, "transformers5/qwen3_moe"):
        spy = mock.patch.object(TensorFile, "read", autospec=True, side_effect=TensorFile.read)
        with spy as read:
            layer = load(CASES / case, 1, placement=[1, 0, 1, 1, 0, 1])
        reads = [call.args[1:] for call in read.call_args_list if "experts" in call.args[1]]
        experts = {index[0] if index else int(name.split(".")[5]) for name, index in reads}
        assert sorted(experts) == layer.experts.expert_ids == [[1, 4], [0, 2, 3, 5]][world.rank]


def scenario_one_rank_loads_a_whole_block_alone(world):
    if world.rank == 1:
        layer = load(CASES / QWEN3, 1, expert_parallel=False)
        assert_same_arrays(layer.to_pretrained(), under(BLOCK, stored_in(CASES / QWEN3)))


test_on_ranks = on_ranks(__name__, TWO)
