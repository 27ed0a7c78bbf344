"""`dispatch_async` and `combine_async`: several at once, misuse, and memory on two streams."""

import gc

import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import assert_bits, backward, tensor
from support.dispatch_case import PEER, Case
from support.ranks import NCCL, TWO, on_one_rank, on_ranks
from support.streams import slow_work

import paddle_moe_dispatch as pmd


def cases_of(world, count, **options):
    first = Case(world, weights=False, **options)
    rest = (
        Case(world, weights=False, dispatcher=first.dispatcher, **options) for _ in range(1, count)
    )
    return first.dispatcher, [first, *rest]


def start(case, x=None):
    rank = case.world.rank
    x = tensor(case.xs[rank]) if x is None else x
    return case.dispatcher.dispatch_async(x, tensor(case.ids[rank]))


def round_trip_of(case, values):
    """The sums that come back if the experts change nothing."""
    return case.summed([case.arrived(values, rank) for rank in range(case.world.size)], "float32")


def scenario_several_are_waited_for_in_any_order(world):
    dispatcher, cases = cases_of(world, 3)
    xs = [tensor(case.xs[world.rank], grad=True) for case in cases]
    with pmd.one_backward_pass():
        going = [start(case, x) for case, x in zip(cases, xs)]
        sents = {i: going[i].wait() for i in (2, 0, 1)}
        coming = {i: dispatcher.combine_async(sents[i].tokens, sents[i].handle) for i in (1, 2, 0)}
        outs = [coming[i].wait() for i in range(3)]
    backward(outs, [case.xs[world.rank] for case in cases])
    for case, x, out in zip(cases, xs, outs):
        assert_bits(out, round_trip_of(case, case.xs))
        assert_bits(x.grad, round_trip_of(case, case.xs))


def scenario_other_rows_along_a_handle(world):
    dispatcher, [case] = cases_of(world, 1)
    others = [ref.random_values(world.rng, (len(ids), 3), "float32") for ids in case.ids]
    x = tensor(others[world.rank], grad=True)
    sent = dispatcher.dispatch_async(x, handle=start(case).wait().handle).wait()
    case.assert_rows(sent.tokens, case.arrived(others))
    backward(dispatcher.combine(sent.tokens, sent.handle), others[world.rank])
    assert_bits(x.grad, round_trip_of(case, others))


def scenario_dropped_or_waited_for_twice(world):
    dispatcher, cases = cases_of(world, 2)
    pending = start(cases[0], tensor(cases[0].xs[world.rank], grad=True))
    if world.rank:
        assert pending.wait() is pending.wait()
    del pending
    gc.collect()
    sent = start(cases[1]).wait()
    pending = dispatcher.combine_async(sent.tokens, sent.handle)
    if world.rank == 0:
        assert_bits(pending.wait(), round_trip_of(cases[1], cases[1].xs))
        assert pending.wait() is pending.wait()
    Case(world, dispatcher=dispatcher).round_trip()


def scenario_a_refusal_raises_on_every_rank_beside_a_pending_one(world):
    options = getattr(world, "options", {}) | {"always_check": True}
    case = Case(
        world, weights=False, dispatcher=pmd.Dispatcher(3 * world.size, world.group, **options)
    )
    pending, is_wrong = start(case), world.rank == world.size - 1
    with pytest.raises(TypeError, match="x is of type str"):
        start(case, "rows" if is_wrong else None)
    with pytest.raises(ValueError, match="x has shape"):
        start(case, tensor(np.ones((1, 10), np.float32)) if is_wrong else None)
    sent = pending.wait()
    with pytest.raises(TypeError, match="y is of type NoneType"):
        case.dispatcher.combine_async(None if is_wrong else sent.tokens, sent.handle)
    out = case.dispatcher.combine_async(sent.tokens, sent.handle).wait()
    assert_bits(out, round_trip_of(case, case.xs))


def scenario_work_meanwhile_lies_inside_the_exchange_in_both_passes(world):
    dispatcher, [case] = cases_of(world, 1)
    values, seen = case.xs[world.rank], {}
    x, other = tensor(values, grad=True), tensor(values, grad=True)

    def note(name):
        return lambda _: seen.update({name: dispatcher.traffic})

    def doubled(rows):
        for _ in range(5):  # a deep graph, which Paddle would leave for last
            rows = rows * 1.0
            rows.register_hook(note("meanwhile"))
        return rows * 2.0

    x.register_hook(note("x"))
    pending = start(case, x)
    beside, sent = pending.meanwhile(doubled, other), pending.wait()
    backward(dispatcher.combine(sent.tokens, sent.handle) + beside, values)
    assert_bits(other.grad, 2 * values)
    assert_bits(x.grad, round_trip_of(case, case.xs))
    assert seen["meanwhile"] == dispatcher.traffic  # every transfer had been started
    assert world.size == 1 or list(seen) == ["meanwhile", "x"]


def scenario_the_backward_pass_runs_twice(world):
    dispatcher, [case] = cases_of(world, 1)
    x, grad = tensor(case.xs[world.rank], grad=True), tensor(case.xs[world.rank])
    sent = start(case, x).wait()
    out = dispatcher.combine_async(sent.tokens, sent.handle).wait()
    for retain_graph in (True, False):
        found = paddle.grad([out], [x], [grad], retain_graph=retain_graph)[0]
        assert_bits(found, round_trip_of(case, case.xs))


def scenario_no_buffer_is_used_again_too_early(world):
    """The GPU lags far behind the host, which drops each tensor and overwrites what it can get."""
    dispatcher, cases = cases_of(world, 4, hidden=64)
    is_gpu = paddle.get_device().startswith("gpu")
    delay = slow_work(2) if is_gpu else lambda: None
    given = [
        (tensor(case.xs[world.rank], grad=True), tensor(case.ids[world.rank])) for case in cases
    ]
    outs = []
    for x, ids in given:
        delay()
        pending = dispatcher.dispatch_async(x * 1.0, ids)
        _ = [paddle.full_like(x, np.nan) for _ in range(4)]
        sent = pending.wait()
        delay()
        pending = dispatcher.combine_async(sent.tokens * 1.0, sent.handle)
        _ = [paddle.full_like(sent.tokens, np.nan) for _ in range(4)]
        dispatcher.combine_async(_[0], sent.handle)  # dropped
        del sent, _
        outs.append(pending.wait() * 1.0)
        delay()
        outs[-1].backward(x.detach())
    for case, (x, _), out in zip(cases, given, outs):
        assert_bits(out, round_trip_of(case, case.xs))
        assert_bits(x.grad, round_trip_of(case, case.xs))


test_on_ranks = on_ranks(__name__, [*TWO, ("gloo", 4)])
test_peer = on_ranks(__name__, NCCL[:1], options=PEER)
test_one_rank = on_one_rank(__name__)
