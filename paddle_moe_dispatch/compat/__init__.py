"""Drop-ins for other libraries' functions, with their argument names."""

from .ec_moe import fused_ec_moe
from .flex_dispatcher import MoEFlexTokenDispatcher
from .global_exchange import global_gather, global_scatter
from .paddle_permute import moe_permute, moe_unpermute

__all__ = [
    "MoEFlexTokenDispatcher",
    "fused_ec_moe",
    "global_gather",
    "global_scatter",
    "moe_permute",
    "moe_unpermute",
]
