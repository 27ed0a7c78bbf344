"""Makes an optimizer's step on many ranks equal its step on one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from .._paddle import paddle
from .._paddle.fleet import all_reduce_gradients
from .._paddle.optimizers import GlobalNormClip, OptimizerWrapper, Pairs, replace_clips, wrappers
from ..comm.groups import dist
from ..nn.layer import MoELayer, moe_layers
from . import groups

_model_numbers = itertools.count(1)  # two models may have layers at the same paths


def distributed_optimizer(optimizer: Any, model: paddle.nn.Layer) -> Any:
    """Give experts the gradients, and the clipping, that they would have on one rank.

    `DataParallel` and fleet average the other gradients over the world. Before each step this sums
    an expert's gradients over its replicas and divides them by the world's size, and it makes
    `ClipGradByGlobalNorm` count every expert once. It also copies each expert from its first
    replica to the others, now, and names each layer by its path, so that ranks that call different
    layers raise. Every rank must call it.

    Args:
        optimizer: one of Paddle's, bare or from `fleet.distributed_optimizer`.
        model: the model, bare or wrapped.

    Returns:
        The optimizer to use from now on. It is `optimizer` itself if no experts are spread.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> model, clip = pmd.MoELayer(8, 16, 4, 2), paddle.nn.ClipGradByGlobalNorm(1.0)
        >>> optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), grad_clip=clip)
        >>> optimizer = pmd.distributed_optimizer(optimizer, model)
        >>> model(paddle.randn([5, 8])).sum().backward()
        >>> optimizer.step()
    """
    layers = {path: layer for path, layer in moe_layers(model).items() if layer.group}
    bare = unwrap_optimizer(optimizer)
    if not layers:
        return optimizer
    if any(isinstance(one, ExpertParallelOptimizer) for one in wrappers(optimizer)):
        raise ValueError("the optimizer is already from distributed_optimizer")
    groups.require_data_parallel("distributed_optimizer")
    for path, layer in layers.items():
        _require_replicas(path, layer)
    number = next(_model_numbers)
    for path, layer in layers.items():
        _copy_to_replicas(layer)
        layer.dispatcher.name = f"{path} in model {number}".lstrip()
    replicas = {
        id(parameter): layer.replica_group.nranks
        for layer in layers.values()
        for parameter in layer.experts.parameters()
    }

    def true_clip(clip: Any) -> Any:
        is_global = isinstance(clip, paddle.nn.ClipGradByGlobalNorm)
        return _ClipByTrueNorm(clip.clip_norm, replicas) if is_global else clip

    replace_clips(bare, true_clip)
    return ExpertParallelOptimizer(optimizer, list(layers.values()))


def unwrap_optimizer(optimizer: Any) -> paddle.optimizer.Optimizer:
    chain = wrappers(optimizer)
    for name in (type(one).__name__ for one in chain):
        if name == "DygraphShardingOptimizer" or name.startswith("GroupSharded"):
            kind = "sharding V1" if name.startswith("Dygraph") else "group sharding"
            raise ValueError(
                f"the optimizer is a {name}, and {kind} overwrites each rank's experts with"
                " another rank's. Use data parallelism instead."
            )
    if not isinstance(chain[-1], paddle.optimizer.Optimizer):
        raise TypeError(
            f"optimizer is of type {type(chain[-1]).__name__}; expected a Paddle optimizer"
        )
    return chain[-1]


def _require_replicas(path: str, layer: MoELayer) -> None:
    size, world = layer.dispatcher.num_ranks, groups.world_size()
    if layer.replica_group is None or layer.replica_group.nranks * size != world:
        raise ValueError(
            f"the {type(layer).__name__} at {path!r} spreads its experts over {size} of {world}"
            f" ranks, so it needs a replica_group of {world // size}. Take its group from"
            " expert_groups."
        )


def _copy_to_replicas(layer: MoELayer) -> None:
    group = layer.replica_group
    if group.nranks > 1:
        for tensor in layer.experts.state_dict().values():
            dist.broadcast(tensor.detach(), group.ranks[0], group)


class ExpertParallelOptimizer(OptimizerWrapper):
    """Passes everything on to the optimizer, and prepares experts' gradients before its step."""

    def __init__(self, optimizer: Any, layers: list[MoELayer]) -> None:
        super().__init__(optimizer)
        self._moe_layers = layers

    def step(self) -> Any:
        self._prepare()
        return super().step()

    def minimize(self, *arguments: Any, **options: Any) -> Any:
        self._prepare()
        return super().minimize(*arguments, **options)

    def _prepare(self) -> None:
        world = groups.world_size()
        for layer in self._moe_layers:
            trained = [one for one in layer.experts.parameters() if not one.stop_gradient]
            if trained and layer.replica_group.nranks > 1:
                _fill_missing_gradients(trained)
                all_reduce_gradients(trained, layer.replica_group, divisor=world)
                continue
            with paddle.no_grad():
                for gradient in map(_gradient, trained):
                    if gradient is not None:
                        gradient.scale_(1 / world)
        # A GradScaler sees only this rank's experts, and all ranks must skip the same steps.
        if self.found_inf is not None:
            anywhere = paddle.to_tensor(self.found_inf).astype("int32")
            dist.all_reduce(anywhere)
            self.found_inf = anywhere.astype("bool")


def _gradient(parameter: paddle.Tensor) -> paddle.Tensor | None:
    main = getattr(parameter, "main_grad", None)
    return parameter.grad if main is None else main


def _fill_missing_gradients(parameters: Sequence[paddle.Tensor]) -> None:
    """Replicas must sum the same list, even if an expert left a parameter unused on one."""
    for parameter in parameters:
        if _gradient(parameter) is None:
            with paddle.set_grad_enabled(True):
                parameter.clone().backward(paddle.zeros_like(parameter))


class _ClipByTrueNorm(GlobalNormClip):
    """Paddle's `ClipGradForMOEByGlobalNorm` skips its all-reduce on a rank with no experts."""

    def __init__(self, clip_norm: float, replicas: dict[int, int]) -> None:
        super().__init__(clip_norm)
        self._replicas = replicas

    def clip(self, params_grads: Pairs) -> Pairs:
        pairs = [(parameter, grad) for parameter, grad in params_grads if grad is not None]
        with paddle.no_grad():
            dense, spread = [paddle.zeros([1], "float64")], [paddle.zeros([1], "float64")]
            for parameter, grad in pairs:
                if not getattr(parameter, "need_clip", True):
                    continue
                if id(parameter) in self._replicas:
                    spread.append(_squared_norm(grad) / self._replicas[id(parameter)])
                else:
                    dense.append(_squared_norm(grad))
            all_spread = paddle.concat(spread).sum(keepdim=True)
            dist.all_reduce(all_spread)
            norm = (paddle.concat(dense).sum(keepdim=True) + all_spread).sqrt()
            scale = self.clip_norm / norm.clip(min=self.clip_norm)
            return [
                (one, grad * scale.astype(grad.dtype) if getattr(one, "need_clip", True) else grad)
                for one, grad in pairs
            ]


def _squared_norm(grad: paddle.Tensor) -> paddle.Tensor:
    if grad.is_selected_rows():
        clip = paddle.nn.clip
        grad = clip.get_tensor_from_selected_rows(clip.merge_selected_rows(grad))
    wide = grad if grad.dtype in (paddle.float32, paddle.float64) else grad.astype("float32")
    return wide.square().sum().reshape([1]).astype("float64")
