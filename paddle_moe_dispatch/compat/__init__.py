"""Drop-ins for other libraries' functions, with their argument names."""

from .flex_dispatcher import MoEFlexTokenDispatcher
from .global_exchange import global_gather, global_scatter
from .paddle_permute import moe_permute, moe_unpermute

__all__ = [
    "MoEFlexTokenDispatcher",
    "global_gather",
    "global_scatter",
    "moe_permute",
    "moe_unpermute",
]
