"""The exchange: one collective of headers, one read by the host, one collective of rows.

A token crosses to a rank once, with its scales, ids and weights behind its row, and is copied to
that rank's experts on arrival.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._arguments import MAX_ROWS, Rows, paired
from .._native.ops import UNSET, call
from .._paddle import eager_only, paddle
from .._paddle.tensors import plain, read, reshape, upload
from ..comm import collectives
from ..comm.groups import Group
from .autograd import Tie, record
from .header import Headers, Terms, dtype_code, refusal
from .placement import Placement


class Request(NamedTuple):
    """What one rank brings."""

    x: paddle.Tensor
    scale: paddle.Tensor | None
    expert_idx: paddle.Tensor
    placement: Placement
    weights: paddle.Tensor | None = None
    padding_alignment: int = 1
    capacity: int = UNSET
    priority: paddle.Tensor | None = None


class Plan(NamedTuple):
    """Where this rank's tokens go. The results of `pmd_exchange_plan`."""

    header: paddle.Tensor
    slot_homes: paddle.Tensor  # [T, K]: each slot's rank and local expert
    send_map: paddle.Tensor  # [T, min(K, W)]: each token's rows in the send buffer
    send_ranks: paddle.Tensor  # each such row's rank, then -1
    num_dropped: paddle.Tensor


class Unpacked(NamedTuple):
    """What came off the wire. The results of `Arrival` in csrc/ops/wire.h."""

    rows: paddle.Tensor
    scales: paddle.Tensor  # a stand-in if none were sent, as are the weights
    weights: paddle.Tensor  # [tokens received, K]
    row_map: paddle.Tensor  # the same
    tokens_per_expert: paddle.Tensor
    expert_offsets: paddle.Tensor
    expert_indices: paddle.Tensor
    recv_counts: paddle.Tensor


@dataclass(frozen=True)
class Path:
    """How this rank's tokens crossed to the other ranks, and so how sums come back."""

    group: Group
    send_map: paddle.Tensor
    all_send_ranks: paddle.Tensor  # the plan's, with its -1s at the end
    tokens_sent: list[int]  # by rank
    tokens_received: list[int]

    @cached_property
    def send_ranks(self) -> paddle.Tensor:
        """One for each row of the send buffer. A forward dispatch never asks for it."""
        return self.all_send_ranks[: sum(self.tokens_sent)]

    def out(self, rows: paddle.Tensor) -> paddle.Tensor:
        return collectives.all_to_all(self.group, rows, self.tokens_sent, self.tokens_received)

    def back(self, rows: paddle.Tensor) -> paddle.Tensor:
        return collectives.all_to_all(self.group, rows, self.tokens_received, self.tokens_sent)

    def sum_over_ranks(self, rows: paddle.Tensor) -> paddle.Tensor:
        """Sum what came back for each token, in ascending rank."""
        return call("pmd_sum_rows", rows, self.send_map, self.send_ranks)[0]


@dataclass(frozen=True)
class Arrival:
    """What one rank gets."""

    request: Request
    unpacked: Unpacked
    num_dropped: paddle.Tensor
    headers: Headers
    path: Path
    tie: Tie | None

    @property
    def tokens(self) -> Rows:
        return paired(self.unpacked.rows, self.unpacked.scales, self.request.scale)


def require_eager() -> None:
    if not paddle.in_dynamic_mode():
        raise RuntimeError(
            "an exchange across ranks is no operator, so it cannot be traced or exported. Run it"
            " in dynamic mode, or gather the experts onto one rank."
        )


