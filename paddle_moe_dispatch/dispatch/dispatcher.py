"""`Dispatcher`: tokens to their experts, and the experts' results back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import _arguments as check
from .._arguments import Rows
from .._paddle import paddle, untraced
from .._paddle.tensors import flatten, reshape
from ..comm.groups import Group, resolve
from .exchange import Request
from .handle import Dispatched, Handle, Transport, live_weights
from .one_rank import LocalTransport
from .placement import Placement
from .transports.collective import CollectiveTransport
from .transports.peer import PeerTransport


class Dispatcher:
    """Sends tokens to their experts' ranks, and sums the experts' results back.

    Every rank of the group makes the same calls in the same order, and runs a backward pass if any
    does. On one rank the calls trace and export.

    Args:
        num_experts: E, at most 4,096.
        group: the ranks. None is the default group, or a single rank if none was started.
        padding_alignment: each expert's rows are rounded up to a multiple of this.
        placement: the rank of each expert. By default rank r owns `[r * E / W, (r + 1) * E / W)`.
        transport: `"collective"`, or `"peer"` for the GPUs of one host. That writes into the other
            GPUs' memory and has the host read nothing, so N is fixed, rows past
            `expert_offsets[-1]` are unspecified, and `sent.check()` reports errors. All ranks must
            then make the Dispatcher together.
        **options: for `"peer"`, the fields of `PeerOptions`. It needs `max_tokens`.

    Attributes:
        num_experts: E.
        num_ranks: W.
        rank: this rank, in the group.
        placement: the rank of each expert.
        local_experts: the ids of this rank's experts, ascending.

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
        **options: Any,
    ) -> None:
        check.one_of(transport, "transport", "collective", "peer")
        if options and transport != "peer":
            raise TypeError(f"transport 'collective' takes no options; got {', '.join(options)}")
        ranks = resolve(group)
        self.rank: int = ranks.rank if ranks else 0
        self.num_ranks: int = ranks.nranks if ranks else 1

        def configure() -> Placement:
            self._alignment = check.integer(padding_alignment, "padding_alignment", 1)
            self._placement = Placement(num_experts, self.num_ranks, placement)
            return self._placement

        self._transport: Transport
        if transport == "peer":
            self._transport = PeerTransport(ranks, configure, options)
        else:
            configure()
            self._transport = CollectiveTransport(ranks) if ranks else LocalTransport()
        self.num_experts = self._placement.num_experts
        self.placement: list[int] = self._placement.owners.tolist()
        self.local_experts: list[int] = self._placement.experts_of(self.rank).tolist()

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
        """Send each token to its experts. Bad input on one rank raises on all of them; with the
        peer transport, the others raise in `sent.check()`.

        Args:
            x: `[..., H]` of any dtype, or float8 rows with their scales `(x, scale)`.
            expert_idx: int32 or int64 `[..., K]`, or `[...]`. -1 is an empty slot.
            weights: floats of the ids' shape, which `combine` applies.
            capacity: the most slots that this rank sends to one expert.
            priority: floats of the ids' shape: an expert over capacity keeps the highest.
            handle: in place of all the above but `x`, an earlier route to send along. Ranks then
                exchange no counts, so an error is raised only where it is found.

        Returns:
            What arrived here. Differentiable in `x` and `weights`.
        """
        if handle is not None:
            if not all(one is None for one in (expert_idx, weights, capacity, priority)):
                raise ValueError("a handle fixes expert_idx, weights, capacity and priority")
            rows, scale, shape = _flatten_tokens(x)
            if paddle.in_dynamic_mode() and shape != self._own(handle).leading_shape:
                raise ValueError(
                    f"x has leading shape {shape}; expected the handle's {handle.leading_shape}"
                )
            return self._current().dispatch_again(rows, scale, self._own(handle))

        shapes = []

        # The transport runs these checks, since it can tell the other ranks if one fails.
        def make_request() -> Request:
            rows, scale, shape = _flatten_tokens(x)
            shapes.append(shape)
            return Request(
                rows,
                scale,
                _flatten(check.per_slot(expert_idx, "expert_idx"), "expert_idx", shape),
                self._placement,
                _flatten(check.optional_tensor(weights, "weights"), "weights", shape),
                self._alignment,
                check.optional_integer(capacity, "capacity", 0),
                _flatten(check.optional_tensor(priority, "priority"), "priority", shape),
            )

        sent = self._current().dispatch(make_request)
        sent.handle.owner, sent.handle.leading_shape = self, shapes[0]
        return sent

    @untraced
    def combine(
        self, y: Rows, handle: Handle, *, weighted: bool = True, float8_format: str | None = None
    ) -> paddle.Tensor:
        """Sum each token's rows on each rank, round, then sum in ascending rank.

        Ranks exchange no status here, so they must agree on `y`'s width and dtype.

        Args:
            y: `[N, H]`, row for row as `dispatch` gave them; H is free. Float8, bare or as a pair,
                gives bfloat16.
            handle: from `dispatch`.
            weighted: False leaves the weights out.
            float8_format: as in `unpermute`, for float8 rows that are held as uint8.

        Returns:
            `[..., H]`, in the leading shape of the dispatched `x`. Differentiable in `y` and the
            weights. Across ranks it needs a gradient unless under `no_grad`, as other ranks may.
        """
        handle = self._own(handle)
        weights = live_weights(handle) if weighted else None
        out = self._current().combine(y, handle, weights, float8_format)
        shape = handle.leading_shape
        return out if len(shape) == 1 else reshape(out, [*shape, out.shape[1]])

    def close(self) -> None:
        """Free the peer transport's memory. All ranks close together; exit does it too."""
        self._transport.close()

    def _current(self) -> Transport:
        return (
            self._transport if paddle.in_dynamic_mode() or self.num_ranks > 1 else LocalTransport()
        )

    def _own(self, handle: Any) -> Handle:
        if not isinstance(handle, Handle):
            raise TypeError(f"handle is of type {type(handle).__name__}; expected sent.handle")
        if handle.owner is not self:
            raise ValueError("the handle comes from another Dispatcher")
        return handle


def _flatten_tokens(x: Rows) -> tuple[paddle.Tensor, paddle.Tensor | None, list[Any]]:
    """Rows, scales and the leading shape, whose unknown sizes are tensors while tracing."""
    rows, scale = check.rows_and_scale(x, "x")
    if rows.ndim < 2:
        raise ValueError(f"x has shape {list(rows.shape)}; expected [..., H] with a leading axis")
    shape = list(rows.shape[:-1])
    flat = _flatten(rows, "x", shape), _flatten(scale, "scale", shape)
    if len(shape) > 1 and not paddle.in_dynamic_mode():
        shape = [paddle.shape(rows)[i] if size < 0 else size for i, size in enumerate(shape)]
    return *flat, shape


def _flatten(tensor: paddle.Tensor | None, name: str, leading: list[Any]) -> paddle.Tensor | None:
    if tensor is None or len(leading) == 1:
        return tensor
    if paddle.in_dynamic_mode() and list(tensor.shape[: len(leading)]) != leading:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; expected it to begin with {leading}, as x does"
        )
    return flatten(tensor, len(leading))
