"""The patch that puts a drop-in where Paddle's builds for Hopper have DeepEP."""

from __future__ import annotations

import sys
from types import ModuleType

from . import core, paddle


def replace_deep_ep(module: ModuleType) -> None:
    sys.modules["paddle.distributed.communication.deep_ep"] = module
    paddle.distributed.communication.deep_ep = module
    vars(core).setdefault("Config", module.Config)  # FastDeploy takes it from there
