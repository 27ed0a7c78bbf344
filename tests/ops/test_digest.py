import numpy as np
import pytest
from support import reference as ref
from support.arrays import assert_bits, tensor
from support.op_checks import ROUTE_FIELDS, assert_route, routes

import paddle_moe_dispatch as pmd

EXPERT_EDGES = [1, 3, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 384, 385, 512, 513]
EXPERT_EDGES += [1024, 1025, 4096]


@pytest.mark.parametrize("num_experts", EXPERT_EDGES)
def test_every_expert_bucket(place, rng, num_experts):
    for num_tokens, top_k in [(0, 2), (1, 1), (100, 3), (2048, 2), (2049, 2), (9000, 8)]:
        ids = ref.random_ids(rng, num_tokens, top_k, num_experts)
        routes(ids.astype(rng.choice(["int32", "int64"])), num_experts)


@pytest.mark.parametrize("routing", ref.ROUTINGS)
@pytest.mark.parametrize("num_experts", [8, 512, 4096])
def test_a_million_slots(place, rng, routing, num_experts):
    routes(
        ref.random_ids(rng, 131_073, 8, num_experts, routing), num_experts, padding_alignment=128
    )


@pytest.mark.parametrize("seed", range(60))
def test_options_together(place, seed):
    rng = np.random.default_rng(seed)
    num_experts = int(rng.choice(EXPERT_EDGES))
    num_tokens, top_k = int(rng.choice([0, 1, 37, 700, 5000])), int(rng.integers(1, 10))
    ids = ref.random_ids(rng, num_tokens, top_k, num_experts, rng.choice(ref.ROUTINGS))
    options = {"padding_alignment": int(rng.choice([1, 2, 3, 16, 100]))}
    if rng.random() < 0.7:
        options["capacity"] = int(rng.integers(0, 2 + 2 * ids.size // num_experts))
        options["pad_to_capacity"] = rng.random() < 0.4
        if rng.random() < 0.6:
            options["priority"] = rng.integers(0, 6, ids.shape).astype(np.float32)
    if rng.random() < 0.4:
        options["max_rows"] = int(rng.integers(0, 2 * ids.size + 2))
    route, expected = routes(ids, num_experts, **options)
    if expected.overflow:
        with pytest.raises(ValueError, match=f"^{expected.overflow} slots found no row"):
            route.check()
    else:
        route.check()


@pytest.mark.parametrize("dtype", ref.FLOATS)
@pytest.mark.parametrize("capacity", [0, 1, 700, 2990])
def test_priority_ranks_nan_lowest_and_zeros_alike(place, rng, dtype, capacity):
    ids = ref.random_ids(rng, 3000, 3, 3, "uniform")
    special = rng.choice([np.nan, -np.inf, np.inf, 0.0, -0.0], ids.shape)
    values = np.where(rng.random(ids.shape) < 0.5, special, rng.standard_normal(ids.shape))
    priority = ref.narrow(values, dtype)
    route = pmd.routemap_digest(tensor(ids), 3, capacity=capacity, priority=tensor(priority))
    assert_route(route, ref.digest(ids, 3, capacity=capacity, priority=ref.widen(priority, dtype)))


def test_float64_priorities_are_not_rounded(place):
    priority = np.array([[1.0], [1.0 + 2**-40]])
    route, _ = routes(np.zeros((2, 1), np.int32), 1, capacity=1, priority=priority)
    assert route.row_map.numpy().tolist() == [[-1], [0]]


def test_flat_ids_are_one_slot_per_token(place, rng):
    ids = ref.random_ids(rng, 50, 1, 4)[:, 0]
    route, _ = routes(ids, 4, capacity=5, priority=rng.random(50))
    assert list(route.row_map.shape) == [50, 1]


def test_a_huge_alignment(place):
    routes(np.array([[2], [0], [2]]), 4, padding_alignment=3_000_001)
    routes(np.full((3, 2), -1), 4, padding_alignment=2**40)


@pytest.mark.parametrize("num_tokens", [4, 50_000])
@pytest.mark.parametrize("value", [256, -2, 2**32 + 1, 2**32 - 1, -(2**63)])
def test_an_invalid_id_is_named(place, rng, num_tokens, value):
    ids = ref.random_ids(rng, num_tokens, 4, 256)
    ids[num_tokens // 2, 3] = value
    ids[-1, 1] = 999
    message = (
        rf"expert_idx is {value} at token {num_tokens // 2}, slot 3; .* to 255 \(invalid ids: 2\)"
    )
    with pytest.raises(ValueError, match=message):
        pmd.routemap_digest(tensor(ids), 256)

    route = pmd.routemap_digest(tensor(ids), 256, max_rows=ids.size)
    with pytest.raises(ValueError, match=message):
        route.check()
    valid = np.where((ids >= 0) & (ids < 256), ids, -1)
    assert_route(route, ref.digest(valid, 256, max_rows=ids.size))


@pytest.mark.parametrize(("num_experts", "num_ranks"), [(4, 1), (12, 3), (256, 8), (390, 130)])
@pytest.mark.parametrize(("num_tokens", "top_k"), [(0, 2), (33, 1), (3000, 8), (20, 140)])
def test_dispatch_layout(place, rng, num_experts, num_ranks, num_tokens, top_k):
    ids = ref.random_ids(rng, num_tokens, top_k, num_experts)
    per_rank, per_expert, in_rank = pmd.dispatch_layout(tensor(ids), num_experts, num_ranks)
    expected = (ids[:, :, None] // (num_experts // num_ranks) == np.arange(num_ranks)).any(axis=1)
    assert_bits(in_rank, expected)
    assert_bits(per_rank, expected.sum(axis=0).astype(np.int32))
    assert_bits(per_expert, np.bincount(ids[ids >= 0], minlength=num_experts).astype(np.int32))


def test_a_routes_tensors_stay_apart(device, rng):
    """Small ones share an allocation, in eager mode."""
    ids = ref.random_ids(rng, 9, 2, 3)
    for field in ROUTE_FIELDS:
        route, expected = routes(ids, 3)
        getattr(route, field).copy_(tensor(np.full_like(getattr(expected, field), 7)), True)
        getattr(expected, field)[...] = 7
        assert_route(route, expected)
        assert_bits(getattr(route, field).cpu(), getattr(expected, field))
        route.check()
