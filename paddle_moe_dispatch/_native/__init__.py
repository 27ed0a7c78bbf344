"""The compiled library: its build, and a typed wrapper for each of its functions.

This package is the only place that spells an operator's name.
"""

from .._paddle import paddle
from .library import direct
from .tensors import all_readable

if not direct.configure(paddle.is_grad_enabled, all_readable):
    raise ImportError(
        f"paddle_moe_dispatch does not know the autograd nodes of Paddle {paddle.__version__}."
        " Upgrade it, or use Paddle 2.6 to 3.3."
    )
