"""Rows to float8 and back."""

from __future__ import annotations

from typing import Any

from .. import _arguments as check
from .._native import quantize as native
from .._native.autograd import record
from .._paddle import IS_PADDLE_2, dtype_name, paddle
from .._paddle.tracing import untraced, without_gradient

Pair = tuple[paddle.Tensor, paddle.Tensor]
"""Float8 rows and their scales."""


def quantizable(x: Any) -> paddle.Tensor:
    """Check the input of a call that quantises, and refuse to drop its gradient."""
    if isinstance(x, (tuple, list)):
        raise TypeError("x is a pair (rows, scale); expected floats, to quantise")
    tensor = check.tensor(x, "x")
    # While Paddle 2 traces, it ignores `no_grad`, and always says that gradients are off.
    is_unknown = IS_PADDLE_2 and not paddle.in_dynamic_mode()
    if not tensor.stop_gradient and (is_unknown or paddle.is_grad_enabled()):
        others = "" if is_unknown else ", or quantise under paddle.no_grad() or in a PyLayer"
        raise ValueError(
            f"x has stop_gradient=False, but float8 rows carry no gradient; pass x.detach(){others}"
        )
    return tensor


@untraced
def quantize(x: paddle.Tensor, *, power_of_two: bool = False) -> Pair:
    """Round rows to float8 (e4m3), with one scale for each block of 128 columns.

    A block's scale is its largest magnitude, at least 1e-10, over 448. Each value is divided by it
    in float32, and rounded to the nearest e4m3. A NaN or an infinity spoils its own block alone.

    Args:
        x: floats `[..., H]`. It must not need a gradient, unless gradients are off.
        power_of_two: round each scale up to a power of two.

    Returns:
        `(rows, scale)`: e4m3 `[..., H]`, which is uint8 on a Paddle with no float8 dtypes, and
        float32 `[..., ceil(H / 128)]`.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> rows, scale = pmd.quantize(paddle.to_tensor([[896.0, -3.0, 0.1]]))
        >>> scale.tolist()
        [[2.0]]
    """
    rows, scale = native.quantize(quantizable(x), check.flag(power_of_two, "power_of_two"))
    return rows, scale


@untraced
def dequantize(x: Pair, dtype: Any = "bfloat16") -> paddle.Tensor:
    """Multiply float8 rows by their scales, in float32 (float64 for float64), and round to `dtype`.

    Args:
        x: `(rows, scale)`. Rows are float8 `[..., H]`, or uint8 that holds e4m3. There is a scale
            for each 128 columns: float32, or int32 that packs four ue8m0.
        dtype: float16, bfloat16, float32 or float64, as a name or as Paddle's dtype.

    Returns:
        `[..., H]`, which needs no gradient.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> pair = pmd.quantize(paddle.to_tensor([[896.0, -3.0, 0.1]]))
        >>> pmd.dequantize(pair, "float32").tolist()
        [[896.0, -3.0, 0.1015625]]
    """
    rows, scale = check.rows_and_scale(x, "x")
    if scale is None:
        raise TypeError("x is one tensor; expected (rows, scale)")
    name = dtype if isinstance(dtype, str) else dtype_name(dtype)
    return native.dequantize(rows, scale, check.one_of(name, "dtype", *check.FLOATS))


@untraced
def through_float8(x: paddle.Tensor) -> paddle.Tensor:
    """`x` quantised and widened again. Its gradient passes unchanged."""
    constant = without_gradient(x)
    rounded = dequantize(quantize(constant), x.dtype)
    if x.stop_gradient:
        return rounded
    if not paddle.in_dynamic_mode():
        return rounded + (x - constant)
    return (
        record([x], [rounded], lambda grads, _: grads)[0] if paddle.is_grad_enabled() else rounded
    )
