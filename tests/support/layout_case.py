"""One small model and its training in each of fleet's layouts, and on one rank.

    with layout_case.started(LAYOUTS["pipeline"]):
        run = layout_case.Run(LAYOUTS["pipeline"])
        run.train(range(3))
    whole = layout_case.Run(LAYOUTS["pipeline"].on_one_rank)
    whole.train(range(3))
    assert layout_case.largest_difference(run, whole) < 1e-4

`started` leaves no trace of fleet, so the ranks of `on_ranks` can go through many layouts.
"""

import collections
import contextlib
import dataclasses
import functools
import importlib
import itertools
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np

import paddle_moe_dispatch as pmd
from support import paddle

dist, fleet = paddle.distributed, paddle.distributed.fleet
parallel, silu = fleet.meta_parallel, paddle.nn.functional.silu
topology = importlib.import_module("paddle.distributed.fleet.base.topology")
fusion = importlib.import_module("paddle.distributed.fleet.utils.tensor_fusion_helper")
p2p = importlib.import_module("paddle.distributed.fleet.meta_parallel.pp_utils.p2p_communication")
precision = importlib.import_module("paddle.distributed.fleet.utils.mix_precision_utils")
sequence = importlib.import_module("paddle.distributed.fleet.utils.sequence_parallel_utils")

IS_PADDLE_2 = paddle.__version__.startswith("2.")
H, E, SEQUENCES, LENGTH, CLIP = 16, 8, 8, 3, 0.04
STEPS = range(3)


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


class _SumOfParts(paddle.autograd.PyLayer):
    """Sums over a group in the forward pass, or else in the backward pass."""

    @staticmethod
    def forward(context, x, group, is_forward):
        context.group, context.is_forward, x = group, is_forward, x.clone()
        if is_forward:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(context, grad):
        grad = grad.clone()
        if not context.is_forward:
            dist.all_reduce(grad, group=context.group)
        return grad


class Dense(paddle.nn.Layer):
    """Two matrices, split by fleet's tensor-parallel linears."""

    def __init__(self, index, layout):
        super().__init__()
        self.group = None
        values = np.random.default_rng(index).normal(0, H**-0.5, (2, H, H)).astype(np.float32)
        up, down = values
        if layout.tensor == 1:
            self.up, self.down = (paddle.nn.Linear(H, H, bias_attr=False) for _ in range(2))
        else:
            self.group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
            self.up = parallel.ColumnParallelLinear(H, H, has_bias=False, gather_output=False)
            self.down = parallel.RowParallelLinear(H, H, has_bias=False, input_is_parallel=True)
            up = np.split(up, layout.tensor, 1)[self.group.rank]
            down = np.split(down, layout.tensor, 0)[self.group.rank]
        self.up.weight.set_value(np.ascontiguousarray(up))
        self.down.weight.set_value(down)

    def forward(self, x):
        if self.group is None or not on_cpu():
            return self.down(silu(self.up(x)))
        inner = silu(_SumOfParts.apply(x, self.group, False) @ self.up.weight)
        return _SumOfParts.apply(inner @ self.down.weight, self.group, True)


class Block(paddle.nn.Layer):
    """Its values depend on its `index` alone, whichever stage builds it. With no `kind`, it has no
    MoE layer."""

    def __init__(self, index, layout, kind, options):
        super().__init__()
        self.index, self.dense, self.moe = index, Dense(index, layout), None
        paddle.seed(options.get("seed", 7) + index)
        if kind is not None:
            own = {"sequence_parallel": layout.sequence_parallel, "shared_gate": index == 1}
            options = {name: one for name, one in options.items() if name != "seed"}
            self.moe = kind(H, 8, E, 2, shared_intermediate_size=8, **own | options)

    def forward(self, x):
        x = 0.6 * (x + self.dense(x))  # so that many blocks do not overflow
        if self.moe is None:
            return x
        if self.moe.sequence_parallel:
            return x + sequence.GatherOp.apply(self.moe(sequence.ScatterOp.apply(x)))
        return x + self.moe(x)


class Tied(paddle.nn.Linear):
    def __init__(self):
        super().__init__(H, H, bias_attr=False)
        self.weight.set_value(np.eye(H, dtype=np.float32))


def _tied():
    return parallel.SharedLayerDesc("tied", Tied)


def loss_of(out, target):
    return (out.astype("float32") - target).square().mean()


def sgd(parameters, clip):
    """Unlike Adam's, its update shows a gradient's scale."""
    return paddle.optimizer.SGD(8.0, parameters=parameters, grad_clip=clip)


def adamw(parameters, clip):
    """With a smaller epsilon, it would magnify the rounding of gradients near zero."""
    return paddle.optimizer.AdamW(0.01, epsilon=1e-6, parameters=parameters, grad_clip=clip)


BALANCING = {"aux_loss_weight": 0.1, "aux_loss_global": True, "z_loss_weight": 0.01}


