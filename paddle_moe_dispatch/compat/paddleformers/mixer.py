"""What `patch` puts into a block, in place of its loop over experts and its exchange."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from ..._paddle import amp_dtype, dtype_name, paddle
from ..._paddle.tracing import eager_only
from ...dispatch.dispatcher import Dispatcher
from ...dispatch.handle import Dispatched
from ...nn.overlap import Work, mix_in_chunks
from ...ops.experts import dtype_in_products, expert_mlp, expert_rows, grouped_matmul
from ...ops.shapes import cast, reshape, shape_of, zeros_after
from .experts import Matrices, matrices_of

_MARKS = ("no_sync", "is_moe_param", "expert", "color", "moe_layer_mark", "is_expert_slice")


class Mixer:
    """Gives each token the weighted sum of its experts. It is no layer, and holds no tensor."""

    def __init__(self, experts: paddle.nn.Layer, path: str, dispatcher: Dispatcher) -> None:
        self.experts, self.path, self.dispatcher = experts, path, dispatcher
        self._has_met = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Mixer:
        """Paddle's copy of a parameter leaves out the marks that tell a spread expert's."""
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        for parameter in self.experts.parameters():
            marks = {name: one for name, one in vars(parameter).items() if name in _MARKS}
            vars(copy.deepcopy(parameter, memo)).update(marks)
        return twin

    def run_block(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Run a block's `forward`. An error before the exchange, as in the router, raises on the
        other ranks too."""
        self._has_met = False
        try:
            return forward(*arguments, **options)
        except Exception:
            if self._has_met:
                raise
            with self.dispatcher.guard():
                raise

    def meet(self, x: paddle.Tensor) -> None:
        """Hear of the other ranks' errors now, before a collective that precedes the exchange."""
        self._has_met = True
        with paddle.no_grad():
            self.dispatcher.dispatch(x[:1], paddle.full([1, 1], -1, "int32")).check()
        self._has_met = False

    @eager_only
    def mix(
        self, x: paddle.Tensor, expert_idx: paddle.Tensor, weights: paddle.Tensor
    ) -> paddle.Tensor:
        """From `[..., H]`, and `[T, K]` ids and weights, to `[..., H]` in `x`'s dtype."""
        matrices = matrices_of(self.experts, self.path)
        rows = self._for_products(reshape(x, [-1, x.shape[-1]]), matrices)
        weights = cast(weights, paddle.float64 if x.dtype == paddle.float64 else paddle.float32)
        dispatcher = self.dispatcher
        if dispatcher.num_ranks == 1 and not (matrices.activate or dispatcher.float8_dispatch):
            out = _fused(expert_mlp, matrices, rows, expert_idx, weights)
        else:
            out = self._exchange(matrices, rows, expert_idx, weights)
        return reshape(cast(out, x.dtype), shape_of(x))

    def _exchange(self, matrices: Matrices, *routed: paddle.Tensor) -> paddle.Tensor:
        """It ends by asking for errors, since the peer transport raises only then."""

        def run(sent: Dispatched) -> paddle.Tensor:
            return cast(_run_experts(matrices, sent.tokens, sent.expert_offsets), routed[0].dtype)

        dispatcher, self._has_met = self.dispatcher, True
        if dispatcher.num_ranks > 1 and dispatcher.num_parts > 1:
            work = Work(lambda rows: rows, run, shared=None, is_weighted=True, limit={})
            out, _, read_counts = mix_in_chunks(dispatcher, work, *routed)
            read_counts()
            return out
        sent = dispatcher.dispatch(*routed)
        with dispatcher.guard(sent.handle):
            y = run(sent)
        out = dispatcher.combine(y, sent.handle)
        sent.check()
        return out

    def _for_products(self, rows: paddle.Tensor, matrices: Matrices) -> paddle.Tensor:
        """The rows in the products' dtype. A wrong one raises while other ranks can hear of it."""
        own, held = dtype_name(rows.dtype), dtype_name(matrices.down.weight.dtype)
        half = amp_dtype()
        dtype = dtype_in_products(own, half)
        if dtype_in_products(held, half) != dtype:
            raise TypeError(f"the tokens are {own}, but {self.path} are {held}; expected one dtype")
        return rows if dtype == own else cast(rows, getattr(paddle, dtype))


def _fused(function: Callable[..., Any], matrices: Matrices, *inputs: Any) -> paddle.Tensor:
    (first,), down = matrices.first, matrices.down
    return function(
        *inputs, first.weight, down.weight, gate_up_bias=first.bias, down_bias=down.bias
    )


def _run_experts(matrices: Matrices, rows: paddle.Tensor, offsets: paddle.Tensor) -> paddle.Tensor:
    if matrices.activate is None:
        return _fused(expert_rows, matrices, rows, offsets)
    # Paddle's activations fail on no rows, so an idle rank makes one up. The others take as many
    # steps, which keeps DataParallel's reductions and the exchange in one order on all ranks.
    count, width = rows.shape
    rows = rows.reshape([count, width]) if count else zeros_after(rows, [1, width])
    results = [grouped_matmul(rows, weight, offsets, bias) for weight, bias in matrices.first]
    inner = cast(matrices.activate(*results), rows.dtype)
    y = grouped_matmul(inner, matrices.down.weight, offsets, matrices.down.bias)
    return y.reshape([count, width]) if count else zeros_after(y, [0, width])
