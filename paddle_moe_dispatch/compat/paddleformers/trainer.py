"""`patch_trainer`: makes PaddleFormers' Trainer give spread experts one rank's update."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...nn.layer import moe_layers, set_aux_loss_scale
from ...training.marks import is_expert
from ...training.optimizer import distributed_optimizer
from .experts import save_as_slices


def patch_trainer(trainer: Any) -> None:
    """Make PaddleFormers' Trainer train spread experts as it would on one rank.

    It serves a model from `patch`, and one with `MoELayer` or `FusedMoE`. With data parallelism
    alone, the Trainer neither scales the experts' gradients nor clips by the norm over all ranks,
    so this gives it `distributed_optimizer` when training begins. With `expert_model_parallel_size`
    it does both itself. In either case our layers' router losses follow its `GradScaler`, and its
    checkpoints get every rank's part of stacked experts. Settings that would lose experts raise.

    Args:
        trainer: a `paddleformers.trainer.Trainer`, before `train`. Every rank calls this.

    Returns:
        Nothing.

    Examples:
        >>> import paddle_moe_dispatch as pmd
        >>> pmd.compat.patch_trainer("no Trainer")
        Traceback (most recent call last):
        TypeError: trainer is of type str; expected PaddleFormers' Trainer
    """
    if not hasattr(trainer, "callback_handler"):
        raise TypeError(
            f"trainer is of type {type(trainer).__name__}; expected PaddleFormers' Trainer"
        )
    if any(isinstance(one, _Callback) for one in trainer.callback_handler.callbacks):
        return
    model, layers = trainer.model, moe_layers(trainer.model)
    stacked = {
        path: layer
        for path, layer in layers.items()
        if layer.group and hasattr(layer.experts, "expert_ids")
    }
    if any(map(is_expert, model.parameters())) or any(layer.group for layer in layers.values()):
        has_slices = any(hasattr(one, "is_expert_slice") for one in model.parameters())
        _require_settings(trainer.args, has_slices or bool(stacked))
    if trainer.args.save_checkpoint_format == "flex_checkpoint":
        for path, layer in stacked.items():
            _require_runs(path, layer.dispatcher)
        for layer in stacked.values():
            save_as_slices(layer.experts, layer.group)
    if trainer.do_grad_scaling and not any(layer.aux_loss_scale for layer in layers.values()):
        set_aux_loss_scale(model, scaler=trainer.scaler)
    if trainer.args.world_size > 1:
        _keep_gradients_contiguous(model)
    trainer.add_callback(_Callback(trainer))


def _keep_gradients_contiguous(model: Any) -> None:
    """Under `use_expert_parallel` the Trainer averages gradients with a function of Paddle's that
    scrambles a strided one, as a router gets from `x @ weight.t()`."""
    for parameter in model.parameters():
        if parameter.ndim > 1 and not (parameter.stop_gradient or is_expert(parameter)):
            parameter.register_hook(lambda gradient: gradient.contiguous())


def _require_settings(args: Any, has_slices: bool) -> None:
    if not args.use_expert_parallel:
        raise ValueError(
            "the experts are spread over ranks, so the Trainer needs use_expert_parallel=True"
        )
    if args.use_hybrid_parallel and args.expert_model_parallel_size <= 1:
        raise ValueError(
            "with sharding, tensor or pipeline parallelism, the Trainer needs an"
            " expert_model_parallel_size for experts that are spread over ranks"
        )
    if args.sharding and not args.split_param:
        raise ValueError(
            "sharding without split_param would overwrite each rank's experts with another rank's;"
            " set sharding='stage1' and split_param=True, or sharding=''"
        )
    if has_slices and args.save_checkpoint_format == "unified_checkpoint":
        raise ValueError(
            "save_checkpoint_format is 'unified_checkpoint', which would keep only one rank's part"
            " of stacked experts; use 'flex_checkpoint'"
        )


def _require_runs(path: str, dispatcher: Any) -> None:
    count, ranks = dispatcher.num_experts, dispatcher.num_ranks
    if count % ranks or dispatcher.placement != [one * ranks // count for one in range(count)]:
        raise ValueError(
            f"the FusedMoE at {path!r} has a placement, which the Trainer's flex checkpoints cannot"
            " hold; use the default one, or MoELayer"
        )


class _Callback:
    """A `TrainerCallback` by its methods alone, so that PaddleFormers need not be installed."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._optimizer = trainer, None

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        """Only by now has the Trainer made, wrapped and resumed its optimizer."""
        trainer = self._trainer
        if not args.use_hybrid_parallel and trainer.optimizer is not self._optimizer:
            self._optimizer = distributed_optimizer(trainer.optimizer, trainer.model)
            trainer.optimizer = trainer.callback_handler.optimizer = self._optimizer

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **__: None
