"""`topk_route` against NumPy, at its edges, on bad input, and in a CUDA graph."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import paddle
from support import reference as ref
from support import router_reference as routing
from support.arrays import array, assert_bits, backward, tensor
from support.internals import dtype_name
from support.random_cases import draws, in_any_layout, one_of, size
from support.streams import capture

import paddle_moe_dispatch as pmd

each_score = pytest.mark.parametrize("score", routing.SCORES)
NAN, INF = np.nan, np.inf


def run(values, top_k, dtype="float32", cotangent=None, put=tensor, **options):
    """The ids, the weights, and the gradient of the logits."""
    logits = put(ref.narrow(np.asarray(values, np.float64), dtype), dtype, grad=True)
    tensors = {name: put(options.pop(name, None)) for name in ("bias", "mask")}
    ids, weights = pmd.topk_route(logits, top_k, **tensors, **options)
    wide = "float64" if dtype == "float64" else "float32"
    assert (dtype_name(ids.dtype), dtype_name(weights.dtype)) == ("int32", wide)
    if cotangent is None:
        cotangent = np.broadcast_to(np.arange(top_k), (len(values), top_k))
    backward(weights, cotangent.astype(wide))
    assert dtype_name(logits.grad.dtype) == dtype
    return array(ids), array(weights), ref.widen(array(logits.grad), dtype)


def check(rng, num_tokens, num_experts, top_k, dtype="float32", put=tensor, **options):
    print(f"T {num_tokens}, E {num_experts}, K {top_k}, {dtype},", options)
    if options.pop("biased", False):
        options["bias"] = rng.normal(0, 0.1, num_experts).astype(np.float32)
    is_routed = rng.random(num_tokens) < 0.7 if options.pop("masked", False) else None
    logits = ref.widen(ref.narrow(rng.normal(0, 2, (num_tokens, num_experts)), dtype), dtype)
    cotangent = rng.normal(size=(num_tokens, top_k)).astype(np.float32)
    ids, weights, grad = run(logits, top_k, dtype, cotangent, put, mask=is_routed, **options)
    assert ids.shape == weights.shape == (num_tokens, top_k) and grad.shape == logits.shape
    if is_routed is not None:
        assert (ids[~is_routed] == -1).all()
        assert not weights[~is_routed].any() and not grad[~is_routed].any()
        logits, cotangent, ids, weights, grad = (
            one[is_routed] for one in (logits, cotangent, ids, weights, grad)
        )

    error = 1e-12 if dtype == "float64" else 4e-6
    expected, margins = routing.choose(logits, top_k, **options)
    # Only sums of scores are rounded before they are compared.
    is_clear = margins > error * ("bias" in options or "top_groups" in options)
    assert is_clear.sum() >= 0.8 * len(ids) - 2 or top_k > 32
    assert_array_equal(ids[is_clear], expected[is_clear], "ids")
    assert (np.diff(np.sort(ids, axis=1), axis=1) > 0).all() and (ids >= 0).all()
    assert_allclose(weights, routing.weights_of(logits, ids, **options).real, error, 0, True, "w")

    def per_token(z):
        return (routing.weights_of(z, ids, **options) * cotangent).sum(axis=1)

    columns = np.unique([*ids[:2, :3].ravel(), 0, num_experts - 1, *ids[-1:, -1]])
    columns = np.arange(num_experts) if num_experts <= 40 else columns
    rounding = 2.0 ** -ref.FRACTION_BITS[dtype]
    noise = 4 * error * weights.max(initial=0) + (2.0**-24 if dtype == "float16" else 0)
    exact = routing.gradient(per_token, logits, columns)
    assert_allclose(grad[:, columns], exact, rounding, noise, True, "gradient")
    direction = rng.normal(size=logits.shape)  # reaches the other columns
    along = routing.slope(per_token, logits, direction)
    bound = rounding * np.abs(grad * direction).sum(axis=1) + noise * num_experts**0.5 * 4
    assert (np.abs((grad * direction).sum(axis=1) - along) <= bound).all()


@each_score
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"biased": True, "routed_scale": 1.3},
        {"num_groups": 4, "top_groups": 2, "masked": True},
        {"num_groups": 8, "top_groups": 3, "group_score": "max"},
        {"num_groups": 4, "top_groups": 1, "biased": True},
    ],
    ids=["plain", "bias", "top2", "max", "groups_and_bias"],
)
def test_options(place, rng, score, renormalize, options):
    for dtype in ref.FLOATS:
        check(rng, 37, 40, 5, dtype, score=score, renormalize=renormalize, **options)


# Each count of keys in a lane's registers, full and not, and then keys in shared memory.
@pytest.mark.parametrize("num_experts", [1, 2, 32, 33, 64, 128, 160, 256, 384, 512, 513, 4096])
def test_sizes(place, rng, num_experts):
    for top_k in {1, min(8, num_experts), min(33, num_experts), num_experts}:
        check(rng, 3 if top_k > 512 else 9, num_experts, top_k)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("num_experts", "num_groups", "top_groups"), [(256, 8, 4), (130, 65, 7), (4096, 4096, 9)]
)
def test_sizes_of_groups(place, rng, dtype, num_experts, num_groups, top_groups):
    groups = {"num_groups": num_groups, "top_groups": top_groups}
    check(rng, 5, num_experts, 8, dtype, score="sigmoid", biased=True, **groups)


def test_random_cases(place):
    for rng in draws(60):
        num_groups, group_size = size(rng, 1, 12), size(rng, 1, 70)
        top_groups = int(rng.integers(1, num_groups + 1))
        check(
            rng,
            size(rng, 0, 70),
            num_groups * group_size,
            size(rng, 1, top_groups * group_size),
            one_of(rng, *ref.FLOATS),
            in_any_layout(rng),
            score=one_of(rng, *routing.SCORES),
            group_score=one_of(rng, "top2", "max"),
            num_groups=num_groups,
            top_groups=top_groups,
            **{name: rng.random() < 0.5 for name in ("renormalize", "biased", "masked")},
        )


@each_score
@pytest.mark.parametrize("level", [-100, -1000, -1e30, -INF, 0, 1000])
def test_equal_logits_get_the_lowest_ids_and_equal_weights(place, score, level):
    for options in ({}, {"bias": np.zeros(70, np.float32)}, {"num_groups": 35, "top_groups": 2}):
        ids, weights, grad = run(np.full((2, 70), level), 4, score=score, **options)
        assert ids.tolist() == [[0, 1, 2, 3]] * 2
        assert_allclose(weights, 0.25, 1e-6)
        assert np.isfinite(grad).all()


@each_score
def test_scores_too_small_for_a_float_keep_their_order_and_ratio(place, score):
    logits = np.array([[-1003, -1005, -1000, -1001]])
    ids, weights, grad = run(logits, 2, score=score, num_groups=2, top_groups=1)
    rate = 0.5 if score == "sqrtsoftplus" else 1
    first = 1 / (1 + np.exp(-rate))
    assert ids.tolist() == [[2, 3]]
    assert_allclose(weights, [[first, 1 - first]], 1e-6)
    assert_allclose(grad, rate * first * (1 - first) * np.array([[0, 0, -1, 1]]), 1e-5)


@each_score
@pytest.mark.parametrize("bias", [None, np.zeros(6, np.float32)], ids=["plain", "bias"])
def test_nan_ranks_lowest_and_stays_in_its_token(place, score, bias):
    clean = [3, 0, 1, 5, 2, 4]
    logits = [[NAN, 1, -INF, 2, NAN, 0], [NAN] * 6, clean, [NAN, NAN, NAN, NAN, 1, NAN]]
    ids, weights, grad = run(logits, 5, score=score, bias=bias)
    assert ids.tolist() == [[3, 1, 5, 2, 0], [0, 1, 2, 3, 4], [3, 5, 0, 4, 2], [4, 0, 1, 2, 3]]
    assert np.isnan(weights[1]).all()
    for found, alone in zip((ids, weights, grad), run([clean], 5, score=score, bias=bias)):
        assert_bits(found[2:3], alone)
    groups = {"num_groups": 3, "top_groups": 2, "group_score": "max"}
    ids, _, _ = run(logits, 4, score=score, bias=bias, **groups)
    assert ids.tolist() == [[3, 1, 2, 0], [0, 1, 2, 3], [3, 5, 4, 2], [4, 0, 1, 5]]


def test_a_masked_token_may_hold_nan(place):
    ids, weights, grad = run([[NAN, NAN], [0, 1]], 2, mask=np.array([False, True]))
    assert ids.tolist() == [[-1, -1], [1, 0]]
    assert weights[0].tolist() == grad[0].tolist() == [0, 0] and grad[1].all()


def test_a_second_derivative_raises(device):
    logits = tensor(np.array([[0.0, 1.0, 2.0]]), grad=True)
    seed = tensor(np.array([[1.0, 2.0]]))
    (grad,) = paddle.grad(pmd.topk_route(logits, 2)[1], logits, seed, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        backward(grad, np.ones((1, 3)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": [[1.0]]}, TypeError, "logits is of type list"),
        ({"logits": np.ones(8)}, ValueError, r"logits has shape \[8\]"),
        ({"logits": np.ones((3, 8), int)}, ValueError, "logits has dtype int64"),
        ({"logits": np.ones((1, 4097))}, ValueError, "experts in logits is 4097"),
        ({"top_k": 0}, ValueError, "top_k is 0"),
        ({"top_k": 9}, ValueError, "top_k is 9"),
        ({"top_k": 2.0}, TypeError, "top_k is of type float"),
        ({"score": "relu"}, ValueError, "score is 'relu'"),
        ({"renormalize": "False"}, TypeError, "renormalize is 'False'"),
        ({"bias": np.ones(7)}, ValueError, r"bias has shape \[7\]"),
        ({"bias": np.ones(8, int)}, ValueError, "bias has dtype int64"),
        ({"num_groups": 3}, ValueError, "num_groups is 3"),
        ({"num_groups": 2, "top_groups": 3}, ValueError, "top_groups is 3"),
        ({"num_groups": 8, "top_groups": 1}, ValueError, "top_k is 2.* in top_groups"),
        ({"group_score": "sum"}, ValueError, "group_score is 'sum'"),
        ({"routed_scale": NAN}, ValueError, "routed_scale is nan"),
        ({"mask": np.ones(3)}, ValueError, "mask has dtype float64"),
        ({"mask": np.ones(4, bool)}, ValueError, r"mask has shape \[4\]"),
    ],
)
def test_bad_input_is_named(device, change, error, message):
    given = {"logits": np.ones((3, 8)), "top_k": 2} | change
    given = {key: tensor(one) if isinstance(one, np.ndarray) else one for key, one in given.items()}
    with pytest.raises(error, match=message):
        pmd.topk_route(**given)


def test_a_graph_replays_both_passes_on_new_logits(gpu, rng):
    options = {"score": "sigmoid", "num_groups": 8, "top_groups": 4}
    cotangent = rng.normal(size=(300, 8)).astype(np.float32)
    logits, seed = tensor(np.zeros((300, 256), np.float32), grad=True), tensor(cotangent)

    def body():
        ids, weights = pmd.topk_route(logits, 8, **options)
        return ids, weights, paddle.grad(weights, logits, seed)[0]

    body()
    graph, results = capture(body)
    for _ in range(2):
        values = rng.normal(size=logits.shape).astype(np.float32)
        logits.detach().copy_(tensor(values), True)
        graph.replay()
        for found, eager in zip(results, run(values, 8, cotangent=cotangent, **options)):
            assert_array_equal(array(found), eager)
    graph.reset()
