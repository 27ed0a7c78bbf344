"""A step's reductions keep their dtypes, whatever mixed precision has set up around them."""

import importlib
from unittest import mock

from numpy.testing import assert_array_equal
from support import paddle
from support.internals import core, dtype_name, forced_amp
from support.ranks import GLOO, NCCL, on_ranks

import paddle_moe_dispatch as pmd

H, E = 4, 4
amp_state = importlib.import_module("paddle.amp.auto_cast").amp_global_state


def replicated_layer():
    """In bfloat16. Ranks 0 and 2 hold the same experts, as do ranks 1 and 3."""
    layer = pmd.FusedMoE(H, 4, E, 2, group=pmd.expert_groups(2)[0])
    layer.to(dtype="bfloat16")
    return layer


def give_gradient(parameter, value):
    parameter.clone().backward(paddle.full_like(parameter, value))


def assert_gradients(parameters, dtype, values):
    assert [dtype_name(one.grad.dtype) for one in parameters] == [dtype] * len(values)
    for parameter, value in zip(parameters, values):
        assert_array_equal(parameter.grad.astype("float32").numpy(), value)


def scenario_a_gradient_that_one_replica_lacks_under_master_grad(world):
    """`amp.decorate(master_grad=True)` widens only the gradients that a backward pass has left."""
    experts = replicated_layer().experts.parameters()
    for parameter in experts[world.rank // 2 :]:
        give_gradient(parameter, 2.0)
    core.eager.set_master_grads(experts)
    with mock.patch.object(amp_state(), "model_parameters", experts):
        pmd.clip_grad_norm_(experts, 1e9)
    assert_gradients(experts, "float32", [1, 2])


def scenario_reductions_inside_auto_cast(world):
    """At this level, joining gradients in a bucket would widen them."""
    layer = replicated_layer()
    experts = layer.experts.parameters()
    clip = paddle.nn.ClipGradByGlobalNorm(1e9)
    optimizer = paddle.optimizer.SGD(0.0, parameters=experts, grad_clip=clip)
    optimizer = pmd.distributed_optimizer(optimizer, layer)
    for parameter in experts:
        give_gradient(parameter, 4.0 * (1 + world.rank // 2))
    with forced_amp("OD", "bfloat16"):
        pmd.clip_grad_norm_(experts, 1e9)
    assert_gradients(experts, "bfloat16", [6, 6])
    with forced_amp("OD", "bfloat16"):
        optimizer.step()
    assert_gradients(experts, "bfloat16", [3, 3])


test_on_ranks = on_ranks(__name__, [one for one in GLOO + NCCL if one[1] == 4])
