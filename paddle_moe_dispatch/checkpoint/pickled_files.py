"""The files of version 1, which `paddle.save` pickled. They are read a tensor at a time, and
nothing that they name is imported or called."""

from __future__ import annotations

import io
import math
import os
import pickle
import pickletools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .tensor_files import Header

_NUMPY_NAMES = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
}


class _Call:
    """Stands for each of NumPy's names, and only notes what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _NUMPY_NAMES:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return type(name, (_Call,), {})  # a class of its own, as a pickle can set its attributes

    def persistent_load(self, pid: str) -> range:
        return range(*map(int, pid.split()))


def _without_bytes(path: Path) -> io.BytesIO:
    """The pickle, with each string of bytes replaced by its position in the file."""
    short = io.BytesIO()
    with path.open("rb") as file:
        for opcode, argument, start in pickletools.genops(file):
            assert start is not None
            stop = file.tell()
            if isinstance(argument, bytes):
                short.write(pickle.PERSID + b"%d %d\n" % (stop - len(argument), stop))
            elif "EXT" in opcode.name or "PERSID" in opcode.name:  # ways around `find_class`
                raise pickle.UnpicklingError(f"it has the opcode {opcode.name}")
            elif opcode.name != "FRAME":
                short.write(os.pread(file.fileno(), stop - start, start))
    short.seek(0)
    return short


class PickledFile:
    """Like `TensorFile`. A pickle has integers for bfloat16 and float8, so it takes `dtypes`."""

    def __init__(self, path: Path, dtypes: dict[str, str]) -> None:
        self.path = path
        self.tensors: dict[str, Header] = {}
        self._places: dict[str, tuple[int, Any]] = {}
        try:
            arrays = _Unpickler(_without_bytes(path)).load()
            for key in dtypes.keys() & arrays.keys():
                _, shape, _, is_fortran, data = arrays[key].state
                if len(data) != math.prod(shape) * np.dtype(dtypes[key]).itemsize:
                    raise ValueError(f"{key} is not of dtype {dtypes[key]}")
                self.tensors[key] = Header(tuple(shape), dtypes[key])
                self._places[key] = data.start, "F" if is_fortran else "C"
        except OSError:
            raise
        except Exception as error:  # a pickle can fail in any way
            raise ValueError(f"{path} is not a file of tensors alone: {error}") from None

    def read(self, key: str, index: Sequence[slice] = ()) -> NDArray[Any]:
        (shape, dtype), (offset, order) = self.tensors[key], self._places[key]
        return np.array(np.memmap(self.path, dtype, "r", offset, shape, order)[tuple(index)])

    def close(self) -> None:
        """It keeps nothing open."""
