"""The communication stream, on which transfers run while the caller's stream computes.

Paddle gives each stream its own pool of memory, and reuses a freed block at once. Two rules keep
that safe. A flight holds its inputs until the caller's stream has been made to wait for it. And it
starts after all that the caller's stream has queued, which covers every use of earlier results.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .._native.functions import leave_room_for_transfers
from .._paddle import allocator_knows_streams, is_capturing, paddle

Result = TypeVar("Result")

_HIGH_PRIORITY = 1
_sides: dict[tuple[int, int], Any] = {}  # by the GPU and the caller's stream
_in_the_air: weakref.WeakSet[Flight[Any]] = weakref.WeakSet()


class Flight(Generic[Result]):
    """Queues `work` on the communication stream. On the CPU and in a CUDA graph it runs in line.
    It does so too under an allocator with one pool, which would give the caller's stream the
    buffers that a transfer still uses.

    `work` must hold its inputs, which must be contiguous: Paddle 2 would take a copy from the
    caller's pool.

    Attributes:
        result: what `work` gave. Only after `land` may other streams use its tensors.
    """

    _work: Callable[[], Result] | None = None

    def __init__(self, work: Callable[[], Result], place: Any) -> None:
        has_side = isinstance(place, paddle.CUDAPlace) and allocator_knows_streams()
        if not has_side or is_capturing():
            self.result = work()
            return
        self._gpu = place
        self._origin = paddle.device.current_stream(self._gpu)
        key = place.get_device_id(), self._origin.stream_base.cuda_stream
        if key not in _sides:
            _sides[key] = paddle.device.Stream(self._gpu, priority=_HIGH_PRIORITY)
        side = _sides[key]
        side.wait_stream(self._origin)
        try:
            with paddle.device.stream_guard(side):
                self.result = work()
        except BaseException:
            self._origin.wait_stream(side)
            raise
        self._done, self._work = side.record_event(), work
        _in_the_air.add(self)
        leave_room_for_transfers(True)

    def land(self) -> Result:
        """Make the current stream wait for the work. The host does not wait."""
        if self._work is not None:
            paddle.device.current_stream(self._gpu).wait_event(self._done)
            self._release()
        return self.result

    def _release(self) -> None:
        self._origin.wait_event(self._done)
        self._work = None
        _in_the_air.discard(self)
        leave_room_for_transfers(bool(_in_the_air))

    def __del__(self) -> None:
        if self._work is not None:
            self._release()
