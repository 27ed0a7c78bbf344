"""Drop-ins for other libraries' functions, with their argument names."""

from .paddle_permute import moe_permute, moe_unpermute

__all__ = ["moe_permute", "moe_unpermute"]
