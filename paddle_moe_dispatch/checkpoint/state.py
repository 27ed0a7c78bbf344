"""Saving from any number of ranks, and loading on any other."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._paddle import paddle
from .._paddle.optimizers import schedule_of
from ..comm.agreement import on_every_rank
from ..comm.collectives import broadcast_bytes
from ..comm.groups import Group, world
from ..nn.layer import MoELayer, moe_layers
from ..training import groups
from ..training.optimizer import unwrap_optimizer
from . import files
from .pieces import ModelPieces, Piece, Pieces, Restorer, as_arrays, as_tensors, experts_prefix

_WEIGHTS, _STATE = ".pdparams", ".pdopt"


def save_checkpoint(
    directory: str | os.PathLike[str],
    model: paddle.nn.Layer,
    optimizer: Any = None,
    extra: Any = None,
) -> None:
    """Save a model, and its optimizer's state, for any number of ranks to load.

    Every rank must call this. The directory's previous checkpoint is replaced only once the new
    one is whole, and a failure on one rank raises on all.

    Args:
        directory: one that all ranks share. It is made if need be.
        model: the model, bare or wrapped.
        optimizer: its optimizer, bare or wrapped. The learning rate's schedule is saved too.
        extra: anything that JSON can hold, such as the step. Rank 0's is kept.

    Returns:
        None.

    Examples:
        >>> import os, tempfile, paddle_moe_dispatch as pmd
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     pmd.save_checkpoint(directory, pmd.MoELayer(4, 8, 2, 1), extra={"step": 7})
        ...     sorted(os.listdir(directory))
        ['checkpoint.json', 'save-000001']
    """
    root, rank = Path(directory), groups.world_rank()
    held: dict[str, Pieces] = {}
    contents: dict[str, Any] = {"extra": extra, "optimizer": None}

    def plan() -> tuple[str | None, dict[str, list[str]]]:
        groups.require_data_parallel("save_checkpoint")
        pieces = ModelPieces(model)
        held[_WEIGHTS] = pieces.weights()
        contents["layers"] = _layers(model)
        if optimizer is not None:
            bare = unwrap_optimizer(optimizer)
            held[_STATE] = pieces.state(bare)
            schedule = schedule_of(bare)
            schedule = None if schedule is None else schedule.state_dict()
            contents["optimizer"] = {"type": type(bare).__name__, "schedule": schedule}
        files.to_json(contents)
        save = files.new_save(root) if rank == 0 else None
        return save, {suffix: list(tensors) for suffix, tensors in held.items()}

    plans = on_every_rank(world(), "save_checkpoint", plan)
    save = str(plans[0][0])

    def write() -> dict[str, Any]:
        """A tensor that several ranks hold is written by the first of them."""
        written = {}
        for suffix, tensors in held.items():
            taken = {key for _, keys in plans[:rank] for key in keys.get(suffix, [])}
            if mine := {key: one for key, one in tensors.items() if key not in taken}:
                name = f"{save}/rank-{rank:05d}{suffix}"
                written[name] = files.write_tensors(root, name, as_tensors(mine))
        return written

    parts = on_every_rank(world(), "save_checkpoint", write)
    contents["files"] = {name: file for part in parts for name, file in part.items()}
    on_every_rank(
        world(),
        "save_checkpoint",
        lambda: files.commit(root, save, contents) if rank == 0 else None,
    )


def load_checkpoint(
    directory: str | os.PathLike[str], model: paddle.nn.Layer, optimizer: Any = None
) -> Any:
    """Load what `save_checkpoint` wrote, whatever the ranks and the placement were.

    If the model's experts are spread, every rank must call this, and a refusal on one raises on
    all. Otherwise one rank may call it alone. A refusal leaves the model's values as they were.

    Args:
        directory: the one that was saved to. `FileNotFoundError` if it holds no checkpoint.
        model: a model of the same structure, shapes and dtypes, bare or wrapped.
        optimizer: one of the type that was saved, or None to load the weights alone.

    Returns:
        The `extra` that was saved.

    Examples:
        >>> import tempfile, paddle_moe_dispatch as pmd
        >>> first, second = pmd.MoELayer(4, 8, 2, 1), pmd.MoELayer(4, 8, 2, 1)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     pmd.save_checkpoint(directory, first, extra={"step": 7})
        ...     pmd.load_checkpoint(directory, second)
        {'step': 7}
        >>> first.router.weight.tolist() == second.router.weight.tolist()
        True
    """
    root = Path(directory)
    manifest: dict[str, Any] = {}
    by_file: dict[str, Pieces] = {}

    def plan() -> None:
        groups.require_data_parallel("load_checkpoint")
        manifest.update(files.read_manifest(root))
        pieces = ModelPieces(model)
        weights, stored = pieces.weights(), files.index(manifest, _WEIGHTS)
        _require_same_layers(model, manifest, set(stored) - set(weights))
        wanted = [(weights, stored)]
        if optimizer is not None:
            wanted.append(_wanted_state(unwrap_optimizer(optimizer), pieces, manifest))
        for some, entries in wanted:
            for key, piece in some.items():
                _require_match(key, piece, entries.get(key))
                by_file.setdefault(entries[key]["file"], {})[key] = piece
        for name in by_file:
            files.verify(root, manifest, name)

    if any(layer.group for layer in moe_layers(model).values()):
        on_every_rank(world(), "load_checkpoint", plan)
    else:
        plan()
    restorer = Restorer()
    for name, some in by_file.items():
        values = paddle.load(str(root / name), return_numpy=True)
        for key, piece in some.items():
            restorer.put(piece, values[key])
    if optimizer is not None and (schedule := schedule_of(unwrap_optimizer(optimizer))) is not None:
        schedule.set_state_dict(manifest["optimizer"]["schedule"])
    return manifest["extra"]


def gather_state_dict(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """Collect every expert, for a copy of the model that was made with `expert_parallel=False`.

    Every rank must call this, and each gets the whole model in host memory. If that is too much,
    save a checkpoint and load it on one rank.

    Args:
        model: the model, bare or wrapped.

    Returns:
        The whole model's state, for `set_state_dict`. A `FusedMoE`'s is under `MoELayer`'s keys.

    Examples:
        >>> import paddle_moe_dispatch as pmd
        >>> whole = pmd.MoELayer(4, 8, 2, 1, expert_parallel=False)
        >>> whole.set_state_dict(pmd.gather_state_dict(pmd.MoELayer(4, 8, 2, 1)))
        ([], [])
    """
    state = dict(as_arrays(ModelPieces(model).weights()))
    for path, layer in moe_layers(model).items():
        if layer.group:
            local = _local_experts(layer)
            keys = [key for key in state if _expert_of(key, path) in local]
            state.update(_from_every_rank(layer.group, {key: state[key] for key in keys}))
    return {key: paddle.to_tensor(state.pop(key), place=paddle.CPUPlace()) for key in list(state)}


def _from_every_rank(group: Group, mine: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Every rank's arrays. They cross one at a time, so that a GPU never holds more than one."""
    listing = {key: (one.shape, one.dtype.str) for key, one in mine.items()}
    arrays = {}
    for rank, theirs in enumerate(on_every_rank(group, "gather_state_dict", lambda: listing)):
        for key, (shape, dtype) in theirs.items():
            values = mine[key] if rank == group.rank else np.empty(shape, dtype)
            data = broadcast_bytes(group, values.reshape(-1).view(np.uint8), rank)
            arrays[key] = data.view(dtype).reshape(shape)
    return arrays


