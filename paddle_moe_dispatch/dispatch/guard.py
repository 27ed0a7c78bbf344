"""Keeps the ranks of one Dispatcher in step when a call fails on some of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from .._paddle import is_capturing, paddle
from .._paddle.tracing import eager_only
from ..comm import agreement
from ..comm.groups import Group
from .header import Terms, require_agreement
from .transports.base import Transport

# How many of a Dispatcher's calls along a known route are checked where that makes a GPU wait.
FIRST_CALLS = 8


class Guard:
    """A dispatch always swaps headers, so it can always pass an error on. `combine` and
    `dispatch(handle=)` need no header, and swap one only when they are checked."""

    def __init__(self, group: Group | None, transport: Transport, always_check: bool) -> None:
        self._group, self._transport = group, transport
        self._checks_left = 0 if transport.checks_itself else FIRST_CALLS
        self.always = always_check or (
            not transport.checks_itself and group is not None and group.backend == "GLOO"
        )

    @eager_only
    def refuse(self, error: Exception, *, along_route: bool) -> NoReturn:
        """Raise `error`, on every rank if the call that the others are in can tell them."""
        if paddle.in_dynamic_mode() and not along_route:
            self._transport.refuse(error)
        if paddle.in_dynamic_mode() and self._group and self.is_checking():
            agreement.refuse(self._group, error)
        raise error

    def check(self, find_terms: Callable[[], Terms]) -> None:
        """Before a call along a known route. `find_terms` raises if this rank's input is bad."""
        if not (self._group and self.is_checking()):
            return
        try:
            words = agreement.record(self._group.nranks, find_terms())
        except Exception as error:
            agreement.refuse(self._group, error)
        require_agreement(agreement.swap(self._group, words))
        # Only a check that passed counts, since every rank is sure to have made that one.
        self._checks_left = max(self._checks_left - 1, 0)

    def check_backward(self, route: int) -> None:
        """Before gradients cross. A rank that has left the backward pass says so in its next call,
        whose header this one meets. A transport that checks itself sends no such header."""
        if self.always and not self._transport.checks_itself:
            self.check(lambda: Terms(call=agreement.BACKWARD, route=route))

    def is_checking(self) -> bool:
        return (self.always or self._checks_left > 0) and not is_capturing()
