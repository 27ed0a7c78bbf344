"""The whole model, in every rank's host memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._paddle import paddle
from .._paddle.tensors import from_numpy
from ..comm.agreement import on_every_rank
from ..comm.collectives import broadcast_bytes
from ..comm.groups import Group, world
from . import holders
from .boxes import Box, box_of, index_of, shape_of
from .pieces import ModelPieces, is_split, is_stage_copy
from .windows import Window, for_paddle

State = dict[str, NDArray[Any]]


def gather(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    everyone, found = world() if is_split(model) else None, []
    on_every_rank(everyone, "gather_state_dict", lambda: found.append(ModelPieces(model)))
    pieces = found[0]
    # Unless the model itself is split, a layer's experts come from its own group alone.
    group_of = {
        id(tensor): layer.group
        for layer in pieces.layers.values()
        for tensor in (*layer.experts.parameters(), *layer.experts.buffers())
    }
    groups = [everyone] if everyone else [None, *(one.group for one in pieces.layers.values())]
    windows, state = pieces.weights(), State()
    for group in {id(one): one for one in groups}.values():
        mine = [one for one in windows if everyone or group_of.get(id(one.tensor)) is group]
        _collect(group, mine, state)
    tensors = {}
    for key in [one for one in state if not is_stage_copy(one, state)]:
        values = state.pop(key)
        values = values.astype(pieces.hooked_dtypes.get(key, values.dtype), copy=False)
        tensors[key] = from_numpy(for_paddle(values))
        if values.dtype.name.startswith("float8"):
            tensors[key] = tensors[key].view(values.dtype.name)
    return tensors


def _collect(group: Group | None, windows: list[Window], state: State) -> None:
    """Boxes cross one at a time, so that a GPU never holds more than one."""
    rank, call = 0 if group is None else group.rank, "gather_state_dict"
    listings = on_every_rank(group, call, lambda: holders.listing_of(windows))
    mine: list[holders.Duty] = []

    def choose() -> holders.Listing:
        mine.extend(holders.duties(windows, listings[:rank]))
        return [(p.key, p.whole, one.dtype, box) for one, boxes in mine for p, box in boxes]

    sending = holders.values_of(mine)
    for source, listing in enumerate(on_every_rank(group, call, choose)):
        for key, whole, dtype, bounds in listing:
            box: Box = tuple(map(tuple, bounds))
            values = next(sending)[2] if source == rank else np.empty(shape_of(box), dtype)
            if group is not None:
                data = broadcast_bytes(group, values.reshape(-1).view(np.uint8), source)
                values = data.view(dtype).reshape(values.shape)
            if key not in state:
                state[key] = np.empty(whole, dtype)
            state[key][index_of(box, box_of(whole))] = values
