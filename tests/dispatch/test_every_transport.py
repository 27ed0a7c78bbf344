"""What `Dispatcher` does alike with every transport, on one rank and across real ranks."""

import itertools

import numpy as np
import pytest
from support import reference as ref
from support.arrays import assert_bits, backward, tensor
from support.dispatch_case import PEER, Case
from support.ranks import NCCL, on_one_rank, on_ranks, subgroups

import paddle_moe_dispatch as pmd


def scenario_round_trips(world):
    for routing, top_k, dtype in itertools.product(ref.ROUTINGS, [1, 5], ref.FLOATS):
        alignment = int(world.rng.choice([1, 3, 16]))
        Case(world, routing=routing, top_k=top_k, dtype=dtype, alignment=alignment).round_trip()


def scenario_without_weights(world):
    for dtype in ref.FLOATS:
        Case(world, dtype=dtype, weights=False).round_trip()
    Case(world).round_trip(weighted=False)


def scenario_placements(world):
    uneven = world.rng.integers(0, world.size, 11)
    for owners in [uneven, np.zeros(5, int), np.arange(2 * world.size)[::-1] % world.size]:
        Case(world, owners=owners, alignment=2).round_trip()


def scenario_copies_of_experts(world):
    everyone = list(range(world.size))
    for routing, ranked in itertools.product(ref.ROUTINGS, [False, True]):
        placement = [everyone, 0, everyone[-2:][::-1], [world.size - 1], everyone[::2]]
        capacity = 4 if ranked else None
        case = Case(
            world, owners=placement, routing=routing, alignment=2, capacity=capacity, ranked=ranked
        )
        sent, leaves = case.dispatch()
        case.combine(sent, leaves)
        experts, ranks, slots = sent.counts.by_copy()
        assert ranks[experts == 0].tolist() == everyone
        assert np.ptp(slots[experts == 0]) <= world.size


def scenario_started_and_waited_for(world):
    for frozen in [(), {"x"}, {"weights"}, {"y"}, {"x", "weights"}]:
        Case(world, overlaps=True).round_trip(frozen=frozen)
        Case(world, overlaps=True).round_trip(frozen=frozen if world.rank == 0 else ())
    Case(world, overlaps=True, sizes=[0, *[6] * (world.size - 1)]).round_trip(weighted=False)
    Case(world, overlaps=True, owners=np.zeros(5, int)).round_trip()


def scenario_capacity(world):
    for capacity, ranked in itertools.product([0, 2, 5], [False, True]):
        Case(world, routing="skewed", capacity=capacity, ranked=ranked).round_trip()


def scenario_idle_ranks(world):
    for idle in range(world.size):
        Case(world, sizes=[0 if rank == idle else 6 for rank in range(world.size)]).round_trip()
    Case(world, sizes=[0] * world.size).round_trip()


def scenario_frozen_parts(world):
    for frozen in [{"x"}, {"weights"}, {"y"}, {"x", "weights"}]:
        Case(world).round_trip(frozen=frozen)
        Case(world).round_trip(frozen=frozen if world.rank == 0 else ())


def scenario_a_rank_that_ignores_its_tokens_joins_the_backward_pass(world):
    case = Case(world, owners=np.zeros(4, int), weights=False)
    x = tensor(case.xs[world.rank], grad=True)
    sent = case.dispatcher.dispatch(x, tensor(case.ids[world.rank]))
    y = sent.tokens if world.rank == 0 else tensor(np.empty((0, case.hidden), np.float32))
    backward(case.dispatcher.combine(y, sent.handle), np.ones(x.shape, np.float32))
    slots = (case.ids[world.rank] >= 0).sum(axis=1, keepdims=True)
    assert_bits(x.grad, np.broadcast_to(slots, x.shape).astype(np.float32))


def scenario_the_rows_weights_have_a_gradient(world):
    case = Case(world, alignment=4)
    sent, leaves = case.dispatch(frozen={"x"})
    grads = [world.rng.random(len(route.expert_indices), np.float32) for route in case.routes]
    backward(sent.weights, grads[world.rank])
    assert_bits(leaves["weights"].grad, case.per_slot(grads))


def scenario_an_idle_rank_with_leading_axes(world):
    case = Case(world)
    for idle_shape in [(0, 3), (2, 0)]:
        shape = idle_shape if world.rank == 0 else (2, 3)
        x = tensor(np.full((*shape, 4), 2, np.float32), grad=True)
        weights = tensor(np.full((*shape, 1), 0.5, np.float32), grad=True)
        sent = case.dispatcher.dispatch(x, tensor(np.zeros((*shape, 1), np.int32)), weights)
        out = case.dispatcher.combine(sent.tokens, sent.handle)
        assert_bits(out, np.ones((*shape, 4), np.float32))
        backward(out, np.ones((*shape, 4), np.float32))
        if world.rank > 0:
            assert_bits(x.grad, np.full((*shape, 4), 0.5, np.float32))


