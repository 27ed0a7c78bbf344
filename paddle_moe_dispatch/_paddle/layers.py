"""The inside of Paddle's layers."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from . import paddle


def is_init_deferred() -> bool:
    """Whether parameters are being made under `paddle.LazyGuard`, and so get no values yet."""
    module = importlib.import_module("paddle.nn.initializer.lazy_init")
    return bool(module.lazy_init_helper().state)


def deferred_init() -> AbstractContextManager[Any]:
    """`paddle.LazyGuard`, which on its own would end an outer one too."""
    guard: AbstractContextManager[Any] = nullcontext() if is_init_deferred() else paddle.LazyGuard()
    return guard


def give_memory(tensor: paddle.Tensor, memory: paddle.Tensor) -> None:
    """Put a parameter or a buffer on another tensor's memory, whose dtype it takes."""
    tensor.get_tensor()._share_data_with(memory.get_tensor())
    if getattr(tensor, "_init_func", None):
        # A model that is built under `LazyGuard` has `initialize` called on all its parameters.
        tensor._init_func = _keep_values if is_init_deferred() else None
        tensor._init_op_creator = None


def _keep_values(*_: Any) -> None:
    pass


def initialize(parameter: paddle.Tensor) -> None:
    """Give values to a parameter that was made under `paddle.LazyGuard` and has none yet."""
    if not parameter._is_initialized():
        parameter.initialize()


class _MarkableTensor(paddle.Tensor):
    pass


def markable_buffers(layer: paddle.nn.Layer) -> list[paddle.Tensor]:
    """Its buffers, as tensors that take attributes. Paddle 2's own do not."""
    for buffers in (one._buffers for one in layer.sublayers(include_self=True)):
        for name, one in buffers.items():
            if one is not None and not hasattr(one, "__dict__"):
                buffers[name] = _MarkableTensor(one, one.place, one.name)
                buffers[name].persistable = one.persistable
    return list(layer.buffers())


class KeyAdapter(paddle.nn.Layer):
    """A layer that takes other keys than its own in `set_state_dict`, also as part of a model."""

    def __init__(self) -> None:
        super().__init__()
        _let_layers_adapt_keys()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _let_layers_adapt_keys()

    def adapt_keys(self, state: dict[str, Any], prefix: str) -> list[str]:
        """Put this layer's part of `state` under its own keys, and list the keys that it lacks."""
        raise NotImplementedError


def every_layer(layer: paddle.nn.Layer, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each layer after the start of its keys. One that is held twice comes twice."""
    yield prefix, layer
    for name, child in layer._sub_layers.items():
        if child is not None:
            yield from every_layer(child, f"{prefix}{name}.")


@functools.cache
def _let_layers_adapt_keys() -> None:
    """A model's `set_state_dict` sets its sublayers' tensors itself, and has no hook for them."""
    original = paddle.nn.Layer.set_state_dict

    @functools.wraps(original)
    def set_state_dict(self: Any, *arguments: Any, **options: Any) -> Any:
        if not arguments and "state_dict" in options:
            arguments = (options.pop("state_dict"),)
        adapters = [(path, one) for path, one in every_layer(self) if isinstance(one, KeyAdapter)]
        if not (adapters and arguments):
            return original(self, *arguments, **options)
        state = dict(arguments[0])
        lacking = [key for prefix, one in adapters for key in one.adapt_keys(state, prefix)]
        missing, unexpected = original(self, state, *arguments[1:], **options)
        return missing + lacking, unexpected

    for name in ("set_state_dict", "set_dict", "load_dict"):
        setattr(paddle.nn.Layer, name, set_state_dict)
