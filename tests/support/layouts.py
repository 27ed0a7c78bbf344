"""Fleet's layouts, and how to start one, on the CPU too.

`started` leaves no trace of fleet, so the ranks of `on_ranks` can go through many layouts.
"""

import collections
import contextlib
import dataclasses
import importlib
import itertools
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import paddle_moe_dispatch as pmd
from support import paddle

dist, fleet = paddle.distributed, paddle.distributed.fleet
parallel = fleet.meta_parallel
topology = importlib.import_module("paddle.distributed.fleet.base.topology")
fusion = importlib.import_module("paddle.distributed.fleet.utils.tensor_fusion_helper")
p2p = importlib.import_module("paddle.distributed.fleet.meta_parallel.pp_utils.p2p_communication")

IS_PADDLE_2 = paddle.__version__.startswith("2.")
SEQUENCES = 8  # in a micro-batch, over all ranks


@dataclasses.dataclass(frozen=True)
class Layout:
    data: int = 1
    pipeline: int = 1
    tensor: int = 1
    sharding: int = 1
    segments: int = 1
    experts: int = 0  # the size for `expert_groups`; 0 leaves the layers their default group
    ep_degree: int = 1
    chunks: int = 1  # of an interleaved pipeline
    sequence_parallel: bool = False
    split_param: bool = False  # sharding V2
    main_grad: bool = False  # by `MixPrecisionLayer` and `MixPrecisionOptimizer`
    settings: tuple = ()  # such as (("pp_configs", "delay_scale_loss", True),)
    blocks: int = 2
    micro_batches: int = 2

    @property
    def on_one_rank(self):
        return Layout(blocks=self.blocks, micro_batches=self.micro_batches)

    @property
    def size(self):
        return self.data * self.pipeline * self.tensor * self.sharding * self.segments

    @property
    def is_available(self):
        return self.ep_degree == 1 or not IS_PADDLE_2


ONE_RANK = Layout()
LAYOUTS = {
    "data": Layout(data=4, experts=2),
    "pipeline": Layout(pipeline=2, data=2),
    "interleaved": Layout(pipeline=2, data=2, chunks=2, blocks=4, micro_batches=4),
    "tensor": Layout(tensor=2, data=2),
    "tensor_experts_2": Layout(tensor=2, data=2, experts=2),
    "sequence": Layout(tensor=2, data=2, sequence_parallel=True),
    "sequence_experts_1": Layout(tensor=2, data=2, sequence_parallel=True, experts=1),
    "sharding_experts_2": Layout(sharding=4, experts=2),
    "sharding_experts_4": Layout(sharding=4),
    "split_param_experts_2": Layout(sharding=4, experts=2, split_param=True),
    "split_param_experts_4": Layout(sharding=4, split_param=True, main_grad=True),
    "ep_degree": Layout(sharding=4, ep_degree=2),
    "ep_degree_split_param": Layout(sharding=4, ep_degree=2, split_param=True),
    "ep_degree_sequence": Layout(sharding=2, tensor=2, ep_degree=2, sequence_parallel=True),
    "sharding_data": Layout(sharding=2, data=2, experts=2),
    "split_param_data": Layout(sharding=2, data=2, experts=2, split_param=True),
    "sharding_pipeline": Layout(sharding=2, pipeline=2),
    "split_param_sequence": Layout(
        sharding=2, tensor=2, experts=2, split_param=True, sequence_parallel=True
    ),
    "pipeline_tensor_data": Layout(pipeline=2, tensor=2, data=2),
    "pipeline_sequence_data": Layout(pipeline=2, tensor=2, data=2, sequence_parallel=True),
    "interleaved_4_stages": Layout(pipeline=4, data=2, chunks=2, blocks=8, micro_batches=4),
}

_GROUPS = "paddle_moe_dispatch.training.groups"
_groups, _letters = {}, collections.defaultdict(itertools.count)


def as_params(cases, layouts=LAYOUTS):
    """Marks each `(backend, layout's name, ...)`, so that cases of one size share their ranks."""
    for backend, name, *rest in cases:
        marks = [
            pytest.mark.xdist_group(f"{backend}-{layouts[name].size}"),
            pytest.mark.skipif(not layouts[name].is_available, reason="Paddle 2 has no ep_degree"),
        ]
        yield pytest.param(backend, name, *rest, marks=marks)


def on_cpu():
    return paddle.get_device() == "cpu"


def strategy_for(layout):
    strategy = fleet.DistributedStrategy()
    degrees = {
        "dp_degree": layout.data,
        "pp_degree": layout.pipeline,
        "mp_degree": layout.tensor,
        "sharding_degree": layout.sharding,
        "sep_degree": layout.segments,
    }
    if layout.ep_degree > 1:
        degrees |= {
            "ep_degree": layout.ep_degree,
            "moe_sharding_degree": layout.sharding * layout.tensor // layout.ep_degree,
            "order": ["sharding", "moe_sharding", "pp", "sep", "dp", "ep", "mp"],
        }
    strategy.hybrid_configs = degrees
    strategy.pipeline_configs = {
        "accumulate_steps": layout.micro_batches,
        "micro_batch_size": SEQUENCES // (layout.data * layout.sharding),
    }
    _set(strategy, ("sharding_configs", "split_param", layout.split_param), *layout.settings)
    return strategy


