"""The one way to raise on every rank.

Ranks all-gather a record of int32 words. A rank that has failed sends its error in place of what
it meant to send. Every rank reads the same table and raises the same error, so the group stays in
step. All records have one length, so a refusal can answer any call, and ranks that are in
different calls can say so.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._native.tensors import read, upload
from .._paddle import paddle
from . import collectives
from .groups import Group

Result = TypeVar("Result")
Words = NDArray[np.int32]

# The first words of a record: 0 or the kind of error, and the label of the call.
REFUSAL, CALL = 0, 1
# Where an error's text, or a short result, lies. A word for each rank follows.
BODY = slice(32, 32 + 4096)
_BODY_BYTES = 4 * (BODY.stop - BODY.start)
_RESULT_BYTES = 2
_KINDS = (ValueError, TypeError, RuntimeError)
_labels: dict[int, str] = {}


def label(text: str) -> int:
    """A word that stands for `text` in a record."""
    word = zlib.crc32(text.encode(errors="replace")) >> 1
    _labels[word] = text
    return word


# The call of a rank that is about to exchange gradients.
BACKWARD = label("backward")


def text_of(word: int) -> str:
    """The reverse of `label`, for the texts that this rank has seen."""
    return _labels.get(word, f"#{word}")


def record(num_ranks: int, first_words: Sequence[int], body: bytes = b"") -> Words:
    words = np.zeros(BODY.stop + num_ranks, np.int32)
    words[: len(first_words)] = first_words
    words[BODY].view(np.uint8)[: len(body)] = np.frombuffer(body[:_BODY_BYTES], np.uint8)
    return words


def refusal(num_ranks: int, error: Exception) -> Words:
    kind = next((one for one in _KINDS if isinstance(error, one)), RuntimeError)
    text = str(error).strip()
    if type(error) is not kind or not text:
        text = f"{type(error).__name__}: {text}"
    return record(num_ranks, [1 + _KINDS.index(kind)], text.encode(errors="replace"))


def swap(group: Group, words: Words) -> Words:
    """Every rank's record, a row each. Raises as `raise_unless_in_step` does."""
    _, table = gather(group, upload(words, collectives.place_of(group)))
    raise_unless_in_step(table)
    return table


def gather(group: Group, words: paddle.Tensor) -> tuple[paddle.Tensor, Words]:
    """Every rank's record, where the group exchanges and on the host.

    This rank may meet ranks that still wait in a backward pass which it has left. They raise, and
    it waits for their next call.
    """
    while True:
        gathered = collectives.all_gather(group, words)
        table = read(gathered).reshape(group.nranks, -1)
        in_backward = table[:, CALL] == BACKWARD
        if in_backward[group.rank] or not in_backward.any():
            return gathered, table


def refuse(group: Group, error: Exception) -> NoReturn:
    """Send `error` in place of the record that the other ranks wait for. All of them raise it.

    This rank keeps an error of a special class, such as MemoryError, for its caller's handlers.
    """
    try:
        swap(group, refusal(group.nranks, error))
    except _KINDS as shared:
        if type(error) in _KINDS:
            raise shared from error
    raise error


def raise_unless_in_step(table: Words) -> None:
    """Raise if a rank refused, or if the ranks are in different calls."""
    in_backward = table[:, CALL] == BACKWARD
    if in_backward.any() and not in_backward.all():
        raise RuntimeError(
            f"rank {in_backward.argmin()} is not in this backward pass: it raised there, or ran the"
            " forward pass under no_grad, or did not call backward()"
        )
    if table[:, REFUSAL].any():
        refusers = np.flatnonzero(table[:, REFUSAL]).tolist()
        texts = (table[rank, BODY].tobytes().rstrip(b"\0") for rank in refusers)
        problems = {rank: text.decode(errors="replace") for rank, text in zip(refusers, texts)}
        raise _KINDS[table[refusers[0], REFUSAL] - 1](by_rank(problems))
    if (table[:, CALL] != table[0, CALL]).any():
        require_same("the call", [text_of(word) for word in table[:, CALL].tolist()])


def by_rank(problems: dict[int, str]) -> str:
    """A line for each distinct problem, with the first rank that has it."""
    first_ranks: dict[str, int] = {}
    for rank, text in problems.items():
        first_ranks.setdefault(text, rank)
    return "\n".join(f"rank {rank}: {text}" for text, rank in first_ranks.items())


def require_same(meaning: str, values: list[Any]) -> None:
    """Raise unless every rank has the same value, and name one that differs from most."""
    usual = max(dict.fromkeys(values), key=values.count)
    for rank, value in enumerate(values):
        if value != usual:
            raise ValueError(
                f"ranks disagree on {meaning}: rank {rank} has {value} and rank"
                f" {values.index(usual)} has {usual}"
            )


def on_every_rank(group: Group | None, call: str, step: Callable[[], Result]) -> list[Result]:
    """Every rank's result of `step`, which JSON must hold. An error on one is raised on all."""
    if group is None:
        return [step()]
    try:
        text = json.dumps(step()).encode()
    except Exception as error:
        refuse(group, error)
    table = swap(group, record(group.nranks, [0, label(call), len(text)], text))
    sizes, bodies = table[:, _RESULT_BYTES].tolist(), table[:, BODY]
    if max(sizes) > _BODY_BYTES:
        padded = text.ljust(-(-max(sizes) // 4) * 4)
        mine = upload(np.frombuffer(padded, np.int32), collectives.place_of(group))
        bodies = read(collectives.all_gather(group, mine)).reshape(group.nranks, -1)
    return [json.loads(body.tobytes()[:size]) for body, size in zip(bodies, sizes)]
