"""Under fleet, the global losses and the bias update go by this stage's tokens, each once."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from support import balancing_case as case
from support import layer_reference, layouts, paddle
from support.arrays import array, tensor
from support.balancing_case import E, H
from support.ranks import GLOO, NCCL, on_ranks
from support.training_case import needs_fleet

import paddle_moe_dispatch as pmd

pytestmark = needs_fleet
OPTIONS = {"z_loss_weight": 1.0, "aux_loss_global": True, "selection_bias": True}


def check(world, layout, batch_of_rank, stages):
    """Rank r gives the layer batch `batch_of_rank[r]`. `stages` has each stage's ranks."""
    # Each batch leans towards another expert, so that any other choice of batches shows.
    x = world.rng.normal(size=(4, 6, H)) + 2 * world.rng.normal(size=(4, 1, H))
    mask = np.arange(6) < np.array([[6], [3], [5], [2]])
    own, stage = batch_of_rank[world.rank], next(one for one in stages if world.rank in one)
    with layouts.started(layout):
        layer = case.make(pmd.FusedMoE, sequence_parallel=layout.sequence_parallel, **OPTIONS)
        state = layer_reference.state_of(case.make(pmd.MoELayer, expert_parallel=False))
        layer(tensor(x[own]), mask=tensor(mask[own]))
        layer.update_selection_bias(0.5)
    found = []
    paddle.distributed.all_gather(
        found, tensor(np.array([array(layer.aux_loss), array(layer.z_loss)]))
    )
    batches = sorted({batch_of_rank[rank] for rank in stage})
    _, *losses, ids = case.forward(state, x[batches], mask[batches], {})
    assert_allclose(np.mean([array(found[rank]) for rank in stage], axis=0), losses, 1e-12)
    slots = np.bincount(ids.ravel(), minlength=E)
    assert_array_equal(array(layer.router.selection_bias), 0.5 * np.sign(slots.mean() - slots))


def scenario_pipeline_stages_do_not_mix(world):
    layout = layouts.LAYOUTS["pipeline"]
    with layouts.started(layout):
        axes = paddle.distributed.fleet.get_hybrid_communicate_group().topology()
    check(world, layout, [0, 1, 2, 3], [axes.get_axis_list("pipe", i) for i in range(2)])


def scenario_tensor_parallel_ranks_with_the_same_tokens(world):
    check(world, layouts.LAYOUTS["tensor"], [0, 0, 1, 1], [range(4)])


def scenario_tensor_parallel_ranks_with_their_own_tokens(world):
    check(world, layouts.LAYOUTS["sequence"], [0, 1, 2, 3], [range(4)])


test_on_ranks = on_ranks(__name__, [one for one in GLOO + NCCL if one[1] == 4])
