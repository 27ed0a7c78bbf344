"""Real ranks that stay up between tests, and run one scenario at a time.

Importing Paddle costs seconds a process, so all test files share one world of each size. The
ranks run this file. They take their orders from pytest, over a socket in a private folder.
"""

import contextlib
import faulthandler
import functools
import gc
import importlib.util
import os
import socket
import sys
import tempfile
import time
import traceback
import zlib
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from support import paddle
from support.internals import leave_in_order, run_local_ranks

# Seconds to start, to run one scenario, or to leave.
TIME_LIMIT = float(os.environ.get("PMD_TEST_TIME_LIMIT", "120"))
GRACE = 2  # seconds for the other ranks to report, once one has failed
STOPPED = ("failed", "gave no report; see the captured stderr")


class World:
    """`size` processes in one group. They start on first use, and again after a failure."""

    def __init__(self, size, on_gpu):
        self.size, self.on_gpu = size, on_gpu
        self._launcher, self._lines = None, []

    def run(self, path, name, time_limit=TIME_LIMIT, **attributes):
        """Run the function `name` of a file on every rank. Pass, skip or fail as they do."""
        __tracebackhide__ = True
        reports = [STOPPED] * self.size
        try:
            if not self._launcher:
                self._start()
            reports = self._ask((path, name, time_limit, attributes))
        finally:
            outcomes = {outcome for outcome, _ in reports}
            is_sound = outcomes in ({"passed"}, {"skipped"})
            ending = None if is_sound else self._stop("abort")
        if not is_sound:
            lines = [f"rank {rank} {one[0]}: {one[1]}" for rank, one in enumerate(reports)]
            pytest.fail("\n".join([*lines, str(ending)]), pytrace=False)
        if outcomes == {"skipped"}:
            pytest.skip(reports[0][1])

    def close(self):
        """Raise unless every rank leaves with status 0."""
        if self._launcher and (error := self._stop("leave")):
            raise error

    def _start(self):
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
            server.bind(f"{folder}/socket")
            server.listen(self.size)
            arguments = ["-m", __name__, f"{folder}/socket"]
            self._launcher = ThreadPoolExecutor(1).submit(
                run_local_ranks, arguments, self.size, on_gpu=self.on_gpu, timeout=float("inf")
            )
            while len(self._lines) < self.size and not self._launcher.done():
                if wait([server], 0.1):
                    self._lines.append(Connection(server.accept()[0].detach()))
            self._lines.sort(key=Connection.recv)  # each first sends its rank

    def _ask(self, order):
        self._tell(order)
        reports, deadline = {}, None
        while waiting := [line for line in self._lines if line not in reports]:
            ready = wait(waiting, deadline and max(deadline - time.monotonic(), 0))
            if not ready:
                break
            for line in ready:
                try:
                    reports[line] = line.recv()
                except (EOFError, OSError):
                    reports[line] = STOPPED
                if reports[line][0] == "failed":
                    deadline = deadline or time.monotonic() + GRACE
        found = [reports.get(line, STOPPED) for line in self._lines]
        return found + [STOPPED] * (self.size - len(found))

    def _tell(self, order):
        for line in self._lines:
            with contextlib.suppress(OSError):  # that rank is gone, which reading will show
                line.send(order)

    def _stop(self, order):
        """The launcher's error, if any. It ends every rank as soon as one exits with a failure."""
        self._tell(order)
        launcher, lines = self._launcher, self._lines
        self._launcher, self._lines = None, []
        for line in lines:
            line.close()
        return launcher and launcher.exception()


@contextlib.contextmanager
def _within(seconds):
    """Past the limit, print every thread's stack and exit, even from inside a collective."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@functools.cache
def _load(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _run_scenario(path, name, time_limit, attributes):
    world = SimpleNamespace(
        rank=paddle.distributed.get_rank(),
        size=paddle.distributed.get_world_size(),
        rng=np.random.default_rng(zlib.crc32(name.encode())),
        group=None,
        **attributes,
    )
    try:
        with _within(time_limit):
            getattr(_load(path), name)(world)
    except pytest.skip.Exception as skip:
        return "skipped", skip.msg
    except BaseException:
        return "failed", traceback.format_exc()
    finally:
        sys.stdout.flush()
    return "passed", ""


def _serve(address):
    faulthandler.enable()  # a crash then names its line
    with _within(TIME_LIMIT):
        paddle.distributed.init_parallel_env()
        gc.freeze()  # as in conftest.py
        line = Client(address)
        line.send(paddle.distributed.get_rank())
    try:
        while (order := line.recv()) not in ("leave", "abort"):
            line.send(_run_scenario(*order))
    except (EOFError, OSError):
        order = "abort"
    if order == "abort":
        os._exit(1)  # other ranks may be inside a collective, so there is no orderly way out
    faulthandler.dump_traceback_later(TIME_LIMIT, exit=True)
    leave_in_order()


if __name__ == "__main__":
    _serve(sys.argv[1])
