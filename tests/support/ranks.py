"""Turns a file's scenarios into tests, on one rank and on real ranks.

A scenario is a function of the world, named `scenario_...`, that every rank runs. The world has
`rank`, `size`, `group`, a shared empty `folder`, and `rng`. All ranks get the same seed, so each
can draw every rank's input. Below its last scenario, a file says where they run:

    test_on_ranks = on_ranks(__name__)
    test_one_rank = on_one_rank(__name__)

Other files' scenarios run on the same ranks, so a scenario must undo any setting that it changes.
"""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import paddle_moe_dispatch as pmd
from support.internals import num_gpus

GLOO = [("gloo", 2), ("gloo", 3), ("gloo", 4)]
NCCL = [("gpu_nccl", 2), ("gpu_nccl", 4)] if num_gpus() else []
TWO = [world for world in GLOO + NCCL if world[1] == 2]
TWO_AND_FOUR = [world for world in GLOO + NCCL if world[1] in (2, 4)]
_NO_GPU = pytest.param("gpu_nccl", 2, marks=pytest.mark.skip("no GPU"))


def on_one_rank(module_name, gpu_only=False, **attributes):
    """A test with a case for each of the module's scenarios on each place, in pytest's process."""
    module = sys.modules[module_name]

    def on_each_place(place, rng, tmp_path, scenario):
        world = SimpleNamespace(rank=0, size=1, rng=rng, group=None, folder=tmp_path, **attributes)
        getattr(module, scenario)(world)

    def on_the_gpu(gpu, rng, tmp_path, scenario):
        on_each_place(gpu, rng, tmp_path, scenario)

    test = on_the_gpu if gpu_only else on_each_place
    return pytest.mark.parametrize("scenario", _scenarios_of(module))(test)


def on_ranks(module_name, worlds=GLOO + NCCL, queue=None, **attributes):
    """A test with a case for each of the module's scenarios in each of `worlds`.

    Under `pytest -n`, one worker runs all cases of a world. `queue` names another `xdist_group`
    for them, and gives them ranks of their own. The world also gets the `attributes`.
    """
    module = sys.modules[module_name]
    cases = [
        pytest.param(backend, size, marks=pytest.mark.xdist_group(queue or f"{backend}-{size}"))
        for backend, size in worlds
    ]

    @pytest.mark.parametrize("scenario", _scenarios_of(module))
    @pytest.mark.parametrize(("backend", "size"), cases or [_NO_GPU])
    def test(world_of, tmp_path, backend, size, scenario):
        world = world_of(backend, size, queue)
        world.run(module.__file__, scenario, folder=tmp_path, **attributes)

    return test


def _scenarios_of(module):
    return [name for name in vars(module) if name.startswith("scenario_")]


def subgroups(world):
    """Make several overlapping groups, and yield a world for each that this rank is in."""
    everyone = list(range(world.size))
    for members in filter(None, [everyone[::2], everyone[1::2], everyone[1:], everyone[:2]]):
        group = pmd.new_group(members)
        if world.rank in members:
            rank, rng = members.index(world.rank), np.random.default_rng(members)
            yield SimpleNamespace(
                **{**vars(world), "rank": rank, "size": len(members), "rng": rng, "group": group}
            )
        else:
            with pytest.raises(ValueError, match=f"rank {world.rank} is not in the group"):
                pmd.Dispatcher(12, group)
