"""A Dispatcher's calls on one rank. They are plain operators, so they trace and export."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arguments import paired
from .._native import exchange, ops
from .._paddle import paddle
from ..ops.quantize import quantize, through_float8
from .handle import Counts, Dispatched, Handle
from .request import Request
from .transports.base import Path


def dispatch(request: Request, owner: object, leading_shape: list[Any]) -> Dispatched:
    x, scale, ids, placement, weights, alignment, capacity, priority = request[:8]
    if request.widens:
        x = through_float8(x)
    elif request.quantizes:
        x, scale = quantize(x)
    if paddle.in_dynamic_mode():
        row_map, counts, offsets, indices, num_dropped, on_host, y, y_scale = (
            exchange.dispatch_on_one_rank(
                x, scale, ids, weights, priority, placement.num_experts, alignment, capacity
            )
        )
    else:
        row_map, counts, offsets, indices, num_dropped, _ = ops.routemap_digest(
            ids, priority, None, placement.num_experts, alignment, capacity
        )
        y, y_scale = ops.permute(x, scale, row_map, indices)
        on_host = None
    read_counts = partial(_counts, on_host, placement.owners)
    path = Path(row_map, indices, offsets)
    handle = Handle(owner, 0, leading_shape, path, counts, num_dropped, weights, read_counts)
    return Dispatched(paired(y, y_scale, scale), handle)


def send(x: paddle.Tensor, scale: paddle.Tensor | None, handle: Handle, widens: bool) -> Dispatched:
    x = through_float8(x) if widens else x
    y, y_scale = ops.permute(x, scale, handle.path.row_map, handle.path.expert_indices)
    return Dispatched(paired(y, y_scale, scale), handle)


def _counts(on_host: paddle.Tensor | None, owners: NDArray[np.int64]) -> Counts:
    if on_host is None:
        raise RuntimeError("a traced dispatch has no counts on the host; use expert_offsets")
    words = on_host.numpy()
    return Counts(words[None, :-1], words[-1:], owners)
