"""`transport="peer"`: what it does and the other transports do not."""

import gc
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import array, assert_bits, backward, tensor
from support.dispatch_case import PEER, Case
from support.internals import counting_collectives, peer_channel
from support.ranks import NCCL, on_one_rank, on_ranks
from support.streams import GPU_QUEUE, capture

import paddle_moe_dispatch as pmd


def peer(world, **options):
    return SimpleNamespace(**vars(world), options=PEER | options)


def inputs_of(case, grad=False):
    rank = case.world.rank
    return (
        tensor(case.xs[rank], grad=grad),
        tensor(case.ids[rank]),
        tensor(case.weights[rank], grad=grad),
    )


def scenario_the_same_bits_as_with_collectives(world):
    for num_sms, hidden in [(None, 7), (None, 4096), (1, 1032), (3, 4096)]:
        options = {"max_tokens": 300, "max_token_bytes": 9000, "num_sms": num_sms}
        sizes = [300 - 50 * rank for rank in range(world.size)]
        case = Case(
            peer(world, **options),
            top_k=8,
            dtype="bfloat16",
            hidden=hidden,
            sizes=sizes,
            alignment=16,
        )
        grad, runs = (
            ref.random_values(world.rng, (300, hidden), "bfloat16")[: sizes[world.rank]],
            [],
        )
        for dispatcher in (case.dispatcher, pmd.Dispatcher(len(case.owners), world.group, 16)):
            x, ids, weights = inputs_of(case, grad=True)
            sent = dispatcher.dispatch(x, ids, weights)
            out = dispatcher.combine(sent.tokens, sent.handle)
            backward(out, grad)
            used = int(array(sent.expert_offsets)[-1])
            runs.append([array(sent.tokens)[:used], array(out), array(x.grad), array(weights.grad)])
        case.assert_rows(case.dispatch()[0].tokens, case.arrived(case.xs))
        for ours, theirs in zip(*runs):
            assert_bits(ours, theirs)


def scenario_every_row_in_use(world):
    owners, sizes = np.zeros(3, int), [PEER["max_tokens"]] * world.size
    for hidden, weighted in [(10, True), (7, True), (10, False)]:
        case = Case(peer(world), routing="uniform", hidden=hidden, owners=owners, sizes=sizes)
        assert (case.routes[0].expert_indices >= 0).all()
        case.round_trip(weighted)


def scenario_the_host_reads_nothing_and_a_graph_replays(world):
    sizes = [20] * world.size
    first = Case(peer(world, max_rows=250), sizes=sizes, alignment=2)
    dispatcher, inputs = first.dispatcher, inputs_of(first)

    def body():
        with paddle.no_grad():
            sent = dispatcher.dispatch(*inputs)
            return sent, dispatcher.combine(sent.tokens, sent.handle, weighted=False)

    with counting_collectives() as calls:
        body()
    assert calls == []
    paddle.device.synchronize()
    graph, (sent, out) = capture(body)
    for routing in ref.ROUTINGS:
        case = Case(first.world, sizes=sizes, alignment=2, routing=routing, dispatcher=dispatcher)
        for held, new in zip(inputs, inputs_of(case)):
            held.copy_(new, True)
        graph.replay()
        case.assert_rows(sent.tokens, case.arrived(case.xs))
        assert_bits(sent.weights, case.row_weights())
        assert sent.tokens_per_expert_list == case.routes[world.rank].tokens_per_expert.tolist()
        assert_bits(
            out, case.summed([case.arrived(case.xs, r) for r in range(world.size)], "float32")
        )
        case.round_trip()
    graph.reset()


def scenario_rows_past_the_last_expert_are_left_alone(world):
    case = Case(peer(world, max_rows=4096), hidden=64, alignment=4)
    inputs = inputs_of(case)
    stain = tensor(np.full((4096, 64), 7, np.float32))
    address = stain.data_ptr()
    del stain
    sent = case.dispatcher.dispatch(*inputs)
    used = case.routes[world.rank].expert_offsets[-1]
    skipped = (sent.tokens.data_ptr() - address) // 256
    assert 0 <= skipped < 1000, "the allocator did not hand back the stained block"
    assert (array(sent.tokens)[used : 4095 - skipped] == 7).all()


