"""The forward pass of ERNIE-4.5's block, whose own has routing and exchange in one GPU kernel."""

from __future__ import annotations

from typing import Any

from ..._paddle import paddle, without_amp
from ...comm.collectives import all_gather, all_reduce
from ...comm.groups import resolve
from ...ops.shapes import cast

F = paddle.nn.functional


def require_served(block: Any, path: str) -> None:
    unserved = {
        "multimodel_experts": block.multimodal_experts or block.gate.use_multimodel_experts,
        "moe_use_token_type_bias": block.gate.use_token_type_bias,
        "enable_reverse_token_drop": block.enable_reverse_token_drop,
        "output_postprocess": block.output_postprocess is not None,
        "all_to_all_dropout": hasattr(block, "rng") and block.all_to_all_dropout,
        "global_aux_loss across ranks": block.gate.global_aux_loss and block.world_size > 1,
        "moe_group_experts with moe_use_aux_free": block.group_experts
        and block.use_correction_bias,
    }
    for name, is_set in unserved.items():
        if is_set:
            raise ValueError(f"{path} has {name}, which patch does not serve")


def forward(
    block: Any,
    input: paddle.Tensor,
    token_type_ids: Any = None,
    use_dense_expert: bool = False,  # has an effect only with token_type_ids
) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor, paddle.Tensor]:
    """The output, each slot's weight, the router's loss and its logits."""
    if token_type_ids is not None:
        raise ValueError("token_type_ids is given, which a patched block does not serve")
    if not paddle.in_dynamic_mode():
        raise RuntimeError(
            "ERNIE's block cannot be traced: its capacity needs the number of tokens"
        )
    x = input.reshape([-1, input.shape[-1]])
    logits, capacity, loss = block.gate(x, transform_weight=False)
    with without_amp():
        scores, expert_idx, weights = _route(block, logits)
        kept_idx = expert_idx
        if min(block.gate.cap) < len(block.experts):  # otherwise an expert has room for all tokens
            if block.world_size > 1:
                block.mixer.meet(x)
            is_kept = _within_capacity(block, expert_idx, capacity)
            kept_idx = paddle.where(is_kept, expert_idx, paddle.full_like(expert_idx, -1))
            weights = weights * is_kept.astype(weights.dtype)
        if block.gate.norm_gate_logits:
            weights = weights / weights.sum(-1, keepdim=True).clip(min=1e-12)
    out = block.mixer.mix(x, kept_idx, weights)
    if block.shared_experts is not None:
        out = out + cast(block.shared_experts(x), out.dtype)
    with without_amp():
        loss = loss + _balance(block, scores, expert_idx, kept_idx) + _penalties(block, logits)
    return out.reshape(input.shape), cast(weights, x.dtype), loss, logits


def _route(block: Any, logits: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor]:
    """All scores, and the ids and scores of the chosen experts."""
    if block.group_experts:  # the best expert of each of K groups
        grouped = block.gate.act(logits.reshape([0, block.k, -1]))
        scores = grouped.flatten(1)
        expert_idx = grouped.argmax(-1) + paddle.arange(block.k) * grouped.shape[-1]
    else:
        scores = block.gate.act(logits)
        ranked = scores.detach()
        if block.use_correction_bias:
            ranked = ranked + block.moe_statics.e_score_correction_bias[0].detach()
        expert_idx = ranked.topk(block.k)[1]
    expert_idx.stop_gradient = True
    return scores, expert_idx, scores.take_along_axis(expert_idx, 1)


def _marks(expert_idx: paddle.Tensor, num_experts: int) -> paddle.Tensor:
    """`[T, K, E]`: 1 at each slot's expert, and nowhere for an empty slot."""
    return (expert_idx.unsqueeze(-1) == paddle.arange(num_experts)).astype("int32")


def _within_capacity(block: Any, expert_idx: paddle.Tensor, capacity: int) -> paddle.Tensor:
    """Slots queue for an expert by their place among the K, then by rank, then by token. The ranks
    pool their capacities."""
    marks = _marks(expert_idx, len(block.experts))
    own = marks.sum(0).astype("int64")
    table = paddle.concat([own, paddle.full_like(own[:1], capacity)])
    total, earlier = table, paddle.zeros_like(table)
    if block.world_size > 1 and (group := resolve(block.group)):
        running = all_gather(group, table.flatten()).reshape([-1, *table.shape]).cumsum(0)
        total, earlier = running[-1], running[block.rank] - table
    ahead = total[:-1].cumsum(0) - total[:-1] + earlier[:-1]
    place = ((marks.cumsum(0).astype("int64") + ahead) * marks.astype("int64")).sum(-1)
    return place <= total[-1, 0]


def _balance(
    block: Any, scores: paddle.Tensor, expert_idx: paddle.Tensor, kept_idx: paddle.Tensor
) -> paddle.Tensor:
    """The weighted balancing loss. This also counts the experts' use, for the selection bias."""
    gate, (num_tokens, num_experts), ranks = block.gate, scores.shape, block.world_size
    if gate.act is F.sigmoid:
        scores = scores / scores.sum(-1, keepdim=True)
    # The loss goes by the choices that the router would make without the selection bias.
    unbiased = scores.detach().topk(block.k)[1] if block.use_correction_bias else expert_idx
    used = expert_idx if block.use_padding else kept_idx
    counts = paddle.stack([_marks(one, num_experts).sum([0, 1]) for one in (unbiased, used)])
    counts = counts.astype("int64")
    if ranks > 1 and (group := resolve(block.group)):
        all_reduce(group, counts)
    if block.use_correction_bias:
        is_local = paddle.arange(num_experts) // block.num_local_experts == block.rank
        block.moe_statics.expert_usage[0] += counts[1] * is_local.astype("int64")
    shares = counts[0].astype(scores.dtype) / (ranks * num_tokens)
    loss = (scores.mean(0) * shares).sum() * (num_experts / (block.k if block.group_experts else 1))
    # Each rank reports the whole loss, and passes back its own part of the gradient.
    loss = (loss + (ranks - 1) * loss.detach()) / ranks
    return gate.router_aux_loss_coef[0] * loss


def _penalties(block: Any, logits: paddle.Tensor) -> paddle.Tensor | float:
    """The weighted z-loss, and that which keeps the router's columns orthogonal."""
    gate, loss = block.gate, 0.0
    if gate.config.router_z_loss_coef:
        loss = gate.router_z_loss_coef[0] * logits.logsumexp(1).square().mean()
    if gate.config.moe_orthogonal_loss_lambda:
        columns = F.normalize(gate.weight.astype("float32").t(), axis=1, epsilon=1e-12)
        columns = columns.reshape([block.k if block.group_experts else 1, -1, columns.shape[1]])
        overlaps = paddle.matmul(columns, columns, transpose_y=True) - paddle.eye(columns.shape[1])
        loss = loss + gate.moe_orthogonal_loss_lambda[0] * overlaps.square().mean()
    return loss
