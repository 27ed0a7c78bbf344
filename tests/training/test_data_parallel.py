"""`MoELayer` and its optimizer on real ranks, under `DataParallel` without fleet."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import layer_reference as ref
from support import paddle
from support import training_case as case
from support.internals import counting_collectives
from support.ranks import TWO_AND_FOUR, on_ranks
from support.training_case import assert_same_model

import paddle_moe_dispatch as pmd


def sgd(model, clip=None):
    """Unlike Adam's, its update shows a gradient's scale."""
    clip = clip and paddle.nn.ClipGradByGlobalNorm(clip)
    return paddle.optimizer.SGD(0.1, parameters=model.parameters(), grad_clip=clip)


def wrap(model):
    """With a bucket for each parameter, all-reduces fall between the exchanges."""
    return paddle.DataParallel(model, comm_buffer_size=1e-5, last_comm_buffer_size=1e-5)


def assert_trains_as_one_rank(world, make_optimizer=sgd, steps=range(2), **options):
    whole = case.make_model(**options | {"expert_parallel": False, "recompute": None})
    model = wrap(case.make_model(**options))
    assert_same_model(model, whole)
    optimizer = pmd.distributed_optimizer(make_optimizer(model), model)
    losses = case.train(model, optimizer, steps, world.rank, world.size)
    assert_allclose(losses, case.train(whole, make_optimizer(whole), steps), rtol=0, atol=1e-4)
    assert_same_model(model, whole)


def scenario_every_split_of_the_world(world):
    for size in (1, 2, 4)[: world.size // 2 + 1]:
        group, replica_group = pmd.expert_groups(size)
        assert replica_group.ranks == list(range(world.rank % size, world.size, size))
        assert_trains_as_one_rank(world, group=group)
        assert_trains_as_one_rank(world, lambda model: sgd(model, case.CLIP), group=group)


def scenario_a_rank_with_no_experts(world):
    placement = [expert % (world.size - 1) for expert in range(case.E)]
    assert_trains_as_one_rank(world, lambda model: sgd(model, case.CLIP), placement=placement)


def scenario_a_rank_whose_experts_get_no_rows(world):
    assert_trains_as_one_rank(world, placement=[0] * (case.E - 2) + [1, 1], padding_alignment=4)


def scenario_parameter_groups(world):
    def grouped(model):
        groups = [
            {"params": [one for name, one in model.named_parameters() if ("moe.0" in name) == flag]}
            for flag in (True, False)
        ]
        clip = paddle.nn.ClipGradByGlobalNorm(0.05)
        return paddle.optimizer.Momentum(0.5, parameters=groups, grad_clip=clip)

    assert_trains_as_one_rank(world, grouped)


def scenario_frozen_parts(world):
    group, _ = pmd.expert_groups(2)
    for frozen in ("router", ".experts."):
        assert_trains_as_one_rank(world, frozen=frozen, group=group)


def scenario_recompute(world):
    for placement in (None, [0] * (case.E - 2) + [1, 1]):
        assert_trains_as_one_rank(world, recompute=False, placement=placement)


def scenario_reentrant_recompute_with_accumulated_gradients(world):
    """`DataParallel` cannot see parameters inside a `PyLayer`, so they are reduced by hand."""
    from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

    whole, model = case.make_model(expert_parallel=False), wrap(case.make_model(recompute=True))
    optimizer = pmd.distributed_optimizer(sgd(model), model)
    for step in range(2):
        case.loss_of(whole, step).backward()
        with model.no_sync():
            case.loss_of(model, step, world.rank, world.size).backward()
    fused_allreduce_gradients([p for p in model.parameters() if not hasattr(p, "no_sync")], None)
    optimizer.step()
    sgd(whole).step()
    assert_same_model(model, whole)


class Stack(case.Model):
    """Paddle's own layers do not all take an empty batch."""

    def __init__(self, **options):
        paddle.seed(7)
        super().__init__(**options)
        del self.first, self.last

    def forward(self, x):
        return self.run(self.moe[1], self.run(self.moe[0], x))


