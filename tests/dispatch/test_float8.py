"""`quantize=True` and `float8_dispatch`: rows are quantised on their way into the exchange."""

import itertools

import numpy as np
import pytest
from support import float8
from support import reference as ref
from support.arrays import array, assert_bits, backward, tensor
from support.dispatch_case import PEER, Case
from support.ranks import NCCL, TWO, on_one_rank, on_ranks

import paddle_moe_dispatch as pmd


def case_with(world, float8_dispatch=False, **options):
    levels = 2 if world.size == 4 else None
    dispatcher = pmd.Dispatcher(
        *(3 * world.size, world.group, 4),
        float8_dispatch=float8_dispatch,
        ranks_per_node=levels,
        **getattr(world, "options", {}),
    )
    return Case(world, dispatcher=dispatcher, alignment=4, ranks_per_node=levels, **options)


def scenario_quantize_gives_the_bits_of_the_quantised_pair(world):
    for dtype, hidden in [("bfloat16", 256), ("float16", 7), ("float32", 130), ("float64", 128)]:
        sizes = [0 if hidden == 7 and rank == 1 else 9 + rank for rank in range(world.size)]
        case = case_with(world, dtype=dtype, hidden=hidden, sizes=sizes, overlaps=hidden > 128)
        rows, scales = zip(*(float8.quantize(x, dtype) for x in case.xs))
        x, ids, weights = (tensor(one[world.rank]) for one in (case.xs, case.ids, case.weights))
        first = case.call("dispatch", x, ids, weights, quantize=True)
        assert_bits(first.weights, case.row_weights())
        for sent in first, case.call("dispatch", x, handle=first.handle, quantize=True):
            used = int(array(sent.expert_offsets)[-1])
            assert_bits(
                array(sent.tokens[0]).view(np.uint8)[:used],
                case.arrived(rows).view(np.uint8)[:used],
            )
            case.assert_rows(sent.tokens[1], case.arrived(scales))


def scenario_float8_dispatch_rounds_rows_and_not_their_gradients(world):
    for dtype, by_handle in itertools.product(["bfloat16", "float32"], [False, True]):
        case = case_with(world, True, dtype=dtype, hidden=140, overlaps=by_handle)
        x, ids = tensor(case.xs[world.rank], grad=True), tensor(case.ids[world.rank])
        sent = case.call("dispatch", x, ids)
        if by_handle:
            sent = case.call("dispatch", x, handle=sent.handle)
        rounded = [float8.dequantize(*float8.quantize(one, dtype), dtype) for one in case.xs]
        case.assert_rows(sent.tokens, case.arrived(rounded))
        grads = [
            ref.random_values(world.rng, (len(r.expert_indices), 140), dtype) for r in case.routes
        ]
        backward(sent.tokens, grads[world.rank])
        assert_bits(x.grad, case.summed(grads, dtype))


def scenario_wrong_input_raises_on_every_rank(world):
    options = getattr(world, "options", {}) | {"always_check": True}
    dispatcher, is_odd = pmd.Dispatcher(world.size, world.group, **options), world.rank == 0
    values, ids = np.ones((2, 8), np.float32), tensor(np.zeros(2, int))
    for odd, message in [
        (tensor(values, grad=True), "float8 rows carry no gradient"),
        (tensor(values.astype(np.int32)), "x has dtype int32"),
    ]:
        with pytest.raises(ValueError, match=message):
            dispatcher.dispatch(odd if is_odd else tensor(values), ids, quantize=True)
    if world.size > 1:
        with pytest.raises(ValueError, match=r"ranks disagree .* quantize=True"):
            dispatcher.dispatch(tensor(values), ids, quantize=is_odd)


test_on_ranks = on_ranks(__name__, [*TWO, ("gloo", 4)])
test_peer = on_ranks(__name__, NCCL[:1], options=PEER | {"max_token_bytes": 2048})
test_one_rank = on_one_rank(__name__)
