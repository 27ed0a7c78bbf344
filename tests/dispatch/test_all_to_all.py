"""`moe_a2a_dispatch` across real ranks."""

import itertools

import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import assert_bits, backward, tensor
from support.dispatch_case import ids_by_rank
from support.internals import counting_collectives
from support.ranks import on_ranks, subgroups

import paddle_moe_dispatch as pmd


def check(world, ids, dtype="float32", hidden=12, per_rank=3, needs_grad=True):
    """Forward, and backward for the dtypes that have one."""
    owners, has_grad = np.arange(per_rank * world.size) // per_rank, dtype in ref.FLOATS
    xs = [ref.random_bits(world.rng, (len(one), hidden), dtype) for one in ids]
    x = tensor(xs[world.rank], dtype, grad=has_grad and needs_grad)
    y, counts = pmd.moe_a2a_dispatch(x, tensor(ids[world.rank]), len(owners), world.group)
    expected = [ref.all_to_all(xs, ids, owners, rank) for rank in range(world.size)]
    assert_bits(y, expected[world.rank][0])
    assert_bits(counts, expected[world.rank][1])
    assert counts.stop_gradient and counts.place._equals(x.place)
    if not has_grad:
        return
    grads = [ref.random_values(world.rng, rows.shape, dtype) for rows, _ in expected]
    backward(y, grads[world.rank])
    if needs_grad and len(xs[world.rank]):
        assert_bits(x.grad, ref.sum_back(grads, ids, owners, world.rank, dtype))


def scenario_the_contracts_example(world):
    if world.size != 2:
        return check(world, [np.array([[3], [0], [1]])] * world.size, per_rank=2)
    rows, ids = [(b"abc", [3, 0, 1]), (b"de", [0, 3])][world.rank]
    x = tensor(np.frombuffer(rows, np.uint8)[:, None])
    y, counts = pmd.moe_a2a_dispatch(x, tensor(np.array(ids)), 4)
    expected = [(b"bdc", [[1, 1], [1, 0]]), (b"ae", [[0, 1], [0, 1]])][world.rank]
    assert (y.numpy().tobytes(), counts.numpy().tolist()) == expected


def scenario_an_expert_named_twice_gets_two_rows(world):
    x = tensor(np.array([[world.rank]], np.float32), grad=True)
    y, counts = pmd.moe_a2a_dispatch(x, tensor(np.array([[1, 1]])), world.size)
    sources = (
        np.arange(world.size, dtype=np.float32) if world.rank == 1 else np.empty(0, np.float32)
    )
    assert_bits(y, sources.repeat(2)[:, None])
    assert_bits(counts, np.full((world.size, 1), 2 * (world.rank == 1), np.int32))
    backward(y, np.ones(y.shape, np.float32))
    assert_bits(x.grad, np.full((1, 1), 2, np.float32))


def scenario_routings(world):
    for routing, top_k, dtype in itertools.product(ref.ROUTINGS, [1, 2, 8], ref.FLOATS):
        check(
            world, ids_by_rank(world, top_k, routing), dtype, hidden=int(world.rng.choice([7, 64]))
        )


def scenario_every_dtype(world):
    for dtype, hidden in itertools.product(ref.DTYPES, [1, 32]):
        check(world, ids_by_rank(world), dtype, hidden)


def scenario_large_and_many_experts(world):
    check(world, ids_by_rank(world, 8, "uniform", 64, [3000] * world.size), "bfloat16", 512, 64)
    per_rank = 4096 // world.size
    check(world, ids_by_rank(world, 40, "skewed", per_rank), per_rank=per_rank)


def scenario_ids_of_different_dtypes(world):
    check(
        world, [ids.astype(["int32", "int64"][r % 2]) for r, ids in enumerate(ids_by_rank(world))]
    )


def scenario_float8_pairs(world):
    ids, owners = ids_by_rank(world), np.arange(3 * world.size) // 3
    for scale_dtype, hidden in [("float32", 256), ("int32", 131)]:
        xs = [ref.random_bits(world.rng, (len(one), hidden), "uint8") for one in ids]
        scales = [ref.random_bits(world.rng, (len(one), 2), scale_dtype) for one in ids]
        pair = tensor(xs[world.rank], "float8_e4m3fn"), tensor(scales[world.rank])
        moved, _ = pmd.moe_a2a_dispatch(pair, tensor(ids[world.rank]), len(owners))
        for actual, sent in zip(moved, (xs, scales)):
            assert_bits(actual, ref.all_to_all(sent, ids, owners, world.rank)[0])


