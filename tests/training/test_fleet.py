"""The same seed and global batch give the same losses under fleet on any number of ranks."""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import paddle
from support import training_case as case
from support.internals import leave_in_order, run_local_ranks
from support.processes import BACKENDS, in_one_worker

import paddle_moe_dispatch as pmd

pytestmark = case.needs_fleet

HALF = case.STEPS // 2
RUNS = [
    f"{wrapper}, {layout}"
    for wrapper in ("fleet", "DataParallel")
    for layout in ("2 of 2", "4 of 4", "2 of 4", "4 of 4, resumed", "2 of 4, resumed")
]


@pytest.fixture(scope="module", params=in_one_worker("fleet", BACKENDS))
def on_gpu(request):
    return request.param != "gloo"


@pytest.fixture(scope="module")
def folder(on_gpu, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    for size in (2, 4):
        run_local_ranks([__file__, "train", str(folder)], size, on_gpu=on_gpu, timeout=240)
    return folder


@pytest.fixture(scope="module")
def on_one_rank(on_gpu):
    """On the ranks' kind of device, since a seed draws other weights on another."""
    paddle.set_device("gpu" if on_gpu else "cpu")
    model = case.make_model()
    return case.train(model, pmd.distributed_optimizer(case.adamw(model), model))


@pytest.mark.parametrize("run", RUNS)
def test_losses_equal_those_of_one_rank(folder, on_one_rank, run):
    losses = json.loads((folder / f"{run}.json").read_text())
    expected = on_one_rank[HALF:] if "resumed" in run else on_one_rank
    print(f"{run}: differs by {np.abs(np.subtract(losses, expected)).max():.1e}")
    assert_allclose(losses, expected, rtol=0, atol=1e-4)


def test_two_ranks_resume_on_one(on_gpu, folder, on_one_rank):
    paddle.set_device("gpu" if on_gpu else "cpu")
    model = case.make_model(seed=1)
    optimizer = case.adamw(model)
    steps = range(pmd.load_checkpoint(folder / "fleet", model, optimizer), case.STEPS)
    assert_allclose(case.train(model, optimizer, steps), on_one_rank[HALF:], rtol=0, atol=1e-4)


def test_the_run_learns_and_clips(on_gpu, on_one_rank):
    paddle.set_device("gpu" if on_gpu else "cpu")
    model = case.make_model()
    case.loss_of(model, 0).backward()
    norm = np.sqrt(sum(np.square(one.grad.numpy()).sum() for one in model.parameters()))
    assert norm > 2 * case.CLIP and on_one_rank[-1] < on_one_rank[0] / 2


def test_groups_form_whichever_rank_is_late(tmp_path):
    run_local_ranks([__file__, "late_ranks", str(tmp_path)], 4, on_gpu=False, timeout=60)
    assert [(tmp_path / str(rank)).read_text() for rank in range(4)] == [str([6] * 8)] * 4


def start_fleet(**degrees):
    fleet = paddle.distributed.fleet
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = degrees
    with pmd.safe_gloo_groups():
        fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    return fleet


def late_ranks(folder, rank, size):
    """The others then look for a rank's address while that of its previous group still stands."""
    create, turns = dist.collective._new_process_group_impl, itertools.cycle(range(size))

    def late(*arguments, **options):
        time.sleep(0.2 * (next(turns) == rank))
        return create(*arguments, **options)

    dist.collective._new_process_group_impl = late
    groups = [start_fleet(dp_degree=size).get_hybrid_communicate_group().get_data_parallel_group()]
    with pmd.safe_gloo_groups():
        groups += [dist.new_group() for _ in range(3)]
        groups += [pmd.new_group(range(size)) for _ in range(4)]
    assert dist.new_group is dist.collective.new_group
    sums = [paddle.to_tensor([rank]) for _ in groups]
    for total, group in zip(sums, groups):
        dist.all_reduce(total, group=group)
    (folder / str(rank)).write_text(str([total.item() for total in sums]))


def train(folder, rank, size):
    fleet = start_fleet(dp_degree=size)
    for expert_parallel_size in range(2, size + 1, 2):
        group, _ = pmd.expert_groups(expert_parallel_size)
        for wrapper in ("fleet", "DataParallel"):
            for resumes in [False, True][: size // 2]:
                model = case.make_model(seed=1 if resumes else 7, group=group)
                optimizer = case.adamw(model)
                if wrapper == "fleet":
                    model = fleet.distributed_model(model)
                    optimizer = fleet.distributed_optimizer(optimizer)
                else:
                    model = paddle.DataParallel(model)
                optimizer, losses = pmd.distributed_optimizer(optimizer, model), []
                if resumes:
                    assert pmd.load_checkpoint(folder / wrapper, model, optimizer) == HALF
                else:
                    losses = case.train(model, optimizer, range(HALF), rank, size)
                if size == 2:
                    pmd.save_checkpoint(folder / wrapper, model, optimizer, extra=HALF)
                losses += case.train(model, optimizer, range(HALF, case.STEPS), rank, size)
                run = f"{wrapper}, {expert_parallel_size} of {size}{', resumed' * resumes}"
                if rank == 0:
                    (folder / f"{run}.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    dist = paddle.distributed
    globals()[sys.argv[1]](Path(sys.argv[2]), dist.get_rank(), dist.get_world_size())
    leave_in_order()
