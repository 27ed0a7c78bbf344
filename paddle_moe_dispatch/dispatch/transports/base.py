"""What a transport must do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from ..._native.exchange import Unpacked
from ..._paddle import paddle
from ..header import Headers
from ..request import Request


class Path(NamedTuple):
    """The route of one dispatch, along which later rows go out and sums come back."""

    row_map: paddle.Tensor  # [tokens that reached this rank, K]
    expert_indices: paddle.Tensor
    expert_offsets: paddle.Tensor
    link: Any = None  # the transport's own record of how tokens crossed
    checksum: int = 0  # the same on every rank, where the host knows the route


class Arrival(NamedTuple):
    """What a dispatch brought to this rank."""

    unpacked: Unpacked
    num_dropped: paddle.Tensor
    path: Path
    read_headers: Callable[[], Headers]
    headers: Headers | None  # if the host has read them already


class Summands(NamedTuple):
    """The experts' rows, and how to sum them."""

    rows: paddle.Tensor
    scale: paddle.Tensor | None = None
    weights: paddle.Tensor | None = None
    float8_format: str = ""


class Transport(Protocol):
    """Moves rows between ranks. Every rank makes the same calls in the same order, which queue
    their work on the current stream."""

    checks_itself: bool
    """Whether ranks that differ in `send` or `collect` are found out on the device."""

    @property
    def place(self) -> Any:
        """Where the rows must lie."""

    @property
    def bytes_sent(self) -> NDArray[np.int64] | None:
        """By rank, so far. None if the host does not know."""

    def prepare(self, request: Request) -> Callable[[], Arrival]:
        """Gives the function that takes tokens to their experts' rows, and raises on all ranks
        or none. If this raises, the other ranks have not been told, and `refuse` must follow."""

    def refuse(self, error: Exception) -> NoReturn:
        """Join the other ranks' dispatch with `error` in place of tokens, and raise."""

    def send(
        self, path: Path, x: paddle.Tensor, scale: paddle.Tensor | None
    ) -> list[paddle.Tensor]:
        """Other tokens along a known path. Gives their rows and those rows' scales."""

    def send_gradient(
        self, path: Path, grad: paddle.Tensor, weighted: Summands | None
    ) -> list[paddle.Tensor]:
        """The transpose of `collect`: the gradients of its rows, and of any weights."""

    def collect(self, path: Path, summands: Summands, *, per_token: bool = False) -> paddle.Tensor:
        """Each token's sum: first on each rank, then over ranks in ascending order. With
        `per_token`, there is already one row for each token that reached this rank."""

    def close(self) -> None: ...