def _layers(model: paddle.nn.Layer) -> dict[str, Any]:
    return {path: {"num_experts": one.num_experts} for path, one in moe_layers(model).items()}


def _expert_of(key: str, path: str) -> str | None:
    """The id in `key`, if it belongs to an expert of the layer at `path`."""
    prefix = experts_prefix(path)
    return key[len(prefix) :].partition(".")[0] if key.startswith(prefix) else None


def _local_experts(layer: MoELayer) -> set[str]:
    return set(map(str, layer.dispatcher.local_experts))


def _wanted_state(
    optimizer: Any, pieces: ModelPieces, manifest: dict[str, Any]
) -> tuple[Pieces, dict[str, Any]]:
    saved, kind = manifest["optimizer"], type(optimizer).__name__
    if saved is None or saved["type"] != kind:
        found = "no optimizer" if saved is None else saved["type"]
        raise ValueError(f"the checkpoint holds the state of {found}; expected {kind}")
    if schedule_of(optimizer) is not None and saved["schedule"] is None:
        raise ValueError(
            "the checkpoint holds no learning-rate schedule, but the optimizer has one"
        )
    stored = files.index(manifest, _STATE)
    # A parameter that was frozen when it was saved starts with fresh state.
    known = {key.rpartition("/")[0] for key in stored}
    return pieces.state(optimizer, only=known), stored


def _require_same_layers(model: paddle.nn.Layer, manifest: dict[str, Any], spare: set[str]) -> None:
    """`spare` are the stored keys that this rank lacks, which must be other ranks' experts."""
    for path, layer in moe_layers(model).items():
        found = manifest["layers"].get(path, {}).get("num_experts", "no")
        if found != layer.num_experts:
            raise ValueError(
                f"the checkpoint has {found} experts at {path!r}; the model has {layer.num_experts}"
            )
        not_elsewhere = {None, *_local_experts(layer)}
        spare = {key for key in spare if _expert_of(key, path) in not_elsewhere}
    if spare:
        raise ValueError(f"the checkpoint has {min(spare)}, which the model lacks")


def _require_match(key: str, piece: Piece, entry: dict[str, Any] | None) -> None:
    if entry is None:
        raise ValueError(f"the checkpoint lacks {key}")
    for field, expected in files.describe(piece.shape, piece.tensor.dtype).items():
        if entry[field] != expected:
            raise ValueError(
                f"{key} has {field} {entry[field]} in the checkpoint; the model has {expected}"
            )
