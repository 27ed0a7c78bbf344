"""Clipping by the norm of the whole model's gradient, wherever its parts lie."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from .. import _arguments as check
from .._paddle import dtype_name, paddle, without_amp
from .._paddle.fleet import all_reduce_gradients, gradient_of, make_gradients_contiguous
from .._paddle.optimizers import GlobalNormClip, Pairs
from .._paddle.tensors import row_view, sum_of_squares
from ..comm.collectives import all_reduce
from ..comm.groups import dist, world
from . import marks
from .expert_copies import copies_in, layers_beside
from .gradients import average_main_gradients, count_copies, expert_runs, is_partial
from .layout import Layout, current_layout


def share_of(parameter: paddle.Tensor, copies: int) -> float:
    """The weight in the norm of each copy of a gradient. Of the pipeline stages that share a
    parameter, the first counts it."""
    return 1 / copies if getattr(parameter, "is_firstly_shared", True) else 0.0


class ClipByTrueNorm(GlobalNormClip):
    """`ClipGradByGlobalNorm` over the world. Paddle's own for experts skips its all-reduce on a
    rank that has none, and fleet's counts an expert once for each replica, or not at all.

    Args:
        clip_norm: the largest norm.
        shares: each parameter's `share_of`, by its name, which sharding gives to its slices too.
        counted: the runs of a gradient's elements that count, where some are of a later copy.
    """

    def __init__(
        self,
        clip_norm: float,
        shares: Mapping[str, float],
        counted: Mapping[str, Sequence[tuple[int, int]]],
    ) -> None:
        super().__init__(clip_norm)
        self._shares, self._counted = shares, counted

    def _parts(self, name: str, grad: paddle.Tensor) -> list[paddle.Tensor]:
        if name not in self._counted:
            return [grad]
        flat = grad.reshape([-1])
        return [row_view(flat, *run) for run in self._counted[name]]

    def clip(self, params_grads: Pairs) -> Pairs:
        pairs = [(parameter, grad) for parameter, grad in params_grads if grad is not None]
        with paddle.no_grad(), without_amp():
            dense_share = 1 / len(current_layout().stage_ranks)  # for a parameter added since
            terms = [
                (_power_sum(part, 2), self._shares.get(parameter.name, dense_share))
                for parameter, grad in pairs
                if getattr(parameter, "need_clip", True)
                for part in self._parts(parameter.name, grad)
            ]
            scale = self.clip_norm / _norm_over_world(terms, 2).clip(min=self.clip_norm)
            scale_in = functools.cache(scale.astype)
            return [
                (one, grad * scale_in(grad.dtype) if getattr(one, "need_clip", True) else grad)
                for one, grad in pairs
            ]


def clip_grad_norm_(
    parameters: paddle.nn.Layer | Iterable[paddle.Tensor] | paddle.Tensor,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> paddle.Tensor:
    """`paddle.nn.utils.clip_grad_norm_`, by the norm that one rank would find on the whole batch.

    Every rank calls it, between the backward pass and the step of a `distributed_optimizer`. It
    first averages the gradients that only the step would reduce, so it sends those twice.
    `ClipGradByGlobalNorm` does not.

    Args:
        parameters: a model, or parameters of one.
        max_norm: the largest norm.
        norm_type: the norm's order, a positive number or `inf`.
        error_if_nonfinite: raise, on every rank, if the norm is infinite or NaN.

    Returns:
        The norm before clipping: a float32 scalar, the same on every rank.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> model = pmd.MoELayer(8, 16, 4, 2)
        >>> model(paddle.randn([50, 8])).square().sum().backward()
        >>> _ = pmd.clip_grad_norm_(model.parameters(), 0.5)
        >>> round(pmd.clip_grad_norm_(model, 1.0).item(), 3)
        0.5
    """
    limit = (
        max_norm if max_norm == math.inf else check.number(max_norm, "max_norm", allow_zero=True)
    )
    order = norm_type if norm_type == math.inf else check.number(norm_type, "norm_type")
    if isinstance(parameters, paddle.nn.Layer):
        parameters = parameters.parameters()
    given = [parameters] if isinstance(parameters, paddle.Tensor) else list(parameters)
    trained = [one for one in given if not check.tensor(one, "a parameter").stop_gradient]
    if any(getattr(one, "has_moved", False) for one in given):
        raise ValueError("parameters has an expert's that rebalance has moved; list them again")
    layout = current_layout()
    with paddle.no_grad(), without_amp():
        make_gradients_contiguous(trained)
        factors = _average_copies(trained, layout)
        for layer in copies_in(layers_beside(given), set(map(id, trained))):
            layer.gather_gradients()
        pairs = [(one, grad) for one in trained if (grad := gradient_of(one)) is not None]
        terms = []
        for parameter, grad in pairs:
            factor = factors.get(id(parameter), 1.0)
            if order != math.inf:
                factor = factor**order * share_of(parameter, count_copies(parameter, layout))
            terms.append((_power_sum(grad, order), factor))
        norm = _norm_over_world(terms, order)
        if error_if_nonfinite and not math.isfinite(norm.item()):
            raise RuntimeError(f"the gradients' norm is {norm.item()}, so they cannot be clipped")
        scale_in = functools.cache((limit / (norm + 1e-6)).clip(max=1.0).reshape([]).astype)
        for _, grad in pairs:
            grad.multiply_(scale_in(grad.dtype))
        return norm.astype("float32").reshape([])


def _average_copies(parameters: Sequence[paddle.Tensor], layout: Layout) -> dict[int, float]:
    """Give the copies of each gradient their mean, which changes nothing that a step makes of them.

    Returns:
        The factor from that mean to the batch's gradient, by a parameter's id, where it is not 1.
    """
    factors: dict[int, float] = {}
    for run in expert_runs(parameters, layout):
        run.fill_missing_gradients()
        if run.replicas.nranks > 1:
            all_reduce_gradients(run.parameters, run.replicas, run.replicas.nranks)
        factors |= {id(one): run.replicas.nranks / run.divisor for one in run.parameters}
    dense = [one for one in parameters if not marks.is_expert(one)]
    if not layout.is_hybrid:
        average_main_gradients(dense, layout)
        return factors
    for partial in (False, True):
        some = [one for one in dense if is_partial(one) == partial]
        if some and (group := layout.token_group(partial)):
            all_reduce_gradients(some, group, group.nranks)
    return factors | {id(one): layout.tensor_size for one in dense if is_partial(one)}


def _power_sum(grad: paddle.Tensor, order: float) -> paddle.Tensor:
    """`[1]`: the sum of the magnitudes to this power, or for `inf` the largest."""
    if grad.is_selected_rows():
        clip = paddle.nn.clip
        grad = clip.get_tensor_from_selected_rows(clip.merge_selected_rows(grad))
    wide = grad if grad.dtype in (paddle.float32, paddle.float64) else grad.astype("float32")
    if order == 2:
        return sum_of_squares(wide)
    if order == math.inf:
        return (wide.abs().max() + (wide * 0).sum()).reshape([1])  # a maximum may pass over a NaN
    return wide.abs().pow(order).sum().reshape([1])


def _norm_over_world(terms: Iterable[tuple[paddle.Tensor, float]], order: float) -> paddle.Tensor:
    """From each gradient's `_power_sum` and its weight."""
    alike: dict[tuple[float, str], list[paddle.Tensor]] = {}
    for term, weight in terms:
        alike.setdefault((weight, dtype_name(term.dtype)), []).append(term)
    weighted = [paddle.concat(some).astype("float64") * key[0] for key, some in alike.items()]
    mine = paddle.concat([paddle.zeros([1], "float64"), *weighted])
    total = mine.sum(keepdim=True)
    if group := world():
        all_reduce(group, total)
    if order != math.inf:
        return total.sqrt() if order == 2 else total.pow(1 / order)
    largest = mine.max(keepdim=True)
    if group:
        all_reduce(group, largest, dist.ReduceOp.MAX)
    return paddle.where(total.isnan(), total, largest)
