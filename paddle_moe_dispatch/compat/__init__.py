"""Drop-ins for other libraries' functions, with their argument names."""

from . import deep_ep
from .ec_moe import fused_ec_moe
from .flex_dispatcher import MoEFlexTokenDispatcher
from .global_exchange import global_gather, global_scatter
from .paddle_permute import moe_permute, moe_unpermute
from .paddleformers.blocks import patch
from .paddleformers.trainer import patch_trainer

__all__ = [
    "MoEFlexTokenDispatcher",
    "deep_ep",
    "fused_ec_moe",
    "global_gather",
    "global_scatter",
    "moe_permute",
    "moe_unpermute",
    "patch",
    "patch_trainer",
]
