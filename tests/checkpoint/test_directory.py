"""Saves that fail, and several jobs in one directory."""

import errno
import itertools
import json
import os
import random
import resource
import signal
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import paddle
from support.checkpoints import snapshot
from support.processes import CPU_ONLY, output_of

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.checkpoint import directory, saving


class Job:
    """Every value of its checkpoint is the number that `extra` holds."""

    def __init__(self, folder):
        self.folder, self.model = folder, pmd.FusedMoE(16, 16, 4, 2)
        self.optimizer = paddle.optimizer.Momentum(0.1, parameters=self.model.parameters())
        self.model(paddle.ones([1, 16])).sum().backward()
        self.optimizer.step()

    def save(self, number, **options):
        for tensor in [*self.model.parameters(), *self.optimizer.state_dict().values()]:
            tensor.set_value(np.full(tensor.shape, number, np.float32))
        pmd.save_checkpoint(self.folder, self.model, self.optimizer, number, **options)

    def load(self, **options):
        number = pmd.load_checkpoint(self.folder, self.model, self.optimizer, **options)
        assert all((one == number).all() for one in snapshot(self.model, self.optimizer).values())
        return number

    def saves(self):
        return len(list(self.folder.glob("save-*")))


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    job.save(1)
    return job


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("call", ["pathlib.Path.chmod", "os.fsync", "os.replace"])
def test_a_save_cut_short_keeps_the_previous_one_alone(job, call, error):
    (job.folder / "notes").mkdir()
    with mock.patch(call, side_effect=error), pytest.raises(error):
        job.save(2)
    assert (job.load(), job.saves()) == (1, 1)
    job.save(3)
    assert (job.load(), job.saves()) == (3, 1) and len(os.listdir(job.folder)) == 3


def test_five_saves_to_a_full_disk_leave_nothing(job):
    """A limit on a file's size fails the same calls as a full disk does."""
    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), sorted(job.folder.rglob("*"))
    for size in (0, 1, 100, 1000, 10_000):
        with pytest.raises(OSError, match="safetensors") as caught:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
            try:
                job.save(2)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG and sorted(job.folder.rglob("*")) == before
    assert job.load() == 1


def test_a_save_inside_another_save(job):
    other, numbers = Job(job.folder), itertools.count(3)
    job.save(2, progress=lambda *_: other.save(next(numbers)))
    assert next(numbers) > 4 and (job.load(), job.saves()) == (2, 1)


def test_saves_all_through_a_load(job):
    other = Job(job.folder)
    assert job.load(progress=lambda *_: other.save(2)) == 1
    other.save(3)
    assert (job.load(), job.saves()) == (3, 1)


@pytest.mark.parametrize(("call", "expected"), [("load", 2), ("save", 3)])
def test_a_save_just_before_a_lock_is_taken(job, call, expected):
    others, lock = [Job(job.folder)], directory._lock

    def late_lock(*arguments):
        if others:
            others.pop().save(2)
        lock(*arguments)

    with mock.patch.object(directory, "_lock", late_lock):
        if call == "save":
            job.save(3)
        assert (job.load(), job.saves()) == (expected, 1)


def test_a_file_system_with_no_locks(job):
    other = Job(job.folder)
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "no locks")):
        job.save(2)
        assert (job.load(), job.saves()) == (2, 1)
        with pytest.raises(ValueError, match="is not there"):
            job.save(3, progress=lambda *_: other.save(4))
    assert (job.load(), job.saves()) == (4, 1)


def test_two_savers_and_a_loader_with_a_saver_killed_in_each_of_100_rounds(tmp_path):
    facts = json.loads(output_of(__file__, tmp_path, 100, **CPU_ONLY))
    print(facts)
    assert facts["kills"] == 100 and facts["different checkpoints loaded"] >= 100
    assert facts["folders after the next save"] == 1


def start_saver(job, first_number):
    if pid := os.fork():
        return pid
    try:
        parent = os.getppid()
        for number in itertools.takewhile(lambda _: os.getppid() == parent, range(2**12)):
            job.save(first_number + number)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL, "a save failed"


def stress(folder, rounds):
    saving.FILE_BYTES = 8000  # several files to a save
    job, chance, firsts = Job(folder), random.Random(0), itertools.count(2**12, 2**12)
    job.save(0)
    savers, loaded = [start_saver(job, next(firsts)) for _ in range(2)], [0]
    for _ in range(rounds):
        previous = loaded[-1]
        while loaded[-1] == previous:
            loaded.append(job.load())
            assert [os.waitpid(pid, os.WNOHANG)[0] for pid in savers] == [0, 0], "a save failed"
        time.sleep(chance.uniform(0, 0.03))
        kill(savers.pop(chance.randrange(2)))
        loaded.append(job.load())
        savers.append(start_saver(job, next(firsts)))
    for pid in savers:
        kill(pid)
    job.load()
    job.save(1)
    return {
        "kills": rounds,
        "loads": len(loaded),
        "different checkpoints loaded": len(set(loaded)),
        "folders after the next save": job.saves(),
    }


if __name__ == "__main__":
    print(json.dumps(stress(Path(sys.argv[1]), int(sys.argv[2]))))
