"""What a transport must do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeVar

from ..._native.exchange import Unpacked
from ..._paddle import paddle
from ..header import Headers
from ..request import Request

Result = TypeVar("Result")


class Pending(Generic[Result]):
    """A transfer that has been started. `wait` gives its result; call it once."""

    def __init__(self, finish: Callable[[], Result]) -> None:
        self.wait = finish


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
    """Moves rows between ranks. Every rank makes the same calls in the same order."""

    checks_itself: bool
    """Whether ranks that differ in `send` or `collect` are found out on the device."""

    def dispatch(self, request: Request) -> Pending[Arrival]:
        """Tokens to their experts' rows. If this raises, the other ranks have not been told, and
        `refuse` must follow. What `wait` raises, it raises on every rank."""

    def refuse(self, error: Exception) -> NoReturn:
        """Join the other ranks' dispatch with `error` in place of tokens, and raise."""

    def send(
        self, path: Path, x: paddle.Tensor, scale: paddle.Tensor | None
    ) -> Pending[list[paddle.Tensor]]:
        """Other tokens along a known path. Gives their rows and those rows' scales."""

    def send_gradient(
        self, path: Path, grad: paddle.Tensor, weighted: Summands | None
    ) -> Pending[list[paddle.Tensor]]:
        """The transpose of `collect`: the gradients of its rows, and of any weights."""

    def collect(
        self, path: Path, summands: Summands, *, per_token: bool = False
    ) -> Pending[paddle.Tensor]:
        """Each token's sum: first on each rank, then over ranks in ascending order. With
        `per_token`, there is already one row for each token that reached this rank."""

    def close(self) -> None: ...
