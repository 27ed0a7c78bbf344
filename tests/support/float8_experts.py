"""Experts that multiply in float8, in NumPy. Sums are in float64."""

import ml_dtypes
import numpy as np

from support import float8
from support import reference as ref
from support.expert_checks import activate

BLOCK = float8.BLOCK


def _for_each_value(scale, shape):
    return scale.repeat(BLOCK, -2).repeat(BLOCK, -1)[..., : shape[-2], : shape[-1]]


@np.errstate(all="ignore")
def quantize_blocks(matrices):
    """The codes of `[..., O, C]`, and a scale for each 128 x 128."""
    values = peak = matrices.astype(np.float32)
    for axis in (-2, -1):
        peak = np.maximum.reduceat(np.abs(peak), np.arange(0, values.shape[axis], BLOCK), axis)
    scale = np.maximum(peak, np.float32(1e-10)) / np.float32(448)
    quotients = values / _for_each_value(scale, values.shape)
    codes = quotients.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    codes[np.isnan(quotients)], scale[np.isnan(scale)] = 0x7F, np.nan
    return codes, scale


def dequantize_blocks(codes, scale):
    return ref.widen(codes, "float8_e4m3fn") * _for_each_value(scale, codes.shape)


def by_blocks(matrix):
    return dequantize_blocks(*quantize_blocks(matrix))


def by_rows(values):
    if not values.size:
        return values
    return float8.dequantize(*float8.quantize(values, "float64"), "float64")


def by_columns(values):
    """A scale for each column of each 128 rows."""
    return by_rows(values.T).T


def mlp(values, ids, grad, activation, dtype):
    """As `expert_checks.mlp`. An expert's rows are in the order of their tokens."""

    def held(exact):
        return ref.widen(ref.narrow(exact, dtype), dtype)

    found = {name: np.zeros_like(one) for name, one in values.items()}
    found["out"] = np.zeros_like(values["x"])
    for e, matrices in enumerate(zip(values["gate_up"], values["down"])):
        (first, second), (tokens, slots) = map(by_blocks, matrices), np.nonzero(ids == e)
        x, weights = by_rows(values["x"][tokens]), values["weights"][tokens, slots][:, None]
        biases = [values[n][e] if n in values else 0 for n in ("gate_up_bias", "down_bias")]
        hidden, slopes = activate(activation, held(x @ first + biases[0]))
        y = held(by_rows(held(hidden)) @ second + biases[1])
        np.add.at(found["out"], tokens, weights * y)

        came = grad[tokens]
        back = held(by_rows(came) @ second.T)
        pre_grad = held(np.tile(weights * back, slopes.shape[1] // back.shape[1]) * slopes)
        np.add.at(found["x"], tokens, held(by_rows(pre_grad) @ first.T))
        found["weights"][tokens, slots] = (back * hidden).sum(1) + (came * biases[1]).sum(1)
        found["gate_up"][e] = by_columns(x).T @ by_columns(pre_grad)
        found["down"][e] = by_columns(held(weights * hidden)).T @ by_columns(came)
        for name, rows in [("gate_up_bias", pre_grad), ("down_bias", weights * came)]:
            if name in values:
                found[name][e] = rows.sum(axis=0)
    return found


def near_a_kink(values, ids, activation, dtype):
    """The slots with a sum so close to a jump in the slope that rounding decides its side.
    Hopper's tensor cores keep only about 14 bits of a block's sum."""
    near = np.zeros(ids.shape, bool)
    for e, matrix in enumerate(values["gate_up"]):
        sums = by_rows(values["x"][np.nonzero(ids == e)[0]]) @ by_blocks(matrix)
        margin = 2**-10 * np.abs(sums).mean(axis=1, keepdims=True)
        sums += values["gate_up_bias"][e] if "gate_up_bias" in values else 0
        below, above = (
            activate(activation, ref.widen(ref.narrow(sums + shift, dtype), dtype))[1]
            for shift in (-margin, margin)
        )
        near[ids == e] = (np.abs(above - below) > 0.5).any(axis=1)
    return near


def distance(found, expected):
    """Relative to the expected array's norm."""
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / (np.linalg.norm(expected) + 1e-300)


def tolerance(dtype):
    """A sum in another order, or a half-precision rounding, may tip a value over to the next e4m3,
    which is up to an eighth away. Leaving one quantising step out gives 0.02 or more."""
    return 0.01 if "16" in dtype else 0.002
