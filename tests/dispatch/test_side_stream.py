"""An exchange over NCCL inside `stream_guard`, on a stream that lags behind the host."""

import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import assert_bits, tensor
from support.dispatch_case import ids_by_rank
from support.ranks import NCCL, on_ranks
from support.streams import slow_work

import paddle_moe_dispatch as pmd


def scenario_counts_and_refusals_are_read_after_they_arrive(world):
    owners, side = np.arange(3 * world.size) // 3, paddle.device.Stream()
    for routing in ref.ROUTINGS:
        ids = ids_by_rank(world, routing=routing)
        xs = [ref.random_values(world.rng, (len(one), 8), "float32") for one in ids]
        x, own_ids, delay = tensor(xs[world.rank]), tensor(ids[world.rank]), slow_work()
        with paddle.device.stream_guard(side):
            delay()
            with pytest.raises(TypeError, match="rank 0: x is of type NoneType"):
                pmd.moe_a2a_dispatch(x if world.rank else None, own_ids, len(owners))
            delay()
            y, _ = pmd.moe_a2a_dispatch(x, own_ids, len(owners))
        side.synchronize()
        assert_bits(y, ref.all_to_all(xs, ids, owners, world.rank)[0])


test_scenario = on_ranks(__name__, NCCL[:1])
