"""`MoELayer`: a router, experts and a dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .. import _arguments as check
from .._paddle import is_capturing, paddle
from .._paddle.tracing import untraced
from ..comm.groups import Group, this_rank_alone
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.handle import Counts, Dispatched
from ..ops.padding import clear_padding
from ..ops.shapes import cast, reshape, shape_of
from ..training import balancing, groups
from .balancing import Balanced
from .experts import SwiGLU, make_experts, run_experts, scale_tokens
from .gradients import attach
from .options import capacity_options, make_router, take_router_options
from .overlap import MAX_CHUNKS, Work, mix_in_chunks
from .routing import Routed, route


class MoELayer(Balanced):
    """A Mixture-of-Experts feed-forward layer whose experts are spread over a group of ranks.

    The same `paddle.seed` gives the same model on any number of ranks. Every rank of the group
    calls the layer in step, with any number of tokens, and runs a backward pass if any does.

    Args:
        hidden_size: H.
        intermediate_size: the inner width of a `SwiGLU` expert.
        num_experts: E.
        top_k: experts per token.
        group: the ranks that share the experts. None is the ranks of this pipeline stage, which
            with no pipeline is the world.
        replica_group: the ranks that hold this rank's experts too. Needed only for a `group` that
            is neither the whole world nor from `expert_groups`.
        expert_parallel: False keeps every expert on every rank, whatever `group` and `placement`.
        sequence_parallel: each tensor-parallel rank gives its own part of the tokens.
        placement: the rank of each expert, or the ranks of its copies, as for `Dispatcher`.
        aux_loss_weight: backward acts as if this times the router's balancing loss had been added
            to the loss.
        z_loss_weight: the same for the z-loss, the mean over tokens of `logsumexp(logits) ** 2`.
        aux_loss_global: take both losses over the tokens of all ranks of this pipeline stage,
            each of which must then call the layer in step.
        capacity: the most slots that a rank sends to one expert. The highest weights are kept.
        capacity_factor: in training mode, a capacity of this times `T * top_k / E`, rounded up.
            Padding does not count in T.
        shared_intermediate_size: the inner width of a `SwiGLU` that every token also goes through.
        shared_gate: multiply that shared expert's output by `sigmoid(x @ shared_gate.weight)`.
        weights_on_input: a routing weight scales the expert's input, and not its output.
        expert_choice: route by `ExpertChoiceRouter`, which then takes the two capacity options.
        router: your own: a layer from `[..., H]` to `(expert_idx, weights)` or
            `(expert_idx, weights, aux_loss)`, the first two `[..., K]` or `[T, K]`. It also gets
            a call's `seq_lens` as its second argument, and its `mask` by keyword.
        experts: your own: a function from an expert's id to a layer that maps each row of `[n, H]`
            to a row of `[n, H]`. It is called for this rank's experts only.
        transport: as for `Dispatcher`.
        overlap_chunks: across ranks, exchange the tokens in this many chunks, each while the
            experts compute another.
        options: the keywords of `TopKRouter` and `Dispatcher`. Here `always_check` is on by
            default, so that an expert that raises on one rank raises on all.

    Returns:
        When called on `[..., H]`: `[..., H]`. To mark padding, also pass `seq_lens`, the tokens in
        each sequence of `[..., S, H]`, or `mask`, a bool tensor `[...]` that is false on padding.
        Padding takes no expert, counts in no loss and gives zeros.

    Attributes:
        experts: this rank's experts, under their global ids as strings.
        counts: `sent.counts` of the latest call, for `ExpertLoad`.
        aux_loss: the balancing loss of the latest call in training mode, unweighted and detached.
        z_loss: likewise the z-loss, with a `z_loss_weight`.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> layer = pmd.MoELayer(16, 32, num_experts=8, top_k=2, aux_loss_weight=0.01)
        >>> out = layer(paddle.randn([4, 10, 16]))
        >>> out.square().mean().backward()
        >>> list(out.shape), int(layer.counts.slots.sum())
        ([4, 10, 16], 80)
    """

    # Also for a layer that 0.1.0 pickled. A subclass may have a `shared_gate` of its own.
    weights_on_input = _gates_shared = _always_checks = False
    _checks_by_default = True

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        group: Group | None = None,
        replica_group: Group | None = None,
        expert_parallel: bool = True,
        sequence_parallel: bool = False,
        placement: Sequence[int | Sequence[int]] | None = None,
        aux_loss_weight: float = 0.0,
        z_loss_weight: float = 0.0,
        aux_loss_global: bool = False,
        capacity: int | None = None,
        capacity_factor: float | None = None,
        shared_intermediate_size: int = 0,
        shared_gate: bool = False,
        weights_on_input: bool = False,
        expert_choice: bool = False,
        router: paddle.nn.Layer | None = None,
        experts: Callable[[int], paddle.nn.Layer] | None = None,
        transport: str = "collective",
        overlap_chunks: int = 1,
        **options: Any,
    ) -> None:
        super().__init__()
        routing = take_router_options(options, type(self).__name__)
        expert_parallel = check.flag(expert_parallel, "expert_parallel")
        self.sequence_parallel = check.flag(sequence_parallel, "sequence_parallel")
        expert_choice = check.flag(expert_choice, "expert_choice")
        self.hidden_size = check.integer(hidden_size, "hidden_size", 1)
        self.num_experts = check.expert_count(num_experts)
        self.top_k = check.integer(top_k, "top_k", 1, self.num_experts)
        self.aux_loss_weight = check.number(aux_loss_weight, "aux_loss_weight", allow_zero=True)
        self.z_loss_weight = check.number(z_loss_weight, "z_loss_weight", allow_zero=True)
        self.aux_loss_global = check.flag(aux_loss_global, "aux_loss_global")
        shared_size = check.integer(shared_intermediate_size, "shared_intermediate_size", 0)
        if (shared_gate := check.flag(shared_gate, "shared_gate")) and not shared_size:
            raise ValueError("shared_gate has no effect without a shared_intermediate_size")
        self.weights_on_input = check.flag(weights_on_input, "weights_on_input")
        if experts is None:
            check.integer(intermediate_size, "intermediate_size", 1)
        elif isinstance(experts, paddle.nn.Layer) or not callable(experts):
            raise TypeError(
                f"experts is of type {type(experts).__name__};"
                " expected a function from an expert's id to a new layer"
            )
        limits = capacity_options(capacity, capacity_factor)
        if expert_choice:
            routing, limits = routing | limits, {}
        self.capacity, self.capacity_factor = limits.get("capacity"), limits.get("capacity_factor")
        self.router = make_router(self, router, expert_choice, routing)

        self.group = groups.group_for_layer(group) if expert_parallel else None
        self.replica_group: Group = self.group and groups.replicas_of(self.group, replica_group)
        self._always_checks = options.setdefault("always_check", self._checks_by_default)
        self._reads_anyway = bool(self.group) and transport == "collective"
        self.dispatcher = Dispatcher(
            num_experts,
            self.group or this_rank_alone(),
            placement=placement if expert_parallel else None,
            transport=transport,
            **options,
        )
        self.dispatcher.num_parts = check.integer(overlap_chunks, "overlap_chunks", 1, MAX_CHUNKS)
        self.experts = self._make_experts(
            experts or (lambda _: SwiGLU(hidden_size, intermediate_size))
        )
        self.shared_experts = SwiGLU(hidden_size, shared_size) if shared_size else None
        if shared_gate:
            self.shared_gate = paddle.nn.Linear(self.hidden_size, 1, bias_attr=False)
            self._gates_shared = True
        self._latest = {}
        groups.mark_layer(self)

    def _make_experts(self, make_expert: Callable[[int], paddle.nn.Layer]) -> paddle.nn.Layer:
        return make_experts(make_expert, self.dispatcher.local_experts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        groups.mark_layer(self)  # Paddle's copy of a parameter leaves the marks out

    @property
    def overlap_chunks(self) -> int:
        return self.dispatcher.num_parts

    @property
    def counts(self) -> Counts | None:
        kept = self._latest.get("counts")  # the counts, or a function that reads them
        counts: Counts | None = kept() if callable(kept) else kept
        return counts

    @counts.setter
    def counts(self, counts: Counts | None) -> None:
        self._latest["counts"] = counts

    @untraced
    def forward(
        self, x: paddle.Tensor, seq_lens: Any = None, mask: paddle.Tensor | None = None
    ) -> paddle.Tensor:
        if paddle.in_dynamic_mode():
            self._keep_latest_during_capture()
        is_training = self.training and paddle.in_dynamic_mode()
        ranks = self._token_ranks() if self.aux_loss_global and is_training else None
        if ranks is None:
            out, routed = self._run(x, seq_lens, mask, has_losses=is_training)
        else:
            # The sum over ranks comes last, since until then a rank may refuse its input.
            checks = self._always_checks
            with balancing.before_sum(ranks, self.group, checks, self.num_experts):
                out, routed = self._run(x, seq_lens, mask, has_losses=False)
            out = self._attach_losses(out, self._losses_of(routed, ranks))
        if self.training and getattr(self.router, "selection_bias", None) is not None:
            self._count_choices(routed.expert_idx)
        return out if x.ndim == 2 and not routed.is_filler else reshape(out, shape_of(x))

    def _keep_latest_during_capture(self) -> None:
        """It may hold the last tensor of a graph that was reset. Dropping that would free the
        graph's memory, which aborts the process during a capture."""
        if is_capturing():
            self._latest["earlier"] = dict(self._latest)
        else:
            self._latest.pop("earlier", None)

    def _run(
        self, x: paddle.Tensor, seq_lens: Any, mask: paddle.Tensor | None, has_losses: bool
    ) -> tuple[paddle.Tensor, Routed]:
        """The output `[T, H]`. `has_losses` says that those of the logits are attached here."""
        with self.dispatcher.guard():
            self._check_call(x)
            needs_logits = bool(self.z_loss_weight or self.aux_loss_global) and self.training
            routed = route(self.router, x, seq_lens, mask, needs_logits)
            weights = self._weights_with_losses(routed, has_losses)
            expert_idx, tally = self._limit_by_real_tokens(routed)
        run_shared = None
        if self.shared_experts is not None:
            run_shared = partial(self._run_shared, is_token=routed.is_token)
        if self.group and (run_shared or self.overlap_chunks > 1) and paddle.in_dynamic_mode():
            steps = self._ready_for_experts, self._run_on, run_shared
            work = Work(*steps, not self.weights_on_input, self._limit(weights))
            out, shared, self._latest["counts"] = mix_in_chunks(
                self.dispatcher, work, routed.rows, expert_idx, weights
            )
            out = cast(out, routed.rows.dtype)
        else:
            shared = run_shared(routed.rows) if run_shared else None
            out = self._mix(routed.rows, expert_idx, weights)
        if tally is not None:
            self._count_earlier_drops(tally)
        return out if shared is None else out + cast(shared, out.dtype), routed

    def _mix(
        self, rows: paddle.Tensor, expert_idx: paddle.Tensor, weights: paddle.Tensor
    ) -> paddle.Tensor:
        """The routed experts' sum for each of `rows`, in their dtype."""
        return self._mix_by_dispatch(rows, expert_idx, weights)

    def _mix_by_dispatch(
        self, rows: paddle.Tensor, expert_idx: paddle.Tensor, weights: paddle.Tensor
    ) -> paddle.Tensor:
        dispatcher = self.dispatcher
        sent = dispatcher.dispatch(rows, expert_idx, weights, **self._limit(weights))
        if paddle.in_dynamic_mode():
            self._keep_counts(sent)
        with dispatcher.guard(sent.handle):
            y = self._run_on(sent)
        out = dispatcher.combine(y, sent.handle, weighted=not self.weights_on_input)
        if self.weights_on_input and y.shape[0] == 0 and not self.group:
            return attach(out, [weights], 0.0)  # no row leads the backward pass to the router
        return out

    def _ready_for_experts(self, rows: paddle.Tensor) -> paddle.Tensor:
        return rows

    def _run_on(self, sent: Dispatched) -> paddle.Tensor:
        if self.weights_on_input:
            scale_tokens(sent)
        return self._run_experts(sent)

    def _keep_counts(self, sent: Dispatched) -> None:
        self._latest["counts"] = sent.counts

    def _run_experts(self, sent: Dispatched) -> paddle.Tensor:
        return run_experts(list(self.experts.values()), sent, self.dispatcher.padding_alignment)

    def _check_call(self, x: paddle.Tensor) -> None:
        shape = list(check.tensor(x, "x").shape)
        if len(shape) < 2 or shape[-1] != self.hidden_size:
            raise ValueError(
                f"x has shape {shape}; expected [..., {self.hidden_size}] with a leading axis"
            )
        if self.training and not paddle.in_dynamic_mode():
            for name in ("aux_loss_weight", "z_loss_weight", "capacity_factor"):
                if getattr(self, name):
                    raise RuntimeError(f"{name} cannot be traced; call eval() before exporting")

    def _run_shared(self, rows: paddle.Tensor, is_token: paddle.Tensor | None) -> paddle.Tensor:
        shared = self.shared_experts(rows)  # type: ignore[misc]
        if self._gates_shared:
            gate = paddle.nn.functional.sigmoid(self.shared_gate(rows))
            shared = shared * cast(gate, shared.dtype)
        return clear_padding(shared, None, is_token)[0]

    def update_selection_bias(self, rate: float = 1e-3) -> None:
        """Balance without a loss, as DeepSeek-V3 does. Every rank calls this after a step.

        It goes by the experts that were chosen, before any capacity, in all training-mode calls
        since the last update, on all ranks of this pipeline stage.

        Args:
            rate: the bias of each expert that was chosen less often than the mean rises by this,
                and that of each that was chosen more often falls by it.
        """
        self._update_bias(rate)


