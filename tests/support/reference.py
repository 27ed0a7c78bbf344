"""The expected results, in NumPy alone.

Arrays hold a dtype's own bits: bfloat16 is uint16 and float8 is uint8.
"""

from types import SimpleNamespace

import numpy as np

STORAGE = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
FLOATS = ["float16", "bfloat16", "float32", "float64"]
FLOAT8S = ["float8_e4m3fn", "float8_e5m2"]
DTYPES = [*FLOATS, *FLOAT8S, "complex64", "complex128"]
DTYPES += ["bool", "uint8", "int8", "int16", "int32", "int64"]
FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}


def _float8_table(fraction_bits, bias):
    codes = np.arange(256)
    exponent, fraction = (codes & 127) >> fraction_bits, codes % 2**fraction_bits
    significand = (exponent > 0) + fraction / 2**fraction_bits
    return np.where(codes < 128, 1.0, -1.0) * significand * 2.0 ** (np.maximum(exponent, 1) - bias)


FLOAT8_VALUES = {"float8_e4m3fn": _float8_table(3, 7), "float8_e5m2": _float8_table(2, 15)}
FLOAT8_VALUES["float8_e4m3fn"][[127, 255]] = np.nan
FLOAT8_VALUES["float8_e5m2"][[124, 252]] = np.inf, -np.inf
FLOAT8_VALUES["float8_e5m2"][[125, 126, 127, 253, 254, 255]] = np.nan


def widen(array, dtype):
    """To float64."""
    if dtype in FLOAT8S:
        return FLOAT8_VALUES[dtype][array]
    if dtype == "bfloat16":
        array = (array.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64)


def narrow(values, dtype):
    """To the nearest value of `dtype`, ties to even."""
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return np.asarray(values).astype(dtype)
    fraction, exponent = np.frexp(np.asarray(values, np.float64))
    rounded = np.ldexp(np.rint(fraction * 256), exponent - 8).astype(np.float32)
    return (rounded.view(np.uint32) >> 16).astype(np.uint16)


def random_bits(rng, shape, dtype):
    """Any bits at all: NaNs with payloads, infinities, subnormals."""
    storage = np.dtype(STORAGE.get(dtype, dtype))
    size = int(np.prod(shape)) * storage.itemsize
    return (
        rng.integers(0, 2 if dtype == "bool" else 256, size, np.uint8).view(storage).reshape(shape)
    )


def random_values(rng, shape, dtype):
    if dtype in FLOAT8S:
        finite = np.flatnonzero(np.abs(FLOAT8_VALUES[dtype]) < 500)
        return rng.choice(finite, shape).astype(np.uint8)
    return narrow(rng.standard_normal(shape), dtype)


ROUTINGS = ["uniform", "skewed", "one_expert", "empty_slots"]


def random_ids(rng, num_tokens, top_k, num_experts, routing="empty_slots"):
    """A token may name an expert twice."""
    shape = (num_tokens, top_k)
    if routing == "skewed":
        return (rng.zipf(1.3, shape) - 1) % num_experts
    if routing == "one_expert":
        return np.full(shape, num_experts - 1)
    ids = rng.integers(0, num_experts, shape)
    return np.where(rng.random(shape) < 0.3, -1, ids) if routing == "empty_slots" else ids


