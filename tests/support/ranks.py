"""Runs scenarios on real ranks. Each set of ranks starts once and runs all of a module's.

A scenario is a function of the world: its rank, size, group, a shared folder and `rng`.
Every rank can draw every rank's input from the shared seed.
"""

import functools
import importlib.util
import json
import sys
import tempfile
import traceback
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import paddle_moe_dispatch as pmd
from support import paddle
from support.internals import leave_in_order, num_gpus, run_local_ranks

GLOO = [("gloo", 2), ("gloo", 3), ("gloo", 4)]
NCCL = [("gpu_nccl", 2), ("gpu_nccl", 4)] if num_gpus() else []
_NO_GPU = pytest.param("gpu_nccl", 2, marks=pytest.mark.skip("no GPU"))


def scenarios_of(module):
    return [name for name in vars(module) if name.startswith("scenario_")]


def on_one_rank(module_name, gpu_only=False, **attributes):
    """A test with one case for each of the module's scenarios on each place."""
    module = sys.modules[module_name]

    def on_each_place(place, rng, scenario):
        world = SimpleNamespace(rank=0, size=1, rng=rng, group=None, **attributes)
        getattr(module, scenario)(world)

    def on_the_gpu(gpu, rng, scenario):
        on_each_place(gpu, rng, scenario)

    test = on_the_gpu if gpu_only else on_each_place
    return pytest.mark.parametrize("scenario", scenarios_of(module))(test)


def on_ranks(module_name, worlds=GLOO + NCCL, **attributes):
    """A test with one case for each of the module's scenarios in each world."""
    path = sys.modules[module_name].__file__

    @pytest.mark.parametrize("scenario", scenarios_of(sys.modules[module_name]))
    @pytest.mark.parametrize(("backend", "size"), worlds or [_NO_GPU])
    def test(backend, size, scenario):
        reports, trouble = _run(path, json.dumps(attributes), backend, size)
        outcomes = [report.get(scenario, trouble or "not run") for report in reports]
        if set(outcomes) == {"skipped"}:
            pytest.skip("the scenario cannot run here")
        assert set(outcomes) == {"passed"}, "\n".join(
            f"rank {rank}: {outcome}" for rank, outcome in enumerate(outcomes)
        )
        assert not trouble or any(
            one not in ("passed", "skipped") for report in reports for one in report.values()
        ), trouble

    return test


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


@functools.cache
def _run(path, attributes, backend, size):
    with tempfile.TemporaryDirectory() as folder:
        trouble = ""
        try:
            arguments = ["-m", "support.ranks", path, attributes, folder]
            run_local_ranks(arguments, size, on_gpu=backend != "gloo", timeout=240)
        except (RuntimeError, TimeoutError) as error:
            trouble = str(error)
        paths = [Path(folder, f"{rank}.json") for rank in range(size)]
        return [json.loads(path.read_text()) if path.exists() else {} for path in paths], trouble


def _load(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _main(path, attributes, folder):
    module = _load(path)
    paddle.distributed.init_parallel_env()
    rank, size = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
    report = {}
    for name in scenarios_of(module):
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        try:
            getattr(module, name)(
                SimpleNamespace(
                    rank=rank,
                    size=size,
                    rng=rng,
                    group=None,
                    folder=Path(folder),
                    **json.loads(attributes),
                )
            )
            report[name] = "passed"
        except pytest.skip.Exception:
            report[name] = "skipped"
        except BaseException:
            report[name] = traceback.format_exc()
            raise
        finally:
            Path(folder, f"{rank}.json").write_text(json.dumps(report))
    leave_in_order()


if __name__ == "__main__":
    _main(*sys.argv[1:])
