"""`Dispatcher` with its default transport, on one rank and across real ranks."""

import gc

import numpy as np
import pytest
from support import paddle
from support.arrays import array, assert_bits, tensor
from support.dispatch_case import Case
from support.internals import counting_collectives
from support.memory import memory_in_use
from support.ranks import on_one_rank, on_ranks

import paddle_moe_dispatch as pmd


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


def scenario_the_bytecode_tracer(world):
    if paddle.__version__ < "3":
        pytest.skip("this Paddle has no bytecode tracer for this Python")
    case = Case(world)

    def block(x, ids, weights):
        sent = case.dispatcher.dispatch(x, ids, weights)
        rows = pmd.moe_a2a_dispatch(x, ids, len(case.owners))[0]
        return case.dispatcher.combine(paddle.tanh(sent.tokens), sent.handle) + rows.sum()

    inputs = [tensor(one[world.rank]) for one in (case.xs, case.ids, case.weights)]
    assert_bits(paddle.jit.to_static(block, full_graph=False)(*inputs), array(block(*inputs)))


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
    for _ in range(8):  # on a GPU, a Dispatcher checks only its first calls of `combine`
        case.round_trip()
    with counting_collectives() as calls:
        sent = case.dispatcher.dispatch(*inputs)
        assert sent.tokens_per_expert_list == case.routes[world.rank].tokens_per_expert.tolist()
        paddle.autograd.backward([case.dispatcher.combine(sent.tokens, sent.handle)], [grad])
    check = ["all_gather", "read"] if paddle.get_device() == "cpu" else []
    crossings = ["all_gather", "read", out, *check, back, *check, out, *check, back, back]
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


def scenario_recompute(world):
    from paddle.distributed.fleet.utils import recompute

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


test_one_rank = on_one_rank(__name__)
test_scenario = on_ranks(__name__)
