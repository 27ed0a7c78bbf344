"""Seeded draws of placements, moves, optimizers and the exchange's options, against one rank."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import copies_case as case
from support import paddle
from support.dispatch_case import PEER
from support.ranks import NCCL

import paddle_moe_dispatch as pmd


def split_by_role(model):
    named = list(model.named_parameters())
    down = [one for name, one in named if "down" in name]
    return down, [one for name, one in named if "down" not in name]


def adamw_with_rules(model, clip):
    """The rules know the parameters by the names that they had at the start."""
    names = {one.name for one in split_by_role(model)[0]}
    return paddle.optimizer.AdamW(
        *(0.01, 0.9, 0.999, 1e-6, model.parameters(), 0.5),
        apply_decay_param_fun=names.__contains__,
        lr_ratio=None if paddle.get_device() == "cpu" else lambda one: 1 + (one.name in names),
        grad_clip=clip,
    )


def momentum_with_groups(model, _):
    down, rest = split_by_role(model)
    groups = [
        {"params": [one for one in rest if one is not model.first.bias]},
        {"params": [*down, model.first.bias], "learning_rate": 0.3, "weight_decay": 0.1},
    ]
    return paddle.optimizer.Momentum(0.5, parameters=groups)


def adam_of_many_tensors(model, clip):
    return paddle.optimizer.Adam(
        0.01, epsilon=1e-6, parameters=model.parameters(), grad_clip=clip, use_multi_tensor=True
    )


def sgd(model, clip):
    return paddle.optimizer.SGD(2.0, parameters=model.parameters(), grad_clip=clip)


class Expert(paddle.nn.Layer):
    """Its size and a buffer depend on its id, and its weight is also used transposed."""

    def __init__(self, expert_id):
        super().__init__()
        self.down = paddle.nn.Linear(case.H, 1 + expert_id % 3)
        self.register_buffer("factor", paddle.rand([1]))

    def forward(self, x):
        return self.down(x).tanh() @ self.down.weight.T * self.factor


def freeze_down(model):
    for parameter in split_by_role(model)[0]:
        parameter.stop_gradient = True


def trains_as_one_rank(world):
    number, rng = world.number, np.random.default_rng(world.number)
    kind, options = [
        (pmd.FusedMoE, {}),
        (pmd.MoELayer, {}),
        (pmd.FusedMoE, {"expert_bias": True, "activation": "gelu"}),
        (pmd.MoELayer, {"experts": Expert}),
        (pmd.FusedMoE, {"prepare": freeze_down}),
    ][number % 5]
    optimizer = [adamw_with_rules, sgd, momentum_with_groups, adam_of_many_tensors][number % 4]
    clip = "by_hand" if optimizer is momentum_with_groups or rng.random() < 0.3 else "global"
    size = world.size // 2 if number % 3 == 2 else world.size
    num_experts, parts = int(rng.integers(3, 8)), int(rng.integers(1, 3))
    options |= {"num_experts": num_experts, "clip": clip, "make_optimizer": optimizer}
    placements = [case.draw_placement(rng, size, num_experts) for _ in range(3)]
    if size == 2:
        placements[2] = [0] * num_experts
    spread = {
        "placement": placements[0],
        "overlap_chunks": int(rng.integers(1, 4)),
        "ranks_per_node": int(rng.choice([n for n in (1, 2, 3) if size % n == 0])),
        "group": case.expert_group(size),
    }
    if world.peer:
        spread |= PEER | {"ranks_per_node": None}
    if world.rank == 0:
        print(number, kind.__name__, options, spread, placements, parts, flush=True)
    run, whole = case.Run(world, kind, **options, **spread), case.Run(None, kind, **options)
    losses, first_move = [], rng.integers(2)
    for step in range(3):
        if step >= first_move:
            case.move(run, placements[(step + 1) % 3], placements[step - 1])
        losses.append(run.step(step, parts))
    expected = [whole.step(step, parts) for step in range(3)]
    assert_allclose(np.mean(case.everyones(losses), 0), expected, rtol=1e-5)
    assert_allclose(run.norms, whole.norms, rtol=1e-5)
    run.assert_equals(whole)


def cases():
    found = [("gloo", 4, number, False) for number in range(8)] + [("gloo", 6, 8, False)]
    found += [("gpu_nccl", 2, 1, False), ("gpu_nccl", 2, 0, True)] * bool(NCCL)
    return [
        pytest.param(*one, marks=pytest.mark.xdist_group(f"{one[0]}-{one[1]}")) for one in found
    ]


@pytest.mark.parametrize(("backend", "size", "number", "peer"), cases())
def test_losses_and_parameters_equal_one_ranks(world_of, backend, size, number, peer):
    world = world_of(backend, size)
    world.run(__file__, "trains_as_one_rank", number=number, peer=peer)