class Run:
    """The model and its optimizer. A layout of several ranks must have been `started`.

    Args:
        kind: the class of the MoE layers, or a list with a class or None for each block.
        clip: the norm for `ClipGradByGlobalNorm`, or None.
        finish: False leaves `pmd.distributed_optimizer` out.
        tie: put one shared `Linear` before and after the blocks.
        options: for the MoE layers, and `seed`.

    Attributes:
        bare: the model. `model` is that in fleet's wrapper.
    """

    def __init__(
        self,
        layout,
        kind=pmd.FusedMoE,
        make_optimizer=adamw,
        clip=CLIP,
        scaler=None,
        finish=True,
        tie=False,
        **options,
    ):
        self.layout, self.scaler, self.data_rank = layout, scaler, 0
        if layout.size == 1:
            options = options | {"expert_parallel": False, "aux_loss_global": False}
        elif "group" not in options and (layout.experts or layout.ep_degree > 1):
            options = options | {"group": pmd.expert_groups(layout.experts or None)[0]}
        kinds = kind if isinstance(kind, list) else [kind] * layout.blocks
        blocks = [
            parallel.LayerDesc(Block, index, layout, one, BALANCING | options)
            for index, one in enumerate(kinds)
        ]
        if tie:
            blocks = [_tied(), *blocks, _tied()]
        self.model = self.bare = self._assemble(blocks)
        is_delayed = ("pp_configs", "delay_scale_loss", True) in layout.settings
        pmd.set_aux_loss_scale(self.bare, 1 if is_delayed else 1 / layout.micro_batches, scaler)
        clip = clip and paddle.nn.ClipGradByGlobalNorm(clip)
        self.optimizer = make_optimizer(self.bare.parameters(), clip)
        if layout.main_grad:
            precision.MixPrecisionLayer(self.bare)
            self.optimizer = precision.MixPrecisionOptimizer(self.optimizer)
        if layout.size > 1:
            hcg = fleet.get_hybrid_communicate_group()
            self.data_rank = hcg.get_data_parallel_rank() * layout.sharding
            self.data_rank += hcg.get_sharding_parallel_rank()
            self.model = fleet.distributed_model(self.bare)
            self.optimizer = fleet.distributed_optimizer(self.optimizer)
            if finish:
                self.optimizer = pmd.distributed_optimizer(self.optimizer, self.model)

    def _assemble(self, blocks):
        if self.layout.pipeline == 1:
            layers = [one.build_layer() for one in blocks]
            if isinstance(layers[-1], Tied):
                layers[-1] = layers[0]
            return paddle.nn.Sequential(*layers)
        return parallel.PipelineLayer(
            blocks,
            topology=fleet.get_hybrid_communicate_group().topology(),
            loss_fn=loss_of,
            seg_method="layer:Block",
            num_virtual_pipeline_stages=self.layout.chunks,
        )

    def batches(self, step):
        """This rank's inputs and targets, a row for each micro-batch."""
        shape = (self.layout.micro_batches, SEQUENCES, LENGTH, H)
        x = np.random.default_rng(step).normal(size=shape)
        x = np.split(x, self.layout.data * self.layout.sharding, 1)[self.data_rank]
        return x.astype(np.float32), np.tanh(x[..., ::-1]).astype(np.float32)

    def backward(self, step):
        """Accumulate a step's gradients."""
        inputs, targets = self.batches(step)
        if self.layout.pipeline > 1:
            data = self.model._prepare_training(_joined(inputs, targets), self.optimizer, None)
            self.model.forward_backward_pipeline(data, self.scaler)
            return
        for x, target in zip(inputs, targets):
            loss = loss_of(self.model(paddle.to_tensor(x)), paddle.to_tensor(target)) / len(inputs)
            (self.scaler.scale(loss) if self.scaler else loss).backward()

    def step(self):
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self.optimizer.clear_grad()

    def train(self, steps):
        for step in steps:
            if self.layout.pipeline > 1:
                data = _joined(*self.batches(step))
                self.model.train_batch(data, self.optimizer, scaler=self.scaler)
            else:
                self.backward(step)
                self.step()

    def values(self):
        """This rank's parameters, by their block's index and their key in a block of `MoELayer`."""
        found = {}
        for block in self.bare.sublayers():
            if isinstance(block, Tied):
                found["tied"] = block.weight.numpy()
            if not isinstance(block, Block):
                continue
            for name, one in block.named_parameters():
                found[f"{block.index}.{name}"] = one.astype("float32").numpy()
            if isinstance(block.moe, pmd.FusedMoE):
                prefix = f"{block.index}.moe.experts."
                for name, parts in block.moe.experts.parts().items():
                    stack = found.pop(prefix + name)
                    found |= {prefix + key: stack[part] for key, part in parts.items()}
        return found


def _joined(*arrays):
    return [paddle.to_tensor(np.concatenate(one)) for one in arrays]


@functools.cache
def on_one_rank(layout, kind, make_optimizer):
    """The values after `STEPS`. Ask before fleet starts, so that nothing of a layout reaches it."""
    run = Run(layout, kind, make_optimizer)
    run.train(STEPS)
    return run.values()


def largest_difference(run, whole):
    """Between this rank's parameters and their parts of `whole`, a `Run` or its `values()`."""
    expected = whole.values() if isinstance(whole, Run) else whole
    gaps, group = [], next(one for one in run.bare.sublayers() if isinstance(one, Dense)).group
    for key, values in run.values().items():
        part = expected[key]
        if group and ".dense." in key:
            part = np.split(part, group.nranks, 1 if ".up." in key else 0)[group.rank]
        gaps.append(np.abs(values - part).max())
    return np.max(gaps)
