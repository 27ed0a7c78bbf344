"""In each of fleet's layouts, every parameter gets the updates that one rank gives it."""

import itertools

import numpy as np
import pytest
from support import layout_case as case
from support.layout_case import LAYOUTS, Run
from support.ranks import GLOO, NCCL
from support.training_case import needs_fleet
from support.worlds import World

import paddle_moe_dispatch as pmd

pytestmark = needs_fleet

BACKENDS = dict(GLOO + NCCL)


EVERY_PAIR = list(itertools.product((pmd.MoELayer, pmd.FusedMoE), (case.sgd, case.adamw)))
# Mixes of layouts that are each tried with every pair.
MIXES = [
    name for name in LAYOUTS if name.endswith(("_sequence", "_data", "_pipeline", "_stages", "_1"))
]
MIXES.remove("pipeline_tensor_data")


def trains_as_one_rank(world):
    layout, gaps = LAYOUTS[world.layout], []
    for kind, make_optimizer in EVERY_PAIR[1:3] if world.layout in MIXES else EVERY_PAIR:
        expected = case.on_one_rank(layout.on_one_rank, kind, make_optimizer)
        with case.started(layout):
            run = Run(layout, kind, make_optimizer)
            run.train(case.STEPS)
            pmd.check_copies(run.model)
        gaps.append(case.largest_difference(run, expected))
    (world.folder / str(world.rank)).write_text(str(np.max(gaps)))


def cases():
    for backend in BACKENDS:
        for name, layout in LAYOUTS.items():
            marks = [
                pytest.mark.xdist_group(f"{backend}-{layout.size}"),
                pytest.mark.skipif(not layout.is_available, reason="Paddle 2 has no ep_degree"),
            ]
            yield pytest.param(backend, name, marks=marks)


@pytest.mark.parametrize(("backend", "name"), cases())
def test_three_clipped_steps_equal_one_ranks(running_worlds, tmp_path, backend, name):
    size = LAYOUTS[name].size
    world = running_worlds.setdefault((None, backend, size), World(size, backend != "gloo"))
    world.run(__file__, "trains_as_one_rank", folder=tmp_path, layout=name)
    gap = np.max([float((tmp_path / str(rank)).read_text()) for rank in range(size)])
    print(f"{name} on {backend}: differs by {gap:.1e}")
    assert gap < 1e-4
