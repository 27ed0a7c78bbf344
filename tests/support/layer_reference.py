"""Routers and a MoE layer in NumPy, one token at a time, in float64."""

import numpy as np

from support.reference import softmax


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def route(state, x, top_k, score="softmax", renormalize=True, routed_scale=1.0, **options):
    """Ids and weights `[T, K]`, best first, and the balancing loss."""
    logits = x.reshape(-1, x.shape[-1]) @ state["router.weight"]
    scores = softmax(logits) if score == "softmax" else sigmoid(logits)
    num_experts, num_groups = scores.shape[1], options.get("num_groups", 1)
    groups = np.arange(num_experts).reshape(num_groups, -1).tolist()
    counted = 1 if options.get("group_score") == "max" else 2
    ids = []
    for choice in scores + state.get("router.selection_bias", 0):
        worth = [sum(sorted(choice[group])[-counted:]) for group in groups]
        best = np.argsort(worth)[::-1][: options.get("top_groups")]
        allowed = [expert for group in best for expert in groups[group]]
        ids.append(sorted(allowed, key=choice.__getitem__, reverse=True)[:top_k])
    ids = np.array(ids)
    weights = np.take_along_axis(scores, ids, axis=1)
    if renormalize:
        weights = weights / weights.sum(axis=1, keepdims=True)
    parts = x.shape[0] if options.get("aux_loss_per_sequence") else 1
    losses = []
    for some_ids, some in zip(np.split(ids, parts), np.split(scores, parts)):
        slot_share = np.bincount(some_ids.ravel(), minlength=num_experts) / some_ids.size
        losses.append(num_experts * slot_share @ (some / some.sum(axis=1)[:, None]).mean(axis=0))
    return ids, weights * routed_scale, np.mean(losses)


def expert_choice(state, x, capacity, seq_lens):
    scores = softmax(x @ state["router.weight"])
    ids = np.full(scores.shape, -1)
    for sequence, length in enumerate(seq_lens):
        for expert in range(scores.shape[2]):
            taken = np.argsort(-scores[sequence, :length, expert])[:capacity]
            ids[sequence, taken, expert] = expert
    return ids.reshape(-1, scores.shape[2]), scores.reshape(-1, scores.shape[2])


def drop(ids, weights, capacity):
    kept = ids.copy()
    for expert in np.unique(ids):
        slots = sorted(zip(*np.nonzero(ids == expert)), key=lambda slot: -weights[slot])
        for slot in slots[capacity:]:
            kept[slot] = -1
    return kept


def swiglu(state, prefix, row):
    gate, up, down = (state[f"{prefix}.{name}_proj.weight"] for name in ("gate", "up", "down"))
    return ((row @ gate) * sigmoid(row @ gate) * (row @ up)) @ down


def mix(state, x, ids, weights):
    rows = x.reshape(-1, x.shape[-1])
    out = np.zeros(rows.shape)
    for token, row in enumerate(rows):
        for expert, weight in zip(ids[token], weights[token]):
            if expert >= 0:
                out[token] += weight * swiglu(state, f"experts.{expert}", row)
        if "shared_experts.up_proj.weight" in state:
            out[token] += swiglu(state, "shared_experts", row)
    return out.reshape(x.shape)


def state_of(model):
    return {key: one.numpy().astype(np.float64) for key, one in model.state_dict().items()}
