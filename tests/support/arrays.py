"""Moves arrays in and out of Paddle, and compares them."""

import numpy as np

from support import paddle
from support import reference as ref
from support.internals import HAS_FLOAT8, dtype_name


def tensor(array, dtype=None, grad=False):
    """On the current device. Float8 stays uint8 on a Paddle without it."""
    if array is None:
        return None
    array = np.ascontiguousarray(array)
    if dtype in ref.FLOAT8S and HAS_FLOAT8:
        if array.size == 0:
            return paddle.empty(array.shape, dtype)
        return paddle.to_tensor(array).view(dtype)
    result = paddle.to_tensor(array, place=paddle.get_device())
    result.stop_gradient = not grad
    return result


def array(value):
    name = dtype_name(value.dtype)
    if 0 in list(value.shape):
        return np.empty(list(value.shape), ref.STORAGE.get(name, name))
    return (value.view("uint8") if name in ref.FLOAT8S else value).numpy()


def offset_tensor(values, offset, dtype=None):
    """Contiguous, but `offset` elements into its allocation."""
    flat = tensor(np.concatenate([np.zeros(offset, values.dtype), values.ravel()]), dtype)
    return flat._slice(offset, offset + values.size).reshape(values.shape)


def poison(*sizes):
    """Leave NaN bits in freed blocks of these many bytes, for the next results to land on."""
    blocks = [tensor(np.full(max(size, 1), 255, np.uint8)) for size in sizes]
    del blocks


def assert_bits(actual, expected):
    actual = actual if isinstance(actual, np.ndarray) else array(actual)
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        raise AssertionError("the values are equal, but not their bits")


def assert_rounded(actual, exact, dtype, magnitude, terms):
    """One rounding to `dtype` of a sum of `terms` products whose sizes add up to `magnitude`."""
    assert dtype_name(actual.dtype) == dtype
    values = ref.widen(array(actual), dtype)
    assert values.shape == exact.shape
    sum_error = (terms + 2) * 2.0 ** (-52 if dtype == "float64" else -24) * magnitude
    rounding = 2.0 ** -(ref.FRACTION_BITS[dtype] + 1) * (np.abs(exact) + sum_error)
    smallest = 2.0**-25 if dtype == "float16" else 0
    np.testing.assert_array_less(np.abs(values - exact), sum_error + rounding + smallest + 1e-300)


def backward(results, grads):
    if not isinstance(results, list):
        results, grads = [results], [grads]
    paddle.autograd.backward(results, [tensor(grad) for grad in grads])
