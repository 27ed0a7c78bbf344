"""A drop-in for Paddle's `deep_ep` that runs on any GPU and on the CPU. See docs/deep_ep.md."""

from .buffer import Buffer
from .config import Config
from .events import (
    EventHandle,
    EventOverlap,
    get_event_from_calc_stream,
    get_event_from_comm_stream,
    get_event_from_custom_stream,
)
from .installation import install

__all__ = [
    "Buffer",
    "Config",
    "EventHandle",
    "EventOverlap",
    "get_event_from_calc_stream",
    "get_event_from_comm_stream",
    "get_event_from_custom_stream",
    "install",
]