def scenario_check_reports_on_every_rank(world):
    case, last = Case(peer(world)), world.size - 1
    x, ids, weights = inputs_of(case)
    bad_ids = case.ids[world.rank].copy()
    bad_ids[1, 2] = 99 if world.rank == last else 0
    sent = case.dispatcher.dispatch(x, tensor(bad_ids), weights)
    case.dispatcher.combine(sent.tokens, sent.handle)
    with pytest.raises(ValueError, match=rf"rank {last}: expert_idx is 99 at token 1, slot 2"):
        sent.check()

    tight = Case(peer(world, max_rows=5), routing="one_expert")
    sent = tight.dispatcher.dispatch(*inputs_of(tight))
    tight.assert_rows(sent.tokens, tight.arrived(tight.xs))
    tight.dispatcher.combine(sent.tokens, sent.handle)
    with pytest.raises(
        ValueError, match=rf"rank {last} needs \d+ rows; expected at most max_rows, 5"
    ):
        sent.check()

    many = tensor(np.ones((25, 10), np.float32)), tensor(np.zeros((25, 3), np.int32))
    for kind, message, bad in [
        (TypeError, "x is of type NoneType", (None, ids)),
        (ValueError, "x has 25 tokens; expected at most max_tokens, 24", many),
        (
            ValueError,
            "expected at most max_token_bytes",
            (tensor(np.ones((len(bad_ids), 300), np.float32)), ids),
        ),
    ]:
        if world.rank == last:
            with pytest.raises(kind, match=message):
                case.dispatcher.dispatch(*bad)
        else:  # they go on to a combine that the refusing rank never makes
            sent = case.dispatcher.dispatch(x, ids)
            assert not array(sent.tokens_per_expert).any() and not array(sent.recv_counts).any()
            assert not array(case.dispatcher.combine(sent.tokens, sent.handle)).any()
            with pytest.raises(kind, match=rf"rank {last}: .*{message}"):
                sent.check()
        case.round_trip()
    if world.size > 1:
        narrow = tensor(case.xs[world.rank][:, : 5 if world.rank == last else 10])
        with pytest.raises(ValueError, match="disagree on the hidden size"):
            case.dispatcher.dispatch(narrow, ids).check()
        case.round_trip()


def scenario_results_are_never_overwritten(world):
    """Two layers, each with two micro-batches in flight, and then a bound on live results."""
    layers = [Case(peer(world)) for _ in range(2)]
    cases = [Case(one.world, dispatcher=one.dispatcher) for _ in range(2) for one in layers]
    held = [case.dispatch() for case in cases]
    for case, (sent, leaves) in zip(cases, held):
        case.assert_rows(sent.tokens, case.arrived(case.xs))
        case.combine(sent, leaves)

    case = Case(peer(world, num_buffers=2))
    first, second = (case.dispatcher.dispatch(*inputs_of(case, grad=True)) for _ in range(2))
    out = case.dispatcher.combine(second.tokens, second.handle)
    del second  # autograd still holds its rows
    with pytest.raises(RuntimeError, match="all 2 of num_buffers"):
        case.dispatcher.dispatch(*inputs_of(case))
    del out
    case.dispatch()
    case.assert_rows(first.tokens, case.arrived(case.xs))


def scenario_streams_may_change_between_calls(world):
    case = Case(peer(world), weights=False)
    x, ids = tensor(case.xs[world.rank]), tensor(case.ids[world.rank])
    paddle.device.synchronize()  # side streams do not wait for the uploads
    streams, results = [paddle.device.Stream() for _ in range(2)], []
    for i in range(8):
        with paddle.device.stream_guard(streams[i % 2]):
            results.append(case.dispatcher.dispatch(x, ids))
    paddle.device.synchronize()
    for sent in results:
        case.assert_rows(sent.tokens, case.arrived(case.xs))


def scenario_a_rank_that_never_calls(world):
    if world.size == 1:
        pytest.skip("needs two ranks")
    case, missing = Case(peer(world, max_tokens=25, timeout=2)), world.size - 1
    case.round_trip()
    if world.rank != missing:
        start = time.monotonic()
        sent = case.dispatcher.dispatch(*inputs_of(case))
        case.dispatcher.combine(sent.tokens, sent.handle)
        with pytest.raises(RuntimeError, match=f"rank {missing} did not reach"):
            sent.check()
        assert time.monotonic() - start < 5
    Case(world).round_trip()  # the GPU still works, and the late rank now waits for the others
    with pytest.raises(RuntimeError, match=f"rank {missing} did not reach"):
        case.dispatcher.dispatch(*inputs_of(case)).check()
    case.dispatcher.close()


