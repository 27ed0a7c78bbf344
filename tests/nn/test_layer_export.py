"""`Dispatcher` and `MoELayer` on one rank, traced, saved, and run in a fresh process."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import paddle
from support.capabilities import require_gpu_kernel
from support.internals import dtype_name
from support.saved_models import assert_in_a_fresh_process

import paddle_moe_dispatch as pmd

pytestmark = pytest.mark.usefixtures("device")

H, E = 8, 4
LAYERS = {
    "plain": ({}, [None]),
    "padded": ({"padding_alignment": 4, "capacity": 3, "aux_loss_weight": 0.1}, [None]),
    "deepseek": (
        {"score": "sigmoid", "selection_bias": True, "num_groups": 2, "top_groups": 1}
        | {"routed_scale": 2.5, "shared_intermediate_size": 4},
        [None, None],
    ),
    "choice": ({"expert_choice": True, "capacity": 2}, [None, None]),
}


class RoundTrip(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.gate, self.dispatcher = paddle.nn.Linear(H, E), pmd.Dispatcher(E, padding_alignment=2)

    def forward(self, x):
        weights, ids = paddle.topk(self.gate(x), 2)
        sent = self.dispatcher.dispatch(x, ids, weights)
        scaled = sent.tokens * (sent.expert_indices.astype("float32") + sent.weights).unsqueeze(1)
        return self.dispatcher.combine(scaled, sent.handle)


def spec(leading):
    return [paddle.static.InputSpec([*leading, H], "float32", "input_0")]


def test_saved_layers_run_in_a_fresh_process(rng, tmp_path):
    require_gpu_kernel("top_k_v2")
    models = {name: (pmd.MoELayer(H, 6, E, 2, **one), at) for name, (one, at) in LAYERS.items()}
    models |= {"flat": (RoundTrip(), [None]), "nested": (RoundTrip(), [None, None])}
    expected = {}
    for name, (model, leading) in models.items():
        model.eval()
        for length in (1, 7, 30):  # one token leaves two experts empty
            x = rng.normal(size=(*[min(length, 2)] * (len(leading) - 1), length, H))
            expected[f"{name}-{length}"] = model(paddle.to_tensor(x, "float32")).numpy()
            np.savez(tmp_path / f"{name}-{length}.npz", x.astype(np.float32))
        paddle.jit.save(model, str(tmp_path / name), spec(leading))
    assert_in_a_fresh_process(tmp_path, expected, functools.partial(assert_allclose, atol=1e-5))


def test_a_router_gets_its_gradient_through_ids_from_topk(rng):
    model, x = RoundTrip(), paddle.to_tensor(rng.normal(size=(5, H)), "float32")
    model(x).sum().backward()
    assert model.gate.weight.grad.numpy().any()


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_trains(rng, full_graph):
    if not full_graph and paddle.__version__.startswith("2."):
        pytest.skip("the bytecode tracer of Paddle 2.6 does not run on every Python")
    require_gpu_kernel("top_k_v2")
    for model in (RoundTrip(), paddle.nn.Sequential(pmd.MoELayer(H, 6, E, 2))):
        x, runs = paddle.to_tensor(rng.normal(size=(2, 5, H)), "float32"), []
        for _ in range(2):
            model(x).square().sum().backward()
            assert [name for name, one in model.named_parameters() if one.grad is None] == []
            runs.append([one.grad.numpy() for one in model.parameters()])
            model.clear_gradients()
            model = paddle.jit.to_static(model, full_graph=full_graph)
        for eager, traced in zip(*runs):
            assert_allclose(traced, eager, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"aux_loss_weight": 0.1}, r"call eval\(\)"), ({"expert_choice": True}, "give a capacity")],
)
def test_what_cannot_be_traced_is_named(tmp_path, options, message):
    layer = pmd.MoELayer(H, 6, E, 2, **options)
    with pytest.raises((RuntimeError, ValueError), match=message):
        paddle.jit.to_static(layer, spec([None, None]), full_graph=True)(paddle.ones([1, 3, H]))


@pytest.mark.skipif(paddle.__version__ < "3", reason="this Paddle applies AMP after tracing")
def test_a_traced_router_keeps_float32_logits_under_amp():
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            router, x = pmd.TopKRouter(H, E, 2), paddle.static.data("x", [3, H])
            with paddle.amp.auto_cast(dtype="bfloat16"):
                dtypes = [router._logits(x).dtype, paddle.matmul(x, router.weight).dtype]
    finally:
        paddle.disable_static()
    assert list(map(dtype_name, dtypes)) == ["float32", "bfloat16"]
