"""`aux_loss_global`, padding and the bias update on real ranks, against all tokens in NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import balancing_case as case
from support import fused_case, paddle
from support.arrays import array, backward, tensor
from support.balancing_case import KINDS, E, H
from support.dispatch_case import PEER
from support.internals import counting_collectives
from support.ranks import TWO_AND_FOUR, on_ranks

import paddle_moe_dispatch as pmd

GLOBAL = {"aux_loss_weight": 2.0, "z_loss_weight": 0.5, "aux_loss_global": True}
# Each rank's tokens and how many of them are real. The ranks after the first take the second.
BATCHES = {
    "equal": [(6, 6), (6, 6)],
    "uneven": [(9, 9), (4, 3)],
    "all_padding": [(5, 0), (5, 4)],
    "no_tokens": [(0, 0), (5, 5)],
}


def ways_to_spread(world):
    return [{}, {"expert_parallel": False}] + [{"group": pmd.expert_groups(2)[0]}] * (
        world.size > 2
    )


def draw(world, sizes):
    """Every rank's tokens, output gradient and mask."""
    sizes = [sizes[min(rank, 1)] for rank in range(world.size)]
    return [(*world.rng.normal(size=(2, n, H)), np.arange(n) < real) for n, real in sizes]


def total_over_ranks(values):
    total = tensor(np.atleast_1d(values))
    paddle.distributed.all_reduce(total)
    return array(total)


def step(layer, x, grad, mask):
    """A rank with no padding passes no mask."""
    return fused_case.step(layer, x, grad) if mask.all() else case.padded_step(layer, x, grad, mask)


def check_global_losses(world, layer, parts):
    found, state = step(layer, *parts[world.rank]), fused_case.whole_state(layer)
    x, grad, mask = (np.concatenate(one) for one in zip(*parts))
    means = total_over_ranks([float(layer.aux_loss), float(layer.z_loss)]) / world.size
    assert_allclose(means, case.forward(state, x, mask, {})[1:3], 1e-12)

    def total(state):
        """The sum of the ranks' losses."""
        out, aux_loss, z_loss, _ = case.forward(state, state["x"], mask, {})
        return (out * grad).sum() + world.size * (2.0 * aux_loss + 0.5 * z_loss)

    x_grad, first = np.zeros(x.shape), sum(len(one[0]) for one in parts[: world.rank])
    x_grad[first : first + len(parts[world.rank][0])] = found.get("x", 0)
    grads = {"x": x_grad, "router.weight": found["router.weight"]}
    summed = {name: total_over_ranks(one) for name, one in grads.items()}
    case.assert_gradients(world.rng, summed, state | {"x": x}, total)


def scenario_global_losses_are_one_ranks(world):
    for kind, spread in itertools.product(KINDS, ways_to_spread(world)):
        layer = case.make(kind, **GLOBAL, **spread)
        for sizes in BATCHES.values():
            check_global_losses(world, layer, draw(world, sizes))


def scenario_local_losses_and_capacity_go_by_a_ranks_real_tokens(world):
    options = {"aux_loss_weight": 2.0, "capacity_factor": 0.6, "shared_intermediate_size": 2}
    for kind, sizes in itertools.product(KINDS, BATCHES.values()):
        layer, parts = case.make(kind, **options), draw(world, sizes)
        found, state = step(layer, *parts[world.rank]), fused_case.whole_state(layer)
        expected = [case.forward(state, x, mask, options) for x, _, mask in parts]
        assert_allclose(found["out"], expected[world.rank][0], atol=1e-12)
        assert_allclose(float(layer.aux_loss), expected[world.rank][1], 1e-12)
        assert layer.counts.dropped.tolist() == [(one[3] < 0).sum() for one in expected]
        assert all(np.isfinite(one).all() for one in found.values())


def scenario_recompute_keeps_the_global_losses(world):
    from paddle.distributed.fleet.utils import recompute

    x, grad, mask = draw(world, BATCHES["all_padding"])[world.rank]
    for kind, use_reentrant in itertools.product(KINDS, (True, False)):
        layer = case.make(kind, **GLOBAL)
        options = {"use_reentrant": use_reentrant, "preserve_rng_state": False}

        def recomputed(leaf, layer=layer, options=options):
            return recompute(layer, leaf, None, tensor(mask), **options)

        expected = case.padded_step(layer, x, grad, mask)
        fused_case.assert_close(fused_case.step(layer, x, grad, recomputed), expected, 1e-12)


def scenario_a_refused_input_raises_on_every_rank(world):
    for kind, spread in itertools.product(KINDS, ways_to_spread(world)):
        layer = case.make(kind, always_check=True, **GLOBAL, **spread)
        mask = tensor(np.ones(3 if world.rank == 1 else 4, bool))
        with pytest.raises(ValueError, match=r"rank 1: .*mask has shape \[3\]"):
            layer(tensor(np.ones((4, H))), mask=mask)
        check_global_losses(world, layer, draw(world, BATCHES["uneven"]))


def scenario_with_no_checks_a_refused_input_leaves_nobody_waiting(world):
    """On gloo, which always checks, the others raise too."""
    layer = case.make(pmd.FusedMoE, expert_parallel=False, **GLOBAL)
    x = tensor(np.ones((4, H + (world.rank == 1))))
    if world.rank == 1 or paddle.get_device() == "cpu":
        with pytest.raises(ValueError, match="x has shape"):
            layer(x)
    else:
        layer(x)
    check_global_losses(world, layer, draw(world, BATCHES["uneven"]))


def scenario_the_bias_goes_by_every_ranks_choices(world):
    for kind, spread in itertools.product(KINDS, ways_to_spread(world)):
        layer = case.make(kind, selection_bias=True, capacity=1, **spread)
        state, slots = fused_case.whole_state(layer), np.zeros(E)
        for sizes in BATCHES.values():
            parts = draw(world, sizes)
            step(layer, *parts[world.rank])
            for x, _, mask in parts:
                slots += np.bincount(case.forward(state, x, mask, {})[3].ravel(), minlength=E)
        with pytest.raises(ValueError, match="ranks disagree on rate"):
            layer.update_selection_bias(0.5 if world.rank == 1 else 0.1)
        with pytest.raises(ValueError, match="rank 1: rate is -1"):
            layer.update_selection_bias(-1 if world.rank == 1 else 0.5)
        layer.update_selection_bias(0.5)
        assert_array_equal(array(layer.router.selection_bias), 0.5 * np.sign(slots.mean() - slots))


def scenario_the_peer_transport_still_reads_nothing(world):
    if paddle.get_device() == "cpu" or world.size > 2:
        pytest.skip("needs two ranks on a GPU")
    options = GLOBAL | {"capacity_factor": 0.6, "selection_bias": True}
    paddle.seed(1)
    layer = pmd.FusedMoE(64, 32, E, 2, **options, **PEER)
    paddle.seed(1)
    twin = pmd.FusedMoE(64, 32, E, 2, **options)
    x = world.rng.normal(size=(world.size, 8, 64)).astype(np.float32)[world.rank]
    mask = np.arange(8) < 5 + world.rank
    fused_case.assert_close(*(case.padded_step(one, x, x, mask) for one in (layer, twin)))
    assert layer.counts.dropped[world.rank] == twin.counts.dropped[world.rank] > 0
    with counting_collectives() as calls:
        backward(layer(tensor(x, grad=True), mask=tensor(mask)), x)
    assert calls == []
    layer.dispatcher.close()


test_on_ranks = on_ranks(__name__, TWO_AND_FOUR)
