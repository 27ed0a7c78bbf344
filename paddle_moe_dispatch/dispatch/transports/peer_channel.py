"""Opening and closing the memory through which the peer transport's ranks reach each other."""

from __future__ import annotations

import atexit
import itertools
import math
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..._arguments import MAX_ROWS, integer
from ..._native import peer
from ..._native.functions import UNSET
from ..._native.tensors import empty
from ..._paddle import current_place, paddle
from ...comm.agreement import on_every_rank, require_same
from ...comm.groups import Group
from ..placement import Placement

_CLOSING_SECONDS = 10.0
_CALL = 'Dispatcher(transport="peer")'


@dataclass(frozen=True)
class PeerOptions:
    """The keywords of `Dispatcher(transport="peer")`.

    Attributes:
        max_tokens: the most tokens that a rank dispatches at once.
        max_rows: N. By default the worst case, in which every slot names this rank's experts.
        max_token_bytes: room for one token in an inbox: its row, scales, ids and weights.
        num_buffers: the most results that may be alive at once; one more raises. None is no bound.
        timeout: the seconds that a GPU waits for another rank.
        num_sms: the most blocks that an exchange's kernels run.

    Examples:
        >>> import paddle_moe_dispatch as pmd
        >>> pmd.PeerOptions(max_tokens=4096).inbox_bytes(num_ranks=8) // 2**20
        544
    """

    max_tokens: int
    max_rows: int | None = None
    max_token_bytes: int = 17 * 1024
    num_buffers: int | None = None
    timeout: float = 300.0
    num_sms: int | None = None

    def __post_init__(self) -> None:
        for name, low in [("max_tokens", 1), ("max_token_bytes", 32)]:
            object.__setattr__(self, name, integer(getattr(self, name), name, low, MAX_ROWS))
        for name, low in [("max_rows", 0), ("num_buffers", 1), ("num_sms", 1)]:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, integer(getattr(self, name), name, low, MAX_ROWS))
        if not isinstance(self.timeout, (int, float)) or not 0 < self.timeout < 1e9:
            raise ValueError(f"timeout is {self.timeout!r}; expected a number of seconds above 0")

    def inbox_bytes(self, num_ranks: int) -> int:
        """The GPU memory that each rank sets aside for tokens."""
        return num_ranks * self.max_tokens * self.max_token_bytes


class Channel:
    """One Dispatcher's hold on the shared memory. Those of equal size on a group share it."""

    def __init__(self, options: PeerOptions, place: Any, key: object) -> None:
        self.number, self.options, self.place, self.key = next(_numbers), options, place, key
        self.meets_to_close = False

    def open(self, rank: int, num_ranks: int, shared: Channel | None = None) -> str:
        """Returns its IPC handles, as text."""
        options = self.options
        handles = peer.open_channel(
            self.number,
            shared=shared.number if shared else UNSET,
            device=self.place.get_device_id(),
            rank=rank,
            num_ranks=num_ranks,
            max_tokens=options.max_tokens,
            token_bytes=options.max_token_bytes,
            timeout_ns=math.ceil(options.timeout * 1e9),
            max_blocks=options.num_sms or 0,
            max_results=options.num_buffers or UNSET,
        )
        _open[self.number] = self
        return handles.hex()

    def close(self) -> None:
        if _open.pop(self.number, None):
            seconds = min(self.options.timeout, _CLOSING_SECONDS) * self.meets_to_close
            on_gpu = empty([1], paddle.int32, self.place)
            peer.close(self.number, on_gpu, math.ceil(seconds * 1e9))


_numbers = itertools.count()
_open: dict[int, Channel] = {}


@atexit.register
def close_all() -> None:
    for channel in list(_open.values()):
        channel.close()


class InProcessGroup(Group):
    """One of several ranks in this process, for tests and benchmarks. Each needs its own stream."""

    def __init__(self, rank: int, channels: list[Channel]) -> None:
        super().__init__(rank, -1, list(range(len(channels))))
        self.channel = channels[rank]

    @classmethod
    def create(cls, num_ranks: int, **options: Any) -> list[InProcessGroup]:
        channels = [Channel(PeerOptions(**options), _gpu_place(), None) for _ in range(num_ranks)]
        for rank, channel in enumerate(channels):
            channel.open(rank, num_ranks)
        peer.connect_in_process([channel.number for channel in channels])
        return [cls(rank, channels) for rank in range(num_ranks)]


def options_of(group: Group | None, given: dict[str, Any]) -> PeerOptions:
    return group.channel.options if isinstance(group, InProcessGroup) else PeerOptions(**given)


def connect(group: Group | None, placement: Placement, options: PeerOptions) -> Channel:
    """Every rank gets a channel, or every rank raises."""
    if isinstance(group, InProcessGroup):
        return group.channel
    try:
        _require_agreement(group, placement, options)
        return _open_channel(group, options)
    except RuntimeError as error:
        raise RuntimeError(
            f'{error}. transport="peer" needs GPUs on one host that can reach each other\'s memory;'
            ' use transport="collective" instead'
        ) from error


def _key(group: Group | None, options: PeerOptions) -> object:
    """Channels of equal keys share their memory."""
    sizes = (options.max_tokens, options.max_token_bytes)
    return (group.id if group else None, _gpu_place().get_device_id(), *sizes)


def _shared_channel(key: object) -> Channel | None:
    return next((one for one in _open.values() if one.key == key), None)


def _require_agreement(group: Group | None, placement: Placement, options: PeerOptions) -> None:
    def describe() -> dict[str, Any]:
        return {
            "host": _host(),
            "num_experts": placement.num_experts,
            "max_tokens": options.max_tokens,
            "max_token_bytes": options.max_token_bytes,
            "max_rows": options.max_rows,
            "whether a Dispatcher of this size is open": bool(
                _shared_channel(_key(group, options))
            ),
        }

    facts = on_every_rank(group, _CALL, describe)
    for rank, other in enumerate(facts):
        if other["host"] != facts[0]["host"]:
            raise RuntimeError(f"ranks 0 and {rank} are on different hosts")
    for name in facts[0]:
        require_same(name, [one[name] for one in facts])


def _open_channel(group: Group | None, options: PeerOptions) -> Channel:
    rank, num_ranks = (group.rank, group.nranks) if group else (0, 1)
    channel = Channel(options, _gpu_place(), _key(group, options))
    shared = _shared_channel(channel.key)
    try:
        handles = on_every_rank(group, _CALL, lambda: channel.open(rank, num_ranks, shared))
        if shared is None:
            _map_inboxes(group, channel, handles)
    except Exception:
        channel.close()
        raise
    channel.meets_to_close = True
    return channel


def _map_inboxes(group: Group | None, channel: Channel, handles: list[str]) -> None:
    joined = np.frombuffer(bytes.fromhex("".join(handles)), np.uint8)
    on_host = paddle.to_tensor(joined, place=paddle.CPUPlace())
    try:
        on_every_rank(group, _CALL, lambda: peer.connect(channel.number, on_host))
    except Exception:  # no rank may free its inbox while another maps it
        on_every_rank(group, _CALL, lambda: peer.disconnect(channel.number))
        raise


def _gpu_place() -> Any:
    if not isinstance(current_place(), paddle.CUDAPlace):
        raise RuntimeError(f"the current device is {paddle.get_device()}, not a GPU")
    return current_place()


def _host() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text().strip() if boot.exists() else socket.gethostname()
