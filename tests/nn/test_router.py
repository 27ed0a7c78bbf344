"""The router layers: results, the balancing loss, gradients, tracing, export and CUDA graphs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import paddle
from support import reference as ref
from support import router_reference as routing
from support.arrays import array, assert_bits, backward, tensor
from support.internals import dtype_name
from support.processes import output_of, variables_for
from support.saved_models import assert_in_a_fresh_process
from support.streams import capture

import paddle_moe_dispatch as pmd

H = 16
DEEPSEEK = {"score": "sigmoid", "num_groups": 4, "top_groups": 2, "routed_scale": 2.5}


def make(rng, num_experts=8, top_k=2, kind=pmd.TopKRouter, **options):
    router = kind(H, num_experts, top_k, **options)
    for name, one in router.state_dict().items():
        spread = 0.05 if name == "selection_bias" else 0.4
        one.set_value(rng.normal(0, spread, one.shape).astype(np.float32))
    return router


def identity_router(num_experts, top_k, **options):
    router = pmd.TopKRouter(num_experts, num_experts, top_k, **options)
    router.weight.set_value(np.eye(num_experts, dtype=np.float32))
    return router


def check(rng, leading, num_experts, top_k, dtype, through=("weights", "loss"), **options):
    router = make(rng, num_experts, top_k, router_bias=True, **options)
    stored = ref.narrow(rng.normal(size=(*leading, H)), dtype)
    x, wide = tensor(stored, grad=True), "float64" if dtype == "float64" else "float32"
    ids, weights, loss = router(x)
    assert [dtype_name(one.dtype) for one in (ids, weights, loss)] == ["int64", wide, wide]
    assert list(loss.shape) == []

    rows, weight = ref.widen(stored, dtype).reshape(-1, H), array(router.weight).astype(float)
    logits, ids = rows @ weight + array(router.bias), array(ids)
    bias = None if router.selection_bias is None else array(router.selection_bias)
    expected, margins = routing.choose(logits, top_k, bias=bias, **options)
    assert (margins > 1e-5).mean() > 0.8
    assert_array_equal(ids[margins > 1e-5], expected[margins > 1e-5])
    sequences = int(np.prod(leading[:-1])) if options.get("aux_loss_per_sequence") else 1
    error = 1e-12 if dtype == "float64" else 1e-5
    assert_allclose(array(weights), routing.weights_of(logits, ids, **options).real, error)
    terms = routing.loss_terms(logits, ids, sequences, **options)
    assert_allclose(array(loss), terms.real.sum(), error, err_msg="loss")

    # The loss is a mean, so its gradient needs a factor to count beside the weights'.
    cotangent = rng.normal(size=ids.shape).astype(np.float32) * ("weights" in through)
    factor = len(rows) * ("loss" in through)
    seeds = {"weights": tensor(cotangent.astype(wide)), "loss": paddle.full([], factor, wide)}
    results = {"weights": weights, "loss": loss}
    paddle.autograd.backward([results[one] for one in through], [seeds[one] for one in through])

    def per_token(z):
        weighted = (routing.weights_of(z, ids, **options) * cotangent).sum(axis=1)
        return weighted + factor * routing.loss_terms(z, ids, sequences, **options)

    grad = routing.gradient(per_token, logits)
    for name, found, exact in [
        ("x", x.grad, (grad @ weight.T).reshape(stored.shape)),
        ("weight", router.weight.grad, rows.T @ grad),
        ("bias", router.bias.grad, grad.sum(axis=0)),
    ]:
        kind = dtype_name(found.dtype)
        noise = (1e-4 if kind == "bfloat16" else 2 * error) * np.abs(exact).max()
        found = ref.widen(array(found), kind)
        assert_allclose(found, exact, 2.0 ** -ref.FRACTION_BITS[kind], noise, err_msg=name)


@pytest.mark.parametrize("score", routing.SCORES)
@pytest.mark.parametrize("per_sequence", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_against_numpy(place, rng, score, per_sequence, dtype):
    options = {"score": score, "aux_loss_per_sequence": per_sequence}
    check(rng, (3, 45), 12, 3, dtype, **options)
    check(rng, (2, 2, 5), 40, 1, dtype, renormalize=False, **options)


@pytest.mark.parametrize("through", ["weights", "loss"])
def test_a_gradient_through_one_result_alone(place, rng, through):
    check(rng, (50,), 16, 4, "float32", [through], selection_bias=True, **DEEPSEEK)


@pytest.mark.parametrize(
    ("sequences", "length", "num_experts"),
    [
        (1, 1100, 5),
        (70, 1, 3),
        (2, 33, 600),
        (1, 3, 4096),
        *[(1, 40, n) for n in (128, 129, 512, 513)],
    ],
    ids=[
        "many_chunks",
        "many_sequences",
        "fewer_warps",
        "most_experts",
        "128",
        "129",
        "512",
        "513",
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_loss_at_other_sizes(place, rng, sequences, length, num_experts, dtype):
    router = make(rng, num_experts, aux_loss_per_sequence=True)
    x = rng.normal(size=(sequences, length, H)).astype(dtype)
    ids, _, loss = router(tensor(x))
    logits = x.reshape(-1, H).astype(float) @ array(router.weight)
    assert_allclose(array(loss), routing.loss_terms(logits, array(ids), sequences).real.sum(), 1e-5)
    assert_bits(router(tensor(x))[2], array(loss))


@pytest.mark.parametrize("level", [-50, -1000])
def test_the_loss_of_tiny_scores(place, level):
    x = tensor(np.array([[level, level - 1]] * 4, np.float32), grad=True)
    loss = identity_router(2, 1, score="sigmoid", renormalize=False)(x)[2]
    loss.backward()
    share = 1 / (1 + np.exp(-1))
    assert_allclose(array(loss), 2 * share, 1e-6)  # 1.462
    assert_allclose(array(x.grad), np.array([[1, -1]] * 4) * share * (1 - share) / 2, 1e-5)


@pytest.mark.parametrize("shape", [(0, H), (2, 0, H), (0, 3, H)])
def test_no_tokens(place, rng, shape):
    router = make(rng, aux_loss_per_sequence=True)
    ids, weights, loss = router(tensor(np.zeros(shape, np.float32)))
    assert list(ids.shape) == list(weights.shape) == [0, 2] and float(loss) == 0
    loss.backward()
    assert_bits(router.weight.grad, np.zeros((H, 8), np.float32))


@pytest.mark.parametrize("kind", [pmd.TopKRouter, pmd.ExpertChoiceRouter])
def test_router_bias_is_a_parameter_of_zeros(device, kind):
    assert list(kind(H, 4, 2).state_dict()) == ["weight"]
    router = kind(H, 4, 2, router_bias=True)
    assert [name for name, _ in router.named_parameters()] == ["weight", "bias"]
    assert_bits(router.bias, np.zeros(4, np.float32))
    with pytest.raises(TypeError, match="router_bias"):
        kind(H, 4, 2, router_bias="no")
    with pytest.raises(ValueError, match=r"x has shape \[4, 8\]"):
        router(tensor(np.ones((4, 8), np.float32)))


def test_expert_choice_adds_the_bias(device, rng):
    router = make(rng, 4, kind=pmd.ExpertChoiceRouter, capacity=6, router_bias=True)
    x = rng.normal(size=(2, 6, H)).astype(np.float32)
    logits = x.reshape(-1, H).astype(float) @ array(router.weight) + array(router.bias)
    assert_allclose(array(router(tensor(x))[1]), ref.softmax(logits), 1e-5)


TF32_PROGRAM = """
import numpy as np, numpy.random, paddle_moe_dispatch as pmd, paddle
weight = np.ones((64, 64), "float32")
weight[:, 37] += 2**-14
x = paddle.to_tensor(np.ones((1, 128, 64), "float32"))
top_k, choice = pmd.TopKRouter(64, 64, 2), pmd.ExpertChoiceRouter(64, 64, 1, capacity=128)
top_k.weight.set_value(weight)
choice.weight.set_value(weight)
print({*top_k(x)[0].numpy()[:, 0].tolist(), *choice(x)[1].numpy().argmax(axis=1).tolist()})
"""


def test_tf32_changes_no_choice(device):
    """In TF32 all the weights are equal. The variable is read once, so this needs a process."""
    variables = variables_for(device) | {"NVIDIA_TF32_OVERRIDE": "1"}
    assert output_of("-c", TF32_PROGRAM, **variables).splitlines()[-1] == "{37}"


class Weights(paddle.nn.Layer):
    def __init__(self, router):
        super().__init__()
        self.router = router

    def forward(self, x):
        return self.router(x)[1]


ROUTERS = {
    "plain": {},
    "deepseek": DEEPSEEK | {"selection_bias": True, "router_bias": True},
    "choice": {"kind": pmd.ExpertChoiceRouter, "capacity": 3, "router_bias": True},
}


@pytest.mark.parametrize("name", ROUTERS)
@pytest.mark.parametrize("way", ["static", "bytecode", "recompute", "recompute_by_hooks"])
@pytest.mark.parametrize("x_is_frozen", [False, True])
def test_tracing_and_recompute_give_the_same_bits(device, rng, name, way, x_is_frozen):
    from paddle.distributed.fleet.utils import recompute

    if way == "bytecode" and paddle.__version__ < "3":
        pytest.skip("this Paddle has no bytecode tracer for this Python")
    if way == "recompute" and x_is_frozen:
        pytest.skip("Paddle's reentrant recompute needs an input with a gradient")
    model, values = Weights(make(rng, **ROUTERS[name])), rng.normal(size=(2, 5, H))

    def step(call):
        x = tensor(values.astype(np.float32), grad=not x_is_frozen)
        out = call(x)
        backward(out, np.cos(np.arange(out.size, dtype=np.float32)).reshape(out.shape))
        leaves = [*model.parameters(), *[x] * (not x_is_frozen)]
        found = [array(out), *(array(one.grad) for one in leaves)]
        model.clear_gradients()
        return found

    def recomputed(x):
        return recompute(model, x, use_reentrant=way == "recompute", preserve_rng_state=False)

    eager = step(model)
    if not way.startswith("recompute"):
        paddle.jit.to_static(model, full_graph=way == "static")
    for found, expected in zip(step(recomputed if way.startswith("recompute") else model), eager):
        assert expected.any()
        assert_array_equal(found, expected)


def test_saved_routers_run_in_a_fresh_process(device, rng, tmp_path):
    expected = {}
    for name, options in ROUTERS.items():
        model = Weights(make(rng, **options))
        model.eval()
        for length in (1, 40):
            x = rng.normal(size=(2, length, H)).astype(np.float32)
            expected[f"{name}-{length}"] = array(model(tensor(x)))
            np.savez(tmp_path / f"{name}-{length}.npz", x)
        spec = paddle.static.InputSpec([None, None, H], "float32", "input_0")
        paddle.jit.save(model, str(tmp_path / name), [spec])
    assert_in_a_fresh_process(tmp_path, expected, assert_array_equal)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_graph_replays_a_training_step(gpu, rng, dtype):
    router = make(rng, 16, 4, aux_loss_per_sequence=True, **ROUTERS["deepseek"])
    x = tensor(ref.narrow(np.zeros((3, 100, H)), dtype), grad=True)
    seeds = [tensor(rng.normal(size=(300, 4)).astype(np.float32)), paddle.full([], 30, "float32")]

    def body():
        ids, weights, loss = router(x)
        return ids, weights, loss, *paddle.grad([weights, loss], [x, *router.parameters()], seeds)

    body()
    graph, results = capture(body)
    for _ in range(2):
        x.detach().copy_(tensor(ref.narrow(rng.normal(size=x.shape), dtype)), True)
        graph.replay()
        for found, eager in zip(results, body()):
            assert_bits(found, array(eager))
    graph.reset()


def test_the_module_loads_under_the_default_tracer():
    program = """
import paddle_moe_dispatch as pmd, paddle
paddle.set_device("cpu")
router, x = pmd.TopKRouter(8, 4, 2), paddle.randn([5, 8])
traced = paddle.jit.to_static(paddle.nn.Sequential(router))(x)[0].tolist()
print(traced == router(x)[0].tolist())
"""
    assert output_of("-c", program).split()[-1] == "True"
