"""Reads and writes checkpoints as docs/checkpoints.md describes them, with none of the package."""

import json
import zlib

import ml_dtypes  # noqa: F401 (for safetensors to read bfloat16)
import numpy as np
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

from support import paddle
from support.internals import dtype_name


def stored(directory):
    """Every whole tensor of version 2. Each element must be stored exactly once."""
    tensors, counts = {}, {}
    for name, file in json.loads((directory / "checkpoint.json").read_text())["files"].items():
        arrays = load_file(directory / name)
        assert set(arrays) == set(file["tensors"])
        for part, entry in file["tensors"].items():
            values, key = arrays[part], entry.get("key", part)
            assert (list(values.shape), values.dtype.name) == (entry["shape"], entry["dtype"])
            assert zlib.crc32(values.tobytes()) == entry["crc32"]
            whole, offset = entry.get("whole", values.shape), entry.get("offset", [0] * values.ndim)
            index = tuple(slice(start, start + size) for start, size in zip(offset, values.shape))
            tensors.setdefault(key, np.zeros(whole, values.dtype))[index] = values
            counts.setdefault(key, np.zeros(whole, int))[index] += 1
    assert all((one == 1).all() for one in counts.values())
    return tensors


def write_version_1(directory, files, save=paddle.save, **fields):
    """Stored checkpoints must keep opening, so never change what this writes."""
    listed, folder = {}, directory / "save-000009"
    folder.mkdir(parents=True)
    for name, tensors in files.items():
        save(tensors, str(folder / name))
        data = (folder / name).read_bytes()
        entries = {k: {"shape": v.shape, "dtype": dtype_name(v.dtype)} for k, v in tensors.items()}
        listed[f"save-000009/{name}"] = {
            "bytes": len(data),
            "crc32": zlib.crc32(data),
            "tensors": entries,
        }
    manifest = {"format": "paddle_moe_dispatch.checkpoint", "version": 1, "files": listed}
    manifest |= {"extra": None, "layers": {}, "optimizer": None, **fields}
    (directory / "checkpoint.json").write_text(json.dumps(manifest))


def snapshot(model, optimizer=None):
    """Copies of all that a load may change on this rank."""
    state = dict(model.state_dict())
    if optimizer is not None:
        state |= optimizer.state_dict()
        state |= state.pop("master_weights", {})
    return {
        key: one.numpy() if isinstance(one, paddle.Tensor) else np.array(repr(one))
        for key, one in state.items()
    }


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for key, values in expected.items():
        assert_array_equal(found[key], values, key)
