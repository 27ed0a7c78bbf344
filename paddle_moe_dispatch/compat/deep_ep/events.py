"""DeepEP's events.

DeepEP gives each group a communication stream. Here a call runs on the caller's stream, and that
stream's order is kept by events: each call waits for the group's last one. On the CPU a call has
ended when it returns, so an event holds nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..._paddle import current_place, is_capturing, paddle

# By group id, the CUDA events that the group's next call waits for.
_tails: dict[int, tuple[Any, ...]] = {}


def _on_gpu() -> bool:
    return isinstance(current_place(), paddle.CUDAPlace)


def _record(stream: Any = None) -> tuple[Any, ...]:
    return ((stream or paddle.device.current_stream()).record_event(),) if _on_gpu() else ()


def _tail(group_id: int) -> tuple[Any, ...]:
    """A graph that is being captured cannot wait for an event from outside it."""
    return () if is_capturing() else _tails.get(group_id, ())


class EventHandle:
    """A point on the GPU's streams: by default, all that is now queued on the current one."""

    def __init__(self, cuda_events: tuple[Any, ...] | None = None) -> None:
        self.cuda_events = _record() if cuda_events is None else cuda_events

    def current_stream_wait(self) -> None:
        for event in self.cuda_events:
            if _on_gpu():
                paddle.device.current_stream().wait_event(event)
            else:  # the program has moved to the CPU since
                event.synchronize()

    def calc_stream_wait(self, group_idx: int) -> None:
        """Paddle computes on the current stream, whatever the group."""
        self.current_stream_wait()

    def comm_stream_wait(self, group_idx: int) -> None:
        if is_capturing():
            self.current_stream_wait()
        else:
            _tails[group_idx] = _tail(group_idx) + self.cuda_events


class EventOverlap:
    """What each call gives back to wait on. Leaving a `with` block on it waits too.

    Attributes:
        event: an `EventHandle`, or None if there is nothing to wait for.
        extra_tensors: kept alive as long as this is.

    Examples:
        >>> import paddle
        >>> from paddle_moe_dispatch.compat import deep_ep
        >>> with deep_ep.Buffer.capture():
        ...     overlapped = paddle.ones([2]) * 2
    """

    def __init__(
        self, event: EventHandle | None = None, extra_tensors: Sequence[Any] | None = None
    ) -> None:
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self) -> None:
        """Have the current stream wait for the event."""
        if self.event is not None:
            self.event.current_stream_wait()

    def calc_stream_wait(self, group_idx: int) -> None:
        """The same, since Paddle computes on the current stream."""
        self.current_stream_wait()

    def comm_stream_wait(self, group_idx: int) -> None:
        """Have the next call on the group of this id wait for the event."""
        if self.event is not None:
            self.event.comm_stream_wait(group_idx)

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *_: object) -> None:
        self.current_stream_wait()


def get_event_from_calc_stream(group_id: int) -> EventOverlap:
    """An event after all that is queued on the current stream."""
    return EventOverlap(EventHandle())


def get_event_from_comm_stream(group_id: int) -> EventOverlap:
    """An event after the calls that have been made on the group of this id."""
    return EventOverlap(EventHandle(None if is_capturing() else _tail(group_id)))


def get_event_from_custom_stream(stream: Any) -> EventOverlap:
    """An event after all that is queued on `stream`, a `paddle.device.Stream`'s `stream_base`."""
    wrapped = paddle.device.Stream(stream_base=stream) if _on_gpu() else None
    return EventOverlap(EventHandle(_record(wrapped)))


class Runtime:
    """The part of DeepEP's `Buffer.runtime` that its callers use."""

    def __init__(self, group_id: int) -> None:
        self._group_id = group_id

    def get_comm_stream(self) -> Any:
        """The current stream's `stream_base`, once it waits for the group. None on the CPU."""
        get_event_from_comm_stream(self._group_id).current_stream_wait()
        return paddle.device.current_stream().stream_base if _on_gpu() else None


@contextmanager
def in_turn(group_id: int) -> Iterator[EventOverlap]:
    """Run a call after the group's last one. The event that this yields is set when it ends."""
    EventHandle(_tail(group_id)).current_stream_wait()
    done = EventOverlap()
    yield done
    done.event = EventHandle()
    if not is_capturing():
        _tails[group_id] = done.event.cuda_events
