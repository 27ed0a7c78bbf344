"""`compat.global_scatter` and `global_gather`, on one rank and across real ranks."""

import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import array, assert_bits, backward, tensor
from support.ranks import on_one_rank, on_ranks

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.compat import global_gather, global_scatter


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


def scenario_recompute_with_a_rank_that_receives_nothing(world):
    from paddle.distributed.fleet.utils import recompute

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


def test_global_scatter_traces_on_one_rank(device):
    def there_and_back(x, counts):
        return pmd.compat.global_gather(
            pmd.compat.global_scatter(x, counts, counts), counts, counts
        )

    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    assert_bits(
        paddle.jit.to_static(there_and_back, full_graph=True)(tensor(x), tensor(np.array([1, 2]))),
        x[:3],
    )


test_scenario = on_ranks(__name__)
test_one_rank = on_one_rank(__name__)
