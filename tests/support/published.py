"""The tiny models in tests/pretrained/cases, and changed copies of them."""

import json
import shutil

import ml_dtypes
import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

from support.arrays import assert_bits
from support.processes import ROOT

CASES = ROOT / "tests/pretrained/cases"
NAMES = sorted(str(one.relative_to(CASES)) for one in CASES.glob("*/*"))
_DTYPES = {
    **{"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16},
    **{"F8_E4M3": ml_dtypes.float8_e4m3fn, "U8": np.uint8},
}


def arrays_in(*paths):
    """Read without the package's own reader."""
    return {
        name: np.frombuffer(one["data"], _DTYPES[one["dtype"]]).reshape(one["shape"]).copy()
        for path in paths
        for name, one in deserialize(path.read_bytes())
    }


def stored_in(folder):
    return arrays_in(*folder.glob("model*.safetensors"))


def under(prefix, arrays):
    return {name: one for name, one in arrays.items() if name.startswith(f"{prefix}.")}


def assert_same_arrays(actual, expected):
    assert expected and sorted(actual) == sorted(expected)
    for name, values in expected.items():
        assert_bits(actual[name], values)


def changed(case, folder, config=(), tensors=None, without=()):
    """A copy of a case. `tensors` edits the dict of its arrays, which then lie in one file."""
    shutil.copytree(CASES / case, folder, dirs_exist_ok=True)
    path = folder / "config.json"
    entries = json.loads(path.read_text()) | dict(config)
    path.write_text(json.dumps({key: one for key, one in entries.items() if key not in without}))
    if tensors:
        arrays = stored_in(folder)
        tensors(arrays)
        for old in folder.glob("model*"):
            old.unlink()
        dense = {name: np.array(one, order="C") for name, one in arrays.items()}
        save_file(dense, folder / "model.safetensors")
    return folder
