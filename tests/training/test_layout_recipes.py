"""Each recipe of docs/layouts.md runs, and leaves every rank with the same, changed model."""

import re
import warnings

from support import layouts
from support.processes import ROOT
from support.ranks import on_ranks
from support.training_case import needs_fleet

import paddle_moe_dispatch as pmd

pytestmark = needs_fleet

MANUAL = (ROOT / "docs/layouts.md").read_text(encoding="utf-8")
PREAMBLE, *RECIPES = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


def scenario_each_recipe(world):
    assert len(RECIPES) == 5
    for recipe in RECIPES:
        if not (layouts.IS_PADDLE_2 and "ep_degree" in recipe):
            run(recipe)


def run(recipe):
    names, before = {}, []
    exec(PREAMBLE, names)
    wrap = names["wrap"]

    def noting(model):
        wrapped = wrap(model)
        before.extend((one, one.numpy()) for one in model.parameters())
        return wrapped

    names["wrap"] = noting
    with layouts.ready_for(layouts.Layout()), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(set_aux_loss_scale|distributed_optimizer|drifted)")
        exec(recipe, names)
        pmd.check_copies(names["model"])
    assert before and all((one.numpy() != values).any() for one, values in before), recipe


test_on_ranks = on_ranks(__name__, [("gloo", 4)])
