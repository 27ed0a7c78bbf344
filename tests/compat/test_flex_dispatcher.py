"""`compat.MoEFlexTokenDispatcher`, alone and inside PaddleFormers' own MoE layer."""

import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import layer_reference as ref
from support import paddle
from support.arrays import tensor
from support.internals import run_local_ranks
from support.ranks import TWO, on_ranks

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.compat import MoEFlexTokenDispatcher

H, E, K = 6, 4, 2


def check_round_trip(rng, rank, lengths):
    """Expert e multiplies by e + 1."""
    xs = [rng.normal(size=(n, H)).astype(np.float32) for n in lengths]
    all_probs = [rng.random((n, E)).astype(np.float32) for n in lengths]
    chosen = [one.argsort(axis=1).argsort(axis=1) >= E - K for one in all_probs]
    local = E // len(lengths)
    mine = np.arange(rank * local, (rank + 1) * local)
    expected = [np.concatenate(xs)[np.concatenate(chosen)[:, e]] for e in mine]

    dispatcher = MoEFlexTokenDispatcher(local, K, E, None)
    x, probs = tensor(xs[rank], grad=True), tensor(all_probs[rank], grad=True)
    batch = x.unsqueeze(0) if lengths[rank] else tensor(xs[rank][None], grad=True)
    rows, counts = dispatcher.token_permutation(batch, probs, tensor(~chosen[rank]))
    assert counts == [len(one) for one in expected]
    assert_array_equal(rows.numpy(), np.concatenate(expected))
    factors = np.repeat(mine + 1, counts).astype(np.float32)[:, None]
    out, bias = dispatcher.token_unpermutation(rows * tensor(factors))
    assert bias is None and out.shape == batch.shape
    out.backward(tensor(np.ones(out.shape, np.float32)))
    if lengths[rank]:
        gains = chosen[rank] * np.arange(1, E + 1)
        total = (gains * all_probs[rank]).sum(axis=1, keepdims=True)
        assert_allclose(out.numpy()[0], total * xs[rank], atol=1e-5)
        assert_allclose(x.grad.numpy(), np.repeat(total, H, axis=1), atol=1e-5)
        assert_allclose(probs.grad.numpy(), gains * xs[rank].sum(axis=1)[:, None], atol=1e-5)


def test_one_rank(device, rng):
    check_round_trip(rng, 0, [9])


def scenario_round_trip(world):
    check_round_trip(world.rng, world.rank, [9, 5])


def scenario_an_idle_rank(world):
    check_round_trip(world.rng, world.rank, [0, 20])


test_on_ranks = on_ranks(__name__, TWO)


def test_mistakes_are_named(device):
    with pytest.raises(ValueError, match="num_local_experts is 2"):
        MoEFlexTokenDispatcher(2, K, E, None)
    dispatcher, x = MoEFlexTokenDispatcher(E, K, E, None), paddle.ones([3, H])
    with pytest.raises(ValueError, match=r"probs has shape \[3, 6\]"):
        dispatcher.token_permutation(x, x, x)
    with pytest.raises(RuntimeError, match="needs a token_permutation"):
        dispatcher.token_unpermutation(x)
    with pytest.raises(ValueError, match="bias is given"):
        dispatcher.token_unpermutation(x, x)


@pytest.mark.skipif(not importlib.util.find_spec("paddleformers"), reason="no paddleformers")
def test_inside_paddleformers(tmp_path):
    run_local_ranks([__file__, str(tmp_path)], 2, on_gpu=False, timeout=120)
    whole, xs = paddleformers_case()
    state = ref.state_of(whole)
    for rank, x in enumerate(xs):
        expected = ref.mix(state, x, *ref.route(state, x, K)[:2])
        assert_allclose(np.load(tmp_path / f"{rank}.npz")["out"], expected, atol=1e-5)
    whole(tensor(np.concatenate(xs))).square().sum().backward()
    found = [np.load(tmp_path / f"{rank}.npz") for rank in range(2)]
    for name, parameter in whole.named_parameters():
        grad = sum(one[name] for one in found if name in one)
        assert_allclose(grad, parameter.grad.numpy(), atol=1e-4, err_msg=name)


def paddleformers_case():
    paddle.seed(3)
    xs = np.random.default_rng(3).normal(size=(2, 2, 7, H)).astype(np.float32)
    return pmd.MoELayer(H, 5, E, K, expert_parallel=False), xs


def run_in_paddleformers(folder):
    # Its dispatcher's module imports this GPU-only package, to ask whether DeepEP is there.
    sys.modules["paddlefleet_ops"] = SimpleNamespace(is_deep_ep_available=lambda: False)
    from paddleformers.transformers import moe_gate, moe_layer

    class Gate(moe_gate.PretrainedMoEGate):
        def forward(self, x):
            scores = paddle.nn.functional.softmax(x @ self.weight)
            probs, routing_map, _, aux_loss, z_loss = self.topkgating_nodrop(scores)
            return probs, routing_map, aux_loss, z_loss

    dist = paddle.distributed
    dist.init_parallel_env()
    whole, xs = paddleformers_case()
    gate = Gate(SimpleNamespace(), E, H, top_k=K, norm_topk_prob=True)
    gate.weight = whole.router.weight
    sizes = {"hidden_size": H, "intermediate_size": 5}
    with mock.patch.object(moe_layer, "MoEFlexTokenDispatcher", MoEFlexTokenDispatcher):
        layer = moe_layer.MoEFlexTokenLayer(None, E, pmd.SwiGLU, sizes, gate, dist.get_group())
    for name, parameter in layer.experts.named_parameters():
        parameter.set_value(whole.experts.state_dict()[name])
    out = layer(tensor(xs[dist.get_rank()]))[0]
    out.square().sum().backward()
    grads = {k.replace("gate.", "router."): v.grad.numpy() for k, v in layer.named_parameters()}
    np.savez(f"{folder}/{dist.get_rank()}.npz", out=out.numpy(), **grads)
    dist.all_reduce(paddle.ones([1]))


if __name__ == "__main__":
    run_in_paddleformers(sys.argv[1])
