"""Layouts that would train spread experts wrongly, and what to change in each."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from .._paddle import fleet, membership, paddle, sharding
from ..comm.groups import Group
from . import marks
from .layout import current_layout

_RECIPE = "optimizer = pmd.distributed_optimizer(fleet.distributed_optimizer(optimizer), model)"


def obstacle(optimizer: object) -> str | None:
    """What keeps `distributed_optimizer` from being right, if anything, and what to change."""
    has_stack = any(hasattr(one, "is_spread_stack") for one in sharding.whole_parameters(optimizer))
    if has_stack and (rule := membership.rule_for_whole_tensors(optimizer)):
        return (
            f"{rule} goes by the norm of a whole tensor, and a FusedMoE stacks only this rank's"
            " experts, so updates would depend on the placement. Use MoELayer, or another optimizer"
            " or clip."
        )
    if fleet.topology() is None:
        return None
    layout, configs = current_layout(), fleet.hybrid_configs()
    for degree, kind in (("sep_degree", "segment"), ("cp_degree", "context")):
        if configs.get(degree, 1) > 1:
            return (
                f"{kind} parallelism is not served. Set {degree} to 1, and split sequences by"
                " mp_degree and sequence_parallel=True."
            )
    pipeline, shards = configs["pp_configs"], configs["sharding_configs"]
    early = {
        "pp_configs.dp_comm_overlap": layout.pipeline and pipeline.dp_comm_overlap,
        "pp_configs.sharding_comm_overlap": layout.pipeline and pipeline.sharding_comm_overlap,
        "sharding_configs.comm_overlap": layout.sharding and shards.comm_overlap,
    }
    for name in filter(early.get, early):
        return (
            f"{name} is not served: it reduces gradients during the backward pass, among the"
            " experts' exchanges. Set it to False."
        )
    if layout.sharding and shards.tensor_fusion:
        return (
            "sharding_configs.tensor_fusion is not served: it fuses experts with other parameters."
            " Set it to False, or use split_param."
        )
    if layout.is_hybrid and not fleet.is_hybrid_optimizer(optimizer):
        return (
            f"the optimizer is a {type(optimizer).__name__}, but a pipeline, tensor parallelism and"
            f" sharding need fleet's: {_RECIPE}"
        )
    return None


def require_one_stage(group: Group) -> None:
    stage = current_layout().stage_ranks
    if not set(group.ranks) <= set(stage):
        raise ValueError(
            f"group has the ranks {group.ranks}, but this pipeline stage has only {list(stage)}."
            " Leave it out, or take it from expert_groups."
        )


def refuse_ignored_ep_degree() -> None:
    if fleet.topology() is not None and fleet.hybrid_configs().get("ep_degree", 1) > 1:
        raise ValueError(
            "fleet made no expert groups: it ignores ep_degree unless hybrid_configs['order'] has"
            " 'moe_sharding' and 'ep'"
        )


def guard_paddles_wrappers() -> None:
    """From now on, Paddle's wrappers raise where they would mix different ranks' experts."""
    fleet.check_before_data_parallel_reduction(_check_data_parallel_reduction)
    sharding.check_before_reduction(_check_sharded_reduction)
    guard_group_sharding()


def guard_group_sharding() -> None:
    fleet.check_before_group_sharding(_check_group_sharding)


def guard_copies() -> None:
    membership.check_before_update(_check_copies_are_summed)


def _check_copies_are_summed(parameters: Sequence[paddle.Tensor]) -> None:
    if any(getattr(one, "has_loose_copies", False) for one in parameters):
        raise ValueError(
            "a layer's placement has copies of experts, and this optimizer would train each on its"
            " own share of the tokens. Use optimizer = pmd.distributed_optimizer(optimizer, model)"
        )


def _spread_marks(parameters: Sequence[paddle.Tensor]) -> list[marks.LayerMark]:
    return [mark for mark in map(marks.layer_mark, parameters) if mark.is_spread]


def _check_data_parallel_reduction(parameters: Sequence[paddle.Tensor], averages: bool) -> None:
    _check_copies_are_summed(parameters)
    layout = current_layout()
    if not (layout.is_hybrid and (spread := _spread_marks(parameters))):
        return
    are_copies = all(marks.holds_same_experts(one.replica_group, layout.data) for one in spread)
    if averages and (layout.sharding or not are_copies):
        raise ValueError(
            f"fleet's optimizer alone would average different experts' gradients. Use {_RECIPE}"
        )
    warnings.warn(
        f"fleet's optimizer alone leaves the gradients of spread experts unscaled. Use {_RECIPE}",
        stacklevel=2,
    )


def _check_sharded_reduction(parameters: Sequence[paddle.Tensor]) -> None:
    group = current_layout().sharding
    for mark in _spread_marks(parameters):
        if not marks.holds_same_experts(mark.replica_group, group):
            raise ValueError(
                "fleet's sharding optimizer alone would overwrite each rank's experts with another"
                f" rank's. Use {_RECIPE}"
            )


def _check_group_sharding(parameters: Sequence[paddle.Tensor], level: str) -> None:
    if any(map(marks.is_in_layer, parameters)):
        raise ValueError(
            f"group_sharded_parallel at level {level} does not serve MoE layers: it needs every"
            " rank to hold the same experts, and to use them in the same order. Use fleet's"
            " sharding_degree with distributed_optimizer."
        )
