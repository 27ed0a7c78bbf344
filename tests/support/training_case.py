"""One small training run, whose losses must not depend on how ranks share it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import paddle_moe_dispatch as pmd
from support import paddle
from support.layer_reference import state_of

fleet = paddle.distributed.fleet

H, E, BATCH, STEPS, CLIP = 16, 8, 12, 20, 0.25

needs_fleet = pytest.mark.skipif(
    not hasattr(fleet.DistributedStrategy(), "hybrid_configs"),
    reason="this Paddle's fleet needs an older protobuf",
)


class Model(paddle.nn.Layer):
    def __init__(self, recompute=None, kind=pmd.MoELayer, **options):
        super().__init__()
        self.first = paddle.nn.Linear(H, H)
        self.moe = paddle.nn.LayerList(
            [
                kind(H, 8, E, 2, shared_intermediate_size=8, **options),
                kind(H, 8, E, 3, score="sigmoid", selection_bias=True, **options),
            ]
        )
        # The last two experts of the second layer never get a token.
        self.moe[1].router.selection_bias.set_value(np.array([0] * (E - 2) + [-9, -9], np.float32))
        self.last, self.recompute = paddle.nn.Linear(H, H), recompute

    def forward(self, x):
        x = self.first(x)
        for layer in self.moe:
            x = x + self.run(layer, x)
        return self.last(x)

    def run(self, layer, x):
        if self.recompute is None:
            return layer(x)
        options = {"use_reentrant": self.recompute, "preserve_rng_state": False}
        return fleet.utils.recompute(layer, x, **options)


def make_model(seed=7, frozen=None, **options):
    paddle.seed(seed)
    model = Model(**options)
    for name, parameter in model.named_parameters():
        parameter.stop_gradient = frozen is not None and frozen in name
    return model


def adamw(model, **options):
    rate = paddle.optimizer.lr.CosineAnnealingDecay(0.02, STEPS)
    clip = paddle.nn.ClipGradByGlobalNorm(CLIP)
    return paddle.optimizer.AdamW(rate, parameters=model.parameters(), grad_clip=clip, **options)


def loss_of(model, step, rank=0, size=1):
    """This rank's part of the step's batch. The mean over ranks is the batch's loss."""
    x = np.random.default_rng(step).normal(size=(BATCH, 5, H)).astype(np.float32)
    x = np.split(x, size)[rank]
    return (model(paddle.to_tensor(x)) - paddle.to_tensor(np.tanh(x[..., ::-1]))).square().mean()


def train(model, optimizer, steps=range(STEPS), rank=0, size=1):
    losses = []
    for step in steps:
        loss = loss_of(model, step, rank, size)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if isinstance(optimizer._learning_rate, paddle.optimizer.lr.LRScheduler):
            optimizer._learning_rate.step()
        losses.append(float(loss))
    if size == 1:
        return losses
    total = paddle.to_tensor(losses, "float64")
    paddle.distributed.all_reduce(total)
    return (total.numpy() / size).tolist()


def assert_same_model(model, whole):
    expected = state_of(whole)
    assert set(pmd.gather_state_dict(model)) == set(expected)
    for key, values in pmd.gather_state_dict(model).items():
        assert_allclose(values.numpy(), expected[key], atol=1e-5, err_msg=key)
