"""Quantising in NumPy, with the rounding of `ml_dtypes`. Arrays hold bits, as in `reference`."""

import ml_dtypes
import numpy as np

from support import reference as ref

BLOCK = 128


def _for_each_column(scale, hidden):
    return np.repeat(scale, BLOCK, axis=-1)[..., :hidden]


@np.errstate(all="ignore")
def quantize(x, dtype, power_of_two=False):
    """The rows and their scales."""
    values, hidden = ref.widen(x, dtype).astype(np.float32), x.shape[-1]
    peak = np.maximum.reduceat(np.abs(values), np.arange(0, hidden, BLOCK), axis=-1)
    scale = np.maximum(peak, np.float32(1e-10)) / np.float32(448)
    if power_of_two:
        scale = np.exp2(np.ceil(np.log2(scale.astype(np.float64)))).astype(np.float32)
    quotients = values / _for_each_column(scale, hidden)
    rows = quotients.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    rows[np.isnan(quotients)], scale[np.isnan(scale)] = 0x7F, np.nan
    return rows, scale


@np.errstate(all="ignore")
def dequantize(rows, scale, dtype, float8="float8_e4m3fn"):
    products = ref.widen(rows, float8) * _for_each_column(scale, rows.shape[-1])
    if dtype == "float64":
        return products
    rounded = products.astype(np.float32).astype(getattr(ml_dtypes, dtype, dtype))
    return rounded.view(ref.STORAGE.get(dtype, dtype))
