"""A training step in mixed precision against NumPy's in float64. Paddle has AMP only on GPUs."""

from unittest import mock

import numpy as np
from numpy.testing import assert_allclose
from support import paddle
from support import reference as ref
from support.arrays import tensor
from support.capabilities import require_gpu_kernel
from support.internals import dtype_name
from support.layer_reference import swiglu
from support.ranks import NCCL, on_one_rank, on_ranks

import paddle_moe_dispatch as pmd

T, H, INNER, E, K = 24, 16, 8, 4, 2
SCALE = 256.0
BIAS = np.array([0, 0, 0, -9], np.float32)  # the last expert gets no token


def exact_loss(state, x, target):
    """Every expert on every token, masked. It takes complex numbers, for `exact_gradient`."""
    powers = np.exp(x @ state["router.weight"])
    scores = powers / powers.sum(axis=1, keepdims=True)
    weights = scores * ((scores.real + BIAS).argsort(axis=1).argsort(axis=1) >= E - K)
    weights /= weights.sum(axis=1, keepdims=True)
    out = sum(weights[:, [e]] * swiglu(state, f"experts.{e}", x) for e in range(E))
    return ((out + swiglu(state, "shared_experts", x) - target) ** 2).sum() / len(x)


def exact_gradient(state, name, x, target):
    """By complex steps, which lose no digits."""
    gradient = np.zeros(state[name].shape)
    for index in np.ndindex(gradient.shape):
        moved = state[name].astype(complex)
        moved[index] += 1e-30j
        gradient[index] = exact_loss(state | {name: moved}, x, target).imag * 1e30
    return gradient


class Run:
    """A layer whose weights and inputs are exact in `dtype`, and one step of it on this rank."""

    def __init__(self, world, level, dtype):
        def draw(deviation, *shape):
            return ref.widen(ref.narrow(world.rng.normal(0, deviation, shape), dtype), dtype)

        self.world, self.level, self.dtype = world, level, dtype
        options = {"shared_intermediate_size": INNER, "selection_bias": True}
        whole = pmd.MoELayer(H, INNER, E, K, expert_parallel=False, **options)
        self.state = {name: draw(0.25, *one.shape) for name, one in whole.named_parameters()}
        self.x, self.target = draw(1, T, H), draw(1, T, H)

        self.layer = layer = pmd.MoELayer(H, INNER, E, K, **options)
        layer.router.selection_bias.set_value(BIAS)
        for name, parameter in layer.named_parameters():
            parameter.set_value(self.state[name].astype(np.float32))
        # With so large an epsilon, the first update is g / (|g| + 1), which shows g's scale.
        optimizer = paddle.optimizer.AdamW(
            1.0, epsilon=1.0, parameters=layer.parameters(), weight_decay=0.0
        )
        if level == "O2":
            paddle.amp.decorate(layer, optimizer, "O2", dtype)
        self.masters = optimizer._master_weights
        self.model = paddle.DataParallel(layer) if world.size > 1 else layer
        self.optimizer = pmd.distributed_optimizer(optimizer, self.model)

    def loss(self):
        x, target = (
            tensor(np.split(one, self.world.size)[self.world.rank].astype(np.float32))
            for one in (self.x, self.target)
        )
        x, products = x.astype(self.dtype if self.level == "O2" else "float32"), []
        first = next(iter(self.layer.experts.values()))
        hook = first.down_proj.register_forward_post_hook(lambda *call: products.append(call[-1]))
        with paddle.amp.auto_cast(level=self.level, dtype=self.dtype):
            out = self.model(x)
        hook.remove()
        assert [dtype_name(one.dtype) for one in products] == [self.dtype]
        assert dtype_name(out.dtype) == dtype_name(x.dtype)
        assert dtype_name(self.layer.router.weight.dtype) == "float32"
        return (out.astype("float32") - target).square().sum() / x.shape[0]

    def updates(self):
        """How far each parameter, or its float32 master, has moved."""
        return {
            name: self.state[name] - self.masters.get(one.name, one).numpy()
            for name, one in self.layer.named_parameters()
        }

    def assert_one_right_step(self, loss):
        # A gradient passes about ten roundings to `dtype`, of operands and of results.
        tolerance = 10 * 2.0 ** -(ref.FRACTION_BITS[self.dtype] + 1)
        mine = (np.split(one, self.world.size)[self.world.rank] for one in (self.x, self.target))
        assert_allclose(float(loss), exact_loss(self.state, *mine), rtol=tolerance)
        for name, update in self.updates().items():
            gradient = exact_gradient(self.state, name, self.x, self.target)
            assert gradient.any() != name.startswith(f"experts.{E - 1}."), name
            expected = gradient / (np.abs(gradient) + 1)
            assert np.linalg.norm(update - expected) <= tolerance * np.linalg.norm(expected), name


def check_a_step(world, level):
    for dtype in ("bfloat16", "float16"):
        run = Run(world, level, dtype)
        loss = run.loss()
        loss.backward()
        run.optimizer.step()
        run.assert_one_right_step(loss)


def check_loss_scaling(world, level):
    """One expert's gradient overflows, on the last rank alone. All skip that step, and go on."""
    run = Run(world, level, "float16")
    scaler = paddle.amp.GradScaler(init_loss_scaling=SCALE, decr_every_n_nan_or_inf=1)

    def step():
        loss = run.loss()
        scaler.scale(loss).backward()
        scaler.step(run.optimizer)
        # Paddle 2.6 prints `float(scale)`, which a recent NumPy refuses for a shape of [1].
        with mock.patch.object(paddle.Tensor, "__float__", lambda one: float(one.item())):
            scaler.update()
        run.optimizer.clear_grad()
        return loss

    factors = [np.inf if world.rank == world.size - 1 else 1.0, 1.0]
    weight = next(iter(run.layer.experts.values())).up_proj.weight
    weight.register_hook(lambda grad: grad * factors.pop(0))
    step()
    assert not any(update.any() for update in run.updates().values())
    assert scaler.state_dict()["scale"].item() == SCALE / 2
    run.assert_one_right_step(step())
    assert scaler.state_dict()["scale"].item() == SCALE / 2


def scenario_auto_cast(world):
    check_a_step(world, "O1")


def scenario_a_decorated_model(world):
    check_a_step(world, "O2")


def scenario_a_scaler_under_auto_cast(world):
    check_loss_scaling(world, "O1")


def scenario_a_scaler_with_a_decorated_model(world):
    require_gpu_kernel("check_finite_and_unscale")  # the CPU's takes no float16
    check_loss_scaling(world, "O2")


test_one_rank = on_one_rank(__name__, gpu_only=True)
test_on_ranks = on_ranks(__name__, NCCL[:1])
