"""Draws the sizes and layouts of random cases."""

import os

import numpy as np

from support.arrays import offset_tensor, tensor


def draws(count):
    """Generators from `count` seeds, times the variable DRAWS. SEED gives the first seed."""
    first = int(os.environ.get("SEED", "0"))
    for seed in range(first, first + max(round(count * float(os.environ.get("DRAWS", "1"))), 1)):
        print(f"SEED={seed}")  # shown on a failure
        yield np.random.default_rng(seed)


def one_of(rng, *choices):
    return choices[rng.integers(len(choices))]


def size(rng, low, high):
    """Even over the scales, and often at a power of two or beside one."""
    value = np.exp(rng.uniform(0, np.log(high + 1)))
    if rng.random() < 0.4:
        value = 2 ** round(np.log2(value)) + rng.integers(-1, 2)
    return low if rng.random() < 0.04 else int(np.clip(value, low, high))


def in_any_layout(rng):
    """A stand-in for `tensor`: the same values, at an offset or with gaps."""

    def place(values, dtype=None, grad=False):
        if values is None or values.size == 0:
            return tensor(values, dtype, grad)
        layout = rng.integers(4)
        if layout == 0:
            result = tensor(values, dtype)
        elif layout == 1:
            result = offset_tensor(values, int(rng.integers(1, 17)), dtype)
        elif layout == 2:
            result = tensor(values.T, dtype).transpose(list(range(values.ndim))[::-1])
        else:
            result = tensor(np.repeat(values, 2, axis=0), dtype)[1::2]
        result = result.detach()
        result.stop_gradient = not grad
        return result

    return place
