"""Plain stand-ins for the GPU kernels and NCCL calls of PaddleFormers' ERNIE block, so that its own
forward pass runs on the CPU. They follow the kernels of Paddle 3.3."""

import contextlib
import importlib
from unittest import mock

import numpy as np

from support import paddle

dist = paddle.distributed


def _dispatch(x, weights, ids, k, capacity, num_experts, use_pad, **ranges):
    """This rank's experts take slots by their place among the K, then by token."""
    first, last = ranges["expert_start_index"], ranges["expert_end_index"]
    ids = ids.numpy()
    sources, places, is_kept = [], np.zeros(ids.shape, "int32"), np.zeros(ids.shape, "float32")
    local_counts = np.zeros(num_experts, "int64")
    for expert in range(first, last):
        queue = [(t, slot) for slot in range(k) for t in range(len(ids)) if ids[t, slot] == expert]
        local_counts[expert] = len(queue) if use_pad else len(queue[:capacity])
        for token, slot in queue[:capacity]:
            places[token, slot], is_kept[token, slot] = len(sources), 1
            sources.append(token)
        sources += [len(ids)] * (capacity - len(queue)) * use_pad
    rows = paddle.concat([x, paddle.zeros_like(x[:1])]).gather(paddle.to_tensor(sources))
    counts = np.bincount(ids.ravel(), minlength=num_experts)
    others = places.T.copy(), np.array(sources, "int32"), counts, local_counts
    return rows, weights * paddle.to_tensor(is_kept), *map(paddle.to_tensor, others)


def _combine(rows, weights, places):
    chosen = rows.gather(places.flatten()).reshape([*places.shape, -1])
    return (
        (chosen.astype("float32") * weights.astype("float32").unsqueeze(-1))
        .sum(1)
        .astype(rows.dtype)
    )


def _expand_ids(ids, group_size, is_group_expert, **_):
    return ids.detach() + paddle.arange(ids.shape[1]) * group_size * is_group_expert


def _count(ids, low, high, _):
    return paddle.to_tensor(np.bincount(ids.numpy() - low, minlength=high - low))


def _gathered(tensor, group):
    if group.nranks == 1:
        return [tensor]
    parts = []
    with mock.patch.multiple(dist.stream, **_REAL):
        dist.all_gather(parts, tensor.contiguous(), group)
    return parts


def _all_gather(out, tensor, group, **_):
    paddle.assign(paddle.concat(_gathered(tensor, group)), out)


def _reduce_scatter(out, tensor, group, **_):
    paddle.assign(sum(_gathered(tensor, group)).split(group.nranks)[group.rank], out)


def _all_reduce(tensor, group, **_):
    paddle.assign(sum(_gathered(tensor, group)), tensor)


_COLLECTIVES = {
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_reduce": _all_reduce,
}
_REAL = {name: getattr(dist.stream, name) for name in _COLLECTIVES}


@contextlib.contextmanager
def ernie_on_the_cpu():
    losses = importlib.import_module("paddle.incubate.nn.functional.cal_aux_loss")
    with (
        mock.patch.multiple(
            "paddleformers.nn.moe.moe_allgather_layer",
            moe_gate_dispatch_partial_nosoftmaxtopk=_dispatch,
            expand_modality_expert_id=_expand_ids,
            build_src_rank_and_local_expert_id=lambda *_: (None, None),
            async_offload=lambda tensor, _: (tensor, None),
            get_async_loader=lambda: None,
        ),
        mock.patch("paddleformers.nn.moe.moe_alltoall_layer.combining", _combine),
        mock.patch.multiple(
            "paddleformers.nn.moe.topk_gate",
            int_bincount=_count,
            cal_aux_loss=losses.math_cal_aux_loss,
        ),
        mock.patch.multiple(dist.stream, **_COLLECTIVES),
    ):
        yield