def _set(strategy, *settings):
    for section, name, value in settings:
        if hasattr(strategy.hybrid_configs[section], name):
            setattr(strategy.hybrid_configs[section], name, value)


@contextlib.contextmanager
def started(layout):
    """Fleet in this layout, in a process that may have run others."""
    with ready_for(layout):
        fleet.init(is_collective=True, strategy=strategy_for(layout))
        yield


@contextlib.contextmanager
def ready_for(layout):
    """Lets `fleet.init` start this layout, on the CPU too, and then undoes it."""
    start = fleet.init

    def init(is_collective, strategy):
        if on_cpu():  # gloo has no batches of sends and receives
            _set(strategy, ("pp_configs", "use_batch_p2p_comm", _needs_mail(layout)))
            strategy.pipeline_configs = {"enable_partial_send_recv": False}
        start(is_collective=is_collective, strategy=strategy, log_level="ERROR")

    with contextlib.ExitStack() as stack:
        for patch in (
            mock.patch.dict(os.environ),
            mock.patch.object(fleet, "init", init),
            mock.patch.dict(vars(fleet.fleet)),
            mock.patch.object(topology, "_HYBRID_PARALLEL_GROUP", None),
            mock.patch.dict(f"{_GROUPS}._replica_groups", clear=True),
            mock.patch(f"{_GROUPS}.new_group", _shared_group),
            mock.patch.object(dist, "new_group", _shared_group),
            *([_what_the_cpu_lacks()] if on_cpu() else []),
            *([_mail_between_stages()] if _needs_mail(layout) else []),
            *([_two_interleaved_stages()] if layout.chunks > 1 and layout.pipeline == 2 else []),
        ):
            stack.enter_context(patch)
        yield


def _shared_group(ranks, **_):
    """Each new group costs gloo two threads for good, and NCCL a second."""
    key = tuple(sorted(ranks))
    if len(key) == dist.get_world_size():
        return dist.get_group()
    if key not in _groups:
        _groups[key] = pmd.new_group(key)
    return _groups[key]


@contextlib.contextmanager
def _what_the_cpu_lacks():
    """A device's number for the pipeline, and for sharding V2 an alignment and `reduce_scatter`.
    Tensor-parallel ranks draw the same input here, and need no broadcast of it."""

    def reduce_scatter(part, whole, group, **_):
        if group.nranks > 1:
            total, size = whole.clone(), part.shape[0]
            dist.all_reduce(total, group=group)
            part.copy_(total[group.rank * size : (group.rank + 1) * size], True)
        return SimpleNamespace(wait=lambda: None)

    with (
        mock.patch.object(dist.ParallelEnv, "device_id", 0),
        mock.patch.object(fusion, "get_current_device_type", lambda: "gpu", create=True),
        mock.patch.object(topology, "check_nccl_version_for_p2p"),
        mock.patch.object(dist, "reduce_scatter", reduce_scatter),
        mock.patch.object(parallel.TensorParallel, "_pre_forward"),
    ):
        yield


def _needs_mail(layout):
    """Gloo matches messages by each rank's count of calls, which only two stages keep equal. And
    Paddle 2 sends only in batches."""
    return on_cpu() and (IS_PADDLE_2 or layout.pipeline > 2)


@contextlib.contextmanager
def _mail_between_stages():
    """The pipeline's own messages go through the job's store, in order for each pair of ranks."""
    store, me = dist.collective._default_store, dist.get_rank()

    def send(tensor, dst, **_):
        store.set(f"mail/{me}/{dst}/{next(_letters[me, dst])}", tensor.numpy().tobytes())

    def recv(tensor, src, **_):
        letter = store.get(f"mail/{src}/{me}/{next(_letters[src, me])}")
        values = np.frombuffer(letter, str(tensor.dtype).rpartition(".")[2].lower())
        tensor.get_tensor().set(values.reshape(tensor.shape), paddle.CPUPlace())

    def batch(operations):
        for one in sorted(operations, key=lambda one: one.op is not p2p._send_on_calc_stream):
            (send if one.op is p2p._send_on_calc_stream else recv)(one.tensor, one.peer)

    with (
        mock.patch.multiple(dist, send=send, recv=recv),
        mock.patch.object(p2p, "batch_send_recv_on_calc_stream", batch),
    ):
        yield


@contextlib.contextmanager
def _two_interleaved_stages():
    """Paddle refuses these, since in its usual order a stage would take its one neighbour's
    gradient for an activation. In the order of `PADDLE_P2P_SYNC_SEND` they match."""
    with (
        mock.patch.object(parallel.PipelineParallelWithInterleave, "_check_sanity"),
        mock.patch.object(p2p, "_sync_send", True),
    ):
        yield
