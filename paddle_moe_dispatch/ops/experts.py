"""The experts' matrix products, with no loop over experts and no host read."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import _arguments as check
from .._native import experts
from .._paddle import amp_dtype, dtype_name, paddle
from .._paddle.tracing import untraced, without_gradient
from .quantize import Pair, quantize

ACTIVATIONS = {"swiglu": 2, "clamped_swiglu": 2, "gelu": 1, "relu": 1}
"""For each activation, how many times I the width of `gate_up` is."""


def dtype_in_products(own: str, half: str | None) -> str:
    """The dtype in which an operand of dtype `own` is multiplied. `half` is `amp_dtype()`."""
    return half if half and own != "float64" else own


def _operands(**given: Any) -> list[Any]:
    """The tensors, in the dtype of `auto_cast` if that is on. Only a bias may be None."""
    half, tensors = amp_dtype(), []
    for name, value in given.items():
        if value is not None or not name.endswith("bias"):
            check.tensor(value, name)
            if half and (own := dtype_name(value.dtype)) in check.FLOATS:
                dtype = dtype_in_products(own, half)
                value = value if dtype == own else value.astype(dtype)
        tensors.append(value)
    return tensors


class Float8Operands(NamedTuple):
    """Has the experts multiply in float8. Their wide operands then only receive gradients."""

    gate_up: Pair
    down: Pair
    rows: Pair | None = None  # unless they are still to be quantised


def _mlp_operands(x: Any, float8: Float8Operands | None, **matrices: Any) -> tuple[Any, ...]:
    """`x`, a list of the matrices and biases, and one of what the operators take for `float8`."""
    if float8 is None:
        x, *wide = _operands(x=x, **matrices)
        return x, wide, []
    if amp_dtype() and paddle.in_dynamic_mode():  # cast no matrix that gets no gradient
        for name in ("gate_up", "down"):
            if not paddle.is_grad_enabled() or getattr(matrices[name], "stop_gradient", True):
                matrices[name] = None
    wide = [None if one is None else _operands(**{name: one})[0] for name, one in matrices.items()]
    (x,) = _operands(x=x)
    rows = float8.rows or quantize(without_gradient(x))
    return x, wide, [*rows, *float8.gate_up, *float8.down]


@untraced
def grouped_matmul(
    x: paddle.Tensor,
    weight: paddle.Tensor,
    expert_offsets: paddle.Tensor,
    bias: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """Multiply each expert's rows by its own matrix: `x[rows of e] @ weight[e] + bias[e]`.

    Sums are in float32, or float64 for float64. Under `auto_cast` the inputs are cast, as for
    `paddle.matmul`.

    Args:
        x: floats `[N, C]`, grouped by expert.
        weight: `[E, C, O]`, of the same dtype.
        expert_offsets: int32 `[E + 1]`, as a `Route` or `Dispatched` gives it. The host does not
            read it. An offset that falls counts as the highest before it, and one past N as N.
        bias: `[E, O]`, of the same dtype.

    Returns:
        `[N, O]`. Rows of no expert are not read, and give zeros. Differentiable in `x`, `weight`
        and `bias`; an expert with no rows gets a zero gradient.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> x, weight = paddle.ones([4, 1]), paddle.to_tensor([[[2.0]], [[3.0]]])
        >>> pmd.grouped_matmul(x, weight, paddle.to_tensor([0, 1, 3], "int32")).tolist()
        [[2.0], [3.0], [3.0], [0.0]]
    """
    x, weight, bias = _operands(x=x, weight=weight, bias=bias)
    return experts.grouped_matmul(x, weight, check.tensor(expert_offsets, "expert_offsets"), bias)


@untraced
def expert_mlp(
    x: paddle.Tensor,
    expert_idx: paddle.Tensor,
    weights: paddle.Tensor,
    gate_up: paddle.Tensor,
    down: paddle.Tensor,
    *,
    activation: str = "swiglu",
    gate_up_bias: paddle.Tensor | None = None,
    down_bias: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """Run each token through its experts, and sum their results by its weights.

    Expert e gives `activation(x[t] @ gate_up[e] + gate_up_bias[e]) @ down[e] + down_bias[e]`. The
    matrices and biases have `x`'s dtype; under `auto_cast` they and `x` are cast to its own.

    Args:
        x: floats `[T, H]`.
        expert_idx: int32 or int64 `[T, K]`, or `[T]`. -1 is an empty slot. An invalid id raises on
            the CPU. On a GPU, where the host reads nothing, it acts as an empty slot.
        weights: in the ids' shape, of `x`'s dtype or float32 beside half precision.
        gate_up: `[E, H, 2I]`, the gate's columns g and then u. `[E, H, I]` if there is no gate.
        down: `[E, I, H]`.
        activation: `"swiglu"` is `silu(g) * u`. `"clamped_swiglu"` is gpt-oss's: with
            `g = min(g, 7)` and `u = clip(u, -7, 7)`, `g * sigmoid(1.702 * g) * (u + 1)`. `"gelu"`
            and `"relu"` have no gate.
        gate_up_bias: `[E, 2I]`, or `[E, I]` if there is no gate.
        down_bias: `[E, H]`.

    Returns:
        `[T, H]`. Differentiable in every float argument.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> x, ids = paddle.to_tensor([[1.0], [-1.0]]), paddle.to_tensor([[0, 1], [1, -1]])
        >>> first, second = paddle.to_tensor([[[2.0]], [[-3.0]]]), paddle.ones([2, 1, 1])
        >>> pmd.expert_mlp(x, ids, paddle.ones([2, 2]), first, second, activation="relu").tolist()
        [[2.0], [3.0]]
    """
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    return routed_mlp(x, expert_idx, weights, gate_up, down, activation=activation, **biases)[0]


@untraced
def routed_mlp(
    x: paddle.Tensor,
    expert_idx: paddle.Tensor,
    weights: paddle.Tensor,
    gate_up: paddle.Tensor,
    down: paddle.Tensor,
    *,
    activation: str = "swiglu",
    gate_up_bias: paddle.Tensor | None = None,
    down_bias: paddle.Tensor | None = None,
    capacity: int | None = None,
    float8: Float8Operands | None = None,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """`expert_mlp`, in which an expert over `capacity` keeps its highest weights. It also gives
    int32 `[E + 1]` counts: each expert's kept slots, then the number dropped."""
    x, matrices, codes = _mlp_operands(
        x, float8, gate_up=gate_up, down=down, gate_up_bias=gate_up_bias, down_bias=down_bias
    )
    if amp_dtype() and check.tensor(weights, "weights").dtype not in (x.dtype, paddle.float32):
        weights = weights.astype("float32")
    out, counts = experts.expert_mlp(
        x,
        check.per_slot(expert_idx, "expert_idx"),
        check.tensor(weights, "weights"),
        *matrices,
        check.one_of(activation, "activation", *ACTIVATIONS),
        check.optional_integer(capacity, "capacity", 0),
        *codes,
    )
    return out, counts


@untraced
def expert_rows(
    rows: paddle.Tensor,
    expert_offsets: paddle.Tensor,
    gate_up: paddle.Tensor,
    down: paddle.Tensor,
    *,
    activation: str = "swiglu",
    gate_up_bias: paddle.Tensor | None = None,
    down_bias: paddle.Tensor | None = None,
    float8: Float8Operands | None = None,
) -> paddle.Tensor:
    """Each expert on its rows, as a dispatch gives them. Rows of no expert give zeros."""
    rows, matrices, codes = _mlp_operands(
        rows, float8, gate_up=gate_up, down=down, gate_up_bias=gate_up_bias, down_bias=down_bias
    )
    offsets = check.tensor(expert_offsets, "expert_offsets")
    activation = check.one_of(activation, "activation", *ACTIVATIONS)
    return experts.expert_rows(rows, offsets, *matrices, activation, *codes)
