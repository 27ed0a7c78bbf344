"""`Dispatcher` and the drop-ins that exchange rows, on one rank and across real ranks."""

import gc
import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import reference as ref
from dispatch_case import Case
from ranks import counting_collectives, on_ranks, scenarios_of, subgroups
from support import array, assert_bits, backward, builtins_work, memory_in_use, tensor

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import paddle
from paddle_moe_dispatch.compat import global_gather, global_scatter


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


def scenario_leading_shapes(world):
    case = Case(world, sizes=[12] * world.size, weights=False)
    flat = case.dispatcher.combine(
        *(lambda s: (s.tokens, s.handle))(case.dispatch(frozen={"x"})[0])
    )
    x, ids = case.xs[world.rank].reshape(3, 4, -1), case.ids[world.rank].reshape(3, 4, -1)
    sent = case.dispatcher.dispatch(tensor(x), tensor(ids))
    assert_bits(case.dispatcher.combine(sent.tokens, sent.handle), array(flat).reshape(x.shape))
    sent = case.dispatcher.dispatch(
        tensor(x), tensor(np.zeros((3, 4), np.int32)), tensor(np.full((3, 4), 2, np.float32))
    )
    assert_bits(case.dispatcher.combine(sent.tokens, sent.handle), 2 * x)
    with pytest.raises(ValueError, match=r"expert_idx has shape \[4, 3, 3\]; .* \[3, 4\]"):
        case.dispatcher.dispatch(tensor(x), tensor(ids.reshape(4, 3, -1)))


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


def scenario_weights_first_read_under_no_grad(world):
    case = Case(world)
    sent = case.dispatcher.dispatch(
        *(
            tensor(one[world.rank], grad=one is case.weights)
            for one in (case.xs, case.ids, case.weights)
        )
    )
    with paddle.no_grad():
        assert_bits(sent.weights, case.row_weights())
    assert not sent.weights.stop_gradient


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


def scenario_the_bytecode_tracer(world):
    if paddle.__version__ < "3" or not builtins_work():
        return
    case = Case(world)

    def block(x, ids, weights):
        sent = case.dispatcher.dispatch(x, ids, weights)
        rows = pmd.moe_a2a_dispatch(x, ids, len(case.owners))[0]
        return case.dispatcher.combine(paddle.tanh(sent.tokens), sent.handle) + rows.sum()

    inputs = [tensor(one[world.rank]) for one in (case.xs, case.ids, case.weights)]
    assert_bits(paddle.jit.to_static(block, full_graph=False)(*inputs), array(block(*inputs)))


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


def scenario_refusals(world):
    case = Case(world)
    x, ids, weights = (tensor(one[world.rank]) for one in (case.xs, case.ids, case.weights))
    prefix, last = (
        (rf"^rank {world.size - 1}: .*" if world.size > 1 else ""),
        world.rank == world.size - 1,
    )
    for message, bad in [
        ("weights has shape", {"weights": weights[:1]}),
        ("weights has dtype", {"weights": ids}),
        ("capacity is -1", {"capacity": -1}),
        ("priority needs a capacity", {"priority": weights}),
    ]:
        with pytest.raises(ValueError, match=prefix + message):
            case.dispatcher.dispatch(x, ids, **{"weights": weights, **(bad if last else {})})
    sent = case.dispatcher.dispatch(x, ids)
    other = pmd.Dispatcher(
        len(case.owners), world.group, placement=case.owners[::-1] if last else case.owners
    )
    with pytest.raises(ValueError, match="another Dispatcher"):
        other.combine(sent.tokens, sent.handle)
    with pytest.raises(ValueError, match="y has shape"):
        case.dispatcher.combine(sent.tokens[1:], sent.handle)
    with pytest.raises(ValueError, match="x has leading shape"):
        case.dispatcher.dispatch(x[1:], handle=sent.handle)
    if world.size > 1:
        with pytest.raises(ValueError, match="disagree on the dtype of weights"):
            case.dispatcher.dispatch(x, ids, None if last else weights)
        with pytest.raises(ValueError, match="disagree on the checksum of placement"):
            other.dispatch(x, ids)
    case.round_trip()


def scenario_what_crosses_the_wire(world):
    case = Case(world, top_k=8, routing="uniform")
    pairs = np.array(
        [
            [(case.owners[ids] == rank).any(axis=1).sum() for rank in range(world.size)]
            for ids in case.ids
        ]
    )
    out, back = pairs[world.rank].sum(), pairs[:, world.rank].sum()
    inputs = [
        tensor(one[world.rank], grad=one is not case.ids)
        for one in (case.xs, case.ids, case.weights)
    ]
    grad = tensor(case.xs[world.rank])
    with counting_collectives() as calls:
        sent = case.dispatcher.dispatch(*inputs)
        assert sent.tokens_per_expert_list == case.routes[world.rank].tokens_per_expert.tolist()
        paddle.autograd.backward([case.dispatcher.combine(sent.tokens, sent.handle)], [grad])
    crossings = ["all_gather", "read", out, back, out, back, back]
    assert calls == (crossings if world.size > 1 else ["read"])


