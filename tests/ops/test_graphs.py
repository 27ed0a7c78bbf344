"""Gradients by finite differences, under `to_static` and `recompute`, and static programs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import paddle
from support import reference as ref
from support.arrays import array, assert_bits, backward, tensor
from support.saved_models import assert_in_a_fresh_process

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.compat import moe_permute, moe_unpermute

NUM_EXPERTS = 4


def route_of(ids):
    return pmd.routemap_digest(ids, NUM_EXPERTS, padding_alignment=4, capacity=5)


def drop_in(ids, x, weights):
    y, row_map, probs, _ = moe_permute(
        x, None, ids, weights, NUM_EXPERTS, [], 2, override_buffer_size=64
    )
    return moe_unpermute(y, row_map, ids, probs, x.shape[0], NUM_EXPERTS, True, True)[0]


def fused(ids, x, weights, bias, residual):
    route = route_of(ids)
    return pmd.unpermute(pmd.permute(x, route), route, weights, bias=bias, residual=residual)


def weighted(ids, x, weights):
    route = route_of(ids)
    return pmd.unpermute(pmd.permute(x, route), route, weights)


def biased(ids, x, bias):
    route = route_of(ids)
    return pmd.unpermute(pmd.permute(x, route), route, bias=bias)


def plain(ids, x):
    route = route_of(ids)
    return pmd.unpermute(pmd.permute(x, route), route)


def main_job(ids, x):
    return pmd.moe_a2a_dispatch(x, ids, NUM_EXPERTS)[0]


def row_weights(ids, weights):
    return pmd.permute_weights(weights, route_of(ids))


def expert_choice(ids, logits, x):
    chosen, weights = pmd.expert_choice_route(logits, 2)
    route = pmd.routemap_digest(chosen, NUM_EXPERTS)
    return plain(ids, pmd.unpermute(pmd.permute(x, route), route, weights))


def top_k(ids, scores, x):
    chosen, weights = pmd.topk_route(scores, 2, score="sqrtsoftplus", routed_scale=1.3)
    return plain(ids, weighted(chosen, x, weights))


def dispatcher(ids, x, weights):
    sent = DISPATCHER.dispatch(x, ids, weights, capacity=5)
    return DISPATCHER.combine(sent.tokens, sent.handle)


DISPATCHER = pmd.Dispatcher(NUM_EXPERTS, padding_alignment=4)
MODELS = [dispatcher, fused, weighted, biased, plain, main_job, row_weights, expert_choice]
MODELS += [top_k, drop_in]
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)


def inputs_for(model, rng, num_tokens=8, dtype="float64"):
    shapes = {"x": (num_tokens, 3), "weights": (num_tokens, 3), "bias": (NUM_EXPERTS, 3)}
    shapes |= {"residual": (num_tokens, 3), "logits": (1, num_tokens, NUM_EXPERTS)}
    shapes |= {"scores": (num_tokens, NUM_EXPERTS)}
    names = model.__code__.co_varnames[1 : model.__code__.co_argcount]
    ids = ref.random_ids(rng, num_tokens, 3, NUM_EXPERTS)
    return ids, [ref.random_values(rng, shapes[name], dtype) for name in names]


def run(model, ids, values, frozen=None):
    """The result, and the gradients under a fixed cotangent."""
    leaves = [tensor(one, grad=i != frozen) for i, one in enumerate(values)]
    out = model(tensor(ids), *leaves)
    cotangent = np.cos(np.arange(np.prod(out.shape))).reshape(out.shape).astype(array(out).dtype)
    backward(out, cotangent)
    return array(out), cotangent, [array(leaf.grad) for leaf in leaves if not leaf.stop_gradient]


@pytest.mark.parametrize("model", MODELS[:-1], ids=lambda model: model.__name__)
def test_finite_differences(place, rng, model):
    ids, values = inputs_for(model, rng)
    _, cotangent, grads = run(model, ids, values)
    for value, grad in zip(values, grads):
        numeric = np.zeros(value.shape)
        for index in np.ndindex(value.shape):
            middle = value[index]
            for sign in (1, -1):
                value[index] = middle + sign * 1e-6
                out = array(model(tensor(ids), *map(tensor, values)))
                numeric[index] += sign * (out * cotangent).sum() / 2e-6
            value[index] = middle
        np.testing.assert_allclose(grad, numeric, atol=1e-7)


def assert_same_run(first, second):
    for one, other in zip([first[0], *first[2]], [second[0], *second[2]]):
        assert_bits(one, other)
    assert len(first[2]) == len(second[2]) > 0


class BetweenBuiltins(paddle.nn.Layer):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, values):
        first = values[0]
        for _ in range(5):  # the bytecode tracer leaves a graph of few operators eager
            first = first * 1.5 - 1
        return self.model(ids, first, *values[1:]) * 2


@each_model
@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_trains(place, rng, model, full_graph):
    if not full_graph and paddle.__version__ < "3":
        pytest.skip("this Paddle has no bytecode tracer for this Python")

    if not full_graph:  # its cache would try the guards of another model's inputs
        from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

        OpcodeExecutorCache().clear()
    layer, traced = BetweenBuiltins(model), BetweenBuiltins(model)
    paddle.jit.to_static(traced, full_graph=full_graph)
    for num_tokens, dtype, frozen in [
        (8, "float32", None),
        (5, "float64", None),
        (8, "float32", 1),
        (7, "float32", 0),
    ]:
        ids, values = inputs_for(model, rng, num_tokens, dtype)
        if frozen == 0 and len(values) == 1:
            continue
        assert_same_run(
            *(
                run(lambda ids, *rest, one=one: one(ids, list(rest)), ids, values, frozen)
                for one in (traced, layer)
            )
        )


@each_model
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recompute(place, rng, model, use_reentrant):
    from paddle.distributed.fleet.utils import recompute

    class Wrapped(paddle.nn.Layer):
        def forward(self, *inputs):
            return model(*inputs)

    def recomputed(*inputs):
        return recompute(Wrapped(), *inputs, use_reentrant=use_reentrant, preserve_rng_state=False)

    ids, values = inputs_for(model, rng, dtype="float32")
    assert_same_run(run(recomputed, ids, values), run(model, ids, values))


@pytest.mark.parametrize(
    "model", [dispatcher, main_job, weighted], ids=lambda model: model.__name__
)
@pytest.mark.parametrize("traced", [False, True])
def test_ids_from_topk_leave_the_router_its_gradient(device, rng, model, traced):
    class Routed(paddle.nn.Layer):
        def forward(self, scores, x):
            weights, ids = paddle.topk(scores * 2, 3)
            out = main_job(ids, x) if model is main_job else model(ids, x, weights)
            return out.sum() * 0 + weights.sum()

    values = rng.random((8, NUM_EXPERTS), np.float32)
    scores, layer = tensor(values, grad=True), Routed()
    layer = (
        paddle.jit.to_static(layer, full_graph=True)
        if traced and paddle.__version__ >= "3"
        else layer
    )
    layer(scores, tensor(np.ones((8, 3), np.float32), grad=True)).backward()
    assert_bits(scores.grad, 2 * (values > values.min(axis=1, keepdims=True)).astype(np.float32))


def specs_for(ids, values):
    def spec(name, one):
        shape = [None if size == len(ids) else size for size in one.shape]
        return paddle.static.InputSpec(shape, str(one.dtype), name)

    return [spec(f"input_{i}", one) for i, one in enumerate([ids, *values])]


@each_model
def test_a_static_program(place, rng, model):
    specs = specs_for(*inputs_for(model, rng, dtype="float32"))
    paddle.enable_static()
    try:
        program = paddle.static.Program()
        with paddle.static.program_guard(program, paddle.static.Program()):
            out = model(*(paddle.static.data(one.name, one.shape, one.dtype) for one in specs))
        executor = paddle.static.Executor(
            paddle.CPUPlace() if place == "cpu" else paddle.CUDAPlace(0)
        )
        cases = [inputs_for(model, rng, size, "float32") for size in (1, 6, 19)]
        feeds = [dict(zip((one.name for one in specs), [ids, *values])) for ids, values in cases]
        results = [executor.run(program, feed, [out])[0] for feed in feeds]
    finally:
        paddle.disable_static()
    paddle.set_device("cpu" if place == "cpu" else "gpu:0")
    for (ids, values), result in zip(cases, results):
        assert_bits(model(tensor(ids), *map(tensor, values)), result)


def layout(ids):
    return pmd.dispatch_layout(ids, NUM_EXPERTS, 2)[2]


def test_saved_models_run_in_a_fresh_process(device, rng, tmp_path):
    expected = {}
    for model in [*MODELS, layout]:
        specs = specs_for(*inputs_for(model, rng, dtype="float32"))
        traced = paddle.jit.to_static(model, specs, full_graph=True)
        paddle.jit.save(traced, str(tmp_path / model.__name__))
        for num_tokens in (1, 7, 20):
            ids, values = inputs_for(model, rng, num_tokens, "float32")
            ids[ids == 2] = 0  # an empty expert
            ids[0, 0] = 1
            case = f"{model.__name__}-{num_tokens}"
            expected[case] = array(model(tensor(ids), *map(tensor, values)))
            np.savez(tmp_path / f"{case}.npz", ids, *values)
    assert len(expected) == 3 * (len(MODELS) + 1)
    assert_in_a_fresh_process(tmp_path, expected, assert_array_equal)


@pytest.mark.skipif(paddle.__version__ < "3", reason="this Paddle has no bytecode tracer")
def test_an_option_that_changes_between_traced_calls(device):
    ids, x = tensor(np.array([[0, 1], [1, 2], [1, 0]])), tensor(np.arange(3.0)[:, None])

    def rows(x, capacity):
        return pmd.permute(x + 1, pmd.routemap_digest(ids, 3, capacity=capacity)) * 2

    traced = paddle.jit.to_static(rows, full_graph=False)
    for capacity in [1, 2, 3, 1, 2]:
        route = ref.digest(array(ids), 3, capacity=capacity)
        assert_bits(traced(x, capacity), ref.permute(array(x) + 1, route) * 2)
