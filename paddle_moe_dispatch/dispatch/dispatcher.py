"""`Dispatcher`: tokens to their experts, and the experts' results back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any, NoReturn

from .. import _arguments as check
from .._arguments import Rows
from .._native.tensors import dense
from .._paddle import dtype_name, paddle
from .._paddle.tracing import untraced
from ..comm import agreement
from ..comm.groups import Group, resolve
from ..ops import quantize as float8
from ..ops.permutation import float8_attribute, sum_rows
from ..ops.shapes import unflatten
from . import one_rank
from .across_ranks import AcrossRanks
from .handle import Dispatched, Handle
from .nodes import Traffic, node_size, traffic_of
from .pending import Pending
from .placement import Holders, Placement
from .request import Request
from .tokens import flatten_like, flatten_tokens
from .transports.base import Summands
from .transports.collective import CollectiveTransport
from .transports.peer import PeerTransport
from .transports.peer_channel import PeerOptions, options_of
from .transports.two_level import TwoLevelTransport

PEER_OPTIONS = tuple(field.name for field in fields(PeerOptions))


class Dispatcher:
    """Sends tokens to their experts' ranks, and sums the experts' results back.

    Every rank of the group makes the same calls in the same order. If any rank needs gradients,
    every rank must call `backward()`. On one rank the calls trace and export.

    Args:
        num_experts: E, at most 4,096.
        group: the ranks. None is the default group, or a single rank if none was started.
        padding_alignment: each expert's rows are rounded up to a multiple of this.
        placement: the rank of each expert, or a list of ranks that each hold a copy of it and share
            its slots evenly. By default rank r owns `[r * E / W, (r + 1) * E / W)`.
        transport: `"collective"`, or `"peer"` for the GPUs of one host. That writes into the other
            GPUs' memory and has the host read nothing, so N is fixed, rows past
            `expert_offsets[-1]` are unspecified, and `sent.check()` reports errors. All ranks must
            then make the Dispatcher together.
        always_check: compare the ranks' inputs in every call, so that a bad or differing one
            raises on all ranks. On a GPU each check makes the host wait, so by default only the
            first eight calls of `combine` and `dispatch(handle=)` have one, and none with `"peer"`.
            On the CPU, every call has one.
        ranks_per_node: send a token to each other node once, where a node is a run of this many
            ranks, and each node's sum back once. `"auto"` goes by the ranks' hosts.
        float8_dispatch: float rows travel as float8, and arrive in their own dtype again. Sums and
            gradients travel as they are. One rank rounds alike.
        **options: for `"peer"`, the fields of `PeerOptions`. It needs `max_tokens`.

    Attributes:
        num_experts: E.
        num_ranks: W.
        rank: this rank, in the group.
        placement: the rank of each expert, or the ranks of its copies.
        local_experts: the ids of this rank's experts, ascending.
        padding_alignment: as given.
        name: a text that you may set, at first empty. Ranks that call Dispatchers of different
            names raise.
        num_parts: in how many dispatches you send one batch, at first 1. Ranks that differ raise.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> dispatcher = pmd.Dispatcher(num_experts=2)
        >>> x, ids = paddle.to_tensor([[1.0], [2.0]]), paddle.to_tensor([[1, 0], [1, -1]])
        >>> sent = dispatcher.dispatch(x, ids, paddle.to_tensor([[0.5, 0.25], [1.0, 0.0]]))
        >>> sent.tokens.tolist(), sent.tokens_per_expert_list
        ([[1.0], [1.0], [2.0]], [1, 2])
        >>> dispatcher.combine(sent.tokens * 4, sent.handle).tolist()
        [[3.0], [8.0]]
    """

    num_parts = 1
    float8_dispatch = False
    keeps_float8 = False  # a layer's: `float8_dispatch` then gives a pair and `sent.stand_in`
    _levels = 0  # the size of a node, if rows cross in two levels

    def __init__(
        self,
        num_experts: int,
        group: Group | None = None,
        padding_alignment: int = 1,
        placement: Sequence[Holders] | None = None,
        transport: str = "collective",
        *,
        always_check: bool = False,
        ranks_per_node: int | str | None = None,
        float8_dispatch: bool = False,
        **options: Any,
    ) -> None:
        check.one_of(transport, "transport", "collective", "peer")
        ranks = resolve(group)
        self.rank: int = ranks.rank if ranks else 0
        self.num_ranks: int = ranks.nranks if ranks else 1
        try:
            check.known_options(options, PEER_OPTIONS, "Dispatcher")
            if options and transport != "peer":
                raise TypeError(f"{next(iter(options))} is an option of transport='peer' only")
            self.padding_alignment = check.integer(padding_alignment, "padding_alignment", 1)
            self._placement = Placement(num_experts, self.num_ranks, placement)
            always_check = check.flag(always_check, "always_check")
            self.float8_dispatch = check.flag(float8_dispatch, "float8_dispatch")
            self._node_size = node_size(ranks, ranks_per_node)
            if transport == "peer" and (self._node_size or self.num_ranks) < self.num_ranks:
                raise ValueError(
                    f"ranks_per_node is {self._node_size}, but transport='peer' serves one node;"
                    " use 'collective'"
                )
            peer_options = options_of(ranks, options) if transport == "peer" else None
        except Exception as error:
            if ranks and transport == "peer":  # the other ranks are waiting to connect
                agreement.refuse(ranks, error)
            raise
        self.num_experts = self._placement.num_experts
        self._take(self._placement)
        self.name = ""
        self._ranks: AcrossRanks | None = None
        if peer_options:
            peer = PeerTransport(ranks, self._placement, peer_options)
            self._ranks = AcrossRanks(ranks, peer, always_check)
        elif ranks and 1 < (size := self._node_size or 1) < self.num_ranks:
            self._levels = size
            self._ranks = AcrossRanks(ranks, TwoLevelTransport(ranks, size), always_check)
        elif ranks:
            self._ranks = AcrossRanks(ranks, CollectiveTransport(ranks), always_check)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if vars(self).pop("_transport", None):  # pickled by 0.1.0, which could on one rank only
            self.padding_alignment = vars(self).pop("_alignment")
            self.name, self._ranks = "", None

    @untraced
    def dispatch(
        self,
        x: Rows,
        expert_idx: paddle.Tensor | None = None,
        weights: paddle.Tensor | None = None,
        *,
        capacity: int | None = None,
        priority: paddle.Tensor | None = None,
        handle: Handle | None = None,
        quantize: bool = False,
    ) -> Dispatched:
        """Send each token to its experts. Bad input on one rank raises on all of them. With the
        peer transport and no `always_check`, the others raise only in `sent.check()`.

        Args:
            x: `[..., H]` of any dtype, or float8 rows with their scales `(x, scale)`.
            expert_idx: int32 or int64 `[..., K]`, or `[...]`. -1 is an empty slot.
            weights: floats of the ids' shape, which `combine` applies.
            capacity: the most slots that this rank sends to one expert.
            priority: floats of the ids' shape: an expert over capacity keeps the highest.
            handle: in place of all the above but `x`, an earlier route to send along. An error
                then reaches the other ranks only if the call is checked; see `always_check`.
            quantize: send and give `quantize(x)`. `x` must not need a gradient.

        Returns:
            What arrived here. Differentiable in `x` and `weights`.
        """
        if handle is not None:
            others = expert_idx, weights, capacity, priority
            rows, scale, widens = self._tokens_along(x, handle, others, quantize)
            if ranks := self._across():
                return ranks.run(partial(ranks.send, rows, scale, handle, self.name, widens))
            return one_rank.send(rows, scale, handle, widens)
        request, shape = self._request(x, expert_idx, weights, capacity, priority, quantize)
        if ranks := self._across():
            return ranks.run(partial(ranks.dispatch, request, self, shape))
        return one_rank.dispatch(request, self, shape)

    @untraced
    def dispatch_async(
        self,
        x: Rows,
        expert_idx: paddle.Tensor | None = None,
        weights: paddle.Tensor | None = None,
        *,
        capacity: int | None = None,
        priority: paddle.Tensor | None = None,
        handle: Handle | None = None,
        quantize: bool = False,
    ) -> Pending[Dispatched]:
        """Start a `dispatch` on the communication stream. It raises what that would.

        Args:
            x, expert_idx, weights, capacity, priority, handle, quantize: as for `dispatch`.

        Returns:
            An object whose `wait()` gives `dispatch`'s result.
        """
        if not (ranks := self._across()):
            sent = self.dispatch(
                x,
                expert_idx,
                weights,
                capacity=capacity,
                priority=priority,
                handle=handle,
                quantize=quantize,
            )
            return Pending(sent)
        if handle is not None:
            others = expert_idx, weights, capacity, priority
            rows, scale, widens = dense(self._tokens_along(x, handle, others, quantize))
            start = partial(ranks.send, rows, scale, handle, self.name, widens)
            return ranks.run_async(start)
        request, shape = self._request(x, expert_idx, weights, capacity, priority, quantize)
        return ranks.run_async(partial(ranks.dispatch, Request(*dense(request)), self, shape))

    def _request(
        self, x: Rows, expert_idx: Any, weights: Any, capacity: Any, priority: Any, quantize: Any
    ) -> tuple[Request, list[Any]]:
        try:
            quantizes, widens = self._float8(x, quantize)
            rows, scale, shape = flatten_tokens(x)
            request = Request(
                rows,
                scale,
                flatten_like(check.per_slot(expert_idx, "expert_idx"), "expert_idx", shape),
                self._placement,
                flatten_like(weights, "weights", shape),
                self.padding_alignment,
                check.optional_integer(capacity, "capacity", 0),
                flatten_like(priority, "priority", shape),
                quantizes,
                widens,
                self.name,
                self._levels,
                self.num_parts,
                self._ranks is not None and self._ranks.guard.always,
                self.keeps_float8,
            )
        except Exception as error:
            self._refuse(error, along_route=False)
        return request, shape

    def _tokens_along(
        self, x: Rows, handle: Handle, others: Sequence[Any], quantize: Any
    ) -> tuple[paddle.Tensor, paddle.Tensor | None, bool]:
        try:
            if not all(one is None for one in others):
                raise ValueError("a handle fixes expert_idx, weights, capacity and priority")
            quantizes, widens = self._float8(x, quantize)
            rows, scale, shape = flatten_tokens(
                float8.quantize(x) if quantizes and not widens else x
            )
            self._require_own(handle)
            if paddle.in_dynamic_mode() and shape != handle.leading_shape:
                raise ValueError(
                    f"x has leading shape {shape}; expected the handle's {handle.leading_shape}"
                )
        except Exception as error:
            self._refuse(error, along_route=True)
        return rows, scale, widens

    def _float8(self, x: Rows, quantize: Any) -> tuple[bool, bool]:
        """Whether `x` is quantised, and whether it is then widened again."""
        if quantize is not False and check.flag(quantize, "quantize"):
            float8.quantizable(x)
            return True, False
        widens = self.float8_dispatch and not isinstance(x, (tuple, list)) and _is_float(x)
        return widens, widens

    @untraced
    def combine(
        self, y: Rows, handle: Handle, *, weighted: bool = True, float8_format: str | None = None
    ) -> paddle.Tensor:
        """Sum each token's rows on each rank, round, then sum in ascending rank.

        Ranks must agree on `y`'s width and dtype. See `always_check` for when that is checked.

        Args:
            y: `[N, H]`, row for row as `dispatch` gave them; H is free. Float8, bare or as a pair,
                gives bfloat16.
            handle: from `dispatch`.
            weighted: False leaves the weights out.
            float8_format: as in `unpermute`, for float8 rows that are held as uint8.

        Returns:
            `[..., H]`, in the leading shape of the dispatched `x`. Differentiable in `y` and the
            weights. Across ranks it has `stop_gradient=False` unless under `no_grad`, since
            another rank may need this one to call `backward()`.
        """
        summands = self._summands(y, handle, weighted, float8_format)
        if ranks := self._across():
            return ranks.run(partial(ranks.combine, summands, handle, self.name))
        out = sum_rows(*summands, handle.path.row_map, handle.path.expert_indices)
        return unflatten(out, handle.leading_shape)

    @untraced
    def combine_async(
        self, y: Rows, handle: Handle, *, weighted: bool = True, float8_format: str | None = None
    ) -> Pending[paddle.Tensor]:
        """Start a `combine` on the communication stream. It raises what that would.

        Args:
            y, handle, weighted, float8_format: as for `combine`.

        Returns:
            An object whose `wait()` gives `combine`'s result.
        """
        if not (ranks := self._across()):
            return Pending(self.combine(y, handle, weighted=weighted, float8_format=float8_format))
        summands = Summands(*dense(self._summands(y, handle, weighted, float8_format)))
        return ranks.run_async(partial(ranks.combine, summands, handle, self.name))

    def _summands(self, y: Rows, handle: Handle, weighted: Any, float8_format: Any) -> Summands:
        try:
            self._require_own(handle)
            rows, scale = check.rows_and_scale(y, "y")
            weights = handle.live_weights() if check.flag(weighted, "weighted") else None
            return Summands(rows, scale, weights, float8_attribute(rows, float8_format))
        except Exception as error:
            self._refuse(error, along_route=True)

    @property
    def traffic(self) -> Traffic | None:
        """The bytes that this rank has sent so far, `within_node` and `between_nodes`. Without
        `ranks_per_node`, a node is a host. None with the peer transport."""
        if not (self._ranks and self._ranks.group):
            return Traffic(0, 0)
        by_rank = self._ranks.transport.bytes_sent
        return None if by_rank is None else traffic_of(self._ranks.group, self._node_size, by_rank)

    @contextmanager
    def guard(self, handle: Handle | Pending[Any] | None = None) -> Iterator[None]:
        """Pass an error in your own code on to the other ranks, which would otherwise wait.

        Args:
            handle: None for code that comes before a `dispatch`, such as a router. For code that
                comes before a `combine` or a `dispatch(handle=)`, such as the experts, that call's
                handle, or the pending dispatch that will give it; the call must then be a checked
                one (see `always_check`).

        Returns:
            A context manager. If the code inside raises, the other ranks raise in that next call,
            which this rank must then leave out. The group stays usable.
        """
        try:
            yield
        except Exception as error:
            self._refuse(error, along_route=handle is not None)

    def check_placement(self, placement: Sequence[Holders] | None) -> list[Any]:
        """Raise unless `set_placement` would take this.

        Args:
            placement: as for the constructor.

        Returns:
            The same, in the form of the attribute `placement`.
        """
        return Placement(self.num_experts, self.num_ranks, placement).as_list()

    def set_placement(self, placement: Sequence[Holders] | None) -> None:
        """Send later dispatches by another placement. For a layer's Dispatcher, use `rebalance`.

        Args:
            placement: as for the constructor, and the same on every rank.
        """
        self._take(Placement(self.num_experts, self.num_ranks, placement))
        if self._ranks and isinstance(self._ranks.transport, PeerTransport):
            self._ranks.transport = self._ranks.transport.placed(self._placement)

    def _take(self, placement: Placement) -> None:
        self._placement = placement
        self.placement: list[Any] = placement.as_list()
        self.local_experts: list[int] = placement.experts_of(self.rank).tolist()

    def close(self) -> None:
        """Free the peer transport's memory. All ranks close together; exit does it too."""
        if self._ranks:
            self._ranks.transport.close()

    def _across(self) -> AcrossRanks | None:
        """None where plain operators serve. While tracing, they serve one rank's peer transport."""
        if self._ranks and (self.num_ranks > 1 or paddle.in_dynamic_mode()):
            return self._ranks
        return None

    def _refuse(self, error: Exception, *, along_route: bool) -> NoReturn:
        if self._ranks:
            self._ranks.guard.refuse(error, along_route=along_route)
        raise error

    def _require_own(self, handle: Any) -> None:
        if not isinstance(handle, Handle):
            raise TypeError(f"handle is of type {type(handle).__name__}; expected sent.handle")
        if handle.owner is not self:
            raise ValueError("the handle comes from another Dispatcher")


def _is_float(x: Any) -> bool:
    return dtype_name(check.tensor(x, "x").dtype) in check.FLOATS