def scenario_a_rank_with_no_tokens(world):
    for recompute in (None, False):
        assert_an_idle_rank_adds_nothing(world, wrap(Stack(recompute=recompute)))


def assert_an_idle_rank_adds_nothing(world, model):
    whole = Stack(expert_parallel=False)
    x = world.rng.normal(size=(world.size - 1, 3, case.H)).astype(np.float32)
    mine = x[world.rank - 1] if world.rank else x[0, :0]
    optimizer = pmd.distributed_optimizer(sgd(model), model)
    model(paddle.to_tensor(mine)).backward(paddle.to_tensor(np.ones_like(mine)))
    optimizer.step()
    (whole(paddle.to_tensor(x)).sum() / world.size).backward()
    sgd(whole).step()
    assert_same_model(model, whole)


def scenario_replicas_start_equal_and_experts_are_marked(world):
    group, replica_group = pmd.expert_groups(2)
    model = wrap(case.make_model(seed=1 + world.rank // 2, group=group))
    pmd.distributed_optimizer(sgd(model), model)
    assert_same_model(model, case.make_model(seed=1, expert_parallel=False))
    for name, one in model.named_parameters():
        for mark in ("no_sync", "expert", "is_distributed", "is_moe_param"):
            assert getattr(one, mark, False) == (".experts." in name)
        if ".experts." in name:
            assert one.color == {"color": "moe_expert", "group": replica_group}


def scenario_an_overflow_on_one_rank_reaches_all(world):
    model = case.make_model()
    optimizer = pmd.distributed_optimizer(case.adamw(model), model)
    before = ref.state_of(model)
    case.loss_of(model, 0).backward()
    optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([world.rank == 1]))  # as GradScaler
    optimizer.step()
    for key, values in ref.state_of(model).items():
        assert_array_equal(values, before[key])


def scenario_selection_bias_and_load_agree_on_all_ranks(world):
    whole, load = case.make_model(expert_parallel=False), pmd.ExpertLoad()
    case.loss_of(whole, 0)
    slots = whole.moe[1].counts.slots[0]
    for options in ({"expert_parallel": False}, {"group": pmd.expert_groups(2)[0]}, {}):
        model = case.make_model(**options)
        case.loss_of(model, 0, world.rank, world.size)
        model.moe[1].update_selection_bias(0.5)
        change = model.moe[1].router.selection_bias - whole.moe[1].router.selection_bias
        assert_array_equal(change.numpy(), 0.5 * np.sign(slots.mean() - slots))
    with counting_collectives() as calls:
        load.record(model.moe[1].counts)
    assert calls == []
    assert_array_equal(load.tokens_per_rank, slots.reshape(world.size, -1).sum(axis=1))


def scenario_mistakes_are_named_and_stall_nobody(world):
    model = case.make_model()
    with pytest.raises(ValueError, match=r"x has shape \[2, 3\]"):
        model.moe[0](paddle.ones([2, 3 if world.rank == 1 else case.H]))
    with pytest.raises(ValueError, match="already from distributed_optimizer"):
        pmd.distributed_optimizer(pmd.distributed_optimizer(sgd(model), model), model)
    with pytest.raises(ValueError, match="expert_parallel_size is 3"):
        pmd.expert_groups(3)
    with pytest.raises(RuntimeError, match="cannot be traced"):
        paddle.jit.to_static(model, full_graph=True)(paddle.ones([2, case.H]))
    if world.size == 4:
        model = case.make_model(
            group=[pmd.new_group(one) for one in ([0, 2], [1, 3])][world.rank % 2]
        )
        with pytest.raises(ValueError, match="needs a replica_group of 2"):
            pmd.distributed_optimizer(sgd(model), model)


test_on_ranks = on_ranks(__name__, TWO_AND_FOUR)
