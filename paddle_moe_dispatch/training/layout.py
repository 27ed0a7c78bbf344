"""Where this rank stands among fleet's groups."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from .._paddle.fleet import topology
from .._paddle.groups import group_among
from ..comm.groups import Group, dist, resolve, world


@dataclass(frozen=True)
class Layout:
    """This rank's groups. Each is None where this rank would be alone in it.

    With no fleet there is one stage, and every rank holds different tokens.

    Attributes:
        stages: the ranks of each pipeline stage.
        stage_index: this rank's stage.
        token_ranks: this stage's ranks that have this rank's place in their tensor-parallel group.
        data: fleet's data-parallel group.
        tensor: its tensor-parallel group.
        sharding: its sharding group.
        pipeline: its pipeline group, with a rank of each stage.
        experts: its expert-parallel group, under `ep_degree`.
        expert_replicas: the ranks that have this rank's place in those groups.
    """

    stages: tuple[tuple[int, ...], ...]
    stage_index: int
    token_ranks: tuple[int, ...]
    data: Group | None = None
    tensor: Group | None = None
    sharding: Group | None = None
    pipeline: Group | None = None
    experts: Group | None = None
    expert_replicas: Group | None = None

    @property
    def stage_ranks(self) -> tuple[int, ...]:
        return self.stages[self.stage_index]

    @property
    def tensor_size(self) -> int:
        return size_of(self.tensor)

    @property
    def is_hybrid(self) -> bool:
        """Whether there is more than data parallelism."""
        return bool(self.tensor or self.sharding or self.pipeline)

    @property
    def stage(self) -> Group | None:
        """This stage's ranks. See `token_group` for who must ask."""
        return self._group_of(self.stage_ranks)

    def token_group(self, sequence_parallel: bool) -> Group | None:
        """The ranks of this stage that, between them, hold each token once.

        If fleet has no such group, the first call makes one and waits for its other members. Ranks
        outside it take no part.
        """
        return self._group_of(self.stage_ranks if sequence_parallel else self.token_ranks)

    def _group_of(self, ranks: tuple[int, ...]) -> Group | None:
        if len(ranks) == 1:
            return None
        for group in (world(), self.data, self.sharding, self.tensor):
            if group and tuple(group.ranks) == ranks:
                return group
        return resolve(group_among(ranks))


def size_of(group: Group | None) -> int:
    return int(group.nranks) if group else 1


def current_layout() -> Layout:
    """The layout that fleet was started with. Asking involves no other rank."""
    return _describe(topology(), int(dist.get_world_size()) if dist.is_initialized() else 1)


@functools.lru_cache(maxsize=1)
def _describe(hcg: Any, world_size: int) -> Layout:
    if hcg is None or world_size == 1:
        everyone = tuple(range(world_size))
        return Layout((everyone,), 0, everyone)
    axes = hcg.topology()
    stages = tuple(tuple(axes.get_axis_list("pipe", i)) for i in range(axes.get_dim("pipe")))
    here = axes.get_coord(dist.get_rank())
    has_experts = hasattr(hcg, "get_expert_parallel_group")
    return Layout(
        stages,
        here.pipe,
        tuple(rank for rank in stages[here.pipe] if axes.get_coord(rank).model == here.model),
        data=resolve(hcg.get_data_parallel_group()),
        tensor=resolve(hcg.get_model_parallel_group()),
        sharding=resolve(hcg.get_sharding_parallel_group()),
        pipeline=resolve(hcg.get_pipe_parallel_group()),
        experts=resolve(hcg.get_expert_parallel_group()) if has_experts else None,
        expert_replicas=resolve(hcg.get_moe_sharding_parallel_group()) if has_experts else None,
    )
