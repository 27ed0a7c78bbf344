"""`update_selection_bias` on one rank, and the bias's dtype."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import balancing_case as case
from support import paddle
from support import reference as ref
from support.arrays import array, assert_bits, backward, tensor

import paddle_moe_dispatch as pmd

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.parametrize("kind", case.KINDS)]
BIAS = np.array([7, 7.01], np.float32)


def make(kind, **options):
    return case.identity_layer(kind, 2, selection_bias=True, **options)


def batch(*counts):
    """Tokens of which this many choose each expert."""
    return tensor(np.repeat(5 * np.eye(2, dtype=np.float32), counts, axis=0), grad=True)


def assert_update(layer, expected):
    before = array(layer.router.selection_bias)
    layer.update_selection_bias(0.1)
    assert_allclose(array(layer.router.selection_bias) - before, expected, atol=1e-7)


def test_every_training_call_since_the_last_update_counts(kind):
    layer = make(kind)
    layer(batch(4, 0))
    layer(batch(1, 3))
    assert_update(layer, [-0.1, 0.1])
    assert_update(layer, [0, 0])
    with paddle.no_grad():
        layer(batch(0, 1))
    layer.eval()
    layer(batch(9, 0))
    assert_update(layer, [0.1, -0.1])


@pytest.mark.parametrize("options", [{"capacity": 1}, {"capacity_factor": 0.3}])
def test_dropped_slots_count_and_padding_does_not(kind, options):
    layer = make(kind, **options)
    layer(batch(3, 9), mask=tensor(np.arange(12) < 5))
    assert layer.counts.slots.tolist() == [[1, 1]]
    assert_update(layer, [-0.1, 0.1])


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("entry", ["method", "function"])
def test_a_recomputed_call_counts_once(kind, use_reentrant, entry):
    from paddle.distributed.fleet.utils import recompute

    layer, options = make(kind), {"use_reentrant": use_reentrant, "preserve_rng_state": False}
    # Two in one backward pass, so that one runs after the other's nested pass has ended.
    first, second = (recompute(layer, batch(n, 0), **options) for n in (2, 3))
    if entry == "method":
        (first.sum() + second.sum()).backward()
    else:
        backward([first, second], [array(first), array(second)])
    layer(batch(0, 5))
    assert_update(layer, [0, 0])


def test_a_copy_counts_for_itself(kind):
    layer = make(kind)
    layer(batch(1, 0))
    twin = copy.deepcopy(layer)
    twin(batch(0, 2))
    assert_update(layer, [-0.1, 0.1])
    assert_update(twin, [0.1, -0.1])


def test_what_cannot_be_updated_is_named(kind):
    with pytest.raises(ValueError, match="and a call before it"):
        make(kind).update_selection_bias()
    plain = case.identity_layer(kind, 2)
    plain(batch(1, 1))
    with pytest.raises(ValueError, match="needs selection_bias=True"):
        plain.update_selection_bias()
    with pytest.raises(ValueError, match="rate is -1"):
        make(kind).update_selection_bias(-1)


@pytest.mark.parametrize("full_graph", [True, False])
def test_under_to_static_it_counts_or_says_why_not(kind, full_graph):
    if not full_graph and paddle.__version__ < "3":
        pytest.skip("the bytecode tracer of Paddle 2.6 does not run on every Python")
    if paddle.get_device() != "cpu":
        pytest.skip("what tracing records does not depend on the device")
    layer = make(kind)
    layer(batch(0, 3))
    model = paddle.jit.to_static(paddle.nn.Sequential(layer), full_graph=full_graph)
    for _ in range(2):
        model(batch(2, 0))
    if full_graph:
        with pytest.raises(RuntimeError, match="full_graph=True"):
            layer.update_selection_bias()
    else:
        assert_update(layer, [-0.1, 0.1])


CASTS = {
    "to": lambda model: model.to(dtype="bfloat16"),
    "to_float64": lambda model: model.to(dtype="float64"),
    "astype": lambda model: model.astype("float16"),
    "float16": lambda model: model.float16(),
    "decorate": lambda model: paddle.amp.decorate(model, level="O2", dtype="bfloat16"),
    "of_a_copy": lambda model: copy.deepcopy(model).to(dtype="bfloat16"),
}


@pytest.mark.filterwarnings("ignore:Paddle compiled by the user does not support")
@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_no_cast_changes_the_bias(kind, cast):
    model = paddle.nn.Sequential(make(kind))
    model[0].router.selection_bias.set_value(BIAS)
    router = (cast(model) or model)[0].router
    assert_bits(router.selection_bias, BIAS)
    assert list(router.state_dict()) == ["weight", "selection_bias"]
    assert array(router(tensor(np.zeros((1, 2), np.float32)))[0]).tolist() == [[1]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
@pytest.mark.parametrize("form", [np.asarray, tensor], ids=["array", "tensor"])
def test_a_bias_stored_in_another_dtype_loads(kind, dtype, form):
    model, stored = paddle.nn.Sequential(make(kind)), ref.narrow(np.array([1.5, -0.25]), dtype)
    state = model.state_dict() | {"0.router.selection_bias": form(stored)}
    assert model.set_state_dict(state) == ([], [])
    assert_bits(model[0].router.selection_bias, np.array([1.5, -0.25], np.float32))


def test_a_layer_that_was_pickled_with_a_cast_bias(kind):
    router = make(kind).router
    router.selection_bias = tensor(ref.narrow(np.array([1.5, -0.25]), "bfloat16"))
    assert isinstance(router, pmd.TopKRouter)
    assert_bits(copy.deepcopy(router).selection_bias, np.array([1.5, -0.25], np.float32))