def scenario_ranks_out_of_step(world):
    if world.size == 1:
        pytest.skip("needs two ranks")
    case = Case(peer(world, max_tokens=26), weights=False)
    sent, _ = case.dispatch()
    rows = np.ones((sent.tokens.shape[0], 8 if world.rank == 0 else 16), np.float32)
    case.dispatcher.combine(tensor(rows), sent.handle)
    with pytest.raises(RuntimeError, match="is out of step"):
        sent.check()
    case.dispatcher.close()


def scenario_closing_frees_the_inbox(world):
    def works_and_closes():
        cases = [
            Case(peer(world, max_tokens=2048, max_token_bytes=2**20, max_rows=400))
            for _ in range(2)
        ]
        for case in cases:
            case.round_trip()
            case.dispatcher.close()
            case.dispatcher.close()
        return cases[0]

    # Left open, these inboxes would take more than any GPU has.
    for _ in range(1 + 150 // (2 * world.size**2)):
        case = works_and_closes()
    with pytest.raises(RuntimeError, match="closed"):
        case.dispatcher.dispatch(*inputs_of(case))


def from_last_rank(world, text):
    return f"^rank {world.size - 1}: {text}" if world.size > 1 else f"^{text}"


def scenario_a_failed_connection_frees_the_inbox(world):
    def connect(*arguments):
        real(*arguments)
        if world.rank == world.size - 1:
            raise RuntimeError("no peer access")

    real, options = peer_channel.peer.connect, {"max_tokens": 2048, "max_token_bytes": 2**20}
    with mock.patch.object(peer_channel.peer, "connect", connect):
        for _ in range(1 + 150 // (2 * world.size**2)):
            with pytest.raises(RuntimeError, match=from_last_rank(world, "no peer access")):
                pmd.Dispatcher(12, world.group, transport="peer", **options)
    Case(peer(world)).round_trip()


def scenario_steps_hold_their_memory(world):
    case, marks = Case(peer(world)), []
    gc.collect()  # what earlier scenarios left
    for step in range(60):
        sent = case.dispatcher.dispatch(*inputs_of(case, grad=True))
        backward(case.dispatcher.combine(sent.tokens, sent.handle), case.xs[world.rank])
        if step in (9, 59):
            marks.append(paddle.device.cuda.memory_allocated())
    assert marks[0] == marks[1]


def scenario_construction_fails_on_every_rank(world):
    last = world.rank == world.size - 1
    with pytest.raises(ValueError, match=from_last_rank(world, "max_tokens is 0")):
        pmd.Dispatcher(12, world.group, transport="peer", max_tokens=0 if last else 4)
    with pytest.raises(TypeError, match="max_tokens"):
        pmd.Dispatcher(12, world.group, transport="peer")
    if world.size > 1:
        with pytest.raises(ValueError, match="disagree on max_tokens"):
            pmd.Dispatcher(12, world.group, transport="peer", max_tokens=4 + last)
        with (
            mock.patch.object(peer_channel, "_host", lambda: str(last)),
            pytest.raises(RuntimeError, match=r'different hosts.*transport="collective"'),
        ):
            pmd.Dispatcher(12, world.group, transport="peer", max_tokens=4)
    with pytest.raises(RuntimeError, match="allocating an inbox"):
        pmd.Dispatcher(12, world.group, transport="peer", max_tokens=2**20, max_token_bytes=2**30)
    Case(peer(world)).round_trip()


test_one_rank = pytest.mark.xdist_group(GPU_QUEUE)(on_one_rank(__name__, gpu_only=True))
test_scenario = on_ranks(__name__, NCCL, queue=GPU_QUEUE)


def test_a_layer_hands_its_options_to_the_transport():
    with pytest.raises(ValueError, match="num_sms is 0"):
        pmd.MoELayer(8, 8, 4, 2, transport="peer", max_tokens=16, num_sms=0)
    with pytest.raises(RuntimeError, match='transport="collective"'):
        pmd.MoELayer(8, 8, 4, 2, transport="peer", max_tokens=16)


def test_a_layer_gives_the_same_result_with_either_transport(gpu, rng):
    x, outs = tensor(rng.random((12, 8), np.float32)), []
    for options in ({}, PEER):
        paddle.seed(0)
        outs.append(array(pmd.MoELayer(8, 8, 4, 2, **options)(x)))
    assert_bits(*outs)
