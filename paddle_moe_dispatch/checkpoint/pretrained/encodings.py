"""How a weight is stored: as plain floats, as float8 with scales, or as MXFP4."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..._arguments import FLOATS
from .config import Config
from .folder import ModelFolder

_FLOAT8S = ("float8_e4m3fn", "float8_e5m2")
_EXPONENTS = ("uint8", "float8_e8m0fnu")  # scales that are powers of two
_MX_BLOCK = 32

BLOCK = 128

Shape = tuple[int, ...]
Float8 = tuple[NDArray[np.uint8], NDArray[np.float32]]


class Weight(NamedTuple):
    dtype: str | None  # None if it is quantised
    tensors: list[str]  # the stored tensors that it accounts for
    read: Callable[[tuple[int, ...]], NDArray[Any]]  # its values, or one expert's of a stack
    # The same as e4m3 codes and a scale for each 128 x 128 of them, if it is stored so.
    read_float8: Callable[[tuple[int, ...]], Float8] | None = None


class Encodings:
    """Finds weights in a folder. A quantised model may store any of them as plain floats."""

    def __init__(self, folder: ModelFolder, config: Config) -> None:
        self._folder = folder
        self._blocks, self._has_one_block = _block_sizes(config.get("quantization_config") or {})

    def find(self, name: str, shape: Shape) -> Weight:
        """Check the headers of the weight that an unquantised model has under this name."""
        folder = self._folder
        if name not in folder.files and f"{name}_blocks" in folder.files:
            return self._find_mxfp4(name, shape)
        dtype = self._require(name, shape, FLOATS + _FLOAT8S * (len(shape) > 1))
        if dtype in _FLOAT8S:
            return self._find_float8(name, shape)
        return Weight(dtype, [name], partial(folder.read, name))

    def _require(self, name: str, shape: Shape | None, dtypes: Sequence[str]) -> str:
        found = self._folder.header(name)
        if found.dtype not in dtypes:
            raise ValueError(f"{name} is stored as {found.dtype}; expected {' or '.join(dtypes)}")
        if shape not in (None, found.shape):
            raise ValueError(
                f"{name} has shape {list(found.shape)}; config.json gives {list(shape or ())}"
            )
        return found.dtype

    def _find_float8(self, name: str, shape: Shape) -> Weight:
        """Both spellings of the scale multiply the stored values."""
        folder, (*stack, rows, columns) = self._folder, shape
        scale = next(
            (one for one in (f"{name}_scale_inv", f"{name}_scale") if one in folder.files), ""
        )
        if not scale:
            raise ValueError(f"{name} is stored as float8, but the model lacks {name}_scale_inv")
        self._require(scale, None, FLOATS + _EXPONENTS)
        blocks = self._blocks + ([] if self._has_one_block else [(1, columns), (rows, columns)])
        grids = {(*stack, -(-rows // one[0]), -(-columns // one[1])): one for one in blocks}
        found = folder.header(scale).shape
        grid = found + (1,) * (len(shape) - len(found))
        if grid not in grids:
            raise ValueError(
                f"{scale} has shape {list(found)}; expected {list(next(iter(grids)))}, a scale for"
                f" each block of {blocks[0][0]} x {blocks[0][1]}"
            )

        block = grids[grid]

        def read_scales(index: tuple[int, ...]) -> NDArray[np.float32]:
            return _as_factors(folder.read(scale, index)).reshape(grid[-2:])

        def read(index: tuple[int, ...]) -> NDArray[np.float32]:
            return from_float8(folder.read(name, index), read_scales(index), block)

        def read_float8(index: tuple[int, ...]) -> Float8:
            picks = [np.arange(0, size, BLOCK) // step for size, step in zip(shape[-2:], block)]
            return folder.read(name, index).view(np.uint8), read_scales(index)[np.ix_(*picks)]

        fits = folder.header(name).dtype == _FLOAT8S[0] and all(
            step % BLOCK == 0 or step >= size for size, step in zip(shape[-2:], block)
        )
        # The layer has no use for the activations' scales: it finds its own for each row.
        owner = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        tensors = [name, scale, f"{owner}input_scale", f"{owner}activation_scale"]
        return Weight(None, tensors, read, read_float8 if fits else None)

    def _find_mxfp4(self, name: str, shape: Shape) -> Weight:
        """The blocks run along the inputs, which an unquantised gpt-oss has first."""
        folder, blocks, scales = self._folder, f"{name}_blocks", f"{name}_scales"
        if len(shape) != 3 or shape[1] % _MX_BLOCK:
            raise ValueError(
                f"{blocks} is MXFP4, but config.json gives shape {list(shape)}; expected a stack"
                f" whose inputs are a multiple of {_MX_BLOCK}"
            )
        grid = shape[0], shape[2], shape[1] // _MX_BLOCK
        self._require(blocks, (*grid, _MX_BLOCK // 2), ["uint8"])
        self._require(scales, grid, _EXPONENTS)

        def read(index: tuple[int, ...]) -> NDArray[np.float32]:
            factors = _as_factors(folder.read(scales, index))
            return _from_mxfp4(folder.read(blocks, index), factors).T

        return Weight(None, [blocks, scales], read)


def _block_sizes(quantization: Any) -> tuple[list[Shape], bool]:
    """The blocks that may share a float8 scale, and whether the config allows nothing else."""
    if not isinstance(quantization, dict):
        raise ValueError(f"config.json's quantization_config is {quantization!r}; expected a dict")
    method, form = quantization.get("quant_method"), quantization.get("format")
    is_float8 = method == "compressed-tensors" and form in ("float-quantized", "naive-quantized")
    if quantization and method not in ("fp8", "mxfp4") and not is_float8:
        found = json.dumps(method) + (f" in format {json.dumps(form)}" if form else "")
        raise ValueError(
            f"config.json's quantization_config has quant_method {found}, which cannot be read;"
            ' expected "fp8", "mxfp4", or "compressed-tensors" in format "float-quantized"'
        )
    if quantization.get("transform_config"):
        raise ValueError("config.json's quantization_config has a transform_config; expected none")
    groups = (quantization.get("config_groups") or {}).values()
    given = [(group.get("weights") or {}).get("block_structure") for group in groups]
    only = quantization.get("weight_block_size")
    blocks = [only] if only else list(filter(None, given)) or [[128, 128]]
    for block in blocks:
        is_pair = isinstance(block, (list, tuple)) and len(block) == 2
        if not is_pair or not all(type(size) is int and size > 0 for size in block):
            raise ValueError(
                f"config.json's quantization_config has a block size of {block!r}; expected two"
                " positive integers"
            )
    return list(map(tuple, blocks)), bool(only)


def _as_factors(scales: NDArray[Any]) -> NDArray[np.float32]:
    if scales.dtype == np.uint8:
        scales = scales.view(ml_dtypes.float8_e8m0fnu)
    return scales.astype(np.float32)


def from_float8(
    stored: NDArray[Any], scales: NDArray[np.float32], block: Shape
) -> NDArray[np.float32]:
    """The last block of a row or a column may be short."""
    table = np.arange(256, dtype=np.uint8).view(stored.dtype).astype(np.float32)
    values: NDArray[np.float32] = table[stored.view(np.uint8)]  # faster than `astype`
    for i, row in enumerate(scales):
        values[i * block[0] : (i + 1) * block[0]] *= row.repeat(block[1])[: values.shape[1]]
    return values


def _from_mxfp4(blocks: NDArray[np.uint8], scales: NDArray[np.float32]) -> NDArray[np.float32]:
    """A byte holds two values of four bits, the first in its low half."""
    table = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    pairs = np.stack([np.tile(table, 16), table.repeat(16)], axis=1)
    values: NDArray[np.float32] = pairs.take(blocks, axis=0).reshape(*scales.shape, _MX_BLOCK)
    values *= scales[..., None]
    return values.reshape(len(values), -1)
