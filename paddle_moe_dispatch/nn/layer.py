"""`MoELayer`: a router, experts and a dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .. import _arguments as check
from .._paddle import paddle
from .._paddle.tracing import untraced
from ..comm.groups import Group, this_rank_alone
from ..dispatch.dispatcher import PEER_OPTIONS, Dispatcher
from ..dispatch.handle import Counts, Dispatched
from ..ops.shapes import cast, reshape, shape_of, zeros_after
from ..training import balancing, groups
from .experts import SwiGLU, make_experts, run_experts, scale_tokens
from .gradients import attach
from .router import ExpertChoiceRouter, TopKRouter, even_share

_ROUTER_OPTIONS = (
    *("score", "renormalize", "selection_bias", "routed_scale", "router_bias"),
    *("num_groups", "top_groups", "group_score", "aux_loss_per_sequence"),
)
_EXPERT_CHOICE_OPTIONS = ("routed_scale", "router_bias", "capacity", "capacity_factor")
_DISPATCHER_OPTIONS = ("padding_alignment", "always_check", *PEER_OPTIONS)
# What the configs of published models call our options.
_CONFIG_NAMES = {
    "norm_topk_prob": "renormalize",
    "scoring_func": "score",
    "routed_scaling_factor": "routed_scale",
    "n_group": "num_groups",
    "topk_group": "top_groups",
}


class MoELayer(paddle.nn.Layer):
    """A Mixture-of-Experts feed-forward layer whose experts are spread over a group of ranks.

    The same `paddle.seed` gives the same model on any number of ranks. Every rank of the group
    calls the layer in step, with any number of tokens, and runs a backward pass if any does.

    Args:
        hidden_size: H.
        intermediate_size: the inner width of a `SwiGLU` expert.
        num_experts: E.
        top_k: experts per token.
        group: the ranks that share the experts. None is the default group, or a single rank.
        replica_group: the ranks that hold this rank's experts too. Needed only for a `group` that
            is neither the whole world nor from `expert_groups`.
        expert_parallel: False keeps every expert on every rank, whatever `group` and `placement`.
        sequence_parallel: each tensor-parallel rank gives its own part of the tokens.
        placement: the rank of each expert, as for `Dispatcher`.
        aux_loss_weight: backward acts as if this times the router's balancing loss had been added
            to the loss.
        capacity: the most slots that a rank sends to one expert. The highest weights are kept.
        capacity_factor: in training mode, a capacity of this times `T * top_k / E`, rounded up.
        shared_intermediate_size: the inner width of a `SwiGLU` that every token also goes through.
        shared_gate: multiply that shared expert's output by `sigmoid(x @ shared_gate.weight)`.
        weights_on_input: a routing weight scales the expert's input, and not its output.
        expert_choice: route by `ExpertChoiceRouter`, which then takes the two capacity options.
        router: your own: a layer from `[..., H]` to `(expert_idx, weights)` or
            `(expert_idx, weights, aux_loss)`, the first two `[..., K]` or `[T, K]`.
        experts: your own: a function from an expert's id to a layer that maps each row of `[n, H]`
            to a row of `[n, H]`. It is called for this rank's experts only.
        transport: as for `Dispatcher`.
        options: the keywords of `TopKRouter` and `Dispatcher`. Here `always_check` is on by
            default, so that an expert that raises on one rank raises on all.

    Returns:
        When called on `[..., H]`: `[..., H]`. A second argument, `seq_lens`, goes to the router.

    Attributes:
        experts: this rank's experts, under their global ids as strings.
        counts: `sent.counts` of the latest call, for `ExpertLoad`.
        aux_loss: the balancing loss of the latest call in training mode, unweighted and detached.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> layer = pmd.MoELayer(16, 32, num_experts=8, top_k=2, aux_loss_weight=0.01)
        >>> out = layer(paddle.randn([4, 10, 16]))
        >>> out.square().mean().backward()
        >>> list(out.shape), int(layer.counts.slots.sum())
        ([4, 10, 16], 80)
    """

    # Also for a layer that 0.1.0 pickled. A subclass may have a `shared_gate` of its own.
    weights_on_input = sequence_parallel = _gates_shared = False
    aux_loss_scale: balancing.LossScale | None = None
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
        placement: Sequence[int] | None = None,
        aux_loss_weight: float = 0.0,
        capacity: int | None = None,
        capacity_factor: float | None = None,
        shared_intermediate_size: int = 0,
        shared_gate: bool = False,
        weights_on_input: bool = False,
        expert_choice: bool = False,
        router: paddle.nn.Layer | None = None,
        experts: Callable[[int], paddle.nn.Layer] | None = None,
        transport: str = "collective",
        **options: Any,
    ) -> None:
        super().__init__()
        known = (*_ROUTER_OPTIONS, *_DISPATCHER_OPTIONS)
        check.known_options(options, known, type(self).__name__, _CONFIG_NAMES)
        expert_parallel = check.flag(expert_parallel, "expert_parallel")
        self.sequence_parallel = check.flag(sequence_parallel, "sequence_parallel")
        expert_choice = check.flag(expert_choice, "expert_choice")
        self.hidden_size = check.integer(hidden_size, "hidden_size", 1)
        self.num_experts = check.expert_count(num_experts)
        self.top_k = check.integer(top_k, "top_k", 1, self.num_experts)
        self.aux_loss_weight = check.number(aux_loss_weight, "aux_loss_weight", allow_zero=True)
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
        limits = _capacity_options(capacity, capacity_factor)
        routing = {name: options.pop(name) for name in _ROUTER_OPTIONS if name in options}
        if expert_choice:
            routing, limits = routing | limits, {}
        self.capacity, self.capacity_factor = limits.get("capacity"), limits.get("capacity_factor")
        self.router = self._make_router(router, expert_choice, routing)

        self.group = groups.group_for_layer(group) if expert_parallel else None
        self.replica_group: Group = self.group and groups.replicas_of(self.group, replica_group)
        self.dispatcher = Dispatcher(
            num_experts,
            self.group or this_rank_alone(),
            placement=placement if expert_parallel else None,
            transport=transport,
            **{"always_check": self._checks_by_default} | options,
        )
        self.experts = self._make_experts(
            experts or (lambda _: SwiGLU(hidden_size, intermediate_size))
        )
        self.shared_experts = SwiGLU(hidden_size, shared_size) if shared_size else None
        if shared_gate:
            self.shared_gate = paddle.nn.Linear(self.hidden_size, 1, bias_attr=False)
            self._gates_shared = True
        self._latest: dict[str, Any] = {}  # a tensor attribute would become a buffer
        groups.mark_layer(self)

    def _make_experts(self, make_expert: Callable[[int], paddle.nn.Layer]) -> paddle.nn.Layer:
        return make_experts(make_expert, self.dispatcher.local_experts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        groups.mark_layer(self)  # Paddle's copy of a parameter leaves the marks out

    @property
    def attaches_loss(self) -> bool:
        """Whether a backward pass adds the gradient of a loss of the router's."""
        return bool(self.aux_loss_weight)

    @property
    def aux_loss(self) -> paddle.Tensor | None:
        return self._latest.get("aux_loss")

    @property
    def counts(self) -> Counts | None:
        kept = self._latest.get("counts")  # the counts, or a function that reads them
        counts: Counts | None = kept() if callable(kept) else kept
        return counts

    @counts.setter
    def counts(self, counts: Counts | None) -> None:
        self._latest["counts"] = counts

    def _make_router(self, own: Any, expert_choice: bool, routing: dict[str, Any]) -> Any:
        sizes = self.hidden_size, self.num_experts, self.top_k
        if own is not None:
            if not callable(own):
                raise TypeError(f"router is of type {type(own).__name__}; expected a layer")
            if unused := [*routing, *["expert_choice"] * expert_choice]:
                raise ValueError(f"{unused[0]} has no effect on your own router")
            self._require_fit(own)
            return own
        if not expert_choice:
            return TopKRouter(*sizes, **routing)
        unused = [name for name in routing if name not in _EXPERT_CHOICE_OPTIONS]
        if unused or self.aux_loss_weight:
            raise ValueError(f"{[*unused, 'aux_loss_weight'][0]} has no effect with expert_choice")
        return ExpertChoiceRouter(*sizes, **routing)

    def _require_fit(self, router: Any) -> None:
        """Compare the sizes that a router of the user's own declares with the layer's."""
        sizes = {"num_experts": self.num_experts}
        if isinstance(router, (TopKRouter, ExpertChoiceRouter)):
            sizes["hidden_size"] = self.hidden_size
            if self.capacity_factor:  # the only use of the layer's top_k
                sizes["top_k"] = self.top_k
        for name, expected in sizes.items():
            found = getattr(router, name, None)
            if isinstance(found, int) and found != expected:
                raise ValueError(f"router has {name} {found}; expected the layer's, {expected}")

    @untraced
    def forward(self, x: paddle.Tensor, seq_lens: Any = None) -> paddle.Tensor:
        with self.dispatcher.guard():
            self._check_call(x, seq_lens)
            rows, expert_idx, weights, shared = self._before_dispatch(x, seq_lens)
        out = self._mix(rows, expert_idx, weights)
        if shared is not None:
            out = out + cast(shared, out.dtype)
        return out if rows is x else reshape(out, shape_of(x))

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
            if self.weights_on_input:
                scale_tokens(sent)
            y = self._run_experts(sent)
        out = dispatcher.combine(y, sent.handle, weighted=not self.weights_on_input)
        if self.weights_on_input and y.shape[0] == 0 and not self.group:
            return attach(out, [weights], 0.0)  # no row leads the backward pass to the router
        return out

    def _keep_counts(self, sent: Dispatched) -> None:
        self._latest["counts"] = sent.counts

    def _run_experts(self, sent: Dispatched) -> paddle.Tensor:
        return run_experts(list(self.experts.values()), sent, self.dispatcher.padding_alignment)

    def _check_call(self, x: paddle.Tensor, seq_lens: Any) -> None:
        shape = list(check.tensor(x, "x").shape)
        if len(shape) < 2 or shape[-1] != self.hidden_size:
            raise ValueError(
                f"x has shape {shape}; expected [..., {self.hidden_size}] with a leading axis"
            )
        if seq_lens is not None and isinstance(self.router, TopKRouter):
            raise ValueError("seq_lens needs expert_choice, or a router of your own that takes it")
        is_traced = not paddle.in_dynamic_mode()
        if is_traced and self.training and (self.aux_loss_weight or self.capacity_factor):
            raise RuntimeError(
                "aux_loss_weight and capacity_factor cannot be traced; call eval() before exporting"
            )

    def _route(self, x: paddle.Tensor, seq_lens: Any) -> tuple[Any, Any, Any]:
        routed = self.router(x) if seq_lens is None else self.router(x, seq_lens)
        if not isinstance(routed, (tuple, list)) or len(routed) not in (2, 3):
            raise TypeError(
                f"the router gave a {type(routed).__name__}; expected (expert_idx, weights) or"
                " (expert_idx, weights, aux_loss)"
            )
        expert_idx = _as_matrix(check.tensor(routed[0], "the router's expert_idx"))
        weights = _as_matrix(check.tensor(routed[1], "the router's weights"))
        return expert_idx, weights, routed[2] if len(routed) == 3 else None

    def _before_dispatch(self, x: paddle.Tensor, seq_lens: Any) -> tuple[Any, Any, Any, Any]:
        """The rows, their experts and weights, and the shared experts' output."""
        if is_filler := paddle.in_dynamic_mode() and 0 in list(x.shape):
            # On no rows Paddle's kernels fail or give no gradients, and other ranks wait for those.
            x, seq_lens = zeros_after(x, [1] * (x.ndim - 1) + [self.hidden_size]), None
        rows = _as_matrix(x)
        expert_idx, weights, aux_loss = self._route(x, seq_lens)
        if is_filler:
            expert_idx = paddle.full_like(expert_idx, -1)
        if aux_loss is not None and paddle.in_dynamic_mode():
            self._latest["aux_loss"] = aux_loss.detach()
            if self.aux_loss_weight:
                scale = self.aux_loss_scale() if self.aux_loss_scale else 1.0
                weight = 0.0 if is_filler else scale * self.aux_loss_weight
                weights = attach(weights, [aux_loss], weight)
        elif self.aux_loss_weight and self.training:
            raise ValueError("aux_loss_weight is set, but the router gave no aux_loss")
        shared = None if self.shared_experts is None else self._run_shared(rows)
        if shared is not None and self.group and paddle.in_dynamic_mode():
            # Hold its backward pass until the exchange's is over. Otherwise DataParallel's
            # all-reduce comes before the exchange on one rank and after it on another.
            weights = attach(weights, [shared], 0.0)
        return rows, expert_idx, weights, shared

    def _run_shared(self, rows: paddle.Tensor) -> paddle.Tensor:
        shared = self.shared_experts(rows)  # type: ignore[misc]
        if not self._gates_shared:
            return shared
        return shared * cast(paddle.nn.functional.sigmoid(self.shared_gate(rows)), shared.dtype)

    def _capacity(self, weights: paddle.Tensor) -> int | None:
        if self.capacity_factor and self.training:
            return even_share(self.capacity_factor, weights.shape[0], self.top_k, self.num_experts)
        return self.capacity

    def _limit(self, weights: paddle.Tensor) -> dict[str, Any]:
        capacity = self._capacity(weights)
        return {} if capacity is None else {"capacity": capacity, "priority": weights.detach()}

    def update_selection_bias(self, rate: float = 1e-3) -> None:
        """Balance without a loss, as DeepSeek-V3 does. Every rank calls this after a step.

        Args:
            rate: the bias of each expert that got fewer slots than the mean in the latest call,
                over all ranks, rises by this, and that of each that got more falls by it.
        """
        rate, bias = check.number(rate, "rate"), getattr(self.router, "selection_bias", None)
        if bias is None or (counts := self.counts) is None:
            raise ValueError("update_selection_bias needs selection_bias=True and a call before it")
        balancing.update_selection_bias(bias, counts, rate)


