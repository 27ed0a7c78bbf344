"""Reads the experts of a PaddleFormers block as stacked matrices. They stay its parameters."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..._paddle import Group, paddle
from ..._paddle.stacks import has_hooks, keep_rows
from ..._paddle.tensors import has_values
from ...ops.stacking import stack_parameters


class Product(NamedTuple):
    weight: paddle.Tensor  # [L, inputs, outputs]
    bias: paddle.Tensor | None


class Matrices(NamedTuple):
    """An expert gives `down(activate(*(product(x) for product in first)))`."""

    first: list[Product]
    down: Product
    activate: Callable[..., paddle.Tensor] | None  # None is SwiGLU of one product, which is fused


def is_listed(experts: paddle.nn.Layer) -> bool:
    """Whether each expert is a layer of its own, and None on the ranks that do not hold it."""
    return isinstance(experts, paddle.nn.LayerList)


def count_experts(experts: Any) -> int:
    return len(experts) if is_listed(experts) else int(experts.num_experts)


def require_plain(experts: Any, path: str) -> None:
    """Raise unless `matrices_of` gives all that calling these experts would do."""
    for name, layer in experts.named_sublayers(prefix=path, include_self=True):
        if has_hooks(layer):
            raise ValueError(f"{name} has a hook or a replaced forward, which would not be called")
    for name, parameter in experts.named_parameters(prefix=path):
        if not has_values(parameter):
            raise ValueError(f"{name} has no values yet; load or initialise the model first")
    if not is_listed(experts):
        _require_forward(experts, path, "MoeExperts", "GptOssExperts")
        _require_no_parameters(experts.act_fn, path)
        return
    held = _held(experts, path)
    for name, expert in held.items():
        _require_forward(expert, name, "MLP", "Ernie4_5_MoeMLP")
        _require_no_parameters(expert.act_fn, name)
        if rate := getattr(expert, "moe_dropout_prob", 0):
            raise ValueError(f"{name} has moe_dropout_prob {rate}; expected 0")
        for projection in _projections(expert):
            _linear(expert, projection, name)
    (first, like), *others = ((name, _form(expert)) for name, expert in held.items())
    for name, form in others:
        if form != like:
            raise ValueError(f"{name} differs from {first} in its activation, shapes or dtypes")


def _form(expert: Any) -> tuple[Any, ...]:
    tensors = [(name, one.shape, one.dtype) for name, one in expert.named_parameters()]
    return expert.fuse_swiglu, repr(expert.act_fn), tensors


def _require_forward(layer: paddle.nn.Layer, path: str, *classes: str) -> None:
    if type(layer).forward.__qualname__.removesuffix(".forward") not in classes:
        raise ValueError(
            f"{path} is a {type(layer).__name__}, with a forward of its own; expected that of"
            f" PaddleFormers' {' or '.join(classes)}"
        )


def _require_no_parameters(activation: paddle.nn.Layer, path: str) -> None:
    if activation.parameters():
        raise ValueError(f"{path} has a hidden_act with parameters, {type(activation).__name__}")


def _held(experts: Any, path: str) -> dict[str, Any]:
    return {f"{path}.{index}": one for index, one in enumerate(experts) if one is not None}


def _projections(expert: Any) -> list[str]:
    first = [expert.gate_up_proj_name] if expert.fuse_up_gate else ["gate_proj", "up_proj"]
    return [*first, "down_proj"]


def _linear(expert: Any, name: str, path: str) -> paddle.nn.Linear:
    """Checked on each call too, since LoRA, say, may come after the patch."""
    linear = getattr(expert, name)
    if type(linear) is not paddle.nn.Linear or has_hooks(linear):
        hooks = " with a hook" * has_hooks(linear)
        raise ValueError(
            f"{path}.{name} is a {type(linear).__name__}{hooks}; expected a plain Linear. LoRA,"
            " quantisation, tensor parallelism and sharding stage 3 must leave the experts out."
        )
    return linear


def matrices_of(experts: Any, path: str) -> Matrices:
    """This rank's experts, in ascending id."""
    if is_listed(experts):
        return _of_listed(_held(experts, path))
    first = Product(experts.gate_up_proj, getattr(experts, "gate_up_proj_bias", None))
    down = Product(experts.down_proj, getattr(experts, "down_proj_bias", None))
    if first.bias is not None:
        return Matrices([first], down, partial(_clamp_pairs, experts.alpha, experts.limit))
    return Matrices([first], down, _gating(experts.act_fn, 1))


def _of_listed(held: dict[str, Any]) -> Matrices:
    like, products = next(iter(held.values())), []
    for name in _projections(like):
        linears = [_linear(expert, name, path) for path, expert in held.items()]
        has_bias = linears[0].bias is not None
        bias = stack_parameters([one.bias for one in linears]) if has_bias else None
        products.append(Product(stack_parameters([one.weight for one in linears]), bias))
    *first, down = products
    activation = paddle.nn.Silu() if like.fuse_swiglu else like.act_fn
    return Matrices(first, down, _gating(activation, len(first)))


def _gating(activation: paddle.nn.Layer, num_products: int) -> Callable[..., paddle.Tensor] | None:
    def activate(*results: paddle.Tensor) -> paddle.Tensor:
        gate, up = results if num_products == 2 else results[0].chunk(2, axis=-1)
        return activation(gate) * up

    return None if num_products == 1 and type(activation) is paddle.nn.Silu else activate


def _clamp_pairs(alpha: float, limit: float, result: paddle.Tensor) -> paddle.Tensor:
    """gpt-oss's activation. Its gate has the even columns."""
    gate, up = result.reshape([0, -1, 2]).unbind(2)
    gate = gate.clip(max=limit)
    return gate * paddle.nn.functional.sigmoid(gate * alpha) * (up.clip(-limit, limit) + 1)


def keep_only(experts: Any, kept: Sequence[int], group: Group) -> None:
    """Free the experts of the group's other ranks. This rank's are a run of ids."""
    if is_listed(experts):
        for index in set(range(len(experts))) - set(kept):
            experts[index] = None
        return
    for parameter in experts.parameters():
        keep_rows(parameter, kept[0], kept[-1] + 1)
    save_as_slices(experts, group)


def save_as_slices(experts: Any, group: Group) -> None:
    """Tell flex checkpoints that each rank's stacked experts are a slice of the whole. They would
    take tensors of one name for copies, and keep only the first rank's."""
    experts.sharded_state_dict = partial(_slices, experts, group)
    for parameter in experts.parameters():
        parameter.is_expert_slice = True


def _slices(experts: Any, group: Group, structured_name_prefix: str = "") -> dict[str, Any]:
    flex = importlib.import_module("paddle.distributed.flex_checkpoint.dcp.sharded_weight")
    own = type(experts).sharded_state_dict(experts, structured_name_prefix)
    return {key: flex.shard_weight(key, one.local_tensor, 0, group) for key, one in own.items()}