def scenario_one_backward_pass_over_graphs_of_unlike_depth(world):
    case = Case(world, weights=False)
    ids, slots = tensor(case.ids[world.rank]), (case.ids[world.rank] >= 0).sum(axis=1)
    xs, outs = [tensor(case.xs[world.rank], grad=True) for _ in range(2)], []
    with pmd.one_backward_pass():
        for i, sent in enumerate([case.dispatcher.dispatch(x, ids) for x in xs]):
            rows = sent.tokens
            if (i + world.rank) % 2:
                route = pmd.routemap_digest(tensor(np.zeros(rows.shape[0], np.int32)), 1)
                for _ in range(6):
                    rows = pmd.permute(rows, route)
            outs.append(case.dispatcher.combine(rows, sent.handle))
    backward(outs, [np.full(xs[0].shape, factor, np.float32) for factor in (1, 100)])
    for x, factor in zip(xs, (1, 100)):
        assert_bits(x.grad, np.broadcast_to(factor * slots[:, None], x.shape).astype(np.float32))


def scenario_rows_sent_along_a_handle_have_a_graph_of_their_own(world):
    case = Case(world, weights=False)
    sent, _ = case.dispatch()
    x = tensor(case.xs[world.rank], grad=True)
    again = case.dispatcher.dispatch(x, handle=sent.handle)
    grads = [np.ones((len(route.expert_indices), case.hidden), np.float32) for route in case.routes]
    for one in (sent, again):
        backward(one.tokens, grads[world.rank])
    assert_bits(x.grad, case.summed(grads, "float32"))


def scenario_handles_are_kept_and_used_again(world):
    first = Case(world)
    second = Case(world, top_k=2, dispatcher=first.dispatcher)
    dispatched = [case.dispatch() for case in (first, second)]
    for case, (sent, leaves) in reversed(list(zip((first, second), dispatched))):
        case.combine(sent, leaves)
    first.combine(dispatched[0][0], {})

    xs = [ref.random_values(world.rng, (len(ids), 5), "float64") for ids in first.ids]
    x = tensor(xs[world.rank], grad=True)
    again = first.dispatcher.dispatch(x, handle=dispatched[0][0].handle)
    first.assert_rows(again.tokens, first.arrived(xs))
    assert_bits(again.weights, first.row_weights())
    grads = [
        ref.random_values(world.rng, (len(r.expert_indices), 5), "float64") for r in first.routes
    ]
    backward(again.tokens, grads[world.rank])
    assert_bits(x.grad, first.summed(grads, "float64"))


def scenario_float8_training_by_hand(world):
    case = Case(world, alignment=8)
    rng, sizes = world.rng, [len(ids) for ids in case.ids]
    xs = [ref.random_values(rng, (size, 256), "float8_e4m3fn") for size in sizes]
    scales = [np.exp2(rng.integers(-3, 3, (size, 2))).astype(np.float32) for size in sizes]
    pair = tensor(xs[world.rank], "float8_e4m3fn"), tensor(scales[world.rank])
    ids, weights = tensor(case.ids[world.rank]), tensor(case.weights[world.rank], grad=True)
    sent = case.dispatcher.dispatch(pair, ids, weights)
    for moved in (sent, case.dispatcher.dispatch(pair, handle=sent.handle)):
        case.assert_rows(moved.tokens[0], case.arrived(xs))
        case.assert_rows(moved.tokens[1], case.arrived(scales))
    values = [ref.widen(x, "float8_e4m3fn") * ref.column_scales(s, 256) for x, s in zip(xs, scales)]
    rows = [ref.narrow(case.arrived(values, rank), "bfloat16") for rank in range(world.size)]
    out = case.dispatcher.combine(sent.tokens, sent.handle, weighted=False)
    assert_bits(out, case.summed(rows, "bfloat16"))


def scenario_float8_rows_held_as_bytes(world):
    case = Case(world, weights=False)
    sent, _ = case.dispatch(frozen={"x"})
    for dtype in ref.FLOAT8S:
        ys = [ref.random_values(world.rng, (len(r.expert_indices), 8), dtype) for r in case.routes]
        out = case.dispatcher.combine(
            tensor(ys[world.rank]), sent.handle, float8_format=dtype[7:11]
        )
        assert_bits(
            out, case.summed([ref.narrow(ref.widen(y, dtype), "bfloat16") for y in ys], "bfloat16")
        )


def scenario_weights_read_again_after_the_backward_pass(world):
    case = Case(world)
    sent, leaves = case.dispatch()
    case.combine(sent, leaves)
    assert_bits(sent.weights, case.row_weights())
    assert sent.weights.stop_gradient == (world.size > 1 or hasattr(world, "options"))


def scenario_a_handle_refuses_other_rows(world):
    case = Case(world)
    sent, leaves = case.dispatch()
    num_rows, num_tokens = sent.tokens.shape[0], len(case.ids[world.rank])
    with pytest.raises(
        ValueError, match=rf"y has shape \[{num_rows + 1}, 4\]; .*\[{num_rows}, any"
    ):
        case.dispatcher.combine(tensor(np.ones((num_rows + 1, 4), np.float32)), sent.handle)
    with pytest.raises(ValueError, match=rf"expected the handle's \[{num_tokens}\]"):
        case.dispatcher.dispatch(tensor(np.ones((num_tokens + 1, 4))), handle=sent.handle)
    with pytest.raises(TypeError, match="handle is of type Dispatched"):
        case.dispatcher.combine(sent.tokens, sent)
    case.combine(sent, leaves)


def scenario_subgroups(world):
    for part in subgroups(world):
        Case(part, alignment=4).round_trip()


test_collective = on_ranks(__name__)
test_collective_one_rank = on_one_rank(__name__)
test_peer = on_ranks(__name__, NCCL, options=PEER)
test_peer_one_rank = on_one_rank(__name__, gpu_only=True, options=PEER)
