"""Whether a backward pass is running."""

from __future__ import annotations

import sys
from types import FrameType

# The modules of `Tensor.backward`, `paddle.autograd.backward` and `paddle.grad`.
_ENTRIES = {
    "paddle.base.dygraph.tensor_patch_methods",
    "paddle.autograd.backward_mode",
    "paddle.base.dygraph.base",
}


def is_in_backward() -> bool:
    """A forward pass that runs there repeats an earlier one, for some kind of `recompute`.

    Paddle's own flag does not tell: the end of a nested backward pass clears it.
    """
    frame: FrameType | None = sys._getframe()
    while frame:
        if (
            frame.f_code.co_name in ("backward", "grad")
            and frame.f_globals.get("__name__") in _ENTRIES
        ):
            return True
        frame = frame.f_back
    return False
