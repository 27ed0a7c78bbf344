"""What goes wrong in one token, one rank or one option stays there, or is named."""

import copy
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import paddle
from support import training_case as case
from support.arrays import tensor
from support.internals import collectives
from support.ranks import NCCL, TWO_AND_FOUR, on_one_rank, on_ranks

import paddle_moe_dispatch as pmd

H, E = 8, 8


def make(world, seed=1, **options):
    paddle.seed(seed)
    peer = {"transport": "peer", "max_tokens": 64} if world.peer else {}
    return pmd.MoELayer(H, 4, E, 2, **peer, **options)


def draw(world):
    return np.random.default_rng(world.rank).normal(size=(64, H)).astype(np.float32)


def scenario_a_nan_stays_in_its_token(world):
    clean = draw(world)
    spoiled = clean.copy()
    spoiled[5, 3] = np.nan
    others = np.arange(64) != 5
    for options in [
        {"aux_loss_weight": 0.1},
        {"aux_loss_weight": 0.1, "score": "sigmoid"},
        {"shared_intermediate_size": 4},
    ]:
        layer, x = make(world, **options), tensor(spoiled, grad=True)
        out = layer(x)
        out.sum().backward()
        assert np.isnan(out.numpy()[5]).all() and np.isfinite(x.grad.numpy()[others]).all()
        expected = layer(tensor(clean)).numpy()
        np.testing.assert_allclose(out.numpy()[others], expected[others], atol=1e-5)


def scenario_a_nan_in_an_idle_expert_reaches_no_token(world):
    layer = make(world, selection_bias=True)
    layer.router.selection_bias.set_value(np.array([-9] + [0] * (E - 1), np.float32))
    if "0" in layer.experts:
        for parameter in layer.experts["0"].parameters():
            parameter.set_value(np.full(parameter.shape, np.nan, np.float32))
    out = layer(tensor(draw(world)))
    out.sum().backward()
    assert np.isfinite(out.numpy()).all()
    assert all(np.isfinite(one.grad.numpy()).all() for one in layer.parameters())


def scenario_an_expert_that_raises_on_one_rank(world):
    layer, x = make(world), tensor(draw(world))
    expected = layer(x).numpy()
    culprit = layer.experts[str(layer.dispatcher.local_experts[0])]
    prefix = f"^rank {world.size - 1}: " if world.size > 1 else "^"
    for _ in range(6):  # more calls than a bare Dispatcher checks on a GPU
        failing = mock.Mock(side_effect=ValueError("no luck"))
        forward = failing if world.rank == world.size - 1 else culprit.forward
        with (
            mock.patch.object(culprit, "forward", forward),
            pytest.raises(ValueError, match=prefix + "no luck"),
        ):
            layer(x)
        for _ in range(2):
            out = layer(x)
            out.sum().backward()
            assert_array_equal(out.numpy(), expected)


def scenario_ranks_that_call_different_layers(world):
    if world.size == 1:
        pytest.skip("one rank cannot differ from itself")
    model, x = paddle.nn.LayerList([make(world, 1), make(world, 2)]), tensor(draw(world))
    expected = [layer(x).numpy() for layer in model]
    pmd.distributed_optimizer(paddle.optimizer.SGD(0.1, model.parameters()), model)
    for layer, values in zip(model, expected):
        assert_array_equal(layer(x).numpy(), values)
    last = world.size - 1
    message = rf"layer .* called: rank {last} has '1 in model \d+' and rank 0 has '0 in model"
    with pytest.raises(ValueError, match=message):
        model[int(world.rank == last)](x)
    for layer in model:  # as two models, in which both have the empty path
        pmd.distributed_optimizer(paddle.optimizer.SGD(0.1, layer.parameters()), layer)
    with pytest.raises(ValueError, match="disagree on the layer"):
        model[int(world.rank == last)](x)
    assert_array_equal(model[1](x).numpy(), expected[1])


def scenario_a_copy_is_equal_apart_and_made_alone(world):
    groups = [None] if world.size < 4 else [None, pmd.expert_groups(2)[0]]
    for group in groups:
        assert copy.deepcopy(group) is group
        layer, x = make(world, group=group, aux_loss_weight=0.1), tensor(draw(world))
        expected = layer(x).numpy()
        with mock.patch.object(collectives, "all_gather", side_effect=AssertionError):
            twin = copy.deepcopy(layer)
        assert twin.group is layer.group
        for ours, theirs in zip(layer.parameters(), twin.parameters()):
            for mark in ("no_sync", "expert", "is_distributed", "is_moe_param"):
                assert getattr(theirs, mark, False) == getattr(ours, mark, False)
            assert hasattr(theirs, "color") == hasattr(ours, "color")
            ours.set_value(np.zeros(ours.shape, np.float32))
        assert_array_equal(twin(x).numpy(), expected)


