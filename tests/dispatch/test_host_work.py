"""The Python that a dispatch runs, counted in lines."""

import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
from support import paddle
from support.arrays import tensor
from support.internals import collectives

import paddle_moe_dispatch as pmd


def lines_of_a_dispatch(num_ranks):
    """One process plays rank 0 of a group whose ranks all send the same."""
    group = paddle.distributed.collective.Group(0, 1, list(range(num_ranks)))
    group._pg = SimpleNamespace(name=lambda: "GLOO")
    dispatcher = pmd.Dispatcher(512, group)
    x, ids = tensor(np.ones((512, 4), np.float32), grad=True), tensor(np.arange(512))
    lines = []

    def count(frame, event, _):
        lines.append(event)
        return count

    with (
        mock.patch.object(collectives, "all_gather", lambda _, part: part.tile([num_ranks])),
        mock.patch.object(collectives, "all_to_all", lambda _, rows, *counts: rows),
    ):
        for tracer in (None, count):
            outer = sys.gettrace()
            sys.settrace(tracer)
            try:
                sent = dispatcher.dispatch(x, ids)
                dispatcher.combine(sent.tokens, sent.handle)
            finally:
                sys.settrace(outer)
    assert sent.tokens_per_expert_list == [num_ranks] * (512 // num_ranks)
    return len(lines)


def test_it_does_not_grow_with_the_number_of_ranks():
    assert lines_of_a_dispatch(2) == lines_of_a_dispatch(256) > 100
