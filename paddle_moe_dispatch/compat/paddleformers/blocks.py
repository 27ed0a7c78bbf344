"""`patch`: finds a model's MoE blocks, checks them all, and only then changes them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ... import _arguments as check
from ..._paddle import Group, paddle
from ...comm.groups import this_rank_alone
from ...dispatch.dispatcher import PEER_OPTIONS, Dispatcher
from ...nn.layer import MoELayer
from ...nn.overlap import MAX_CHUNKS
from ...training import groups
from ...training.layout import current_layout
from ...training.marks import is_expert
from .experts import count_experts, is_listed, keep_only, require_plain
from .families import FAMILIES, Family
from .mixer import Mixer

_OPTIONS = (
    *("transport", "overlap_chunks", "ranks_per_node", "float8_dispatch", "always_check"),
    *PEER_OPTIONS,
)


class _Plan(NamedTuple):
    block: Any
    family: Family
    mixer: Mixer
    spread_over: Group | None  # None where the block keeps the experts that it has


def patch(
    model: paddle.nn.Layer,
    *,
    group: Group | None = None,
    replica_group: Group | None = None,
    **options: Any,
) -> int:
    """Put `FusedMoE`'s kernels and exchange into each MoE block of a PaddleFormers model.

    It serves Qwen2-MoE, Qwen3-MoE, GLM-4.5, DeepSeek-V3, ERNIE-4.5 and gpt-oss of PaddleFormers
    1.2.0. Each block keeps its class, its router, its parameters and the form of its results. A
    block or an option that it cannot serve raises, and the model is then unchanged.

    Args:
        model: a model, or one block. It is changed in place.
        group: spread the experts of a model that holds them all over these ranks, each of which
            frees the others' experts. None keeps the model's layout: all experts on this rank, or
            PaddleFormers' own expert parallelism.
        replica_group: the ranks that hold this rank's experts too, as for `MoELayer`.
        options: the layers' options for the exchange: `transport` and its peer options,
            `overlap_chunks`, `ranks_per_node`, `float8_dispatch` and `always_check`.

    Returns:
        How many blocks it changed. Those that are patched already do not count.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> pmd.compat.patch(paddle.nn.Linear(4, 4))  # a dense model
        0
    """
    check.known_options(options, _OPTIONS, "patch")
    if replica_group is not None and group is None:
        raise ValueError("replica_group has no effect without a group")
    bare = groups.unwrap_model(model)
    if group is not None and bare is not model:
        raise ValueError(
            f"model is a {type(model).__name__}; spread the experts before wrapping it"
        )
    wanted = None if group is None else groups.group_for_layer(group)
    if wanted and current_layout().tensor:
        raise ValueError("group is not served under fleet's tensor parallelism")
    plans = []
    for path, block in _blocks(bare):
        if not hasattr(block, "mixer"):
            plans.append(_plan(block, path, group is not None, wanted, options))
        elif options or group is not None:
            raise ValueError(f"{path} is patched already, and cannot take other options")
    replicas = wanted and groups.replicas_of(wanted, replica_group)
    for plan in plans:
        _apply(plan, replicas)
    return len(plans)


def _blocks(model: paddle.nn.Layer) -> Iterator[tuple[str, Any]]:
    """Every layer with experts, but for our own."""
    for path, layer in model.named_sublayers(include_self=True):
        has_experts = any(name.endswith("experts") for name, _ in layer.named_children())
        if has_experts and not isinstance(layer, MoELayer):
            yield path or type(layer).__name__, layer


def _plan(
    block: Any, path: str, has_group: bool, wanted: Group | None, options: dict[str, Any]
) -> _Plan:
    kind = type(block).__name__
    if (family := FAMILIES.get(kind)) is None:
        raise ValueError(
            f"{path} is a {type(block).__module__}.{kind}; expected one of {', '.join(FAMILIES)}."
            " Of a model that PaddleFleet builds, use the class whose name ends in Deprecated."
        )
    for name in ("experts", *family.attributes):
        if not hasattr(block, name):
            raise ValueError(f"{path} has no {name}; expected the {kind} of PaddleFormers 1.2.0")
    if "forward" in vars(block):
        raise ValueError(f"{path} has a replaced forward; patch it before to_static and the like")
    family.require_served(block, path)
    experts, experts_path, own = block.experts, f"{path}.experts", family.group_of(block)
    require_plain(experts, experts_path)
    if own and has_group and (not wanted or wanted.ranks != own.ranks):
        raise ValueError(
            f"{path} has its experts on ranks {own.ranks} already; give no other group"
        )
    if wanted and not is_listed(experts) and getattr(block, "fd_fallback", False):
        # `save_pretrained` would take the ranks' slices for those of tensor parallelism.
        raise ValueError(f"{path} has fd_fallback, whose stacked experts cannot be spread")
    options = dict(options)
    chunks = check.integer(options.pop("overlap_chunks", 1), "overlap_chunks", 1, MAX_CHUNKS)
    dispatcher = Dispatcher(count_experts(experts), own or wanted or this_rank_alone(), **options)
    dispatcher.name, dispatcher.num_parts = path, chunks
    if is_listed(experts):
        held = [index for index, one in enumerate(experts) if one is not None]
        expected = dispatcher.local_experts if own else list(range(len(experts)))
        if held != expected:
            raise ValueError(f"{path} holds the experts {held}; expected {expected}")
    return _Plan(block, family, Mixer(experts, experts_path, dispatcher), None if own else wanted)


def _apply(plan: _Plan, replica_group: Group | None) -> None:
    block, family, mixer, spread_over = plan
    is_marked = any(map(is_expert, block.experts.parameters()))
    if spread_over:
        keep_only(block.experts, mixer.dispatcher.local_experts, spread_over)
        groups.mark_experts(block.experts, replica_group)
    elif (own := family.group_of(block)) and not (is_marked or current_layout().is_hybrid):
        # ERNIE's lack the marks by which `distributed_optimizer` knows them.
        groups.mark_experts(block.experts, groups.replicas_of(own, None))
    family.install(block, mixer)