def set_aux_loss_scale(model: paddle.nn.Layer, factor: float = 1.0, scaler: Any = None) -> None:
    """Make the routers' losses follow a factor on your loss. Call it once.

    Args:
        model: a layer, bare or inside `DataParallel` or fleet's wrapper.
        factor: what you multiply your loss by, such as one over the accumulated batches.
        scaler: a `GradScaler`. Each backward pass takes its present scale, on the device.

    Returns:
        Nothing.

    Examples:
        >>> import paddle_moe_dispatch as pmd
        >>> pmd.set_aux_loss_scale(pmd.MoELayer(4, 8, 4, 2, aux_loss_weight=0.01), 1 / 4)
    """
    if scaler is not None and not hasattr(scaler, "is_enable"):
        raise TypeError(f"scaler is of type {type(scaler).__name__}; expected a GradScaler")
    scale = balancing.LossScale(check.number(factor, "factor"), scaler)
    for layer in moe_layers(model).values():
        layer.aux_loss_scale = scale


def moe_layers(model: paddle.nn.Layer) -> dict[str, MoELayer]:
    """Find a model's MoE layers.

    Args:
        model: a layer, bare or inside `DataParallel` or fleet's wrapper.

    Returns:
        Each `MoELayer` and `FusedMoE` under its path in the bare model.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> model = paddle.nn.Sequential(paddle.nn.Linear(4, 4), pmd.MoELayer(4, 8, 4, 2))
        >>> list(pmd.moe_layers(model))
        ['1']
    """
    layers = groups.unwrap_model(model).named_sublayers(include_self=True)
    return {path: layer for path, layer in layers if isinstance(layer, MoELayer)}
