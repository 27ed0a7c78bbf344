"""In each of fleet's layouts, every parameter gets the updates that one rank gives it."""

import time

import numpy as np
import pytest
from support import layout_case as case
from support import layouts
from support.layout_case import Run
from support.layouts import LAYOUTS
from support.ranks import NCCL
from support.training_case import needs_fleet

import paddle_moe_dispatch as pmd

pytestmark = needs_fleet

# The others are mixes and variants of these.
MAIN = [
    *("data", "pipeline", "sequence", "tensor", "sharding_experts_2", "split_param_experts_2"),
    *("sharding_experts_4", "split_param_experts_4", "ep_degree"),
    *("pipeline_tensor_data", "interleaved"),
]
PAIRS = [("FusedMoE", "sgd"), ("MoELayer", "adamw"), ("MoELayer", "sgd"), ("FusedMoE", "adamw")]


def cases():
    """Ranks that share one GPU take turns on it, so NCCL gets no mixes."""
    found = [
        ("gloo", name, *pair) for name in LAYOUTS for pair in PAIRS[: 4 if name in MAIN else 1]
    ]
    found += [("gpu_nccl", name, *pair) for pair in PAIRS for name in MAIN if NCCL]
    return layouts.as_params(found)


def trains_as_one_rank(world):
    layout, parts = (
        LAYOUTS[world.layout],
        (getattr(pmd, world.kind), getattr(case, world.optimizer)),
    )
    expected = case.on_one_rank(layout.on_one_rank, *parts)
    with layouts.started(layout):
        run = Run(layout, *parts)
        run.train(case.STEPS)
    (world.folder / str(world.rank)).write_text(str(case.largest_difference(run, expected)))


@pytest.mark.parametrize(("backend", "name", "kind", "optimizer"), cases())
def test_three_clipped_steps_equal_one_ranks(world_of, tmp_path, backend, name, kind, optimizer):
    size, began = LAYOUTS[name].size, time.monotonic()
    world = world_of(backend, size)
    settings = {"folder": tmp_path, "layout": name, "kind": kind, "optimizer": optimizer}
    world.run(__file__, "trains_as_one_rank", **settings)
    gap = np.max([float((tmp_path / str(rank)).read_text()) for rank in range(size)])
    print(f"{name}, {kind}, {optimizer}: differs by {gap:.1e}, in {time.monotonic() - began:.0f} s")
    assert gap < 1e-4


@pytest.mark.parametrize("name", ["data", "interleaved"])
def test_every_step_clips_and_every_parameter_moves(name):
    run = Run(LAYOUTS[name].on_one_rank, make_optimizer=case.sgd)
    start = run.values()
    for step in case.STEPS:
        run.backward(step)
        assert pmd.clip_grad_norm_(run.bare, np.inf).item() > 1.5 * case.CLIP
        run.step()
    moves = [np.abs(values - start[key]).max() for key, values in run.values().items()]
    assert min(moves) > 2e-4
