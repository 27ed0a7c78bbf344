"""Round trips whose shapes, dtypes, strides and options are drawn together."""

from types import SimpleNamespace

import numpy as np
from support import reference as ref
from support.dispatch_case import Case
from support.random_cases import draws, in_any_layout, one_of, size
from support.ranks import NCCL, on_ranks


def scenario_round_trips(world):
    for rng in draws(25):
        capacity = one_of(rng, None, size(rng, 0, 30))
        placement = [
            rng.permutation(world.size)[: size(rng, 1, world.size) if has_copies else 1].tolist()
            for has_copies in [rng.random() < 0.5] * size(rng, 1, 70)
        ]
        Case(
            SimpleNamespace(**vars(world) | {"rng": rng}),
            top_k=size(rng, 1, 35),
            routing=one_of(rng, *ref.ROUTINGS),
            dtype=one_of(rng, *ref.FLOATS),
            hidden=size(rng, 1, 300),
            alignment=size(rng, 1, 20),
            owners=placement,
            overlaps=rng.random() < 0.5,
            ranks_per_node=one_of(
                rng, *(n for n in range(1, world.size + 1) if world.size % n == 0)
            ),
            sizes=[size(rng, 0, 40) for _ in range(world.size)],
            weights=rng.random() < 0.7,
            capacity=capacity,
            ranked=capacity is not None and rng.random() < 0.5,
            layout=in_any_layout(np.random.default_rng([world.rank, rng.integers(2**31)])),
            float8_dispatch=rng.random() < 0.3,
        ).round_trip(weighted=rng.random() < 0.7)


test_across_ranks = on_ranks(__name__, [("gloo", 3), ("gloo", 4), ("gloo", 6), *NCCL])


def test_round_trips_on_one_rank(place):
    scenario_round_trips(SimpleNamespace(rank=0, size=1, group=None))
