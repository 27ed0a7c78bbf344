"""Under a `GradScaler`, all ranks of any layout skip the same steps."""

import functools
import math

from support import layout_case as case
from support import layouts, paddle
from support.layout_case import Run
from support.layouts import LAYOUTS, ONE_RANK
from support.ranks import GLOO, NCCL, on_ranks
from support.scalers import grad_scaler, scalers_stay_on
from support.training_case import needs_fleet

import paddle_moe_dispatch as pmd

pytestmark = needs_fleet


def in_float16(run):
    """Paddle has AMP only on GPUs."""

    def forward(original, x):
        with paddle.amp.auto_cast(dtype="float16"):
            return original(x)

    for layer in pmd.moe_layers(run.bare).values() if not layouts.on_cpu() else ():
        layer.forward = functools.partial(forward, layer.forward)
    return run


@scalers_stay_on()
def scenario_an_overflow_in_one_expert_makes_every_rank_skip(world):
    options = {"kind": pmd.MoELayer, "make_optimizer": case.sgd, "shared_gate": False}
    whole = in_float16(Run(ONE_RANK, scaler=grad_scaler(), **options))
    start = whole.values()
    whole.train([1])
    # In float16, rounding differs with the placement, and may change a token's experts.
    tolerance = case.largest_difference(whole, start) * (1e-4 if layouts.on_cpu() else 0.1)
    for name in ["pipeline", "split_param_experts_2", "data", "sequence", "sharding_experts_2"]:
        with layouts.started(LAYOUTS[name]):
            run = in_float16(Run(LAYOUTS[name], scaler=grad_scaler(), **options))
            weight = [*pmd.moe_layers(run.bare).values()][-1].experts.parameters()[0]
            factor = math.inf if world.rank == world.size - 1 else 1.0
            hook = weight.register_hook(lambda grad, factor=factor: grad * factor)
            run.train([0])
            assert case.largest_difference(run, start) == 0, name
            hook.remove()
            run.train([1])
            assert run.scaler.state_dict()["scale"].item() == 128, name
        assert case.largest_difference(run, whole) < tolerance, name


test_on_ranks = on_ranks(__name__, [one for one in GLOO + NCCL if one[1] == 4])
