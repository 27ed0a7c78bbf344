"""Exact, deterministic Mixture-of-Experts token dispatch for PaddlePaddle.

Importing the package registers its operators, and builds them first if need be.
"""

from . import _moved, compat
from ._native.library import LIBRARY as _LIBRARY
from .checkpoint.pretrained.families import MODEL_FAMILIES, ModelFamily
from .checkpoint.state import gather_state_dict, load_checkpoint, save_checkpoint
from .comm.groups import new_group, safe_gloo_groups
from .dispatch.all_to_all import moe_a2a_dispatch
from .dispatch.autograd import one_backward_pass
from .dispatch.dispatcher import Dispatcher
from .dispatch.handle import Dispatched
from .dispatch.transports.peer_channel import PeerOptions
from .moving.placements import rebalance
from .nn.experts import SwiGLU
from .nn.fused import FusedMoE
from .nn.layer import MoELayer, moe_layers, set_aux_loss_scale
from .nn.router import ExpertChoiceRouter, TopKRouter
from .ops.expert_choice import expert_choice_route
from .ops.experts import expert_mlp, grouped_matmul
from .ops.permutation import permute, permute_weights, unpermute
from .ops.quantize import dequantize, quantize
from .ops.route import Route, dispatch_layout, routemap_digest
from .ops.router import topk_route
from .training.clipping import clip_grad_norm_
from .training.copies import check_copies
from .training.groups import expert_groups
from .training.load import ExpertLoad, balanced_placement
from .training.optimizer import distributed_optimizer

__version__ = "0.2.0"

_moved.register()

__all__ = [
    "MODEL_FAMILIES",
    "Dispatched",
    "Dispatcher",
    "ExpertChoiceRouter",
    "ExpertLoad",
    "FusedMoE",
    "MoELayer",
    "ModelFamily",
    "PeerOptions",
    "Route",
    "SwiGLU",
    "TopKRouter",
    "balanced_placement",
    "check_copies",
    "clip_grad_norm_",
    "compat",
    "dequantize",
    "dispatch_layout",
    "distributed_optimizer",
    "expert_choice_route",
    "expert_groups",
    "expert_mlp",
    "gather_state_dict",
    "grouped_matmul",
    "library_path",
    "load_checkpoint",
    "moe_a2a_dispatch",
    "moe_layers",
    "new_group",
    "one_backward_pass",
    "permute",
    "permute_weights",
    "quantize",
    "rebalance",
    "routemap_digest",
    "safe_gloo_groups",
    "save_checkpoint",
    "set_aux_loss_scale",
    "topk_route",
    "unpermute",
]


def library_path() -> str:
    """Find the shared library that holds the operators.

    Returns:
        Its path.

    Examples:
        >>> import paddle_moe_dispatch as pmd
        >>> pmd.library_path().endswith(".so")
        True
    """
    return str(_LIBRARY)
