"""Settings that change what Paddle's own views do must not change an exchange."""

import itertools

import numpy as np
from support import paddle
from support import reference as ref
from support.arrays import assert_bits, tensor
from support.dispatch_case import Case
from support.internals import forced_amp
from support.ranks import TWO, on_one_rank, on_ranks

import paddle_moe_dispatch as pmd

AMP_MODES = list(itertools.product(["OD", "O1", "O2"], ["float16", "bfloat16"]))


def with_and_without_an_idle_rank(world, dtype):
    for sizes in (None, [0] + [6] * (world.size - 1)):
        Case(world, dtype=dtype, sizes=sizes).round_trip()


def scenario_amp_casts_no_row(world):
    for mode, dtype in itertools.product(AMP_MODES, ref.FLOATS):
        with forced_amp(*mode):
            with_and_without_an_idle_rank(world, dtype)


def scenario_amp_casts_no_row_with_leading_axes(world):
    dispatcher = pmd.Dispatcher(world.size, world.group)
    ids = tensor(np.full((2, 3), world.rank))
    for mode, dtype in itertools.product(AMP_MODES, ref.FLOATS):
        x = ref.random_values(world.rng, (2, 3, 4), dtype)
        with forced_amp(*mode):
            sent = dispatcher.dispatch(tensor(x), ids)
            assert_bits(sent.tokens, x.reshape(6, 4))
            assert_bits(dispatcher.combine(sent.tokens, sent.handle), x)


def scenario_stride_kernels_off(world):
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    try:
        for dtype in ref.FLOATS:
            with_and_without_an_idle_rank(world, dtype)
    finally:
        paddle.set_flags({"FLAGS_use_stride_kernel": True})


test_one_rank = on_one_rank(__name__)
test_scenario = on_ranks(__name__, TWO)
