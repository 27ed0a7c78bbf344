"""`FusedMoE`: `MoELayer` with stacked experts, which run in grouped matrix products."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _arguments as check
from .._native.tensors import place_for, read
from .._paddle import amp_dtype, dtype_name, paddle
from .._paddle.tensors import is_on
from .._paddle.tracing import eager_only
from ..checkpoint.pretrained.block import Origin
from ..dispatch.handle import Counts, Dispatched
from ..ops.experts import ACTIVATIONS, dtype_in_products, expert_rows, routed_mlp
from ..ops.permutation import permute, permute_weights, unpermute
from ..ops.quantize import Pair, through_float8
from ..ops.route import routemap_digest
from ..ops.shapes import cast
from .experts import scale_rows
from .float8 import Float8Experts, QuantizingExperts
from .layer import MoELayer
from .pretrained import gather_block, load_block
from .stacked import StackedExperts


class FusedMoE(MoELayer):
    """A Mixture-of-Experts feed-forward layer with no loop over its experts.

    It is `MoELayer` with the experts' matrices stacked. The same `paddle.seed` gives the same
    model as that class, on any number of ranks, and each loads the other's checkpoints. On one rank
    or with `transport="peer"` the host reads nothing, so a CUDA graph can capture the forward and
    backward passes.

    Args:
        hidden_size: H.
        intermediate_size: I, an expert's inner width.
        num_experts: E.
        top_k: experts per token.
        activation: `"swiglu"`, `"clamped_swiglu"`, `"gelu"` or `"relu"`, as for `expert_mlp`. A
            shared expert is a `SwiGLU` in any case.
        expert_bias: add a bias after each of an expert's two products.
        float8_experts: the routed experts multiply in float8, forward and backward. Rows then
            cross ranks as float8 too, unless `float8_dispatch=False` or `weights_on_input`.
        float8_weights: the same for inference, with the matrices held as float8 alone. They get
            no gradient, and come from `from_pretrained`, `set_state_dict` or a checkpoint.
        options: every keyword of `MoELayer` but `experts`. Here `always_check` is off by default.

    Returns:
        When called on `[..., H]`, with optional `seq_lens` or `mask`: `[..., H]`.

    Attributes:
        experts: holds this rank's L experts, in ascending id, as the parameters `gate_up`
            `[L, H, 2I]` and `down` `[L, I, H]`, and with `expert_bias` also `gate_up_bias`
            `[L, 2I]` and `down_bias` `[L, H]`. For `"gelu"` and `"relu"`, 2I is I.
        counts: the counts of the latest call or replay, for `ExpertLoad`. Asking for them waits
            for the GPU, and raises what the peer transport has found, as `sent.check()` does.
        aux_loss: the balancing loss of the latest call in training mode, unweighted and detached.
        z_loss: the z-loss of the latest call in training mode, unweighted and detached.
        origin: after `from_pretrained`, the form of the source, whose `prefix` is the block's name.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> layer = pmd.FusedMoE(16, 32, num_experts=8, top_k=2, aux_loss_weight=0.01)
        >>> layer(paddle.randn([4, 10, 16])).square().mean().backward()
        >>> list(layer.experts.gate_up.grad.shape), int(layer.counts.slots.sum())
        ([8, 16, 64], 80)
    """

    _checks_by_default = False  # a check makes the host wait, and no code of the user's needs it
    origin: Origin | None = None
    float8_experts = False

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str = "swiglu",
        expert_bias: bool = False,
        float8_experts: bool | None = None,
        float8_weights: bool = False,
        **options: Any,
    ) -> None:
        if "experts" in options:
            raise TypeError("FusedMoE has no option experts; use MoELayer for experts of your own")
        float8_weights = check.flag(float8_weights, "float8_weights")
        is_float8 = float8_weights
        if float8_experts is not None:
            is_float8 = check.flag(float8_experts, "float8_experts")
        if float8_weights and not is_float8:
            raise ValueError("float8_weights needs float8_experts, which is False")
        # The experts would round the rows in the same way, unless the rows are scaled first.
        keeps_rows = is_float8 and not options.get("weights_on_input")
        options.setdefault("float8_dispatch", keeps_rows)
        stack = partial(
            Float8Experts if float8_weights else QuantizingExperts if is_float8 else StackedExperts,
            check.integer(hidden_size, "hidden_size", 1),
            check.integer(intermediate_size, "intermediate_size", 1),
            activation=check.one_of(activation, "activation", *ACTIVATIONS),
            has_bias=check.flag(expert_bias, "expert_bias"),
        )
        sizes = hidden_size, intermediate_size, num_experts, top_k
        super().__init__(*sizes, experts=stack, **options)
        self.float8_experts = is_float8
        self.dispatcher.keeps_float8 = keeps_rows

    @classmethod
    def from_pretrained(
        cls,
        folder: str | os.PathLike[str],
        prefix: str | int,
        *,
        dtype: Any = None,
        config: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> FusedMoE:
        """Build one MoE block of a Hugging Face model, of a family in `MODEL_FAMILIES`.

        Every rank of the layer's group must call this. Each reads only its own experts, and an
        error on one raises on all.

        Args:
            folder: holds `config.json`, and `model.safetensors` or shards with their index.
            prefix: the block's name, such as `"model.layers.3.mlp"`, or the layer's index.
            dtype: the parameters'. By default the stored one, or bfloat16 for float8 and MXFP4. A
                router that is stored as float32 beside narrower experts stays float32.
            config: entries that replace those of `config.json`.
            options: the layer's, such as `group`. They override what the config sets.

        Returns:
            The layer, on the current device.
        """
        layer, origin = load_block(cls, folder, prefix, dtype, config, options)
        layer.origin = origin
        return layer

    def to_pretrained(
        self, prefix: str | int | None = None, *, dtype: Any = None
    ) -> dict[str, NDArray[Any]]:
        """Give back the weights of a layer from `from_pretrained`, in the form of their source.

        Every rank of the layer's group must call this, and each gets the whole block.

        Args:
            prefix: the block's name, or the layer's index. By default the one that was loaded.
            dtype: the arrays'. By default each has the dtype that it was stored in, and one that
                was quantised has bfloat16 and the name that an unquantised model gives it.

        Returns:
            NumPy arrays under the source's names, for `safetensors.numpy.save_file`.
        """
        return gather_block(self, self.origin, prefix, dtype)

    def _make_experts(self, make_stack: Callable[[Any], paddle.nn.Layer]) -> paddle.nn.Layer:
        return make_stack(self.dispatcher.local_experts)

    def _mix(
        self, rows: paddle.Tensor, expert_idx: paddle.Tensor, weights: paddle.Tensor
    ) -> paddle.Tensor:
        if self.group:
            with self.dispatcher.guard():
                sendable = self._ready_for_experts(rows)
            return cast(self._mix_by_dispatch(sendable, expert_idx, weights), rows.dtype)
        rounds = self.dispatcher.float8_dispatch and not self.dispatcher.keeps_float8
        x = through_float8(rows) if rounds else rows
        if self.weights_on_input:
            out = self._mix_scaled_rows(x, expert_idx, weights)
        else:
            capacity = self._capacity(weights)
            out, counts = self._apply_experts(routed_mlp, x, expert_idx, weights, capacity=capacity)
            self._keep_on_device(counts)
        return cast(out, rows.dtype)  # under `auto_cast`, as `MoELayer` does

    def _apply_experts(
        self, function: Callable[..., Any], *inputs: Any, pair: Pair | None = None, **options: Any
    ) -> Any:
        experts = self.experts
        return function(
            *inputs,
            experts.gate_up,
            experts.down,
            activation=experts.activation,
            gate_up_bias=experts.gate_up_bias,
            down_bias=experts.down_bias,
            float8=experts.float8_operands(pair),
            **options,
        )

    @eager_only
    def _mix_scaled_rows(
        self, x: paddle.Tensor, expert_idx: paddle.Tensor, weights: paddle.Tensor
    ) -> paddle.Tensor:
        """`weights_on_input` on one rank. With a row for every slot, the host reads nothing."""
        num_tokens, top_k = expert_idx.shape
        max_rows = num_tokens * top_k if min(num_tokens, top_k) >= 0 else None
        limit = self._limit(weights)
        route = routemap_digest(expert_idx, self.num_experts, max_rows=max_rows, **limit)
        if paddle.in_dynamic_mode() and x.place.is_cpu_place():
            route.check()
        self._keep_on_device(route.tokens_per_expert, route.num_dropped)
        rows = scale_rows(permute(x, route), permute_weights(weights, route))
        return unpermute(self._apply_experts(expert_rows, rows, route.expert_offsets), route)

    @eager_only
    def _ready_for_experts(self, rows: paddle.Tensor) -> paddle.Tensor:
        """The rows in the dtype of the products. This raises what the experts would, since the
        other ranks hear of an error only before the dispatch."""
        own, half = dtype_name(rows.dtype), amp_dtype()
        dtype, place = dtype_in_products(own, half), place_for([rows])
        parameters = list(self.experts.named_parameters())
        for name, tensor in (*parameters, *self.experts.named_buffers()):
            if not is_on(tensor, place):
                raise ValueError(f"x is on {place}, but experts.{name} is on {tensor.place}")
        for name, parameter in parameters:
            held = dtype_name(parameter.dtype)
            if dtype_in_products(held, half) != dtype:
                raise TypeError(f"x is {own}, but experts.{name} is {held}; expected one dtype")
        if self.float8_experts:
            check.one_of(dtype, "x's dtype", *check.FLOATS)
        return rows if dtype == own else cast(rows, getattr(paddle, dtype))

    def _run_experts(self, sent: Dispatched) -> paddle.Tensor:
        pair: Any = None if sent.stand_in is None else sent.tokens
        tokens: paddle.Tensor = sent.tokens if pair is None else sent.stand_in
        if not self.experts.expert_ids:
            return tokens  # no slot came here, so `combine` reads none of these rows
        y = self._apply_experts(expert_rows, tokens, sent.expert_offsets, pair=pair)
        return cast(y, tokens.dtype)

    def _keep_counts(self, sent: Dispatched) -> None:
        self._latest["counts"] = sent.handle.read_counts  # `sent` would keep its rows alive

    def _keep_on_device(self, *counts: paddle.Tensor) -> None:
        if paddle.in_dynamic_mode():
            self._latest["counts"] = partial(_read_counts, *counts)


def _read_counts(*counts: paddle.Tensor) -> Counts:
    """From tensors that hold each expert's slots, and then the number dropped."""
    words = np.concatenate([read(one) for one in counts])
    return Counts(words[None, :-1], words[-1:], np.zeros(len(words) - 1, np.int64))
