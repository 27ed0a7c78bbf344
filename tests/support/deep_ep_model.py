"""DeepEP's rules, token by token: from every rank's input to one rank's result."""

import numpy as np

from support import reference as ref


def draw_lengths(world, most=9):
    """Uneven T. The ranks take turns to have no tokens, and at times all or none do."""
    lengths, idle = world.rng.integers(1, most + 1, world.size), world.rng.integers(world.size + 2)
    lengths[np.arange(world.size) == idle] = 0
    return (lengths * (world.rng.random() > 0.1)).tolist()


def draw_ids(world, lengths, top_k, num_experts):
    routing = world.rng.choice(ref.ROUTINGS, p=[0.2, 0.15, 0.15, 0.5])
    return [ref.random_ids(world.rng, one, top_k, num_experts, routing) for one in lengths]


def layout(ids, num_experts, num_ranks):
    per_expert, in_rank = np.zeros(num_experts, np.int32), np.zeros((len(ids), num_ranks), bool)
    for token, experts in enumerate(ids):
        for expert in experts[experts >= 0]:
            per_expert[expert] += 1
            in_rank[token, expert * num_ranks // num_experts] = True
    return in_rank.sum(axis=0, dtype=np.int32), per_expert, in_rank


def origins(ids_by_rank, experts):
    """The rank and token of each row that goes to any of `experts`, in the order of arrival."""
    return [
        (source, token)
        for source, ids in enumerate(ids_by_rank)
        for token, own in enumerate(ids)
        if set(own) & set(experts)
    ]


def rows_from(arrays, sources, length=None):
    """Zeros make up `length`."""
    rows = np.zeros((length or len(sources), arrays[0].shape[1]), arrays[0].dtype)
    for row, (source, token) in enumerate(sources):
        rows[row] = arrays[source][token]
    return rows


class Normal:
    """One normal dispatch."""

    def __init__(self, ids_by_rank, num_experts):
        self.ids, self.local = ids_by_rank, num_experts // len(ids_by_rank)
        self.experts = np.arange(num_experts).reshape(-1, self.local).tolist()
        self.origins = [origins(ids_by_rank, own) for own in self.experts]

    def rows(self, arrays, rank, length=None):
        return rows_from(arrays, self.origins[rank], length)

    def slots(self, weights_by_rank, rank, length=None):
        ids, weights = self.rows(self.ids, rank, length), self.rows(weights_by_rank, rank, length)
        is_own = np.isin(ids, self.experts[rank])
        is_own[len(self.origins[rank]) :] = False
        return np.where(is_own, ids % self.local, -1), np.where(is_own, weights, np.float32(0))

    def counts(self, rank, alignment=1):
        slots = [sum(int((ids == one).sum()) for ids in self.ids) for one in self.experts[rank]]
        return [count + -count % alignment for count in slots]

    def combine(self, rows_by_rank, rank, dtype):
        wide = np.float64 if dtype == "float64" else np.float32
        sums = np.zeros((len(self.ids[rank]), rows_by_rank[0].shape[1]), wide)
        for rows, sources in zip(rows_by_rank, self.origins):
            for row, (source, token) in zip(rows, sources):
                if source == rank:
                    sums[token] += ref.widen(row, dtype).astype(wide)
        return ref.narrow(sums, dtype)


class LowLatency:
    """One low-latency dispatch, of at most `most` tokens a rank."""

    def __init__(self, ids_by_rank, num_experts, most):
        self.local, self.length = num_experts // len(ids_by_rank), most * len(ids_by_rank)
        self.origins = [origins(ids_by_rank, [expert]) for expert in range(num_experts)]

    def experts(self, rank):
        return range(rank * self.local, (rank + 1) * self.local)

    def rows(self, arrays, rank):
        return np.stack(
            [rows_from(arrays, self.origins[e], self.length) for e in self.experts(rank)]
        )

    def counts(self, rank):
        return np.array([len(self.origins[expert]) for expert in self.experts(rank)], np.int32)

    def combine(self, rows_by_expert, ids, weights, rank):
        """The exact sums, and the sums of their terms' magnitudes."""
        terms = np.zeros((*ids.shape, rows_by_expert.shape[2]))
        for (token, slot), expert in np.ndenumerate(ids):
            if expert >= 0:
                row = rows_by_expert[expert, self.origins[expert].index((rank, token))]
                terms[token, slot] = row * weights[token, slot]
        return terms.sum(axis=1), np.abs(terms).sum(axis=1)
