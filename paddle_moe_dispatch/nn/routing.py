"""A layer's call of its router, which may be the user's own."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import _arguments as check
from .._native.tensors import zeros
from .._paddle import paddle
from .._paddle.tracing import eager_only, untraced
from ..ops.padding import clear_padding
from ..ops.shapes import zeros_after
from .router import cleared_for, is_ours


class Routed(NamedTuple):
    """Tokens and their choices, before any capacity."""

    x: paddle.Tensor  # with zeros on padding
    rows: paddle.Tensor  # the same, as [T, H]
    expert_idx: paddle.Tensor
    weights: paddle.Tensor
    is_token: paddle.Tensor | None  # bool [T], if there may be padding
    is_filler: bool  # there were no tokens, and one row of padding stands in
    # At most one of these two. The logits come where the layer has to compute the losses.
    aux_loss: paddle.Tensor | None
    logits: paddle.Tensor | None


@untraced
def route(
    router: Any, x: paddle.Tensor, seq_lens: Any, mask: paddle.Tensor | None, needs_logits: bool
) -> Routed:
    if is_filler := paddle.in_dynamic_mode() and 0 in list(x.shape):
        x, mask = _filler(x)
        seq_lens = None
    lengths = () if seq_lens is None else (seq_lens,)
    if (needs_logits or seq_lens is not None or mask is not None) and is_ours(router):
        x, is_token = cleared_for(router, x, seq_lens, mask)
        # Only the router's hooks have a use for `lengths` now.
        routed = router(x, *lengths, mask=is_token, is_cleared=True, with_logits=needs_logits)
        last = routed[2] if len(routed) == 3 else None
        aux_loss, logits = (None, last) if needs_logits else (last, None)
        return Routed(x, _as_matrix(x), routed[0], routed[1], is_token, is_filler, aux_loss, logits)

    # What `seq_lens` means is up to a router of the user's own.
    masks = {} if mask is None or is_filler else {"mask": mask}
    x, is_token = clear_padding(x, None, masks.get("mask"))
    routed = router(x, *lengths, **masks)
    if not isinstance(routed, (tuple, list)) or len(routed) not in (2, 3):
        raise TypeError(
            f"the router gave a {type(routed).__name__}; expected (expert_idx, weights) or"
            " (expert_idx, weights, aux_loss)"
        )
    expert_idx = _as_matrix(check.tensor(routed[0], "the router's expert_idx"))
    weights = _as_matrix(check.tensor(routed[1], "the router's weights"))
    if is_filler:
        expert_idx = paddle.full_like(expert_idx, -1)
    aux_loss = routed[2] if len(routed) == 3 else None
    return Routed(x, _as_matrix(x), expert_idx, weights, is_token, is_filler, aux_loss, None)


@eager_only
def _filler(x: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """One row of padding, and its mask. On no rows Paddle's kernels fail or give no gradients, and
    other ranks wait for those."""
    row = zeros_after(x, [1] * (x.ndim - 1) + [x.shape[-1]])
    return row, zeros([1], paddle.bool, row.place)


def _as_matrix(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape([-1, tensor.shape[-1]])
