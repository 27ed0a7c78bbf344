"""`expert_mlp` and its gradients against float64."""

import numpy as np
import pytest
from support import paddle
from support import reference as ref
from support.arrays import array, assert_bits, tensor
from support.expert_checks import ACTIVATIONS, activate, assert_near, check_mlp, draw_mlp, mlp
from support.random_cases import draws
from support.streams import GPU_QUEUE, capture

import paddle_moe_dispatch as pmd


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_reference_has_the_slopes_of_its_activations(rng, activation):
    pre = rng.uniform(-9, 9, (500, 2))
    slopes = activate(activation, pre)[1]
    for column, step in enumerate(np.eye(2) * 1e-6):
        above, below = (activate(activation, pre + one)[0].sum(axis=1) for one in (step, -step))
        np.testing.assert_allclose((above - below) / 2e-6, slopes[:, column], atol=1e-6)


@pytest.mark.parametrize("dtype", ref.FLOATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("num_tokens", [20, 330], ids=["decoding", "training"])
def test_each_activation(place, rng, dtype, activation, num_tokens):
    ids = ref.random_ids(rng, num_tokens, 3, 5)
    check_mlp(rng, ids, draw_mlp(rng, ids, 264, 136, 5, activation), dtype, activation)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("routing", ref.ROUTINGS)
@pytest.mark.parametrize("num_tokens", [0, 1, 100, 700])
def test_each_routing(place, rng, dtype, routing, num_tokens):
    ids = ref.random_ids(rng, num_tokens, 2, 9, routing)
    check_mlp(rng, ids, draw_mlp(rng, ids, 64, 32, 9, biases=False), dtype)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("sizes", [(1, 1), (37, 19), (8, 8), (40, 4), (520, 392)], ids=str)
def test_widths_that_fit_no_tile(place, rng, dtype, sizes):
    ids = ref.random_ids(rng, 150, 2, 3)
    check_mlp(rng, ids, draw_mlp(rng, ids, *sizes, 3), dtype)


def test_more_tiles_than_multiprocessors(place, rng):
    ids = ref.random_ids(rng, 3000, 4, 150, "skewed").astype(np.int32)
    values = draw_mlp(rng, ids, 72, 136, 150, biases=False)
    check_mlp(rng, ids, values, "bfloat16", dtypes={"weights": "float32"})


@pytest.mark.parametrize("hidden", [512, 648], ids=["even tiles", "odd tiles"])
def test_blocks_that_work_in_pairs(any_sms, rng, hidden):
    """Experts of an odd and an even number of tiles, of part of one, and of none."""
    counts = np.tile([1300, 0, 1100, 30, 1024, 129, 0, 2000], 3)[:-1]
    ids = rng.permutation(np.repeat(np.arange(len(counts)), counts))[:, None]
    values = draw_mlp(rng, ids, hidden, 256, len(counts), biases=False)
    check_mlp(rng, ids, values, "bfloat16")


@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
@pytest.mark.parametrize("rows", [1, 33], ids=["decoding", "training"])
def test_the_queue_of_tiles_wraps(any_sms, rng, rows, activation):
    """It has four places, and each product has more than four tiles for each of 132 SMs."""
    ids = np.repeat(np.arange(529), rows)[:, None]
    check_mlp(rng, ids, draw_mlp(rng, ids, 136, 8, 529, activation), "bfloat16", activation)


@pytest.mark.parametrize(
    ("counts", "hidden", "inner"),
    [
        ([200, 0, 65, 1, 130, *[2] * 12], 392, 256),
        ([300, 100, 0, 129] * 3, 4360, 8),
        ([2100, 1030, 1500], 520, 136),
    ],
    ids=["decoding with busy experts", "more than 16 tiles across", "experts of many rows"],
)
def test_each_order_of_tiles(place, rng, counts, hidden, inner):
    ids = rng.permutation(np.repeat(np.arange(len(counts)), counts))[:, None]
    check_mlp(rng, ids, draw_mlp(rng, ids, hidden, inner, len(counts)), "bfloat16")


@pytest.mark.parametrize("frozen", ["x", "gate_up", "down"])
def test_two_of_the_products_that_overlap(gpu, rng, frozen):
    """Each has more tiles than the GPU has SMs, so its blocks draw tickets while the other's do."""
    ids = ref.random_ids(rng, 3000, 4, 150, "skewed")
    check_mlp(rng, ids, draw_mlp(rng, ids, 264, 136, 150), "bfloat16", frozen={frozen})


def test_only_empty_slots(place, rng):
    ids = np.full((200, 2), -1)
    check_mlp(rng, ids, draw_mlp(rng, ids, 32, 32, 2), "bfloat16")


@pytest.mark.parametrize(
    "trained", ["x", "weights", "gate_up", "down", "gate_up_bias", "down_bias"]
)
def test_one_input_that_needs_a_gradient(place, rng, trained):
    ids = ref.random_ids(rng, 100, 2, 3)
    values = draw_mlp(rng, ids, 32, 32, 3)
    check_mlp(rng, ids, values, "float16", frozen=set(values) - {trained})


def test_random_cases(place):
    for rng in draws(12):
        check_a_random_case(rng)


def check_a_random_case(rng):
    experts, activation = rng.integers(1, 12), str(rng.choice(ACTIVATIONS))
    num_tokens, routing = rng.integers(8, rng.choice([40, 600])), rng.choice(ref.ROUTINGS)
    ids = ref.random_ids(rng, num_tokens, rng.integers(1, 5), experts, routing)
    sizes = rng.integers(1, 36, 2) * rng.choice([1, 8, 8])
    values = draw_mlp(rng, ids, *sizes, experts, activation, rng.random() < 0.5)
    check_mlp(rng, ids, values, rng.choice([*ref.FLOATS, "bfloat16"]), activation)


@pytest.mark.parametrize("biases", [False, True])
def test_under_to_static(device, rng, biases):
    ids = ref.random_ids(rng, 50, 2, 3)
    values = draw_mlp(rng, ids, 32, 32, 3, biases=biases)
    for frozen in [(), ("x", "down")]:
        traced = paddle.jit.to_static(by_keyword, full_graph=True)
        check_mlp(rng, ids, values, "float32", function=traced, frozen=frozen)


def by_keyword(
    x, expert_idx, weights, gate_up, down, activation, gate_up_bias=None, down_bias=None
):
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    return pmd.expert_mlp(x, expert_idx, weights, gate_up, down, activation=activation, **biases)


def test_an_invalid_id_raises_only_where_the_host_has_it(device, rng):
    ids = np.array([[0, 7], [-4, 1]])
    x, *others = map(tensor, draw_mlp(rng, ids, 4, 4, 2, biases=False).values())
    if device == "cpu":
        with pytest.raises(ValueError, match="expert_idx is 7 at token 0, slot 1"):
            pmd.expert_mlp(x, tensor(ids), *others)
    else:
        expected = pmd.expert_mlp(x, tensor(np.array([[0, -1], [-1, 1]])), *others)
        assert_bits(pmd.expert_mlp(x, tensor(ids), *others), array(expected))


@pytest.mark.parametrize(
    "shape",
    [(300, 64, 64, 4, 2), (3000, 264, 136, 150, 4)],
    ids=["few tiles", "products that overlap"],
)
def test_a_cuda_graph_replays_on_other_routing(gpu, rng, shape):
    num_tokens, hidden, inner, experts, top_k = shape
    ids = ref.random_ids(rng, num_tokens, top_k, experts)
    drawn = draw_mlp(rng, ids, hidden, inner, experts)
    values = {name: one.astype(np.float16) for name, one in drawn.items()}
    grad = rng.standard_normal((num_tokens, hidden)).astype(np.float16)
    leaves = {name: tensor(one, grad=True) for name, one in values.items()}
    held, out_grad = tensor(ids), tensor(grad)

    def step():
        out = pmd.expert_mlp(expert_idx=held, **leaves)
        return [out, *paddle.grad([out], list(leaves.values()), [out_grad])]

    step()
    graph, results = capture(step)
    exact = {name: one.astype(np.float64) for name, one in values.items()}
    for routing in ref.ROUTINGS:
        ids = ref.random_ids(rng, num_tokens, top_k, experts, routing)
        held.copy_(tensor(ids), True)
        graph.replay()
        expected = mlp(exact, ids, grad.astype(np.float64), "swiglu", "float16")
        for name, result in zip(["out", *leaves], results):
            assert_near(result, expected[name], "float16", name)
    graph.reset()


@pytest.mark.xdist_group(GPU_QUEUE)
def test_more_than_two_billion_elements(gpu, rng):
    """Expert 1 has the last tokens, whose rows and pre-activation lie past 2^31 elements."""
    width, head, tail = 512, 2**22, 150
    ids = np.ones((tail, 1), np.int32)
    values = draw_mlp(rng, ids, width, width // 2, 2, biases=False)
    values = {name: one.astype(np.float16) for name, one in values.items()}
    grad = rng.standard_normal((tail, width)).astype(np.float16)

    def after_zeros(last):
        whole = paddle.zeros([head + tail, last.shape[1]], str(last.dtype))
        whole._slice(head, head + tail).copy_(tensor(last), True)
        return whole

    leaves = {n: (after_zeros if one.ndim == 2 else tensor)(one) for n, one in values.items()}
    for leaf in leaves.values():
        leaf.stop_gradient = False
    out = pmd.expert_mlp(expert_idx=after_zeros(ids), **leaves)
    grads = paddle.grad([out], list(leaves.values()), [after_zeros(grad)])
    exact = {name: one.astype(np.float64) for name, one in values.items()}
    expected = mlp(exact, ids, grad.astype(np.float64), "swiglu", "float16")
    for name, result in zip(["out", *leaves], [out.detach(), *grads]):
        last = result._slice(head, head + tail).clone() if result.ndim == 2 else result
        assert_near(last, expected[name], "float16", name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((3, 4), np.int32)}, "x has dtype int32"),
        ({"x": np.ones((1, 3, 4))}, r"x has shape \[1, 3, 4\]"),
        ({"expert_idx": np.zeros((2, 2), np.int32)}, r"x has shape \[3, 4\]; expected .*\[2, "),
        ({"expert_idx": np.zeros((3, 2))}, "expert_idx has dtype float64"),
        ({"weights": np.ones((3, 1))}, r"weights has shape \[3, 1\]"),
        ({"weights": np.ones((3, 2), np.float16)}, "weights has dtype float16"),
        ({"weights": None}, "weights is of type NoneType"),
        ({"gate_up": np.ones((2, 4, 5))}, r"gate_up has shape \[2, 4, 5\]"),
        ({"gate_up": np.ones((2, 4, 10), np.float32)}, "gate_up has dtype float32"),
        ({"down": np.ones((2, 4, 5))}, r"down has shape \[2, 4, 5\]"),
        ({"gate_up_bias": np.ones((2, 5))}, r"gate_up_bias has shape \[2, 5\]"),
        ({"down_bias": np.ones(4)}, r"down_bias has shape \[4\]"),
        ({"activation": "silu"}, "activation is 'silu'"),
        ({"activation": "relu"}, r"gate_up has shape \[2, 4, 10\]; expected \[E, H, I\]"),
    ],
)
def test_a_wrong_argument_is_named(device, rng, change, message):
    ids = np.zeros((3, 2), np.int32)
    given = draw_mlp(rng, ids, 4, 5, 2) | {"expert_idx": ids} | change
    given = {name: one if isinstance(one, str) else tensor(one) for name, one in given.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        pmd.expert_mlp(**given)
