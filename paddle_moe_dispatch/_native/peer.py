"""The peer transport's channels and rounds. See csrc/bindings/peer_*.cc. A channel is a number."""

from __future__ import annotations

from typing import NamedTuple

from .exchange import Payload, Plan, Unpacked
from .functions import FUNCTIONS
from .ops import MaybeTensor, Tensor


class Route(NamedTuple):
    """What each round along one dispatch's route takes."""

    channel: int
    state: Tensor  # PeerRoute in csrc/kernels/peer/peer.h
    send_map: Tensor
    row_map: Tensor
    expert_indices: Tensor
    expert_offsets: Tensor


def open_channel(
    channel: int,
    *,
    shared: int,
    device: int,
    rank: int,
    num_ranks: int,
    max_tokens: int,
    token_bytes: int,
    timeout_ns: int,
    max_blocks: int,
    max_results: int,
) -> bytes:
    """Open it on the memory of channel `shared`, or on its own. Returns its IPC handles."""
    sizes = (rank, num_ranks, max_tokens, token_bytes, timeout_ns, max_blocks, max_results)
    return bytes(FUNCTIONS["peer_open"](channel, shared, device, *sizes)[0].numpy())


def connect(channel: int, handles: Tensor) -> None:
    FUNCTIONS["peer_connect"](channel, handles)


def connect_in_process(channels: list[int]) -> None:
    FUNCTIONS["peer_connect_here"](channels)


def disconnect(channel: int) -> None:
    FUNCTIONS["peer_disconnect"](channel)


def close(channel: int, on_gpu: Tensor, timeout_ns: int) -> None:
    FUNCTIONS["peer_close"](channel, on_gpu, timeout_ns)


def follow(channel: int, on_gpu: Tensor) -> None:
    """Have the current stream wait for the channel's last round."""
    FUNCTIONS["peer_follow"](channel, on_gpu)


def check(channel: int) -> None:
    """Wait for the last round, and raise if the channel has stopped."""
    FUNCTIONS["peer_check"](channel)


def dispatch(
    channel: int,
    payload: Payload,
    plan: Plan,
    homes: MaybeTensor,
    *,
    num_experts: int,
    num_local_experts: int,
    padding_alignment: int,
    num_rows: int,
) -> tuple[Unpacked, Tensor, Tensor]:
    """What arrived, every rank's header, and the route's state."""
    maps = (plan.header, plan.send_map, plan.send_ranks, homes)
    sizes = (num_experts, num_local_experts, padding_alignment, num_rows, payload.quantizes)
    *parts, headers, state = FUNCTIONS["peer_dispatch"](channel, *payload[:4], *maps, *sizes)
    return Unpacked(*parts), headers, state


def refuse(channel: int, header: Tensor, num_experts: int) -> None:
    FUNCTIONS["peer_refuse"](channel, header, num_experts)


def send(route: Route, x: Tensor, scale: MaybeTensor, *, is_result: bool) -> list[Tensor]:
    """Rows and their scales. A result counts against `num_buffers`; a gradient does not."""
    return FUNCTIONS["peer_outward"](*route, x, scale, is_result)


def weighted_sum_gradients(
    route: Route, out_grad: Tensor, y: Tensor, scale: MaybeTensor, weights: Tensor, float8: str
) -> list[Tensor]:
    return FUNCTIONS["peer_outward_weighted"](*route, out_grad, y, scale, weights, float8)


def collect(
    route: Route, y: Tensor, scale: MaybeTensor, weights: MaybeTensor, float8_format: str
) -> Tensor:
    return FUNCTIONS["peer_homeward"](*route, y, scale, weights, float8_format)[0]
