"""`ranks_per_node`: the same rows, and each token once over the link between two nodes."""

import itertools
import os
from unittest import mock

import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import tensor
from support.dispatch_case import Case
from support.ranks import NCCL, on_ranks

import paddle_moe_dispatch as pmd


def node_sizes(world):
    return [size for size in range(2, world.size) if world.size % size == 0]


def on_hosts(hosts):
    endpoints = ",".join(f"{host}:{port}" for port, host in enumerate(hosts))
    return mock.patch.dict(os.environ, PADDLE_TRAINER_ENDPOINTS=endpoints)


def scenario_round_trips(world):
    for size, routing in itertools.product(node_sizes(world), ref.ROUTINGS):
        Case(world, routing=routing, top_k=5, dtype="bfloat16", ranks_per_node=size).round_trip()


def scenario_ranks_with_no_tokens_or_no_experts(world):
    for size in node_sizes(world):
        for sizes in [
            [0, *range(1, world.size)],
            [0] * size + [5] * (world.size - size),
            [0] * world.size,
        ]:
            Case(world, sizes=sizes, ranks_per_node=size).round_trip()
        for owner in (0, world.size - 1):
            Case(world, owners=np.full(3, owner), ranks_per_node=size).round_trip()


def scenario_other_rows_and_their_scales_follow_the_handle(world):
    case = Case(world, ranks_per_node=2, alignment=4)
    handle = case.dispatch()[0].handle
    rows = [world.rng.integers(0, 256, (len(ids), 130), np.uint8) for ids in case.ids]
    scales = [ref.random_values(world.rng, (len(ids), 2), "float32") for ids in case.ids]
    pair = tensor(rows[world.rank]), tensor(scales[world.rank])
    for sent in (
        case.dispatcher.dispatch(pair, handle=handle),
        case.dispatcher.dispatch(pair, tensor(case.ids[world.rank])),
    ):
        case.assert_rows(sent.tokens[0], case.arrived(rows))
        case.assert_rows(sent.tokens[1], case.arrived(scales))


def scenario_a_token_crosses_to_each_other_node_once(world):
    hidden = 48  # with four ids, a token on the wire takes 224 bytes
    for size, has_levels in itertools.product(node_sizes(world), [True, False]):
        case = Case(
            world,
            top_k=4,
            hidden=hidden,
            weights=False,
            ranks_per_node=size if has_levels else None,
        )
        with paddle.no_grad():
            sent, _ = case.dispatch()
            with on_hosts(np.arange(world.size) // size):
                out = case.dispatcher.traffic.between_nodes
                case.dispatcher.combine(sent.tokens, sent.handle)
                back = case.dispatcher.traffic.between_nodes - out

        # A crossing is a source rank, its token, and a node or a rank on another node.
        crossings = {
            (source, token, rank // size * size + source % size if has_levels else rank)
            for source, ids in enumerate(case.ids)
            for token, slot in zip(*np.nonzero(ids >= 0))
            if (rank := case.owners[ids[token, slot]]) // size != source // size
        }
        assert out == 224 * sum(source == world.rank for source, _, _ in crossings) > 0
        assert back == 4 * hidden * sum(rank == world.rank for _, _, rank in crossings) > 0


def scenario_float8_takes_about_half_the_bytes(world):
    for hidden in [2048, 2880, 7168]:
        case, sent = Case(world, dtype="bfloat16", hidden=hidden, top_k=8, ranks_per_node=2), []
        inputs = [tensor(one[world.rank]) for one in (case.xs, case.ids, case.weights)]
        for quantize in (False, True):
            case.dispatcher.dispatch(*inputs, quantize=quantize)
            sent.append(case.dispatcher.traffic.between_nodes - sum(sent))
        assert 0.5 < sent[1] / sent[0] <= 0.52


def scenario_the_bytes_within_a_node_leave_out_a_ranks_own(world):
    dispatcher, x = pmd.Dispatcher(world.size), tensor(np.ones((3, 7), np.float32))
    dispatcher.dispatch(x, tensor(np.array([world.rank, world.rank ^ 1, world.rank ^ 1])))
    assert dispatcher.traffic == (2 * 32, 0)


def scenario_auto_goes_by_the_hosts(world):
    with on_hosts(np.arange(world.size) // 2):
        dispatcher = pmd.Dispatcher(3 * world.size, ranks_per_node="auto")
    Case(world, dispatcher=dispatcher, ranks_per_node=2, dtype="bfloat16").round_trip()
    for hosts in [np.arange(world.size) % 2, np.arange(world.size) > 0]:
        with on_hosts(hosts), pytest.raises(ValueError, match="expected runs of equal length"):
            pmd.Dispatcher(world.size, ranks_per_node="auto")
    with on_hosts(["a"]), pytest.raises(ValueError, match="does not list every rank"):
        pmd.Dispatcher(world.size, ranks_per_node="auto")


def scenario_wrong_or_differing_options_raise(world):
    for wrong, message in [
        (0, "ranks_per_node is 0"),
        (world.size - 1, "a divisor"),
        ("2", "or 'auto'"),
    ]:
        with pytest.raises(ValueError, match=message):
            pmd.Dispatcher(world.size, ranks_per_node=wrong)
    with pytest.raises(ValueError, match="'peer' serves one node"):
        pmd.Dispatcher(world.size, transport="peer", max_tokens=4, ranks_per_node=2)
    for wrong in [[], [0, 0], [0, world.size]]:
        with pytest.raises(ValueError, match=r"placement\[1\]"):
            pmd.Dispatcher(2, placement=[0, wrong])
    x, ids = tensor(np.ones((1, 4), np.float32)), tensor(np.zeros(1, int))
    for name, usual, odd in [("ranks_per_node", 2, None), ("placement", [[0, 1], 2], [0, [1, 2]])]:
        options = {"placement": [0, 1], name: odd if world.rank == 1 else usual}
        with pytest.raises(ValueError, match=f"ranks disagree on .*{name}: rank 1"):
            pmd.Dispatcher(2, **options).dispatch(x, ids)
    Case(world, ranks_per_node=2).round_trip()


test_on_ranks = on_ranks(__name__, [("gloo", 4), ("gloo", 6), *NCCL[1:]])