def scenario_replicated_experts_can_be_saved(world):
    model = case.make_model(group=pmd.expert_groups(min(world.size, 2))[0])
    path = str(world.folder / f"{world.rank}.pdparams")
    paddle.save(model.state_dict(), path)
    stored = paddle.load(path, return_numpy=True)
    for key, parameter in model.state_dict().items():
        assert_array_equal(stored[key], parameter.numpy())
        assert_array_equal(copy.deepcopy(parameter).cpu().numpy(), stored[key])


def scenario_gathering_sends_one_tensor_at_a_time(world):
    model, sizes = case.make_model(), [0]
    broadcast = paddle.distributed.stream.broadcast

    def noting(buffer, *arguments, **options):
        sizes.append(int(buffer.size))
        return broadcast(buffer, *arguments, **options)

    with (
        mock.patch.object(paddle.distributed.stream, "broadcast", noting),
        mock.patch.object(paddle.distributed, "all_gather_object", side_effect=AssertionError),
    ):
        case.assert_same_model(model, case.make_model(expert_parallel=False))
    assert max(sizes) == (4 * case.H * 8 if world.size > 1 else 0)


test_one_rank = on_one_rank(__name__, peer=False)
test_on_ranks = on_ranks(__name__, TWO_AND_FOUR, peer=False)
test_on_ranks_with_the_peer_transport = on_ranks(__name__, NCCL[:1], peer=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm_topk_prob": True}, r"no option norm_topk_prob; did you mean renormalize\?"),
        ({"renormalise": True}, r"no option renormalise; did you mean renormalize\?"),
        ({"zebra": 1}, "MoELayer has no option zebra$"),
        ({"max_tokens": 4}, "max_tokens is an option of transport='peer' only"),
        ({"transport": "peer", "max_token": 4}, r"did you mean max_tokens\?"),
        *(
            ({name: "False"}, f"{name} is 'False'; expected True or False")
            for name in (
                *("expert_choice", "expert_parallel", "renormalize", "selection_bias"),
                *("aux_loss_per_sequence", "always_check"),
            )
        ),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(TypeError, match=message):
        pmd.MoELayer(H, 4, 4, 2, **options)


def test_a_text_is_no_flag_in_any_call():
    x, ids = tensor(np.ones((1, 1), np.float32)), tensor(np.zeros((1, 1), np.int64))
    dispatcher = pmd.Dispatcher(1)
    sent = dispatcher.dispatch(x, ids)
    y, dense, probs, _ = pmd.compat.moe_permute(x, None, ids, x, 1, [1], 1)
    permute = lambda **flag: pmd.compat.moe_permute(x, None, ids, x, 1, [1], 1, **flag)  # noqa: E731
    for name, call in {
        "pad_to_capacity": lambda **flag: pmd.routemap_digest(ids, 1, capacity=1, **flag),
        "weighted": lambda **flag: dispatcher.combine(sent.tokens, sent.handle, **flag),
        "do_gather": permute,
        "using_ue8m0_scale": permute,
        "return_expert_indices": permute,
        "using_weighted_combine": lambda **flag: pmd.compat.moe_unpermute(
            y, dense, ids, probs, 1, 1, **flag
        ),
    }.items():
        with pytest.raises(TypeError, match=f"{name} is 'no'"):
            call(**{name: "no"})
        for value in (0, None, np.bool_(False)):
            call(**{name: value})


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((H, 2, 2), {}, "router has num_experts 2; expected the layer's, 4"),
        ((H, 8, 2), {}, "router has num_experts 8"),
        ((5, 4, 2), {}, f"router has hidden_size 5; expected the layer's, {H}"),
        ((H, 4, 1), {"capacity_factor": 1}, "router has top_k 1"),
    ],
)
@pytest.mark.parametrize("kind", [pmd.TopKRouter, pmd.ExpertChoiceRouter])
def test_a_router_of_other_sizes_is_refused(kind, sizes, options, message):
    with pytest.raises(ValueError, match=message):
        pmd.MoELayer(H, 4, 4, 2, router=kind(*sizes), **options)
