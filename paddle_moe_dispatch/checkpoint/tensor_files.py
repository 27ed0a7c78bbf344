"""Safetensors files as NumPy arrays, with errors that name the file.

NumPy has no bfloat16 or float8 of its own, so arrays of those have the dtypes of `ml_dtypes`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

_DTYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# The library maps a file, and every page that was read stays in the process until it is unmapped.
# Mapping it again means parsing its header again, so a long header earns a longer stay.
_MAPPED_PER_KEY = 1 << 12
_LEAST_MAPPED = 1 << 20  # reading even a scalar maps the pages around it


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # NumPy's name, or the file's own if NumPy cannot hold the dtype


class TensorFile:
    """A file whose header has been read and checked. Values are read when they are asked for."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._file: Any = self._open()
        self._mapped, self._size = 0, self.path.stat().st_size
        self.metadata: dict[str, str] = self._file.metadata() or {}
        self.tensors: dict[str, Header] = {}
        for key in self._file.keys():  # noqa: SIM118 (it is no mapping)
            view = self._file.get_slice(key)
            dtype = view.get_dtype()
            self.tensors[key] = Header(tuple(view.get_shape()), _DTYPE_NAMES.get(dtype, dtype))

    def read(self, key: str, index: Sequence[int | slice] = ()) -> NDArray[Any]:
        """A copy of `tensor[index]`. The index is of integers and of slices that have no step."""
        if key not in self.tensors:
            raise ValueError(f"{self.path} lacks {key}")
        shape, dtype = self.tensors[key]
        if dtype not in _DTYPE_NAMES.values():
            raise ValueError(f"{key} in {self.path} has dtype {dtype}, which cannot be read")
        wanted = np.broadcast_to(0, shape)[tuple(index)].shape
        if 0 in wanted:
            return np.empty(wanted, dtype)
        if dtype.startswith("float8"):  # the library looks for these among NumPy's attributes
            vars(np).setdefault(dtype, getattr(ml_dtypes, dtype))
        file = self._file = self._file or self._open()
        if wanted == shape:
            values: NDArray[Any] = file.get_tensor(key)
        else:
            values = file.get_slice(key)[tuple(map(_bounds, index, shape))].reshape(wanted)
        self._mapped += max(values.nbytes, _LEAST_MAPPED)
        if min(self._mapped, self._size) >= _MAPPED_PER_KEY * len(self.tensors):
            self.close()
        return values

    def close(self) -> None:
        """Unmap the file. The next `read` maps it again."""
        self._file, self._mapped = None, 0

    def _open(self) -> Any:
        try:
            self.path.open("rb").close()  # the library says "no such file" whatever the cause
            return safe_open(self.path, "np")  # type: ignore[no-untyped-call, unused-ignore]
        except FileNotFoundError:
            raise ValueError(f"{self.path} is missing") from None
        except SafetensorError as error:
            raise ValueError(
                f"{self.path} is cut short, damaged or not a safetensors file: {error}"
            ) from None


def _bounds(index: int | slice, size: int) -> slice:
    """The library takes neither negative bounds nor any past the end."""
    chosen = range(size)[index]
    if isinstance(chosen, int):
        return slice(chosen, chosen + 1)
    if chosen.step != 1:
        raise ValueError(f"the index has a step of {chosen.step}; expected none")
    return slice(chosen.start, chosen.stop)


def write_tensors(
    path: str | os.PathLike[str],
    arrays: Mapping[str, NDArray[Any]],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a file. A failure, such as a full disk, raises `OSError` and leaves no file."""
    path = Path(path)
    dense = {key: np.asarray(one, order="C") for key, one in arrays.items()}  # it ignores strides
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(dense, path, None if metadata is None else dict(metadata))
    except SafetensorError as error:
        path.unlink(missing_ok=True)
        if code := re.search(r"(?:os error|code:) (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from None
        raise ValueError(f"{path} cannot be written: {error}") from None
    path.chmod(mode)  # the library leaves a file that only its owner can read
