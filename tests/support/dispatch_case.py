"""One drawn dispatch: every rank's inputs, and what NumPy expects of each step."""

import numpy as np

import paddle_moe_dispatch as pmd
from support import float8
from support import reference as ref
from support.arrays import array, assert_bits, assert_rounded, backward, tensor


class Case:
    def __init__(
        self,
        world,
        *,
        top_k=3,
        routing="empty_slots",
        dtype="float32",
        hidden=10,
        alignment=1,
        owners=None,
        sizes=None,
        weights=True,
        capacity=None,
        ranked=False,
        dispatcher=None,
        layout=tensor,
        ranks_per_node=None,
        overlaps=False,
        float8_dispatch=False,
    ):
        self.layout, self.ranks_per_node = layout, ranks_per_node
        self.overlaps = overlaps or getattr(world, "overlaps", False)
        self.world, self.dtype, self.hidden, self.capacity = world, dtype, hidden, capacity
        self.owners = np.arange(3 * world.size) // 3 if owners is None else owners
        num_experts, rng = len(self.owners), world.rng
        sizes = sizes or [9 + 4 * rank for rank in range(world.size)]
        self.ids = [ref.random_ids(rng, size, top_k, num_experts, routing) for size in sizes]
        self.xs = [ref.random_values(rng, (size, hidden), dtype) for size in sizes]
        self.weights_dtype = "float64" if dtype == "float64" else "float32"
        draw = [ref.random_values(rng, ids.shape, self.weights_dtype) for ids in self.ids]
        self.weights, self.priorities = (draw if wanted else None for wanted in (weights, ranked))
        options = getattr(world, "options", {})
        features = {"ranks_per_node": ranks_per_node, "float8_dispatch": float8_dispatch}
        self.dispatcher = dispatcher or pmd.Dispatcher(
            num_experts, world.group, alignment, owners, **features, **options
        )
        self.rounds = float8_dispatch

        sources = [
            ref.digest(ids, num_experts, capacity=capacity, priority=draw[rank] if ranked else None)
            for rank, ids in enumerate(self.ids)
        ]
        self.dropped = [int(source.num_dropped[0]) for source in sources]
        self.kept = [np.where(s.row_map >= 0, ids, -1) for s, ids in zip(sources, self.ids)]
        self.slots = [
            np.bincount(ids[ids >= 0], minlength=num_experts).tolist() for ids in self.kept
        ]
        # From here on, each copy of an expert counts as an expert.
        dealt = [ref.deal_to_copies(ids, self.owners, rank) for rank, ids in enumerate(self.kept)]
        self.kept, self.owners = [ids for ids, _ in dealt], dealt[0][1]
        self.mine = slice(sum(sizes[: world.rank]), sum(sizes[: world.rank + 1]))
        # Each rank's route over all ranks' tokens, end to end.
        self.routes, everyone = [], np.concatenate(self.kept)
        for rank in range(world.size):
            local = np.append(
                np.where(self.owners == rank, np.cumsum(self.owners == rank) - 1, -1), -1
            )
            num_local, max_rows = (self.owners == rank).sum(), options.get("max_rows")
            if options and max_rows is None:  # the peer transport's worst case
                slots = world.size * options["max_tokens"] * top_k
                max_rows = slots + num_local * (alignment - 1) if num_local else 0
            self.routes.append(ref.digest(local[everyone], num_local, alignment, max_rows=max_rows))

    def assert_rows(self, actual, expected):
        """Rows past the last expert's are unspecified."""
        used = self.routes[self.world.rank].expert_offsets[-1]
        assert list(actual.shape) == list(expected.shape)
        assert_bits(array(actual)[:used], expected[:used])

    def arrived(self, by_rank, rank=None):
        return ref.permute(
            np.concatenate(by_rank), self.routes[self.world.rank if rank is None else rank]
        )

    def row_weights(self):
        return ref.permute_weights(np.concatenate(self.weights), self.routes[self.world.rank])

    def per_slot(self, by_rank):
        """This rank's slots' values, from each rank's rows."""
        values = np.zeros(self.ids[self.world.rank].shape, by_rank[0].dtype)
        for rows, route in zip(by_rank, self.routes):
            row_map = route.row_map[self.mine]
            values[row_map >= 0] = rows[row_map[row_map >= 0]]
        return values

    def summed(self, by_rank, dtype):
        real = [rows[route.expert_indices >= 0] for rows, route in zip(by_rank, self.routes)]
        return ref.sum_back(
            real, self.kept, self.owners, self.world.rank, dtype, self.ranks_per_node
        )

    def call(self, name, *arguments, **options):
        if self.overlaps:
            return getattr(self.dispatcher, f"{name}_async")(*arguments, **options).wait()
        return getattr(self.dispatcher, name)(*arguments, **options)

    def dispatch(self, frozen=()):
        rank, route = self.world.rank, self.routes[self.world.rank]
        leaves = {"x": self.layout(self.xs[rank], grad="x" not in frozen)}
        if self.weights:
            leaves["weights"] = self.layout(self.weights[rank], grad="weights" not in frozen)
        priority = self.layout(self.priorities[rank]) if self.priorities else None
        sent = self.call(
            "dispatch",
            leaves["x"],
            self.layout(self.ids[rank]),
            leaves.get("weights"),
            capacity=self.capacity,
            priority=priority,
        )
        sent.check()
        xs = self.xs
        if self.rounds:
            xs = [float8.dequantize(*float8.quantize(x, self.dtype), self.dtype) for x in xs]
        self.assert_rows(sent.tokens, self.arrived(xs))
        for field in ["tokens_per_expert", "expert_offsets", "expert_indices"]:
            assert_bits(getattr(sent, field), getattr(route, field))
        if self.weights:
            assert_bits(sent.weights, self.row_weights())
        else:
            assert sent.weights is None
        slots = np.array(
            [np.bincount(ids[ids >= 0], minlength=len(self.owners)) for ids in self.kept]
        )
        assert_bits(sent.recv_counts, slots[:, self.owners == rank].astype(np.int32))
        assert_bits(sent.num_dropped, np.array([self.dropped[rank]], np.int32))
        assert sent.tokens_per_expert_list == route.tokens_per_expert.tolist()
        assert (sent.counts.slots.tolist(), sent.counts.dropped.tolist()) == (
            self.slots,
            self.dropped,
        )
        return sent, {name: leaf for name, leaf in leaves.items() if name not in frozen}

    def combine(self, sent, leaves, weighted=True, frozen=()):
        """Combine other, wider rows, and run the backward pass through them and the tokens."""
        rank, rng, dtype, width = self.world.rank, self.world.rng, self.dtype, self.hidden + 6
        ys = [ref.random_values(rng, (len(r.expert_indices), width), dtype) for r in self.routes]
        grads = [ref.random_values(rng, (len(ids), width), dtype) for ids in self.ids]
        token_grads = [ref.random_values(rng, (len(y), self.hidden), dtype) for y in ys]
        for y, route in zip(ys, self.routes):
            y[route.expert_indices < 0] = ref.narrow(np.nan, dtype)
        y = self.layout(ys[rank], grad="y" not in frozen)
        out = self.call("combine", y, sent.handle, weighted=weighted)

        weights = (
            np.concatenate(self.weights).astype(np.float64) if self.weights and weighted else None
        )
        wide, grad = [ref.widen(one, dtype) for one in ys], ref.widen(np.concatenate(grads), dtype)
        if weights is None:
            assert_bits(out, self.summed(ys, dtype))
        else:
            parts = [
                ref.unpermute(one, route, weights)[self.mine]
                for one, route in zip(wide, self.routes)
            ]
            size = sum(
                ref.unpermute(np.abs(one), r, np.abs(weights))[self.mine]
                for one, r in zip(wide, self.routes)
            )
            roundings = (
                2.0 ** (24 - ref.FRACTION_BITS[dtype]) if dtype in ("float16", "bfloat16") else 0
            )
            assert_rounded(
                out,
                sum(parts),
                dtype,
                size + 2.0**-10,
                weights.shape[1] + self.world.size + roundings,
            )

        results, given = [out], [grads[rank]]
        if (leaves or frozen) and not sent.tokens.stop_gradient:
            # Paddle runs a root twice if it is the child of another, so copy the tokens.
            same = pmd.routemap_digest(tensor(np.zeros(len(ys[rank]), np.int32)), 1)
            results, given = [out, pmd.permute(sent.tokens, same)], [grads[rank], token_grads[rank]]
        backward(results, given)
        exact = [
            ref.unpermute_grads(grad, one, route, weights) for one, route in zip(wide, self.routes)
        ]
        if "y" not in frozen and len(ys[rank]):
            used = self.routes[rank].expert_offsets[-1]
            wanted = exact[rank]["y"][:used]
            assert_rounded(tensor(array(y.grad)[:used]), wanted, dtype, np.abs(wanted), 1)
        if not len(self.ids[rank]):
            return
        if "x" in leaves:
            assert_bits(leaves["x"].grad, self.summed(token_grads, dtype))
        if "weights" in leaves and weights is not None:
            sizes = [
                ref.unpermute_grads(np.abs(grad), np.abs(one), r, weights)
                for one, r in zip(wide, self.routes)
            ]
            total, size = (
                sum(one["weights"] for one in both)[self.mine] for both in (exact, sizes)
            )
            assert_rounded(leaves["weights"].grad, total, self.weights_dtype, size, width)

    def round_trip(self, weighted=True, frozen=()):
        self.combine(*self.dispatch(frozen), weighted, frozen)


def ids_by_rank(world, top_k=3, routing="empty_slots", per_rank=3, sizes=None):
    sizes = sizes or [20 + 7 * rank for rank in range(world.size)]
    num_experts = per_rank * world.size
    return [ref.random_ids(world.rng, size, top_k, num_experts, routing) for size in sizes]


PEER = {"transport": "peer", "max_tokens": 24, "max_token_bytes": 1024, "timeout": 60}
