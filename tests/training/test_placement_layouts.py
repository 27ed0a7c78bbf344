"""In fleet's layouts, copies of experts and `rebalance` change nothing that one rank would get."""

import numpy as np
import pytest
from support import checkpoints, copies_case, layouts, paddle
from support import layout_case as case
from support.layout_case import Run
from support.layouts import LAYOUTS, Layout
from support.ranks import NCCL, on_ranks
from support.training_case import needs_fleet

import paddle_moe_dispatch as pmd

pytestmark = needs_fleet

FOUR = {
    name: one for name, one in LAYOUTS.items() if one.size == 4 and name != "sequence_experts_1"
}
FOUR["release_gradients"] = Layout(
    sharding=4,
    experts=2,
    split_param=True,
    main_grad=True,
    settings=(("sharding_configs", "release_gradients", True),),
)
BOTH = ["data", "sharding_experts_2", "split_param_experts_2"]
PAIRS = [("FusedMoE", "adamw"), ("MoELayer", "adamw"), ("FusedMoE", "sgd"), ("MoELayer", "sgd")]


def cases():
    found = [("gloo", name, *PAIRS[i % 4]) for i, name in enumerate(FOUR) if name not in BOTH]
    found += [("gloo", name, *pair) for name in BOTH for pair in PAIRS[:2]]
    found += [("gpu_nccl", "split_param_experts_2", *PAIRS[0])] * bool(NCCL)
    return layouts.as_params(found, FOUR)


def trains_as_one_rank(world):
    layout, parts = FOUR[world.layout], (getattr(pmd, world.kind), getattr(case, world.optimizer))
    expected = case.on_one_rank(layout.on_one_rank, *parts)
    size = copies_case.group_size(layout)
    first, second = (copies_case.draw_placement(world.rng, size) for _ in range(2))
    with layouts.started(layout):
        run = Run(layout, *parts, placement=first)
        run.train([0])
        copies_case.assert_copies_are_bit_equal(run.values())
        copies_case.move(run, [size - 1] * case.E, second)
        run.train([1])
        copies_case.move(run, second, first)
        run.train([2])
        assert copies_case.assert_copies_are_bit_equal(run.values())
    (world.folder / str(world.rank)).write_text(str(case.largest_difference(run, expected)))


@pytest.mark.parametrize(("backend", "name", "kind", "optimizer"), cases())
def test_three_clipped_steps_with_copies_and_two_moves_equal_one_ranks(
    world_of, tmp_path, backend, name, kind, optimizer
):
    world = world_of(backend, 4)
    settings = {"folder": tmp_path, "layout": name, "kind": kind, "optimizer": optimizer}
    world.run(__file__, "trains_as_one_rank", **settings)
    gap = np.max([float((tmp_path / str(rank)).read_text()) for rank in range(4)])
    print(f"{name}, {kind}, {optimizer}: differs by {gap:.1e}")
    assert gap < 1e-4


def in_half_precision(parameters, clip):
    paddle.nn.ParameterList(parameters).to(dtype="float16")
    return paddle.optimizer.AdamW(parameters=parameters, multi_precision=True)


def scenario_master_weights_and_moments_move_bit_for_bit(world):
    """The CPU has no kernels for a step in half precision, so the state comes from a file."""
    whole = Run(layouts.ONE_RANK, make_optimizer=in_half_precision)
    pmd.save_checkpoint(world.folder / "whole", whole.model, whole.optimizer)  # makes the state
    state = whole.optimizer.state_dict()
    for tensor in (state.pop("master_weights") | state).values():
        tensor.set_value(world.rng.random(tensor.shape, np.float32))
    pmd.save_checkpoint(world.folder / "whole", whole.model, whole.optimizer)
    expected = checkpoints.stored(world.folder / "whole")
    for name, kind in zip(BOTH, (pmd.MoELayer, pmd.FusedMoE, pmd.MoELayer)):
        with layouts.started(FOUR[name]):
            run = Run(FOUR[name], kind, in_half_precision)
            pmd.load_checkpoint(world.folder / "whole", run.model, run.optimizer)
            copies_case.move(run, [1, 1, 1, 1, 0, 1, 0, 1], [1] * case.E)
            pmd.save_checkpoint(world.folder / name, run.model, run.optimizer)
        checkpoints.assert_same(checkpoints.stored(world.folder / name), expected)


test_on_ranks = on_ranks(__name__, [("gloo", 4)])
