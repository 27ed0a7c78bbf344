"""`global_scatter` and `global_gather` of `paddle.distributed.utils.moe_utils`."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .. import _arguments as check
from .._native.tensors import read, tensor_beside
from .._paddle import Group, dtype_name, paddle
from .._paddle.tracing import untraced
from ..dispatch.dispatcher import Dispatcher


@untraced
def global_scatter(
    x: paddle.Tensor,
    local_count: paddle.Tensor,
    global_count: paddle.Tensor,
    group: Group | None = None,
    use_calc_stream: bool = True,
) -> paddle.Tensor:
    """Send rows that are sorted by expert to their experts' ranks.

    Args:
        x: `[T, H]`, sorted by global expert id.
        local_count: int64 `[E]`, this rank's rows for each expert.
        global_count: int64 `[W * L]`, the rows from each rank for each of this rank's experts.
        group: the ranks. None is the default group, or a single rank if none was started.
        use_calc_stream: ignored; the work is on the current stream.

    Returns:
        The rows for this rank, by expert and then by source rank. Differentiable.

    Examples:
        >>> import paddle
        >>> from paddle_moe_dispatch.compat import global_scatter
        >>> counts = paddle.to_tensor([1, 2])
        >>> global_scatter(paddle.to_tensor([[1.0], [2.0], [3.0]]), counts, counts).tolist()
        [[1.0], [2.0], [3.0]]
    """
    return _exchange(x, local_count, global_count, group, outward=True)


@untraced
def global_gather(
    x: paddle.Tensor,
    local_count: paddle.Tensor,
    global_count: paddle.Tensor,
    group: Group | None = None,
    use_calc_stream: bool = True,
) -> paddle.Tensor:
    """Return the rows of `global_scatter` to the ranks that they came from.

    Args:
        x: `[N, H]`, by local expert and then by source rank.
        local_count: as given to `global_scatter`.
        global_count: as given to `global_scatter`.
        group: as given to `global_scatter`.
        use_calc_stream: ignored; the work is on the current stream.

    Returns:
        This rank's rows, sorted by global expert id. Differentiable.

    Examples:
        >>> import paddle
        >>> from paddle_moe_dispatch.compat import global_gather
        >>> counts = paddle.to_tensor([1, 2])
        >>> global_gather(paddle.to_tensor([[1.0], [2.0], [3.0]]), counts, counts).tolist()
        [[1.0], [2.0], [3.0]]
    """
    return _exchange(x, local_count, global_count, group, outward=False)


def _read_counts(counts: paddle.Tensor, name: str, num_ranks: int) -> NDArray[np.int64]:
    """As `[W, L]`."""
    if dtype_name(check.tensor(counts, name).dtype) not in ("int32", "int64"):
        raise ValueError(f"{name} has dtype {dtype_name(counts.dtype)}; expected int64")
    values = read(counts).astype(np.int64)
    if values.size == 0 or values.size % num_ranks or values.min() < 0:
        raise ValueError(
            f"{name} is {values.tolist()}; expected equally many counts for {num_ranks} ranks"
        )
    return np.reshape(values, (num_ranks, -1))


def _exchange(
    x: paddle.Tensor,
    local_count: paddle.Tensor,
    global_count: paddle.Tensor,
    group: Group | None,
    outward: bool,
) -> paddle.Tensor:
    """Both ways are a dispatch: out to the experts, and back with each rank as one expert."""
    ranks = Dispatcher(1, group, placement=[0])  # E is not known until the counts are checked
    rank, num_ranks = ranks.rank, ranks.num_ranks
    if num_ranks == 1 and not paddle.in_dynamic_mode():  # one rank's rows are already in order
        return check.tensor(x, "x")[: check.tensor(local_count, "local_count").sum()]
    names = ("local_count", "global_count") if outward else ("global_count", "local_count")
    with ranks.guard():
        rows = check.tensor(x, "x")
        if rows.ndim != 2:
            raise ValueError(f"x has shape {list(rows.shape)}; expected [T, H]")
        counts = {
            "local_count": _read_counts(local_count, "local_count", num_ranks),
            "global_count": _read_counts(global_count, "global_count", num_ranks),
        }
        sent, length = counts[names[0]], rows.shape[0]
        if sent.sum() > length:
            raise ValueError(
                f"{names[0]} adds up to {sent.sum()}; expected at most the {length} rows of x"
            )
        targets = np.arange(sent.size) if outward else np.arange(sent.size) % num_ranks
        ids = np.full(length, -1, np.int32)
        ids[: sent.sum()] = np.repeat(targets, (sent if outward else sent.T).ravel())
        dispatcher = Dispatcher(sent.size if outward else num_ranks, group)

    arrived = dispatcher.dispatch(rows, tensor_beside(ids, rows))
    slots, _, owners = arrived.counts
    came = slots[:, owners == rank]
    expected = counts[names[1]] if outward else counts[names[1]].sum(axis=1, keepdims=True)
    if not np.array_equal(came, expected):
        raise ValueError(
            f"{names[1]} expects {expected.ravel().tolist()} rows, but {came.ravel().tolist()} came"
        )
    return arrived.tokens
