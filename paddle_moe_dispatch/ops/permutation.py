"""Moving tokens to their experts' rows, and summing them back."""

from __future__ import annotations

from typing import Any, Literal, overload

from .. import _arguments as check
from .._arguments import Rows, SameRows
from .._native import ops
from .._native.quantize import quantize_permute
from .._paddle import HAS_FLOAT8, dtype_name, paddle
from .._paddle.tracing import untraced
from .quantize import Pair, quantizable
from .route import Route


def _route(value: Any) -> Route:
    if not isinstance(value, Route):
        raise TypeError(
            f"route is of type {type(value).__name__}; expected a Route from routemap_digest"
        )
    return value


@overload
def permute(x: SameRows, route: Route, *, quantize: Literal[False] = False) -> SameRows: ...
@overload
def permute(
    x: paddle.Tensor, route: Route, *, quantize: Literal[True], power_of_two: bool = False
) -> Pair: ...
@overload
def permute(x: Rows, route: Route, *, quantize: bool, power_of_two: bool = False) -> Rows: ...


@untraced
def permute(x: Rows, route: Route, *, quantize: bool = False, power_of_two: bool = False) -> Rows:
    """Copy each token to its rows, bit for bit: `y[route.row_map[t, k]] = x[t]`.

    Args:
        x: `[T, H]` of any dtype, or float8 rows with their scales `(x, scale)`. Scales are
            `[T, S]`, float32 or int32 that packs four ue8m0.
        route: from `routemap_digest`.
        quantize: give the bits of `permute(quantize(x), route)`, in one pass.
        power_of_two: `quantize`'s option.

    Returns:
        `[N, H]` with zeros on padding, or a pair for a pair and with `quantize`. Differentiable,
        except for float8.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> route = pmd.routemap_digest(paddle.to_tensor([1, 0, 1]), 2, padding_alignment=2)
        >>> pmd.permute(paddle.to_tensor([[1.0], [2.0], [3.0]]), route).tolist()
        [[2.0], [0.0], [1.0], [3.0]]
    """
    power_of_two = check.flag(power_of_two, "power_of_two")
    if check.flag(quantize, "quantize"):
        maps = _route(route).row_map, route.expert_indices
        y, y_scale = quantize_permute(quantizable(x), *maps, power_of_two)
        return y, y_scale
    if power_of_two:
        raise ValueError("power_of_two has no effect without quantize=True")
    rows, scale = check.rows_and_scale(x, "x")
    y, y_scale = ops.permute(rows, scale, _route(route).row_map, route.expert_indices)
    return check.paired(y, y_scale, scale)


@untraced
def permute_weights(weights: paddle.Tensor, route: Route) -> paddle.Tensor:
    """Give each row the weight of its slot.

    Args:
        weights: floats `[T, K]`, or `[T]` for K = 1.
        route: from `routemap_digest`.

    Returns:
        `[N]`, with 0 on padding. Differentiable.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> route = pmd.routemap_digest(paddle.to_tensor([1, 0, 1]), 2, padding_alignment=2)
        >>> pmd.permute_weights(paddle.to_tensor([0.5, 0.25, 1.0]), route).tolist()
        [0.25, 0.0, 0.5, 1.0]
    """
    weights = check.tensor(weights, "weights")
    return ops.permute_weights(weights, _route(route).row_map, route.expert_indices)


@untraced
def unpermute(
    y: Rows,
    route: Route,
    weights: paddle.Tensor | None = None,
    *,
    bias: paddle.Tensor | None = None,
    residual: paddle.Tensor | None = None,
    float8_format: str | None = None,
) -> paddle.Tensor:
    """Sum each token's rows: `residual[t] + sum(weights[t, k] * (y[row] + bias[expert]))`.

    The sum runs over the kept slots in order, in float32 (float64 for float64), and rounds once.
    `weights`, `bias` and `residual` have the result's dtype, or float32 beside half precision.

    Args:
        y: `[N, H]` of float16, bfloat16, float32, float64 or float8, or a float8 pair
            `(y, scale)` with one scale per 128 columns. Padding rows are never read.
        route: from `routemap_digest`.
        weights: `[T, K]`, or `[T]` for K = 1.
        bias: `[E, H]`.
        residual: `[T, H]`.
        float8_format: `"e4m3"` or `"e5m2"`, to read uint8 rows as float8. On a Paddle with no
            float8 dtypes, uint8 rows are e4m3 unless this says otherwise.

    Returns:
        `[T, H]` in `y`'s dtype, or bfloat16 for float8. Differentiable in `weights`, `bias`,
        `residual`, and in `y` unless it is float8.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> route = pmd.routemap_digest(paddle.to_tensor([[1, 0], [0, -1]]), 2)
        >>> y = paddle.to_tensor([[10.0], [20.0], [30.0]])
        >>> pmd.unpermute(y, route, paddle.to_tensor([[0.5, 0.25], [1.0, 9.0]])).tolist()
        [[17.5], [20.0]]
    """
    row_map, indices = _route(route).row_map, route.expert_indices
    rows, scale = check.rows_and_scale(y, "y")
    weights, float8 = (
        check.optional_tensor(weights, "weights"),
        float8_attribute(rows, float8_format),
    )
    if bias is None and residual is None:
        return sum_rows(rows, scale, weights, float8, row_map, indices)
    offsets = None if bias is None else route.expert_offsets
    extras = check.optional_tensor(bias, "bias"), check.optional_tensor(residual, "residual")
    return ops.unpermute(rows, scale, row_map, indices, offsets, weights, *extras, float8)


def float8_attribute(rows: paddle.Tensor, float8_format: str | None) -> str:
    """How the gather should read uint8 rows. Empty leaves it to their dtype."""
    if float8_format is not None:
        return check.one_of(float8_format, "float8_format", "e4m3", "e5m2")
    return "e4m3" if not HAS_FLOAT8 and dtype_name(rows.dtype) == "uint8" else ""


def sum_rows(
    rows: paddle.Tensor,
    scale: paddle.Tensor | None,
    weights: paddle.Tensor | None,
    float8: str,
    row_map: paddle.Tensor,
    indices: paddle.Tensor,
) -> paddle.Tensor:
    """`unpermute`, for callers that have checked their arguments and hold no `Route`."""
    if weights is None and scale is None and not float8 and check.can_have_gradient(rows):
        return ops.sum_rows(rows, row_map, indices)
    return ops.unpermute(rows, scale, row_map, indices, None, weights, None, None, float8)
