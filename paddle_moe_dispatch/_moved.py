"""Keeps the import paths of earlier releases working. Pickles name classes by those paths too."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

# Each former module, and the modules that hold its names now. A package comes before its modules.
MOVED: dict[str, list[str]] = {
    "route": ["ops.route"],
    "permutation": ["ops.permutation"],
    "expert_choice": ["ops.expert_choice"],
    "distributed": [],
    "distributed.all_to_all": ["dispatch.all_to_all"],
    "distributed.autograd": ["dispatch.autograd"],
    "distributed.dispatcher": ["dispatch.dispatcher"],
    "distributed.groups": ["comm.groups"],
    "distributed.handle": ["dispatch.handle"],
    "distributed.local_transport": ["_moved"],
    "distributed.local_ranks": ["testing.local_ranks"],
    "distributed.peer_channel": ["dispatch.transports.peer_channel"],
    "distributed.placement": ["dispatch.placement"],
    "nn.checkpoint": ["checkpoint.state"],
    "nn.load": ["training.load"],
    "nn.optimizer": ["training.optimizer"],
    "nn.parallel": ["comm.groups", "training.groups"],
}


class LocalTransport:
    """Part of a one-rank `Dispatcher` that 0.1.0 pickled. It has no state, and is dropped."""


def register() -> None:
    for former, homes in MOVED.items():
        name = f"{__package__}.{former}"
        module = module_from_spec(ModuleSpec(name, None, is_package=not homes))
        for home in homes:
            names = vars(importlib.import_module(f".{home}", __package__))
            vars(module).update({key: one for key, one in names.items() if key[0] != "_"})
        sys.modules[name] = module
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)
