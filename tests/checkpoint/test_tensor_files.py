"""Safetensors files, against the format's own definition."""

import json
import os
import re
import struct

import ml_dtypes
import numpy as np
import pytest

from paddle_moe_dispatch.checkpoint.tensor_files import TensorFile, write_tensors

CODES = {
    "F32": np.float32,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "U8": np.uint8,
    "I64": np.int64,
}


@pytest.mark.parametrize("code", CODES)
def test_a_file_is_as_the_format_defines_it_and_reads_in_slices(tmp_path, code):
    random, path = np.random.default_rng(0), tmp_path / "one.safetensors"
    values = random.uniform(0, 100, [5, 4, 3]).astype(CODES[code]).transpose(2, 1, 0)
    write_tensors(path, {"x": values}, {"format": "pt"})
    data = path.read_bytes()
    start = 8 + struct.unpack("<Q", data[:8])[0]
    assert json.loads(data[8:start])["x"]["dtype"] == code and data[start:] == values.tobytes()
    file = TensorFile(path)
    assert file.tensors == {"x": ((3, 4, 5), values.dtype.name)}
    assert file.metadata == {"format": "pt"}
    for _ in range(100):
        index = tuple(
            slice(*random.integers(-6, 7, 2).tolist()) if random.integers(3) else -2
            for _ in range(random.integers(4))
        )
        found, expected = file.read("x", index), values[index]
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()


def test_a_scalar_an_empty_tensor_and_the_usual_permissions(tmp_path):
    write_tensors(tmp_path / "one", {"scalar": np.array(3.0), "empty": np.zeros([0, 2], "int8")})
    file = TensorFile(tmp_path / "one")
    assert file.read("scalar").tolist() == 3.0 and file.read("empty").shape == (0, 2)
    (tmp_path / "usual").touch()
    assert os.stat(tmp_path / "one").st_mode == os.stat(tmp_path / "usual").st_mode
    with pytest.raises(ValueError, match="one lacks other"):
        file.read("other")


@pytest.mark.parametrize("keep", [None, 0, 4, 20, -1])
def test_a_missing_or_cut_file_is_named(tmp_path, keep):
    path = tmp_path / "one.safetensors"
    if keep is not None:
        write_tensors(path, {"x": np.ones(9)})
        path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=re.escape(str(path)) + " is (missing|cut short)"):
        TensorFile(path)
