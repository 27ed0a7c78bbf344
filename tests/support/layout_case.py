"""One small model and its training in each of fleet's layouts, and on one rank.

with layouts.started(LAYOUTS["pipeline"]):
    run = layout_case.Run(LAYOUTS["pipeline"])
    run.train(range(3))
whole = layout_case.Run(LAYOUTS["pipeline"].on_one_rank)
whole.train(range(3))
assert layout_case.largest_difference(run, whole) < 1e-4
"""

import functools
import importlib

import numpy as np

import paddle_moe_dispatch as pmd
from support import paddle
from support.layouts import SEQUENCES, dist, fleet, on_cpu, parallel

silu = paddle.nn.functional.silu
precision = importlib.import_module("paddle.distributed.fleet.utils.mix_precision_utils")
sequence = importlib.import_module("paddle.distributed.fleet.utils.sequence_parallel_utils")

H, E, LENGTH, CLIP = 16, 8, 3, 0.04
STEPS = range(3)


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


def update(optimizer, scaler):
    if scaler:
        scaler.step(optimizer)
        scaler.update()
    else:
        optimizer.step()
    optimizer.clear_grad()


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
        update(self.optimizer, self.scaler)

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
