"""The layers with `overlap_chunks` and `float8_dispatch`. See also test_fused_properties.py."""

import numpy as np
import pytest
from support import float8, paddle
from support import fused_case as case
from support.arrays import array, backward, tensor
from support.capabilities import require_gpu_kernel
from support.dispatch_case import PEER
from support.ranks import NCCL, TWO, on_ranks

import paddle_moe_dispatch as pmd

H, SIZES = 8, (8, 6, 4, 2)


def tokens_of(world, count=12):
    return world.rng.normal(size=(world.size, count, H)).astype(np.float32)[world.rank]


def scenario_each_chunk_is_computed_while_others_travel(world):
    layer = pmd.FusedMoE(*SIZES, overlap_chunks=3, shared_intermediate_size=4, **world.options)
    transport, events = layer.dispatcher._ranks.transport, []

    def noting(owner, name, label):
        method = getattr(owner, name)

        def noted(*arguments, **options):
            events.append(label)
            result = method(*arguments, **options)
            if label in "ES":
                result.register_hook(lambda _: events.append(label))
            return result

        setattr(owner, name, noted)

    for name, label in [("prepare", ">"), ("send_gradient", ">"), ("collect", "<")]:
        noting(transport, name, label)
    noting(layer, "_run_experts", "E")
    noting(layer, "_run_shared", "S")
    x = tensor(tokens_of(world), grad=True)
    out = layer(x)
    events.append(" ")
    backward(out, array(x))
    # Backward, the rows' and the weights' gradients each come back.
    assert "".join(events) == ">S>E><E<E< >>>E<<E<<E<<S"
    layer.dispatcher.close()


def scenario_an_expert_that_raises_in_any_chunk_raises_on_every_rank(world):
    layer = pmd.MoELayer(
        *SIZES[:3], 4, overlap_chunks=4, shared_intermediate_size=4, **world.options
    )
    x = tensor(tokens_of(world))
    with paddle.no_grad():
        expected = array(layer(x))
        for part, failing in [
            (layer.shared_experts, 0),
            *((next(iter(layer.experts.values())), i) for i in range(4)),
        ]:
            calls = iter(range(4))

            def fail(*_, calls=calls, failing=failing):
                if world.rank == 1 and next(calls) == failing:
                    raise ValueError("this part is broken")

            hook = part.register_forward_pre_hook(fail)
            with pytest.raises(ValueError, match="this part is broken"):
                layer(x)
            hook.remove()
            np.testing.assert_array_equal(array(layer(x)), expected)
    layer.dispatcher.close()


def scenario_ranks_that_differ_in_an_option_all_raise(world):
    x = tensor(tokens_of(world))
    for name, odd in [("overlap_chunks", 2), ("float8_dispatch", True)]:
        layer = pmd.FusedMoE(
            *SIZES, **{name: odd} if world.rank else {}, **world.options, always_check=True
        )
        with pytest.raises(ValueError, match=f"ranks disagree.*{name}"):
            layer(x)
        layer.dispatcher.close()


def scenario_float8_dispatch_rounds_the_experts_input_on_any_number_of_ranks(world):
    x, grad = tokens_of(world), tokens_of(world)
    rounded = float8.dequantize(*float8.quantize(x, "float32"), "float32")
    for kind in (pmd.FusedMoE, pmd.MoELayer):
        paddle.seed(3)
        spread = kind(*SIZES, float8_dispatch=True, overlap_chunks=2, **world.options)
        paddle.seed(3)
        alone = kind(*SIZES, float8_dispatch=True, expert_parallel=False)
        state = case.whole_state(alone)
        ids, weights, _ = case.route(state, x, 2, {})
        expected = [
            sum(weight * case.expert(state, e, "swiglu", row) for e, weight in zip(*slots))
            for row, *slots in zip(rounded, ids, weights)
        ]
        found = [case.step(layer, x, grad) for layer in (spread, alone)]
        case.assert_close({"out": found[0]["out"]}, {"out": np.array(expected)}, 3e-3)
        case.assert_close(*({key: one[key] for key in ("out", "x")} for one in found), 3e-3)
        spread.dispatcher.close()


def test_float8_dispatch_trains_under_to_static(device, rng):
    require_gpu_kernel("sum")
    layer = pmd.FusedMoE(*SIZES, float8_dispatch=True)
    x, grad = rng.normal(size=(2, 5, H)).astype(np.float32)
    traced = paddle.jit.to_static(paddle.nn.Sequential(layer), full_graph=True)
    case.assert_close(case.step(layer, x, grad, traced), case.step(layer, x, grad))
    # A traced `detach` may be overwritten while it is read, which only some runs would show.
    program = str(traced.forward.concrete_program.main_program)
    assert "pmd_quantize" in program and "share_data" not in program


test_on_ranks = on_ranks(__name__, TWO, options={})
test_peer = on_ranks(__name__, NCCL[:1], options=PEER)
