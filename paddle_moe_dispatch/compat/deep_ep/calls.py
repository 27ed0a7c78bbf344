"""What all of a Buffer's calls share: the ranks, the checks, and raising on every rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ... import _arguments as check
from ..._arguments import Rows
from ..._native.tensors import empty, place_for, readable
from ..._paddle import Group, dtype_name, is_capturing, paddle, without_amp
from ..._paddle.tensors import is_on
from ...comm import collectives
from ...comm.groups import resolve
from ...dispatch.dispatcher import Dispatcher
from ...ops.route import Route, routemap_digest
from .events import EventOverlap, in_turn

IDS = ("int64", "int32")
FLOATS = ("bfloat16", "float16", "float32", "float64")
# Keywords of DeepEP's other versions that change no result, and those served only when off.
_HINTS = ("skip_x_record_stream",)
_ONLY_OFF = (
    *("unzip_alignment", "unzip_chunk_size", "zip_done", "use_logfmt"),
    *("dispatch_wait_recv_cost_stats", "combine_wait_recv_cost_stats"),
)


class Calls:
    """Every exchange is checked, so a rank with bad input always has a record to answer."""

    def __init__(self, group: Group | None, ranks_per_node: int | str | None) -> None:
        self.group = resolve(group)
        self.group_id: int = 0 if group is None else group.id
        self.size: int = self.group.nranks if self.group else 1
        self._given = group
        self.by_rank = self.dispatcher(self.size, ranks_per_node=ranks_per_node)  # an expert a rank
        self.rank = self.by_rank.rank

    def dispatcher(self, num_experts: int, **options: Any) -> Dispatcher:
        return Dispatcher(num_experts, self._given, always_check=True, **options)

    @contextmanager
    def running(self) -> Iterator[EventOverlap]:
        """Around a whole call. As in DeepEP, autograd sees none of it."""
        with paddle.no_grad(), without_amp(), in_turn(self.group_id) as event:
            yield event

    @contextmanager
    def checking(self, options: dict[str, Any], previous_event: Any = None) -> Iterator[None]:
        """Around a call's checks, and all else that may fail on one rank before it exchanges."""
        if is_capturing():  # the ranks cannot talk
            _require_served(options, previous_event)
            yield
            return
        with self.by_rank.guard():
            _require_served(options, previous_event)
            try:
                yield
            except ValueError as error:
                raise ValueError(str(error).replace("expert_idx", "topk_idx")) from None

    def meet(self, name: str) -> None:
        """Wait for every rank. All raise if one has refused, or is in a call of another name."""
        place = self.place(None)
        self.by_rank.name = name
        self.by_rank.dispatch(empty([0, 1], paddle.uint8, place), empty([0], paddle.int32, place))

    def place(self, x: Any) -> Any:
        """Where the ranks exchange rows. One rank works where `x` is."""
        if self.group:
            return collectives.place_of(self.group)
        first = x[0] if isinstance(x, (tuple, list)) and x else x
        return place_for([first if isinstance(first, paddle.Tensor) else None])

    def require_group(self, group_id: int) -> None:
        if group_id != self.group_id:
            raise ValueError("the handle comes from a Buffer of another group")

    def num_experts(self, value: Any) -> int:
        count = check.expert_count(value)
        if count % self.size:
            raise ValueError(f"num_experts is {count}; expected a multiple of {self.size} ranks")
        return count


def _require_served(options: dict[str, Any], previous_event: Any) -> None:
    """Also has the current stream wait for `previous_event`, before any input is read."""
    check.known_options(options, _HINTS + _ONLY_OFF, "deep_ep.Buffer")
    for name, value in options.items():
        is_off = value is None or (isinstance(value, int) and not value)
        if name in _ONLY_OFF and not is_off:
            raise ValueError(f"{name} is given, but this drop-in for DeepEP does not serve it")
    if previous_event is not None:
        if not isinstance(previous_event, EventOverlap):
            kind = type(previous_event).__name__
            raise TypeError(f"previous_event is of type {kind}; expected an EventOverlap")
        previous_event.current_stream_wait()


def operand(
    value: Any, name: str, shape: Sequence[int | str], dtypes: Sequence[str], place: Any
) -> paddle.Tensor:
    """A checked input, contiguous and on `place`. A letter in `shape`, or no `dtypes`, is any."""
    tensor = check.tensor(value, name)
    sizes = list(tensor.shape)
    fits = (isinstance(want, str) or want == size for want, size in zip(shape, sizes))
    if len(sizes) != len(shape) or not all(fits):
        raise ValueError(f"{name} has shape {sizes}; expected [{', '.join(map(str, shape))}]")
    if dtypes and dtype_name(tensor.dtype) not in dtypes:
        found = dtype_name(tensor.dtype)
        raise TypeError(f"{name} has dtype {found}; expected {' or '.join(dtypes)}")
    if 0 in sizes:
        return empty(sizes, tensor.dtype, place)
    tensor = readable(tensor, place)
    if not is_on(tensor, place):
        raise ValueError(f"{name} is on {tensor.place}; expected {place}")
    return tensor


def rows_operand(x: Any, num_tokens: int | str, place: Any) -> Rows:
    """`operand`, for rows that may come with scales."""
    if not isinstance(x, (tuple, list)):
        return operand(x, "x", [num_tokens, "H"], (), place)
    if len(x) != 2:
        raise TypeError(f"x has {len(x)} items; expected a tensor or (rows, scale)")
    rows = operand(x[0], "x", [num_tokens, "H"], (), place)
    return rows, operand(x[1], "x's scale", [rows.shape[0], "S"], ("float32", "int32"), place)


def padded_route(ids: paddle.Tensor, num_experts: int, rows_each: int) -> Route:
    """From rows that lie end to end to the first places of each expert's `rows_each`."""
    return routemap_digest(ids, num_experts, capacity=rows_each, pad_to_capacity=True)


def sum_dtype(rows: paddle.Tensor) -> Any:
    return paddle.float64 if rows.dtype == paddle.float64 else paddle.float32