def scenario_a_thousand_steps_hold_their_memory(world):
    if world.size > 2:
        return Case(world).round_trip()
    case = Case(world, sizes=[64] * world.size, hidden=256)
    x, ids, weights = (tensor(one[world.rank]) for one in (case.xs, case.ids, case.weights))
    marks = []
    gc.disable()  # a cycle that held tensors would show
    try:
        for step in range(1100):
            leaves = [one.detach() for one in (x, weights)]
            leaves[0].stop_gradient = leaves[1].stop_gradient = False
            sent = case.dispatcher.dispatch(leaves[0], ids, leaves[1])
            paddle.autograd.backward([case.dispatcher.combine(sent.tokens, sent.handle)], [x])
            if step in (99, 1099):
                marks.append((memory_in_use(), len(gc.get_objects())))
    finally:
        gc.enable()
    assert marks[1][0] - marks[0][0] < 200_000, marks
    assert marks[1][1] - marks[0][1] < 100, marks


def scenario_global_scatter_and_gather(world):
    per_rank, rank = 2, world.rank
    counts = world.rng.integers(0, 4, (world.size, world.size * per_rank))
    counts[-1, :per_rank] = 0
    owners = np.arange(counts.shape[1]) // per_rank
    ids = [np.repeat(np.arange(counts.shape[1]), row)[:, None] for row in counts]
    local, received = tensor(counts[rank]), tensor(counts[:, owners == rank].ravel())
    for dtype in ["bfloat16", "float32"]:
        xs = [ref.random_values(world.rng, (len(one), 6), dtype) for one in ids]
        x = tensor(xs[rank], grad=True)
        y = global_scatter(x, local, received, world.group)
        assert_bits(y, ref.all_to_all(xs, ids, owners, rank)[0])
        home = global_gather(y, local, received, group=world.group)
        assert_bits(home, xs[rank])
        backward(home, xs[rank][::-1])
        assert_bits(x.grad, xs[rank][::-1])
    with pytest.raises(ValueError, match="global_count expects"):
        global_scatter(x, local, tensor(array(received) + 1), world.group)
    with pytest.raises(ValueError, match="local_count adds up to"):
        global_scatter(x, tensor(counts[rank] + (rank == 0)), received, world.group)


def scenario_recompute(world):
    from paddle.distributed.fleet.utils import recompute

    if not builtins_work():
        pytest.skip("this Paddle has no kernels for this GPU")
    check_recompute(world, recompute, Case(world))
    check_recompute(world, recompute, Case(world, routing="one_expert"))


def check_recompute(world, recompute, case):
    class Block(paddle.nn.Layer):
        def forward(self, x, ids, weights):
            sent = case.dispatcher.dispatch(x, ids, weights)
            rows = paddle.tanh(sent.tokens) if sent.tokens.shape[0] else sent.tokens
            return case.dispatcher.combine(rows, sent.handle)

    grads = []
    for options in [None, {"use_reentrant": True}, {"use_reentrant": False}]:
        x, weights = (tensor(one[world.rank], grad=True) for one in (case.xs, case.weights))
        inputs = x, tensor(case.ids[world.rank]), weights
        out = (
            recompute(Block(), *inputs, preserve_rng_state=False, **options)
            if options
            else Block()(*inputs)
        )
        out.sum().backward()
        grads.append((array(x.grad), array(weights.grad)))
    for recomputed in grads[1:]:
        for actual, expected in zip(recomputed, grads[0]):
            assert_bits(actual, expected)


def scenario_recompute_with_a_rank_that_receives_nothing(world):
    from paddle.distributed.fleet.utils import recompute

    if not builtins_work():
        pytest.skip("this Paddle has no kernels for this GPU")
    is_last = world.rank == world.size - 1
    local = tensor(np.array([0] * (world.size - 1) + [3]))
    received = tensor(np.full(world.size, 3 * is_last))

    class Block(paddle.nn.Layer):
        def forward(self, x):
            y = global_scatter(x, local, received)
            return global_gather(y * y if y.shape[0] else y, local, received)

    x = tensor(np.full((3, 2), 4, np.float32), grad=True)
    recompute(Block(), x, use_reentrant=False, preserve_rng_state=False).sum().backward()
    assert_bits(x.grad, np.full((3, 2), 8, np.float32))


def scenario_subgroups(world):
    for part in subgroups(world):
        Case(part, alignment=4).round_trip()


test_scenario = on_ranks(__name__)


@pytest.mark.parametrize("scenario", scenarios_of(sys.modules[__name__]))
def test_one_rank(place, rng, scenario):
    globals()[scenario](SimpleNamespace(rank=0, size=1, rng=rng, group=None))
