"""Saving from any layout, and loading in any other."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from .._paddle import paddle
from .._paddle.changes import note_change
from .gathering import gather
from .loading import Load
from .saving import Save
from .team import Progress


def save_checkpoint(
    directory: str | os.PathLike[str],
    model: paddle.nn.Layer,
    optimizer: Any = None,
    extra: Any = None,
    *,
    progress: Progress = False,
) -> None:
    """Save a model, and its optimizer's state, for any number of ranks to load in any layout.

    Every rank must call this. The directory's previous checkpoint is replaced only once the new
    one is whole, and a failure on one rank raises on all.

    Args:
        directory: one that all ranks share. It is made if need be.
        model: the model, bare or wrapped.
        optimizer: its optimizer, bare or wrapped; under sharding, the one whose `step` you call.
            The learning rate's schedule is saved too.
        extra: anything that JSON can hold, such as the step. Rank 0's is kept.
        progress: True to have rank 0 print how far the save is, or a function to call with the
            bytes that all ranks have done and their total.

    Returns:
        None.

    Examples:
        >>> import os, tempfile, paddle_moe_dispatch as pmd
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     pmd.save_checkpoint(directory, pmd.MoELayer(4, 8, 2, 2), extra={"step": 7})
        ...     "checkpoint.json" in os.listdir(directory)
        True
    """
    with Save(Path(directory)) as save:
        save.run(model, optimizer, extra, progress)


def load_checkpoint(
    directory: str | os.PathLike[str],
    model: paddle.nn.Layer,
    optimizer: Any = None,
    *,
    progress: Progress = False,
) -> Any:
    """Load what `save_checkpoint` wrote, whatever the ranks, the placement and the layout were.

    If the model or the optimizer is spread over ranks, every rank must call this, and a refusal on
    one raises on all. Otherwise one rank may call it alone. A refusal changes nothing.

    Args:
        directory: the one that was saved to. `FileNotFoundError` if it holds no checkpoint.
        model: a model of the same structure, shapes and dtypes, bare or wrapped.
        optimizer: one of the type that was saved, or None to load the weights alone.
        progress: as for `save_checkpoint`.

    Returns:
        The `extra` that was saved.

    Examples:
        >>> import tempfile, paddle_moe_dispatch as pmd
        >>> first, second = pmd.MoELayer(4, 8, 2, 2), pmd.MoELayer(4, 8, 2, 2)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     pmd.save_checkpoint(directory, first, extra={"step": 7})
        ...     pmd.load_checkpoint(directory, second)
        {'step': 7}
        >>> first.router.weight.tolist() == second.router.weight.tolist()
        True
    """
    note_change()
    with Load(Path(directory), model, optimizer) as load:
        return load.run(progress)


def gather_state_dict(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """Collect every expert, pipeline stage and tensor-parallel slice, for an unsplit model.

    Every rank must call this, and each gets the whole model in host memory. If that is too much,
    save a checkpoint and load it on one rank.

    Args:
        model: the model, bare or wrapped.

    Returns:
        The state for `set_state_dict` of a copy that was made with `expert_parallel=False`. A
        `FusedMoE`'s is under `MoELayer`'s keys, and a pipeline's under those of a single stage.

    Examples:
        >>> import paddle_moe_dispatch as pmd
        >>> whole = pmd.MoELayer(4, 8, 2, 2, expert_parallel=False)
        >>> whole.set_state_dict(pmd.gather_state_dict(pmd.MoELayer(4, 8, 2, 2)))
        ([], [])
    """
    return gather(model)
