"""Keeps the ranks of a save or a load in step, however long a disk takes.

Gloo gives up on a collective after 30 s. So a thread does the work on files, while the ranks meet
once a second to say how far they are. Paddle is called from the caller's thread alone.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar, Union

from ..comm.agreement import on_every_rank
from ..comm.groups import Group

Result = TypeVar("Result")
Progress = Union[bool, Callable[[int, int], object]]

_SECONDS_APART = 1.0
_BUSY, _DONE, _FAILED = range(3)


class _OutOfStep(BaseException):
    """Carries a failed meeting's error past the handlers of a step. No other meeting may follow."""


class Team:
    """
    Attributes:
        total: the bytes that this rank has to move.
    """

    def __init__(self, group: Group | None, call: str) -> None:
        self.group, self.call = group, call
        self.rank = 0 if group is None else int(group.rank)
        self.total = self._done = 0
        self._report: Callable[[int, int], object] | None = None
        self._reported = (0, 0)
        self._error: Exception | None = None
        self._met = self._printed = time.monotonic()
        self._thread = futures.ThreadPoolExecutor(1)

    def close(self) -> None:
        self._thread.shutdown()

    def show(self, progress: Progress) -> None:
        if callable(progress):
            self._report = progress
        elif not isinstance(progress, bool):
            raise TypeError(
                f"progress is of type {type(progress).__name__}; expected a bool, or a function of"
                " the bytes done and their total"
            )
        elif progress and self.rank == 0:
            self._report = self._print

    def run(
        self, step: Callable[[], Result], undo: Callable[[], object] = lambda: None
    ) -> list[Result]:
        """Every rank's result of `step`, which JSON must hold. If it fails on any rank, all wait
        for each other, call `undo`, and raise."""
        if self.group is None:
            try:
                return [step()]
            except Exception:
                undo()
                raise
        result, any_failed = self._attempt(step)
        if any_failed:
            self._attempt(undo)

        def outcome() -> Any:
            if self._error is not None:
                raise self._error
            return result

        return on_every_rank(self.group, self.call, outcome)

    def wait_for(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """The result of `work` on files, from inside a step."""
        if self.group is None:
            return work(*arguments)
        future = self._thread.submit(work, *arguments)
        while True:
            if (left := self._met + _SECONDS_APART - time.monotonic()) <= 0:
                self._meet(_BUSY)
            elif futures.wait([future], left).done:
                return future.result()

    def advance(self, count: int) -> None:
        self._done += count
        if self.group is None:
            self._tell(self._done, self.total)

    def _attempt(self, step: Callable[[], Result]) -> tuple[Result | None, bool]:
        result, self._met = None, time.monotonic()
        try:
            try:
                result = step()
            except Exception as error:
                self._error = self._error or error
            while _BUSY in (states := self._meet(_FAILED if self._error else _DONE)):
                pass
        except _OutOfStep as carrier:
            raise carrier.args[0] from None
        return result, _FAILED in states

    def _meet(self, state: int) -> tuple[int, ...]:
        try:
            rows = on_every_rank(self.group, self.call, lambda: [state, self._done, self.total])
        except Exception as error:
            raise _OutOfStep(error) from None
        self._met = time.monotonic()
        states, done, total = zip(*rows)
        try:
            self._tell(sum(done), sum(total))
        except Exception as error:  # the user's own function
            self._error = self._error or error
        return states

    def _tell(self, done: int, total: int) -> None:
        if self._report is not None and done and (done, total) != self._reported:
            self._reported = done, total
            self._report(done, total)

    def _print(self, done: int, total: int) -> None:
        if done == total or time.monotonic() >= self._printed + _SECONDS_APART:
            self._printed = time.monotonic()
            line = f"{self.call}: {100 * done // total}% of {total / 2**20:,.1f} MiB"
            print(line, file=sys.stderr, flush=True)
