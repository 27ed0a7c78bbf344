"""Exact, deterministic Mixture-of-Experts token dispatch for PaddlePaddle.

Importing the package registers its operators, and builds them first if need be.
"""

from . import compat
from ._ops import LIBRARY as _LIBRARY
from .distributed.all_to_all import moe_a2a_dispatch
from .distributed.autograd import one_backward_pass
from .distributed.dispatcher import Dispatcher
from .distributed.groups import new_group
from .distributed.handle import Dispatched
from .distributed.peer_channel import PeerOptions
from .expert_choice import expert_choice_route
from .permutation import permute, permute_weights, unpermute
from .route import Route, dispatch_layout, routemap_digest

__version__ = "0.1.0"

__all__ = [
    "Dispatched",
    "Dispatcher",
    "PeerOptions",
    "Route",
    "compat",
    "dispatch_layout",
    "expert_choice_route",
    "library_path",
    "moe_a2a_dispatch",
    "new_group",
    "one_backward_pass",
    "permute",
    "permute_weights",
    "routemap_digest",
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
