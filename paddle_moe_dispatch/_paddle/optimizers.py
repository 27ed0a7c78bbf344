"""The inside of Paddle's optimizers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from . import paddle

Pairs = Sequence[tuple[paddle.Tensor, paddle.Tensor]]
"""Parameters with their gradients."""


class OptimizerWrapper:
    """Passes everything on to an optimizer, which it holds under the name that fleet looks for."""

    def __init__(self, optimizer: Any) -> None:
        self._inner_opt = optimizer

    def __getattr__(self, name: str) -> Any:
        if name == "_inner_opt":  # while being copied
            raise AttributeError(name)
        return getattr(self._inner_opt, name)

    def step(self) -> Any:
        return self._inner_opt.step()

    def minimize(self, *arguments: Any, **options: Any) -> Any:
        return self._inner_opt.minimize(*arguments, **options)

    @property
    def found_inf(self) -> paddle.Tensor | None:
        """Whether `GradScaler` found an overflow, which makes the optimizer skip its step."""
        return self._inner_opt._get_auxiliary_var("found_inf")

    @found_inf.setter
    def found_inf(self, found: paddle.Tensor) -> None:
        self._inner_opt._set_auxiliary_var("found_inf", found)


class GlobalNormClip(paddle.nn.ClipGradByGlobalNorm):
    """A clip that optimizers take for Paddle's own. Subclasses define `clip`."""

    def clip(self, params_grads: Pairs) -> Pairs:
        raise NotImplementedError

    def _dygraph_clip(self, params_grads: Pairs) -> Pairs:
        return self.clip(params_grads)


def wrappers(optimizer: Any) -> list[Any]:
    """From the outermost to the bare optimizer."""
    inner = getattr(optimizer, "__dict__", {}).get("_inner_opt")
    return [optimizer] if inner is None else [optimizer, *wrappers(inner)]


def parameters_of(optimizer: Any) -> list[paddle.Tensor]:
    return [
        parameter
        for group in optimizer._param_groups
        for parameter in (group["params"] if isinstance(group, dict) else [group])
    ]


def schedule_of(optimizer: Any) -> Any:
    """Its `LRScheduler`, or None."""
    rate = optimizer._learning_rate
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def replace_clips(optimizer: Any, replace: Callable[[Any], Any]) -> None:
    """Replace its own `grad_clip`, and that of each parameter group."""
    optimizer._grad_clip = replace(optimizer._grad_clip)
    for group in optimizer._param_groups:
        if isinstance(group, dict) and "grad_clip" in group:
            group["grad_clip"] = replace(group["grad_clip"])
