"""How a layer balances its experts' load: by losses, a capacity and a selection bias."""

from __future__ import annotations

from functools import partial
from typing import Any

from .. import _arguments as check
from .._native.tensors import place_for, read, upload, zeros
from .._paddle import is_capturing, paddle
from .._paddle.backward import is_in_backward
from .._paddle.tensors import is_on
from .._paddle.tracing import eager_only, without_gradient
from ..comm.collectives import all_reduce
from ..comm.groups import Group
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.handle import Counts
from ..ops.balancing import (
    add_slots,
    count_slots,
    limit_slots,
    read_num_tokens,
    read_slots,
    router_losses,
)
from ..training import balancing
from ..training.layout import current_layout
from .gradients import attach
from .router import TopKRouter, even_share
from .routing import Routed


class Balanced(paddle.nn.Layer):
    """The base of `MoELayer`, which sets these attributes."""

    router: Any
    dispatcher: Dispatcher
    num_experts: int
    top_k: int
    aux_loss_weight: float
    capacity: int | None
    capacity_factor: float | None
    _latest: dict[str, Any]  # what calls leave behind; a tensor attribute would become a buffer
    # A layer that 0.1.0 pickled lacks the rest.
    z_loss_weight = 0.0
    aux_loss_global = sequence_parallel = _reads_anyway = False
    aux_loss_scale: balancing.LossScale | None = None

    @property
    def attaches_loss(self) -> bool:
        """Whether a backward pass adds the gradient of a loss of the router's."""
        return bool(self.aux_loss_weight or self.z_loss_weight)

    @property
    def aux_loss(self) -> paddle.Tensor | None:
        return self._latest.get("aux_loss")

    @property
    def z_loss(self) -> paddle.Tensor | None:
        return self._latest.get("z_loss")

    @z_loss.setter
    def z_loss(self, loss: paddle.Tensor | None) -> None:  # a subclass may compute its own
        self._latest["z_loss"] = loss

    @eager_only
    def _token_ranks(self) -> Group | None:
        return current_layout().token_group(self.sequence_parallel)

    def _weights_with_losses(self, routed: Routed, has_losses: bool) -> paddle.Tensor:
        """With the loss that the router gave attached, and if `has_losses` its logits' losses."""
        weights, aux_loss, logits = routed.weights, routed.aux_loss, routed.logits
        if aux_loss is not None and paddle.in_dynamic_mode():
            return self._attach_losses(weights, {"aux_loss": aux_loss}, float(not routed.is_filler))
        is_expected = self.aux_loss_weight and self.training
        if is_expected and (logits is None or not isinstance(self.router, TopKRouter)):
            raise ValueError("aux_loss_weight is set, but the router gave no aux_loss")
        if logits is None or not has_losses:
            return weights
        return self._attach_losses(weights, self._losses_of(routed, None))

    @eager_only
    def _losses_of(self, routed: Routed, ranks: Group | None) -> dict[str, paddle.Tensor]:
        """By name. With `ranks`, this rank's part of the losses over all their tokens."""
        router, is_top_k = self.router, isinstance(self.router, TopKRouter)
        num_sequences = router.num_sequences(routed.x) if is_top_k else 1
        tally = count_slots(routed.expert_idx, routed.is_token, self.num_experts, num_sequences)
        if ranks:
            all_reduce(ranks, tally)
        top_k, score = (router.top_k, router.score) if is_top_k else (0, "softmax")
        num_ranks = ranks.nranks if ranks else 1
        aux_loss, z_loss = router_losses(
            routed.logits, routed.is_token, tally, top_k, score, num_ranks
        )
        return {"aux_loss": aux_loss, "z_loss": z_loss} if is_top_k else {"z_loss": z_loss}

    def _attach_losses(
        self, carrier: paddle.Tensor, losses: dict[str, paddle.Tensor], factor: float = 1.0
    ) -> paddle.Tensor:
        scale = self.aux_loss_scale
        if self.sequence_parallel:  # these ranks' gradients are summed, and their losses are means
            factor /= current_layout().tensor_size
        for name, loss in losses.items():
            weight = self.z_loss_weight if name == "z_loss" else self.aux_loss_weight
            if weight or name == "aux_loss":
                self._latest[name] = loss.detach()
            if weight and scale:
                carrier = attach(carrier, [loss], weight * factor * scale.factor, scale.of_scaler)
            elif weight:
                carrier = attach(carrier, [loss], weight * factor)
        return carrier

    def _limit_by_real_tokens(self, routed: Routed) -> tuple[paddle.Tensor, paddle.Tensor | None]:
        """Keep padding out of `capacity_factor`. Gives the ids, and a tally if it dropped any."""
        if not (self.capacity_factor and self.training):
            return routed.expert_idx, None
        self._latest["num_tokens"] = routed.weights.shape[0]
        if routed.is_token is None or not isinstance(self.router, TopKRouter):
            return routed.expert_idx, None
        tally = count_slots(routed.expert_idx, routed.is_token, self.num_experts)
        if self._reads_anyway:  # the dispatch then drops, and tells every rank how many
            self._latest["num_tokens"] = read_num_tokens(tally)
            return routed.expert_idx, None
        return limit_slots(routed.expert_idx, routed.weights, tally, self.capacity_factor), tally

    def _capacity(self, weights: paddle.Tensor) -> int | None:
        if self.capacity_factor and self.training:
            num_tokens = self._latest.get("num_tokens", weights.shape[0])
            return even_share(self.capacity_factor, num_tokens, self.top_k, self.num_experts)
        return self.capacity

    def _limit(self, weights: paddle.Tensor) -> dict[str, Any]:
        capacity = self._capacity(weights)
        if capacity is None:
            return {}
        return {"capacity": capacity, "priority": without_gradient(weights)}

    def _count_earlier_drops(self, tally: paddle.Tensor) -> None:
        """After a dispatch, which saw only the slots that `_limit_by_real_tokens` kept."""
        kept = self._latest["counts"]
        self._latest["counts"] = partial(_with_drops, kept, tally, self.dispatcher.rank)

    @eager_only
    def _count_choices(self, expert_idx: paddle.Tensor) -> None:
        """The counts stay in one place on the device, so each replay of a graph adds its own."""
        self._latest["is_traced"] = not paddle.in_dynamic_mode()
        if self._latest["is_traced"] or is_in_backward():
            return
        tally, place = self._latest.get("choices"), place_for([expert_idx])
        if tally is None or not is_on(tally, place):
            if is_capturing():
                raise RuntimeError(
                    "with selection_bias, call the layer once in training mode before a capture"
                )
            if tally is None:
                tally = zeros([2, self.num_experts + 1], paddle.int64, place)
            else:
                tally = upload(read(tally), place)
            self._latest["choices"] = tally
        add_slots(tally, expert_idx)

    def _update_bias(self, rate: float) -> None:
        bias, tally = getattr(self.router, "selection_bias", None), self._latest.get("choices")

        def find_choices() -> Any:
            check.number(rate, "rate")
            if self._latest.get("is_traced"):
                raise RuntimeError(
                    "update_selection_bias cannot count the choices of a layer that to_static has"
                    " traced with full_graph=True"
                )
            if bias is None or self._latest.get("counts") is None:
                raise ValueError(
                    "update_selection_bias needs selection_bias=True and a call before it"
                )
            return [0] * self.num_experts if tally is None else read_slots(tally).tolist()

        ranks, name = self._token_ranks(), self.dispatcher.name
        balancing.update_selection_bias(bias, find_choices, rate, ranks, name)
        if tally is not None:
            tally.copy_(zeros(tally.shape, tally.dtype, tally.place), False)


def _with_drops(kept: Any, tally: paddle.Tensor, rank: int) -> Counts:
    """`kept` is a dispatch's counts, or a function that reads them."""
    counts: Counts = kept() if callable(kept) else kept
    counts.dropped[rank] = read_slots(tally).sum() - counts.slots[rank].sum()
    return counts
