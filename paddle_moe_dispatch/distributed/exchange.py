"""The exchange: one collective of headers, one read by the host, one collective of rows.

A token crosses to a rank once, with its scales, ids and weights behind its row, and is copied to
that rank's experts on arrival.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .._arguments import MAX_ROWS
from .._ops import UNSET, call
from .._paddle import eager_only, paddle
from . import collectives
from .autograd import Tie, record
from .groups import Group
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


@dataclass(frozen=True)
class Path:
    """How this rank's tokens reached the experts' rows, and so how sums come back."""

    group: Group
    send_map: paddle.Tensor  # [T, min(K, W)]: each token's rows in the send buffer
    send_ranks: paddle.Tensor  # each such row's rank, then -1
    send_counts: list[int]
    recv_counts: list[int]
    row_map: paddle.Tensor  # [tokens received, K]
    expert_indices: paddle.Tensor

    def send_indices(self) -> paddle.Tensor:
        return self.send_ranks[: sum(self.send_counts)]

    def out(self, rows: paddle.Tensor) -> paddle.Tensor:
        return collectives.all_to_all(self.group, rows, self.send_counts, self.recv_counts)

    def back(self, rows: paddle.Tensor) -> paddle.Tensor:
        return collectives.all_to_all(self.group, rows, self.recv_counts, self.send_counts)

    def sum_over_ranks(self, rows: paddle.Tensor) -> paddle.Tensor:
        """Sum what came back for each token, in ascending rank."""
        return call("pmd_sum_rows", rows, self.send_map, self.send_indices())[0]


@dataclass(frozen=True)
class Arrival:
    """What one rank gets."""

    y: paddle.Tensor
    scale: paddle.Tensor | None
    slot_weights: paddle.Tensor | None  # [tokens received, K]
    tokens_per_expert: paddle.Tensor
    expert_offsets: paddle.Tensor
    recv_counts: paddle.Tensor
    num_dropped: paddle.Tensor
    headers: Headers
    placement: Placement
    path: Path
    tie: Tie | None = None


def require_eager() -> None:
    if not paddle.in_dynamic_mode():
        raise RuntimeError(
            "an exchange across ranks reads its counts on the host, so it cannot be traced or"
            " exported. Run it in dynamic mode, or gather the experts onto one rank."
        )


@eager_only
def exchange(group: Group, make_request: Callable[[], Request]) -> Arrival:
    """Whatever `make_request` raises, or the operators refuse, is raised on every rank."""
    require_eager()
    try:
        request = make_request()
        collectives.require_place(group, request.x, "x")
        x, weights = request.x.detach().contiguous(), request.weights
        homes = request.placement.homes(x.place)
        header, slot_homes, send_map, send_ranks, num_dropped = plan(request, x, host_reads=True)
    except Exception as error:
        words = paddle.to_tensor(refusal(error, group.nranks), place=collectives.place_of(group))
        Headers(collectives.all_gather(group, words).numpy(), group.nranks)
        raise
    gathered = collectives.all_gather(group, header)
    headers = Headers(gathered.numpy(), group.nranks)
    num_rows = rows_per_rank(headers, request.placement)[group.rank]
    send_counts = headers.tokens[group.rank].tolist()
    recv_counts = headers.tokens[:, group.rank].tolist()

    planes = (x, request.scale, slot_homes, weights)
    wire = call("pmd_exchange_pack", *planes, send_map, sum(send_counts))[0]
    wire = collectives.all_to_all(group, wire, send_counts, recv_counts)
    y, scale, slot_weights, row_map, counts, offsets, indices, counts_by_source = call(
        "pmd_exchange_unpack",
        *(wire, *planes, gathered, homes, request.placement.num_experts, group.nranks, group.rank),
        *(len(request.placement.experts_of(group.rank)), request.padding_alignment, num_rows),
    )
    arrival = Arrival(
        y,
        None if request.scale is None else scale,
        None if weights is None else slot_weights,
        counts,
        offsets,
        counts_by_source,
        num_dropped,
        headers,
        request.placement,
        Path(group, send_map, send_ranks, send_counts, recv_counts, row_map, indices),
    )
    if headers.x_needs_grad or headers.weights_need_grad:
        return _with_gradients(request, arrival)
    return arrival


def plan(request: Request, x: paddle.Tensor, host_reads: bool) -> list[paddle.Tensor]:
    """The header, each slot's home, the send buffer's row map, its rows' ranks, and the slots
    dropped. `x` is the request's, made contiguous."""
    placement = request.placement
    inputs = (x, request.scale, request.expert_idx, request.weights, request.priority)
    attributes = (placement.num_experts, placement.num_ranks, request.capacity, _terms(request))
    return call("pmd_exchange_plan", *inputs, placement.homes(x.place), *attributes, host_reads)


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


def _with_gradients(request: Request, arrival: Arrival) -> Arrival:
    """The backward pass sums on the experts' rank, sends back, and sums over ranks."""
    path, inputs = arrival.path, {}
    if arrival.headers.x_needs_grad:
        inputs["y"] = request.x
    if arrival.headers.weights_need_grad:
        inputs["slot_weights"] = request.weights
    shapes = {name: one.shape for name, one in inputs.items()}

    def backward(grads: Sequence[paddle.Tensor]) -> list[paddle.Tensor]:
        found = []
        for (name, shape), grad in zip(shapes.items(), grads):
            if name == "y":
                grad = call("pmd_sum_rows", grad, path.row_map, path.expert_indices)[0]
            summed = path.sum_over_ranks(path.back(grad))
            found.append(summed if summed.shape == shape else summed.reshape(shape))
        return found

    results = [getattr(arrival, name) for name in inputs]
    recorded, tie = record(list(inputs.values()), results, backward)
    return replace(arrival, tie=tie, **dict(zip(inputs, recorded)))