@eager_only
def exchange(group: Group, make_request: Callable[[], Request]) -> Arrival:
    """The request is made here, so that whatever `make_request` raises, or the operators refuse,
    is raised on every rank."""
    require_eager()
    try:
        request = make_request()
        collectives.require_place(group, request.x, "x")
        x = plain(request.x)
        planned = plan(request, x, host_reads=True)
    except Exception as error:
        words = upload(refusal(error, group.nranks), collectives.place_of(group))
        Headers(read(collectives.all_gather(group, words)), group.nranks)  # raises, as on all ranks
        raise
    gathered = collectives.all_gather(group, planned.header)
    headers = Headers(read(gathered), group.nranks)

    placement = request.placement
    num_rows = rows_per_rank(headers, placement)[group.rank]
    sent, received = headers.tokens[group.rank].tolist(), headers.tokens[:, group.rank].tolist()
    path = Path(group, planned.send_map, planned.send_ranks, sent, received)
    planes = (x, request.scale, planned.slot_homes, request.weights)
    wire = path.out(call("pmd_exchange_pack", *planes, path.send_map, sum(sent))[0])
    experts = (
        placement.num_experts,
        group.nranks,
        group.rank,
        len(placement.experts_of(group.rank)),
    )
    inputs = (wire, *planes, gathered, placement.homes(x.place))
    unpacked = Unpacked(
        *call("pmd_exchange_unpack", *inputs, *experts, request.padding_alignment, num_rows)
    )
    unpacked, tie = _with_gradients(request, unpacked, headers, path)
    return Arrival(request, unpacked, planned.num_dropped, headers, path, tie)


def plan(request: Request, x: paddle.Tensor, host_reads: bool) -> Plan:
    """`x` is the request's, made plain."""
    placement = request.placement
    inputs = (x, request.scale, request.expert_idx, request.weights, request.priority)
    attributes = (placement.num_experts, placement.num_ranks, request.capacity, _terms(request))
    return Plan(
        *call("pmd_exchange_plan", *inputs, placement.homes(x.place), *attributes, host_reads)
    )


def _terms(request: Request) -> list[int]:
    def width(tensor: paddle.Tensor | None) -> int:
        return min(tensor.shape[1], MAX_ROWS) if tensor is not None and tensor.ndim == 2 else 1

    grad_enabled = paddle.is_grad_enabled()
    terms = Terms(
        refusal=0,
        num_experts=request.placement.num_experts,
        hidden=width(request.x),
        top_k=width(request.expert_idx),
        dtype=dtype_code(request.x),
        scale_dtype=dtype_code(request.scale),
        scale_width=width(request.scale),
        weights_dtype=dtype_code(request.weights),
        placement=request.placement.checksum,
        padding_alignment=min(request.padding_alignment, MAX_ROWS),
        grad_enabled=grad_enabled,
        x_needs_grad=grad_enabled and not request.x.stop_gradient,
        weights_need_grad=grad_enabled
        and request.weights is not None
        and not request.weights.stop_gradient,
    )
    return [int(term) for term in terms]


def rows_per_rank(headers: Headers, placement: Placement) -> list[int]:
    """Each rank's N. All ranks check all of them, so that all raise if one is too large."""
    alignments = np.array([terms.padding_alignment for terms in headers.terms])[placement.owners]
    padded = -(-headers.slots.sum(axis=0, dtype=np.int64) // alignments) * alignments
    rows = np.bincount(placement.owners, padded, placement.num_ranks).astype(np.int64)
    slots = headers.tokens.sum(axis=0, dtype=np.int64) * headers.terms[0].top_k
    for counts, what in ((rows, "rows"), (slots, "slots")):
        if counts.max() > MAX_ROWS:
            raise ValueError(
                f"rank {counts.argmax()} would receive {counts.max()} {what};"
                " expected fewer than 2^31"
            )
    return list(rows.tolist())


def _with_gradients(
    request: Request, unpacked: Unpacked, headers: Headers, path: Path
) -> tuple[Unpacked, Tie | None]:
    """The backward pass sums on the experts' rank, sends back, and sums over ranks."""
    inputs = {}  # by the field of `unpacked` that each became
    if headers.x_needs_grad:
        inputs["rows"] = request.x
    if headers.weights_need_grad:
        inputs["weights"] = request.weights
    if not inputs:
        return unpacked, None
    shapes = {name: list(one.shape) for name, one in inputs.items()}
    route = (unpacked.row_map, unpacked.expert_indices)

    def backward(grads: Sequence[paddle.Tensor]) -> list[paddle.Tensor]:
        found = []
        for (name, shape), grad in zip(shapes.items(), grads):
            per_token = call("pmd_sum_rows", grad, *route)[0] if name == "rows" else grad
            found.append(reshape(path.sum_over_ranks(path.back(per_token)), shape))
        return found

    results = [getattr(unpacked, name) for name in inputs]
    recorded, tie = record(list(inputs.values()), results, backward)
    return unpacked._replace(**dict(zip(inputs, recorded))), tie
