"""The experts' results and gradients in NumPy's float64, and checks against them."""

import functools
import math

import numpy as np

import paddle_moe_dispatch as pmd
from support import reference as ref
from support.arrays import array, assert_bits, backward, poison, tensor

ACTIVATIONS = ["swiglu", "clamped_swiglu", "gelu", "relu"]


def activate(name, pre):
    """The activation, and its derivative by each column of `pre`."""
    if name == "relu":
        return np.maximum(pre, 0), 1.0 * (pre > 0)
    if name == "gelu":
        below = np.vectorize(math.erfc, otypes=[float])(-pre / 2**0.5) / 2
        return pre * below, below + pre * np.exp(-(pre**2) / 2) / (2 * np.pi) ** 0.5
    gate, up = np.split(pre, 2, axis=1)
    slope, limit, shift = (1.702, 7, 1) if name == "clamped_swiglu" else (1, np.inf, 0)
    g, u = np.minimum(gate, limit), np.clip(up, -limit, limit) + shift
    s = 1 / (1 + np.exp(-slope * g))
    by_gate = u * s * (1 + slope * g * (1 - s)) * (gate <= limit)
    return g * s * u, np.hstack([by_gate, g * s * (np.abs(up) <= limit)])


def mlp(values, ids, grad, activation, dtype):
    """The result under "out", and each input's gradient. The pre-activation is held in `dtype`."""
    found = {name: np.zeros_like(one) for name, one in values.items()}
    found["out"] = np.zeros_like(values["x"])
    for e, (first, second) in enumerate(zip(values["gate_up"], values["down"])):
        tokens, slots = np.nonzero(ids == e)
        x, weights = values["x"][tokens], values["weights"][tokens, slots][:, None]
        biases = [values[n][e] if n in values else 0 for n in ("gate_up_bias", "down_bias")]
        pre = ref.widen(ref.narrow(x @ first + biases[0], dtype), dtype)
        hidden, slopes = activate(activation, pre)
        y, y_grad = hidden @ second + biases[1], grad[tokens] * weights
        pre_grad = np.tile(y_grad @ second.T, pre.shape[1] // hidden.shape[1]) * slopes
        np.add.at(found["out"], tokens, weights * y)
        np.add.at(found["x"], tokens, pre_grad @ first.T)
        found["weights"][tokens, slots] = (grad[tokens] * y).sum(axis=1)
        found["gate_up"][e], found["down"][e] = x.T @ pre_grad, hidden.T @ y_grad
        for name, rows in [("gate_up_bias", pre_grad), ("down_bias", y_grad)]:
            if name in values:
                found[name][e] = rows.sum(axis=0)
    return found


def matmul(values, offsets, grad):
    found = {name: np.zeros_like(one) for name, one in values.items()}
    found["out"] = np.zeros_like(grad)
    ends = np.maximum.accumulate(np.clip(offsets, 0, len(grad)))
    for e, weight in enumerate(values["weight"]):
        rows = slice(ends[e], ends[e + 1])
        x = values["x"][rows]
        found["out"][rows] = x @ weight + (values["bias"][e] if "bias" in values else 0)
        found["x"][rows], found["weight"][e] = grad[rows] @ weight.T, x.T @ grad[rows]
        if "bias" in values:
            found["bias"][e] = grad[rows].sum(axis=0)
    return found


def assert_near(actual, exact, dtype, name=""):
    """Within a few roundings of each value and of a typical one in its row, or, if rows are short,
    in the tensor. So a long row that should be zeros must be exactly that."""
    values = ref.widen(array(actual), dtype)
    assert values.shape == exact.shape, name
    if exact.size:
        typical = np.sqrt(
            (exact**2).mean(axis=-1 if exact.shape[-1] >= 32 else None, keepdims=True)
        )
        # Wide types lose more in their long sums than in rounding.
        unit = (4 if "16" in dtype else 64) * 2.0 ** -ref.FRACTION_BITS[dtype]
        smallest = 2.0**-20 * (typical > 0) if dtype == "float16" else 0
        allowed = unit * (np.abs(exact) + typical) + smallest + 1e-300
        np.testing.assert_array_less(np.abs(values - exact), allowed, err_msg=name)


def draw_mlp(rng, ids, hidden, inner, experts, activation="swiglu", biases=True):
    """The first product's operands are coarse, so that no sum in it rounds. Otherwise a value could
    fall on either side of a kink."""
    width = inner * (2 if activation.endswith("swiglu") else 1)
    step = 2.0 ** round(np.log2((4 if activation == "clamped_swiglu" else 1) / 4 / hidden**0.5))
    values = {
        "x": rng.integers(-8, 9, (len(ids), hidden)) / 4,
        "weights": rng.uniform(0.25, 1, ids.shape),
        "gate_up": rng.integers(-6, 7, (experts, hidden, width)) * step,
        "down": rng.standard_normal((experts, inner, hidden)) / inner**0.5,
    }
    if biases:
        values["gate_up_bias"] = rng.integers(-4, 5, (experts, width)) / 4
        values["down_bias"] = rng.standard_normal((experts, hidden))
    return values


def check(call, reference, values, dtype, grad, dtypes=None, frozen=(), layout=tensor):
    """Runs `call` on leaves twice, and without gradients. All runs must give the same bits."""
    dtypes = dict.fromkeys([*values, "out"], dtype) | (dtypes or {})
    stored = {name: ref.narrow(one, dtypes[name]) for name, one in values.items()}
    grad = ref.narrow(grad, dtype)
    exact = {name: ref.widen(one, dtypes[name]) for name, one in stored.items()}
    expected, runs = reference(exact, ref.widen(grad, dtype)), []
    for _ in range(2):
        leaves = {name: layout(one, grad=name not in frozen) for name, one in stored.items()}
        poison(grad.nbytes)
        out = call(**leaves)
        poison(*(one.nbytes for one in stored.values()))
        backward(out, grad)
        assert all(leaves[name].grad is None for name in frozen)
        runs.append({"out": out} | {n: one.grad for n, one in leaves.items() if n not in frozen})
    for name, result in runs[0].items():
        assert_bits(runs[1][name], array(result))
        if dtypes[name] != dtype:  # a float32 gradient of sums of half-precision values
            result = tensor(ref.narrow(array(result), dtype))
        assert_near(result, expected[name], dtype, name)
    assert_bits(call(**{name: layout(one) for name, one in stored.items()}), array(runs[0]["out"]))


def check_mlp(rng, ids, values, dtype, activation="swiglu", function=pmd.expert_mlp, **options):
    call = functools.partial(function, expert_idx=tensor(ids), activation=activation)

    def reference(exact, grad):
        return mlp(exact, ids, grad, activation, dtype)

    grad = rng.standard_normal(values["x"].shape)
    check(call, reference, values, dtype, grad, **options)


def check_matmul(rng, offsets, num_rows, sizes, dtype, has_bias=True, **options):
    """Rows of no expert hold NaN, in `x` and in the result's gradient."""
    offsets, experts = np.asarray(offsets, np.int32), len(offsets) - 1
    values = {
        "x": rng.standard_normal((num_rows, sizes[0])),
        "weight": rng.standard_normal((experts, *sizes)),
    }
    if has_bias:
        values["bias"] = rng.standard_normal((experts, sizes[1]))
    grad, rows = rng.standard_normal((num_rows, sizes[1])), np.arange(num_rows)
    unused = (rows < offsets[0]) | (rows >= offsets.max())
    values["x"][unused] = grad[unused] = np.nan
    offsets_tensor = tensor(offsets)

    def call(x, weight, bias=None):
        return pmd.grouped_matmul(x, weight, offsets_tensor, bias)

    check(call, lambda exact, g: matmul(exact, offsets, g), values, dtype, grad, **options)
