"""Finds copies of a parameter that differ, and experts that should differ but do not."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence

from .. import _arguments as check
from .._native.tensors import read
from .._paddle import is_capturing, paddle, without_amp
from .._paddle.memory import read_run
from .._paddle.tensors import has_values
from ..comm.agreement import on_every_rank
from ..comm.collectives import broadcast
from ..comm.groups import Group, world
from ..nn.layer import MoELayer, moe_layers
from . import groups, marks
from .expert_copies import LayerCopies, has_copies
from .layout import current_layout

Named = Iterable[tuple[str, paddle.Tensor]]

_TOLERANCE = 1e-5
_LONGEST_PAUSE = 1024  # steps
_SAMPLE = 256  # values of each of an expert's parameters


def check_copies(model: paddle.nn.Layer, tolerance: float = _TOLERANCE) -> None:
    """Raise on every rank if ranks that should hold the same parameter hold different values.

    Every rank calls this. It sends each parameter once.

    Args:
        model: the model, bare or wrapped.
        tolerance: the difference to allow, as a share of the parameter's largest magnitude.

    Returns:
        Nothing.

    Examples:
        >>> import paddle_moe_dispatch as pmd
        >>> pmd.check_copies(pmd.MoELayer(8, 16, 4, 2))
    """
    allowed = check.number(tolerance, "tolerance", allow_zero=True)
    parameters = groups.unwrap_model(model).named_parameters()
    if drift := _find_drift(parameters, moe_layers(model), allowed):
        raise RuntimeError(drift)


class DriftWatch:
    """Compares the copies of routers and of experts before the first step, and ever more rarely
    after it. Whatever parts the copies of one dense parameter parts those of all."""

    def __init__(self, layers: Mapping[str, MoELayer]) -> None:
        self._layers, self._steps, self._has_warned = layers, 0, False

    def before_step(self) -> None:
        done, self._steps = self._steps, self._steps + 1
        is_due = done & (done - 1) == 0 or done % _LONGEST_PAUSE == 0
        if not is_due or self._has_warned or is_capturing():
            return
        routers = [
            pair
            for path, layer in self._layers.items()
            if isinstance(layer.router, paddle.nn.Layer)
            for pair in layer.router.named_parameters(f"{path}.router".lstrip("."))
        ]
        if drift := _find_drift(routers, self._layers, _TOLERANCE):
            self._has_warned = True
            warnings.warn(f"after {done} steps, {drift}", RuntimeWarning, stacklevel=2)


def _find_drift(parameters: Named, layers: Mapping[str, MoELayer], tolerance: float) -> str | None:
    """The worst difference in the job, in words."""
    names, figures = [], []
    with paddle.no_grad(), without_amp():
        for name, parameter in parameters:
            if (group := _holders(parameter)) is None:
                continue
            mine = parameter.astype("float32")
            first = mine.clone()
            broadcast(group, first)
            names.append((name, group.ranks[0]))
            figures.append(_gap_and_size(mine, first))
        for path, layer in layers.items():
            for expert, source, mine, first in (
                LayerCopies(layer).beside_first() if has_copies(layer) else ()
            ):
                names.append((f"{path}.experts.{expert}".lstrip("."), source))
                figures.append(_gap_and_size(mine, first).astype("float32"))
    found = [
        (float(gap), name, groups.world_rank(), source)
        for (name, source), (gap, size) in zip(names, read(paddle.stack(figures)) if names else [])
        if gap > tolerance * size
    ]
    worst = on_every_rank(world(), "check_copies", lambda: max(found, default=None))
    if not any(worst):
        return None
    gap, name, rank, source = max(filter(None, worst))
    return (
        f"the copies of {name} have drifted apart: rank {rank}'s differs from rank {source}'s by"
        f" {gap:.2g}. Clip by ClipGradByGlobalNorm or pmd.clip_grad_norm_, not by Paddle's"
        " clip_grad_norm_, and wrap the model in DataParallel or fleet.distributed_model."
    )


def _gap_and_size(mine: paddle.Tensor, first: paddle.Tensor) -> paddle.Tensor:
    return paddle.stack([(mine - first).abs().max(), first.abs().max()])


def _holders(parameter: paddle.Tensor) -> Group | None:
    if marks.is_expert(parameter):
        return group if (group := marks.replicas(parameter)).nranks > 1 else None
    if getattr(parameter, "no_sync", False):
        return None
    layout = current_layout()
    return layout.token_group(False) if parameter.is_distributed else layout.stage


def fingerprints(layer: MoELayer) -> list[int]:
    """A checksum of a sample of each local expert's values. Empty while they have none."""
    experts, count = layer.experts, len(layer.dispatcher.local_experts)
    if not all(map(has_values, experts.parameters())):
        return []
    if isinstance(experts, paddle.nn.LayerDict):
        spans = [[(one, 0, one.size) for one in own.parameters()] for own in experts.values()]
    else:
        sizes = [(one, one.size // count) for one in experts.parameters()]
        spans = [[(one, i * size, size) for one, size in sizes] for i in range(count)]
    return [_checksum(own) for own in spans]


def _checksum(spans: Sequence[tuple[paddle.Tensor, int, int]]) -> int:
    total = 0
    for parameter, start, size in spans:
        sample = read_run(parameter, int(start), min(int(size), _SAMPLE))
        total = zlib.crc32(sample.tobytes(), total)
    return total


def warn_of_repeats(path: str, by_rank: Sequence[Mapping[int, int]]) -> bool:
    """Warn if a group's ranks drew the same experts. Clones of one block are alike within a rank
    too, and get no warning."""
    found = list({e: one for own in by_rank for e, one in own.items()}.values())
    distinct = len(set(found))
    if is_repeated := 1 < distinct < len(found) and all(
        len(set(o.values())) == len(o) for o in by_rank
    ):
        warnings.warn(
            f"the layer at {path!r} has only {distinct} distinct experts of {len(found)}: ranks"
            " that share a seed gave theirs the same values. Initialise them by model.apply, or"
            " from a seed for each expert.",
            RuntimeWarning,
            stacklevel=4,
        )
    return is_repeated
