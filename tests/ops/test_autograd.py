"""The operators' eager autograd nodes behave as Paddle's own do."""

import numpy as np
import pytest
from support import paddle
from support.arrays import assert_bits, backward, tensor

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.compat import moe_permute, moe_unpermute


def cube(values):
    return values * values * values


def one_slot():
    return tensor(np.zeros((1, 1), np.int64))


def through_rows(x):
    route = pmd.routemap_digest(one_slot(), 1)
    return pmd.unpermute(cube(pmd.permute(x, route)), route)


def through_weights(x):
    route = pmd.routemap_digest(one_slot(), 1)
    return pmd.unpermute(x * x, route, x)


def through_the_drop_in(x):
    y, row_map, probs, _ = moe_permute(x * x, None, one_slot(), x, 1, [1], 1)
    return moe_unpermute(y, row_map, one_slot(), probs, 1, 1, True, True)[0]


CURVED = {
    "rows": through_rows,
    "weights": through_weights,
    "row_weights": lambda x: cube(pmd.permute_weights(x, pmd.routemap_digest(one_slot(), 1))),
    "moe_a2a_dispatch": lambda x: cube(pmd.moe_a2a_dispatch(x, one_slot(), 1)[0]),
    "drop_in": through_the_drop_in,
    "expert_choice": lambda x: cube(x) * pmd.expert_choice_route(x.unsqueeze(0), 1)[1],
}


@pytest.mark.parametrize("cubed", CURVED.values(), ids=CURVED)
def test_a_second_derivative_raises(device, cubed):
    for second in (lambda first, x: paddle.grad(first, x), lambda first, _: first.backward()):
        x = tensor(np.ones((1, 1), np.float32), grad=True)
        (first,) = paddle.grad(cubed(x) + cube(x), x, create_graph=True)
        assert first.item() == 6
        with pytest.raises(RuntimeError, match="no second derivative"):
            second(first, x)


def test_a_second_derivative_to_which_we_add_nothing_is_right(device):
    x = tensor(np.ones((1, 1), np.float32), grad=True)
    route = pmd.routemap_digest(one_slot(), 1)
    (first,) = paddle.grad(pmd.permute(x, route) + cube(x), x, create_graph=True)
    assert (first.item(), paddle.grad(first, x)[0].item()) == (4, 6)


def test_a_second_derivative_in_a_static_program_raises():
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            x = paddle.static.data("x", [1, 1])
            x.stop_gradient = False
            route = pmd.routemap_digest(paddle.static.data("ids", [1], "int64"), 1)
            out = pmd.unpermute(cube(pmd.permute(x, route)), route) + cube(x)
            first = paddle.static.gradients(out, x)[0]
            with pytest.raises((RuntimeError, ValueError), match=r"grad.*(GradOpMaker|no grad op)"):
                paddle.static.gradients(first, x)
    finally:
        paddle.disable_static()


def test_hooks_and_retained_gradients(device):
    x = tensor(np.ones((2, 3), np.float32), grad=True)
    route = pmd.routemap_digest(tensor(np.array([[0, 1], [1, -1]])), 2)
    y = pmd.permute(x, route)
    y.register_hook(lambda grad: grad * 10)
    y.retain_grads()
    backward(pmd.unpermute(y, route), np.ones((2, 3), np.float32))
    assert_bits(y.grad, np.full((3, 3), 10, np.float32))
    assert_bits(x.grad, np.array([[20] * 3, [10] * 3], np.float32))


def test_a_saved_tensor_that_was_changed_in_place_raises(device):
    route = pmd.routemap_digest(one_slot(), 1)
    y, weights = tensor(np.ones((1, 2), np.float32)), tensor(np.ones((1, 1), np.float32), grad=True)
    out = pmd.unpermute(y, route, weights)
    y.scale_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward(out, np.ones((1, 2), np.float32))


def test_results_do_not_share_a_version(device):
    """Changing one result in place must not spoil another that autograd has saved."""
    x = tensor(np.ones((1, 2), np.float32), grad=True)
    route = pmd.routemap_digest(one_slot(), 1)
    y = pmd.permute(x, route)
    route.tokens_per_expert.scale_(2)
    backward(y.scale_(3), np.ones((1, 2), np.float32))
    assert_bits(x.grad, np.full((1, 2), 3, np.float32))


def test_a_gradient_that_does_not_come_counts_as_zeros(device):
    class Withhold(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, kept, withheld):
            return kept + withheld

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    x = tensor(np.ones((1, 2), np.float32), grad=True)
    out = Withhold.apply(x * 5, pmd.permute(x * 7, pmd.routemap_digest(one_slot(), 1)))
    backward(out, np.ones((1, 2), np.float32))
    assert_bits(x.grad, np.full((1, 2), 5, np.float32))


@pytest.mark.skipif(paddle.__version__ < "3", reason="this Paddle has no symbolic shapes")
def test_each_traced_digest_has_a_symbolic_size_of_its_own():
    """CINN would otherwise compile two results' kernels for one number of rows."""
    pir = paddle.base.libpaddle.pir
    paddle.enable_static()
    try:
        program = paddle.static.Program()
        with paddle.static.program_guard(program, paddle.static.Program()):
            x, results = paddle.static.data("x", [8, 4]), []
            for name in "ab":
                ids = paddle.static.data(name, [8, 2], "int64")
                results.append(pmd.permute(x, pmd.routemap_digest(ids, 4)))
                results.append(pmd.moe_a2a_dispatch(x, ids, 4)[0])
                results.append(pmd.Dispatcher(4).dispatch(x, ids).tokens)
            results = [one * 2 for one in results]
        passes = pir.PassManager()
        pir.infer_symbolic_shape_pass(passes, program)
        passes.run(program)
    finally:
        paddle.disable_static()
    shapes = [one.get_defining_op().attrs()["sym_shape_str"] for one in results]
    assert len(set(shapes)) == 6, shapes
