"""Keeps `deep_ep.install()` from outlasting a test."""

import contextlib
import sys

from paddle_moe_dispatch.compat import deep_ep
from support import paddle
from support.internals import core

_MODULES = [
    "paddlefleet_ops",
    "paddlefleet_ops.deep_ep",
    "paddle.distributed.communication.deep_ep",
]


@contextlib.contextmanager
def undoing_install(*callers):
    """Inside, DeepEP's modules and the named `callers` have not been imported."""
    entries = [(sys.modules, name) for name in (*_MODULES, *callers)]
    entries += [(vars(paddle.distributed.communication), "deep_ep"), (vars(core), "Config")]
    for caller in callers:
        package, _, name = caller.rpartition(".")
        entries.append((vars(sys.modules[package]), name))
    before = [table.pop(name, None) for table, name in entries]
    try:
        yield
    finally:
        deep_ep.Buffer.low_latency_transport, deep_ep.Buffer.ranks_per_node = "collective", None
        for (table, name), value in zip(entries, before):
            table.pop(name, None)
            if value is not None:
                table[name] = value