def scenario_idle_ranks(world):
    for idle in range(world.size):
        sizes = [0 if rank == idle else 9 for rank in range(world.size)]
        check(world, ids_by_rank(world, sizes=sizes), needs_grad=world.rank != idle)
        check(world, [np.where(ids // 3 == idle, -1, ids) for ids in ids_by_rank(world)])
        apart = [np.where(ids // 3 == idle, -1, ids) for ids in ids_by_rank(world, sizes=sizes)]
        check(world, apart, needs_grad=world.rank != idle)
    check(world, ids_by_rank(world, sizes=[0] * world.size))
    check(world, [np.full((4, 2), -1)] * world.size)
    check(world, [np.full((4, 2), 3 * rank) for rank in range(world.size)])


def scenario_sparse_random_traffic(world):
    for _ in range(30):
        sizes = world.rng.integers(0, 3, world.size).tolist()
        check(world, ids_by_rank(world, int(world.rng.integers(1, 4)), sizes=sizes))


def scenario_strided_input(world):
    ids, owners = ids_by_rank(world), np.arange(3 * world.size) // 3
    xs = [ref.random_values(world.rng, (len(one), 6), "float32") for one in ids]
    base = tensor(xs[world.rank].T)
    x, own_ids = base.T, tensor(ids[world.rank].T).T
    for factor in (1, 2):  # the call must leave `x` a view of its base
        y, _ = pmd.moe_a2a_dispatch(x, own_ids, len(owners))
        assert_bits(y, factor * ref.all_to_all(xs, ids, owners, world.rank)[0])
        base.scale_(2)


def scenario_a_refusal_reaches_every_rank(world):
    num_experts = 2 * world.size
    x, ids = np.ones((3, 4), np.float32), np.zeros((3, 2), np.int64)
    good = {"x": tensor(x), "expert_idx": tensor(ids), "num_experts": num_experts}
    bad_ids = ids.copy()
    bad_ids[2, 1] = num_experts
    bytes_and_scale = tensor(x.astype(np.uint8)), tensor(x)
    refusals = [
        (
            ValueError,
            rf"expert_idx is {num_experts} at token 2, slot 1",
            {"expert_idx": tensor(bad_ids)},
        ),
        (ValueError, "expert_idx has dtype float32", {"expert_idx": tensor(x)}),
        (ValueError, r"x has shape \[2, 4\]", {"x": tensor(x[:2])}),
        (TypeError, "x is of type NoneType", {"x": None}),
        (TypeError, "num_experts is of type str", {"num_experts": "4"}),
        (ValueError, "a multiple of the number of ranks", {"num_experts": num_experts + 1}),
        (ValueError, "num_experts is 8192", {"num_experts": 8192}),
    ]
    if paddle.get_device() != "cpu":
        on_cpu = {"x": tensor(x).cpu(), "expert_idx": tensor(ids).cpu()}
        refusals.append((ValueError, r"x is on Place\(cpu\)", on_cpu))
    disagreements = [
        ("num_experts", {"num_experts": 2 * num_experts}),
        ("the hidden size", {"x": tensor(x[:, :3])}),
        ("the number of slots", {"expert_idx": tensor(ids[:, 0])}),
        ("the dtype of x", {"x": tensor(x.astype(np.float16))}),
        ("the dtype of x", {"x": bytes_and_scale}),
    ]
    for culprit in {0, world.size - 1}:
        cases = [(kind, rf"^rank {culprit}: .*{text}", bad) for kind, text, bad in refusals]
        cases += [
            (ValueError, rf"on {text}.*rank {culprit} has", bad) for text, bad in disagreements
        ]
        for kind, message, bad in cases:
            with pytest.raises(kind, match=message):
                pmd.moe_a2a_dispatch(**{**good, **(bad if world.rank == culprit else {})})
            check(world, ids_by_rank(world))


def scenario_no_grad(world):
    x, ids = tensor(np.ones((2, 4), np.float32), grad=True), tensor(np.array([0, 1]))
    with paddle.no_grad():
        assert pmd.moe_a2a_dispatch(x, ids, world.size)[0].stop_gradient
    with (
        paddle.set_grad_enabled(world.rank != 1),
        pytest.raises(ValueError, match="rank 1 runs under no_grad"),
    ):
        pmd.moe_a2a_dispatch(x, ids, world.size)


def scenario_a_second_backward_needs_retain_graph(world):
    x = tensor(np.ones((world.size, 4), np.float32), grad=True)
    y, _ = pmd.moe_a2a_dispatch(x, tensor(np.arange(world.size)), world.size)
    grad = np.full(y.shape, 3, np.float32)
    for _ in range(2):
        assert_bits(paddle.grad([y], [x], [tensor(grad)], retain_graph=True)[0], grad)
    paddle.autograd.backward([y], [tensor(grad)], retain_graph=True)
    backward(y, grad)
    assert_bits(x.grad, 2 * grad)
    with pytest.raises(ValueError, match="an earlier backward pass freed this graph"):
        backward(y, grad)


def scenario_tracing_raises(world):
    def dispatch(x, ids):
        return pmd.moe_a2a_dispatch(x, ids, 12)[0]

    with pytest.raises(RuntimeError, match="cannot be traced"):
        paddle.jit.to_static(dispatch, full_graph=True)(
            tensor(np.ones((1, 4), np.float32)), tensor(np.array([0]))
        )
    check(world, ids_by_rank(world))


def scenario_two_collectives_and_one_read(world):
    ids = ids_by_rank(world, 8, "uniform")[world.rank]
    x, ids_tensor = tensor(np.ones((len(ids), 4), np.float32)), tensor(ids)
    with counting_collectives() as calls:
        pmd.moe_a2a_dispatch(x, ids_tensor, 3 * world.size)
    assert calls == ["all_gather", "read", sum(len(set(row // 3)) for row in ids)]


def scenario_subgroups(world):
    for part in subgroups(world):
        check(part, ids_by_rank(part))
        check(part, ids_by_rank(part, routing="one_expert"))
        if part.size > 1:
            ids = tensor(np.array([-7 if part.rank == 1 else 0]))
            with pytest.raises(ValueError, match=r"^rank 1: .* is -7"):
                pmd.moe_a2a_dispatch(tensor(np.ones((1, 1))), ids, 12, part.group)
    check(world, ids_by_rank(world))


test_scenario = on_ranks(__name__)