def _as_matrix(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape([-1, tensor.shape[-1]])


def _capacity_options(capacity: int | None, capacity_factor: float | None) -> dict[str, Any]:
    if capacity is not None and capacity_factor is not None:
        raise ValueError("capacity and capacity_factor are both given; expected one at most")
    if capacity is not None:
        return {"capacity": check.integer(capacity, "capacity", 0)}
    if capacity_factor is not None:
        return {"capacity_factor": check.number(capacity_factor, "capacity_factor")}
    return {}


def set_aux_loss_scale(model: paddle.nn.Layer, factor: float = 1.0, scaler: Any = None) -> None:
    """Make the routers' losses follow a factor on your loss. Call it once.

    Args:
        model: a layer, bare or inside `DataParallel` or fleet's wrapper.
        factor: what you multiply your loss by, such as one over the accumulated batches.
        scaler: a `GradScaler`, whose scale is read at each call.

    Returns:
        Nothing.

    Examples:
        >>> import paddle_moe_dispatch as pmd
        >>> pmd.set_aux_loss_scale(pmd.MoELayer(4, 8, 2, 1, aux_loss_weight=0.01), 1 / 4)
    """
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
        >>> model = paddle.nn.Sequential(paddle.nn.Linear(4, 4), pmd.MoELayer(4, 8, 2, 1))
        >>> list(pmd.moe_layers(model))
        ['1']
    """
    layers = groups.unwrap_model(model).named_sublayers(include_self=True)
    return {path: layer for path, layer in layers if isinstance(layer, MoELayer)}
