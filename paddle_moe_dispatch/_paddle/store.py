"""Keeps Paddle's TCP store from aborting the process that serves it, at exit.

The store's thread outlives Paddle's static objects. Each of its log statements uses one of those
the first time that it is reached, so the process aborts if the first client to disconnect does so
during exit. Two clients that disconnect early take the thread through those statements in time.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import struct

from . import paddle


def rehearse_disconnects(port: int) -> None:
    """Leave the store that this process serves on `port`: once in order, and once by a reset."""
    for linger in (struct.pack("ii", 0, 0), struct.pack("ii", 1, 0)):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 5) as one:
            one.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


@functools.cache
def protect_default_store() -> None:
    """Call this once the ranks have started. Rank 0 serves the store, at this address."""
    address = os.environ.get("PADDLE_MASTER") or os.environ.get("PADDLE_TRAINER_ENDPOINTS", "")
    port = address.partition(",")[0].rpartition(":")[2]
    if paddle.distributed.get_rank() == 0 and port.isdigit():
        rehearse_disconnects(int(port))
