"""A rank's own work in a dispatch. These are never traced, and record no gradients."""

from __future__ import annotations

from typing import NamedTuple

from .functions import FUNCTIONS
from .ops import MaybeTensor, Tensor


class Plan(NamedTuple):
    """Where this rank's tokens go."""

    header: Tensor
    slot_homes: Tensor  # [T, K]: each slot's rank and local expert, in one integer
    send_map: Tensor  # [T, min(K, W)]: each token's rows in the send buffer
    send_ranks: Tensor  # each such row's rank, then -1
    num_dropped: Tensor


class Unpacked(NamedTuple):
    """What arrived, grouped by local expert. The results of `Arrival` in csrc/bindings/wire.h."""

    rows: Tensor
    scales: Tensor  # an empty stand-in if none were sent, as are the weights
    weights: Tensor  # [tokens received, K]
    row_map: Tensor  # the same
    tokens_per_expert: Tensor
    expert_offsets: Tensor
    expert_indices: Tensor
    recv_counts: Tensor


class Payload(NamedTuple):
    """What travels for each token."""

    x: Tensor
    scale: MaybeTensor
    slot_homes: Tensor
    weights: MaybeTensor
    quantizes: bool = False  # `x` travels as float8, with scales


def dispatch_on_one_rank(
    x: Tensor,
    scale: MaybeTensor,
    expert_idx: Tensor,
    weights: MaybeTensor,
    priority: MaybeTensor,
    num_experts: int,
    padding_alignment: int,
    capacity: int,
) -> list[Tensor]:
    """The fields of a `Route`, but in place of its status a CPU tensor: each expert's count, then
    the number of dropped slots. Then the results of `permute`. `weights` are only checked."""
    return FUNCTIONS["dispatch_on_one_rank"](
        x, scale, expert_idx, weights, priority, num_experts, padding_alignment, capacity
    )


def plan(
    x: Tensor,
    scale: MaybeTensor,
    expert_idx: Tensor,
    weights: MaybeTensor,
    priority: MaybeTensor,
    homes: MaybeTensor,
    *,
    num_experts: int,
    num_ranks: int,
    rank: int,
    quantizes: bool,
    capacity: int,
    terms: list[int],
    host_reads: bool,
) -> Plan:
    """`terms` begin the header. With `host_reads`, this raises while a CUDA graph is captured."""
    inputs = (x, scale, expert_idx, weights, priority, homes)
    options = (num_experts, num_ranks, rank, quantizes, capacity, terms, host_reads)
    return Plan(*FUNCTIONS["exchange_plan"](*inputs, *options))


def pack(payload: Payload, send_map: Tensor, num_rows: int) -> Tensor:
    """The send buffer, as bytes."""
    return FUNCTIONS["exchange_pack"](*payload[:4], send_map, num_rows, payload.quantizes)[0]


def fan_out(
    wire: MaybeTensor, like: Payload, first_rank: int, run: int, num_runs: int
) -> list[Tensor]:
    """Sort tokens by the runs of ranks that they go to, from `first_rank` on. The tokens are those
    on `wire`, or else `like`'s own. Gives a `Plan`'s `send_map` and `send_ranks` with runs in place
    of ranks, and each run's count."""
    return FUNCTIONS["exchange_fan_out"](wire, *like[:4], first_rank, run, num_runs, like.quantizes)


def unpack(
    received: Tensor,
    like: Payload,
    headers: Tensor,
    homes: MaybeTensor,
    *,
    num_experts: int,
    num_ranks: int,
    rank: int,
    num_local_experts: int,
    padding_alignment: int,
    num_rows: int,
) -> Unpacked:
    sizes = (num_experts, num_ranks, rank, num_local_experts, padding_alignment, num_rows)
    return Unpacked(
        *FUNCTIONS["exchange_unpack"](received, *like[:4], headers, homes, *sizes, like.quantizes)
    )


def check_send(x: Tensor, scale: MaybeTensor, expert_offsets: Tensor) -> None:
    """Raise what sending these rows would, and do nothing else. The offsets name the device."""
    FUNCTIONS["check_send"](x, scale, expert_offsets)


def check_sum(
    y: Tensor,
    scale: MaybeTensor,
    weights: MaybeTensor,
    float8_format: str,
    row_map: Tensor,
    expert_indices: Tensor,
) -> None:
    """Raise what summing these rows would, and do nothing else."""
    FUNCTIONS["check_sum"](y, scale, row_map, expert_indices, weights, float8_format)