def digest(
    ids,
    num_experts,
    padding_alignment=1,
    capacity=None,
    priority=None,
    pad_to_capacity=False,
    max_rows=None,
):
    flat = ids.ravel()
    order = np.argsort(flat, kind="stable")
    bounds = np.searchsorted(flat[order], np.arange(num_experts + 1))
    limit = np.inf if max_rows is None else max_rows
    row_map, counts, offsets = np.full(flat.size, -1), [], [0]
    dropped = overflow = 0
    for expert in range(num_experts):
        slots = order[bounds[expert] : bounds[expert + 1]]
        if capacity is not None and len(slots) > capacity:
            dropped += len(slots) - capacity
            if priority is not None:
                values = priority.ravel()[slots]
                slots = slots[
                    np.lexsort((slots, -np.where(np.isnan(values), 0, values), np.isnan(values)))
                ]
            slots = np.sort(slots[:capacity])
        rows = offsets[-1] + np.arange(len(slots))
        row_map[slots[rows < limit]] = rows[rows < limit]
        counts.append((rows < limit).sum())
        overflow += len(slots) - counts[-1]
        size = capacity if pad_to_capacity else len(slots)
        offsets.append(offsets[-1] + -(-size // padding_alignment) * padding_alignment)
    num_rows = offsets[-1] if max_rows is None else max_rows
    expert_indices = np.full(num_rows, -1)
    expert_indices[row_map[row_map >= 0]] = flat[row_map >= 0]
    return SimpleNamespace(
        row_map=row_map.reshape(len(ids), ids.shape[1] if ids.ndim == 2 else 1).astype(np.int32),
        tokens_per_expert=np.array(counts, np.int32),
        expert_offsets=np.minimum(offsets, num_rows).astype(np.int32),
        expert_indices=expert_indices.astype(np.int32),
        num_dropped=np.array([dropped], np.int32),
        overflow=overflow,
    )


def permute(x, route):
    y = np.zeros((len(route.expert_indices), *x.shape[1:]), x.dtype)
    tokens, slots = np.nonzero(route.row_map >= 0)
    y[route.row_map[tokens, slots]] = x[tokens]
    return y


def permute_weights(weights, route):
    out = np.zeros(len(route.expert_indices), weights.dtype)
    out[route.row_map[route.row_map >= 0]] = weights.reshape(route.row_map.shape)[
        route.row_map >= 0
    ]
    return out


def sum_rows(y, row_map, dtype):
    """The exact bits of a plain sum: in slot order, in float32 or float64, rounded once."""
    values = widen(y, dtype).astype(np.float64 if dtype == "float64" else np.float32)
    total = np.zeros((len(row_map), y.shape[1]), values.dtype)
    started = np.zeros(len(row_map), bool)
    for rows in row_map.T:
        first, later = (rows >= 0) & ~started, (rows >= 0) & started
        total[first] = values[rows[first]]
        total[later] += values[rows[later]]
        started |= first
    return narrow(total, dtype)


def unpermute(y, route, weights=None, bias=None, residual=None):
    """In float64."""
    out = np.zeros((len(route.row_map), y.shape[1])) if residual is None else residual.copy()
    for k, rows in enumerate(route.row_map.T):
        kept = rows >= 0
        terms = y[rows[kept]]
        if bias is not None:
            terms = terms + bias[route.expert_indices[rows[kept]]]
        out[kept] += terms if weights is None else weights[kept, k, None] * terms
    return out


def unpermute_grads(grad, y, route, weights=None, bias=None, residual=None):
    """In float64, by name."""
    tokens, slots = np.nonzero(route.row_map >= 0)
    rows = route.row_map[tokens, slots]
    experts = route.expert_indices[rows]
    grads = {"y": np.zeros(y.shape), "residual": grad}
    grads["y"][rows] = grad[tokens] * (1 if weights is None else weights[tokens, slots, None])
    if weights is not None:
        grads["weights"] = np.zeros(weights.shape)
        terms = y[rows] if bias is None else y[rows] + bias[experts]
        grads["weights"][tokens, slots] = (grad[tokens] * terms).sum(axis=1)
    if bias is not None:
        grads["bias"] = np.zeros(bias.shape)
        np.add.at(grads["bias"], experts, grads["y"][rows])
    return grads


def column_scales(scale, hidden):
    """One float64 factor per element."""
    if scale.dtype == np.int32:
        scale = 2.0 ** (scale.view(np.uint8).astype(np.float64) - 127)
    return np.repeat(scale.astype(np.float64), 128, axis=1)[:, :hidden]


def softmax(logits):
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def expert_choice(scores, capacity, seq_lens=None):
    """Which slots are chosen, `[B, S, E]`."""
    chosen = np.zeros(scores.shape, bool)
    for b, sequence in enumerate(scores):
        length = len(sequence) if seq_lens is None else seq_lens[b]
        best = np.argsort(-sequence[:length], axis=0, kind="stable")[:capacity]
        np.put_along_axis(chosen[b], best, True, axis=0)
    return chosen


def arrivals(ids_by_rank, owners, rank):
    """The slots that reach `rank`, in the one order, as rows of (expert, source, token, slot)."""
    found = []
    for source, ids in enumerate(ids_by_rank):
        tokens, slots = np.nonzero((ids >= 0) & (owners[ids] == rank))
        found.append(np.stack([ids[tokens, slots], np.full_like(tokens, source), tokens, slots], 1))
    found = np.concatenate(found)
    return found[np.lexsort(found.T[::-1])]


def all_to_all(x_by_rank, ids_by_rank, owners, rank):
    """`(y, recv_counts)` of one rank."""
    slots = arrivals(ids_by_rank, owners, rank)
    starts = np.cumsum([0, *map(len, x_by_rank)])
    counts = np.zeros((len(x_by_rank), len(owners)), np.int32)
    np.add.at(counts, (slots[:, 1], slots[:, 0]), 1)
    return np.concatenate(x_by_rank)[starts[slots[:, 1]] + slots[:, 2]], counts[:, owners == rank]


def sum_back(rows_by_rank, ids_by_rank, owners, rank, dtype, ranks_per_node=None):
    """The bits that `rank`'s tokens get: summed and rounded on each rank, then in rank order. In
    two levels they are rounded on each node too."""
    ids = ids_by_rank[rank]
    partial_sums, partial_rows = [], np.full((len(ids), len(rows_by_rank)), -1)
    for owner, rows in enumerate(rows_by_rank):
        slots = arrivals(ids_by_rank, owners, owner)
        mine = np.flatnonzero(slots[:, 1] == rank)
        row_map = np.full(ids.shape, -1)
        row_map[slots[mine, 2], slots[mine, 3]] = mine
        partial_sums.append(sum_rows(rows, row_map, dtype))
        partial_rows[slots[mine, 2], owner] = owner * len(ids) + slots[mine, 2]
    sums = np.concatenate(partial_sums)
    if ranks_per_node:
        nodes = np.split(partial_rows, len(rows_by_rank) // ranks_per_node, axis=1)
        sums = np.concatenate([sum_rows(sums, rows, dtype) for rows in nodes])
        is_used = np.stack([(rows >= 0).any(axis=1) for rows in nodes], axis=1)
        rows = np.arange(len(sums)).reshape(len(nodes), len(ids)).T
        partial_rows = np.where(is_used, rows, -1)
    return sum_rows(sums, partial_rows, dtype)


def deal_to_copies(ids, placement, rank):
    """A rank's ids as numbers of copies, by expert and then rank; and the copies' ranks."""
    holders = [sorted(np.ravel(ranks).tolist()) for ranks in placement]
    dealt, first = ids.copy(), 0
    for expert, ranks in enumerate(holders):
        named = ids == expert
        dealt[named] = first + (rank + np.arange(named.sum())) % len(ranks)
        first += len(ranks)
    return dealt, np.concatenate(holders)
