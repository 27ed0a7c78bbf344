"""PaddleFormers' Trainer on two copies of the experts, each spread over two ranks."""

from types import SimpleNamespace

from support import formers_case as case
from support.formers_case import assert_same, make, spread
from support.ranks import on_ranks
from support.trainer_case import assert_one_ranks_update, resume

import paddle_moe_dispatch as pmd

pytestmark = case.needs_paddleformers


def scenario_one_ranks_update_and_resuming(world):
    group, _ = pmd.expert_groups(2)
    place = SimpleNamespace(rank=group.rank, size=2)
    for family in ("qwen3_moe", "gpt_oss"):
        assert_one_ranks_update(place, spread(family, group), make(family), world.folder, family)
        models = spread(family, group), spread(family, group)
        assert_same(*resume(*models, world.folder / family), family, 0)


test_on_ranks = on_ranks(__name__, case.FOUR, case.QUEUE)
