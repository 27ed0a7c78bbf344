"""`Dispatcher`: tokens to their experts, and the experts' results back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NoReturn

from .. import _arguments as check
from .._arguments import Rows
from .._paddle import paddle
from .._paddle.tracing import untraced
from ..comm import agreement
from ..comm.groups import Group, resolve
from ..ops.permutation import float8_attribute, sum_rows
from ..ops.shapes import flatten, reshape, shape_of
from . import one_rank
from .across_ranks import AcrossRanks
from .handle import Dispatched, Handle
from .placement import Placement
from .request import Request
from .transports.base import Summands
from .transports.collective import CollectiveTransport
from .transports.peer import PeerTransport
from .transports.peer_channel import PeerOptions, options_of

PEER_OPTIONS = tuple(field.name for field in fields(PeerOptions))


class Dispatcher:
    """Sends tokens to their experts' ranks, and sums the experts' results back.

    Every rank of the group makes the same calls in the same order. If any rank needs gradients,
    every rank must call `backward()`. On one rank the calls trace and export.

    Args:
        num_experts: E, at most 4,096.
        group: the ranks. None is the default group, or a single rank if none was started.
        padding_alignment: each expert's rows are rounded up to a multiple of this.
        placement: the rank of each expert. By default rank r owns `[r * E / W, (r + 1) * E / W)`.
        transport: `"collective"`, or `"peer"` for the GPUs of one host. That writes into the other
            GPUs' memory and has the host read nothing, so N is fixed, rows past
            `expert_offsets[-1]` are unspecified, and `sent.check()` reports errors. All ranks must
            then make the Dispatcher together.
        always_check: compare the ranks' inputs in every call, so that a bad or differing one
            raises on all ranks. On a GPU each check makes the host wait, so by default only the
            first eight calls of `combine` and `dispatch(handle=)` have one, and none with `"peer"`.
            On the CPU, every call has one.
        **options: for `"peer"`, the fields of `PeerOptions`. It needs `max_tokens`.

    Attributes:
        num_experts: E.
        num_ranks: W.
        rank: this rank, in the group.
        placement: the rank of each expert.
        local_experts: the ids of this rank's experts, ascending.
        padding_alignment: as given.
        name: a text that you may set, at first empty. Ranks that call Dispatchers of different
            names raise.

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

    def __init__(
        self,
        num_experts: int,
        group: Group | None = None,
        padding_alignment: int = 1,
        placement: Sequence[int] | None = None,
        transport: str = "collective",
        *,
        always_check: bool = False,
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
            peer_options = options_of(ranks, options) if transport == "peer" else None
        except Exception as error:
            if ranks and transport == "peer":  # the other ranks are waiting to connect
                agreement.refuse(ranks, error)
            raise
        self.num_experts = self._placement.num_experts
        self.placement: list[int] = self._placement.owners.tolist()
        self.local_experts: list[int] = self._placement.experts_of(self.rank).tolist()
        self.name = ""
        self._ranks: AcrossRanks | None = None
        if peer_options:
            peer = PeerTransport(ranks, self._placement, peer_options)
            self._ranks = AcrossRanks(ranks, peer, always_check)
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

        Returns:
            What arrived here. Differentiable in `x` and `weights`.
        """
        if handle is not None:
            return self._send(x, handle, (expert_idx, weights, capacity, priority))
        try:
            rows, scale, shape = _flatten_tokens(x)
            request = Request(
                rows,
                scale,
                _flatten(check.per_slot(expert_idx, "expert_idx"), "expert_idx", shape),
                self._placement,
                _flatten(weights, "weights", shape),
                self.padding_alignment,
                check.optional_integer(capacity, "capacity", 0),
                _flatten(priority, "priority", shape),
                self.name,
            )
        except Exception as error:
            self._refuse(error, along_route=False)
        return (self._across() or one_rank).dispatch(request, self, shape)

    def _send(self, x: Rows, handle: Handle, others: Sequence[Any]) -> Dispatched:
        try:
            if not all(one is None for one in others):
                raise ValueError("a handle fixes expert_idx, weights, capacity and priority")
            rows, scale, shape = _flatten_tokens(x)
            self._require_own(handle)
            if paddle.in_dynamic_mode() and shape != handle.leading_shape:
                raise ValueError(
                    f"x has leading shape {shape}; expected the handle's {handle.leading_shape}"
                )
        except Exception as error:
            self._refuse(error, along_route=True)
        if ranks := self._across():
            return ranks.send(rows, scale, handle, self.name)
        return one_rank.send(rows, scale, handle)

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
        try:
            self._require_own(handle)
            rows, scale = check.rows_and_scale(y, "y")
            weights = handle.live_weights() if check.flag(weighted, "weighted") else None
            float8 = float8_attribute(rows, float8_format)
        except Exception as error:
            self._refuse(error, along_route=True)
        if ranks := self._across():
            out = ranks.combine(Summands(rows, scale, weights, float8), handle, self.name)
        else:
            path = handle.path
            out = sum_rows(rows, scale, weights, float8, path.row_map, path.expert_indices)
        shape = handle.leading_shape
        return out if len(shape) == 1 else reshape(out, [*shape, out.shape[1]])

    @contextmanager
    def guard(self, handle: Handle | None = None) -> Iterator[None]:
        """Pass an error in your own code on to the other ranks, which would otherwise wait.

        Args:
            handle: None for code that comes before a `dispatch`, such as a router. For code that
                comes before a `combine` or a `dispatch(handle=)`, such as the experts, that call's
                handle; the call must then be a checked one (see `always_check`).

        Returns:
            A context manager. If the code inside raises, the other ranks raise in that next call,
            which this rank must then leave out. The group stays usable.
        """
        try:
            yield
        except Exception as error:
            self._refuse(error, along_route=handle is not None)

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


def _flatten_tokens(x: Rows) -> tuple[paddle.Tensor, paddle.Tensor | None, list[Any]]:
    """Rows, scales and the leading shape, whose unknown sizes are tensors while tracing."""
    rows, scale = check.rows_and_scale(x, "x")
    shape = list(rows.shape)[:-1]
    if len(shape) == 1:
        return rows, scale, shape
    if not shape:
        raise ValueError(f"x has shape {list(rows.shape)}; expected [..., H] with a leading axis")
    return _flatten(rows, "x", shape), _flatten(scale, "scale", shape), shape_of(rows)[:-1]


def _flatten(tensor: Any, name: str, leading: list[Any]) -> paddle.Tensor | None:
    if tensor is None:
        return None
    check.tensor(tensor, name)
    if len(leading) == 1:
        return tensor
    if paddle.in_dynamic_mode() and list(tensor.shape[: len(leading)]) != leading:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; expected it to begin with {leading}, as x does"
        )
    return flatten(tensor, len(leading))
