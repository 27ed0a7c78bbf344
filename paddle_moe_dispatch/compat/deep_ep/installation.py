"""Making DeepEP's import paths lead here."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec

from ... import _arguments as check
from ..._paddle.deep_ep import replace_deep_ep
from .buffer import Buffer
from .low_latency import TRANSPORTS

_OPS = "paddlefleet_ops"
_CALLER = "paddleformers.transformers.fused_a2a"


def install(
    *, low_latency_transport: str = "collective", ranks_per_node: int | str | None = None
) -> None:
    """Have `paddlefleet_ops.deep_ep` and `paddle.distributed.communication.deep_ep` import this
    module, and `paddlefleet_ops.is_deep_ep_available()` be true. Call it before importing code that
    uses DeepEP. If `paddlefleet_ops` is missing, one with only those two names stands in.

    Args:
        low_latency_transport: that of each `Buffer` that names none.
        ranks_per_node: the same.

    Returns:
        Nothing.
    """
    module = sys.modules[__name__.rpartition(".")[0]]
    transport = check.one_of(low_latency_transport, "low_latency_transport", *TRANSPORTS)
    if getattr(sys.modules.get(_CALLER), "deep_ep", module) is not module:
        raise RuntimeError(
            f"{_CALLER} has chosen its DeepEP; call install() before importing PaddleFormers"
        )
    if _OPS not in sys.modules and not importlib.util.find_spec(_OPS):
        sys.modules[_OPS] = importlib.util.module_from_spec(ModuleSpec(_OPS, None, is_package=True))
    vars(importlib.import_module(_OPS)).update(deep_ep=module, is_deep_ep_available=lambda: True)
    sys.modules[f"{_OPS}.deep_ep"] = module
    replace_deep_ep(module)
    Buffer.low_latency_transport, Buffer.ranks_per_node = transport, ranks_per_node
