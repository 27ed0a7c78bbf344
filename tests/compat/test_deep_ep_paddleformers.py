"""PaddleFormers' own callers of DeepEP, unchanged, on the drop-in."""

import contextlib
import importlib

import numpy as np
from support import deep_ep_model as model
from support import formers_case, paddle
from support import reference as ref
from support.arrays import array, assert_bits, backward, tensor
from support.deep_ep_imports import undoing_install
from support.ranks import on_ranks

from paddle_moe_dispatch.compat import deep_ep

pytestmark = formers_case.needs_paddleformers
CALLERS = [f"paddleformers.transformers.{name}" for name in ("fused_a2a", "token_dispatcher")]
LOCAL, TOP_K, HIDDEN = 2, 3, 6


@contextlib.contextmanager
def callers():
    """Imported anew, since other tests on these ranks may have imported them with no DeepEP."""
    formers_case.load()
    importlib.import_module(CALLERS[0])
    with undoing_install(*CALLERS):
        deep_ep.install()
        yield [importlib.import_module(name) for name in CALLERS]


def draw(world, lengths, width):
    return [ref.random_values(world.rng, (length, width), "float32") for length in lengths]


def scenario_fused_dispatch_and_fused_combine(world):
    rank, group, num_experts = world.rank, paddle.distributed.get_group(), LOCAL * world.size
    with callers() as (fused, _):
        for lengths in ([5, 9, 1, 4], [7, 0, 3, 2], [0, 4, 4, 0], [3, 3, 3, 3]):
            is_lopsided, lengths = lengths[0] == 3, lengths[: world.size]
            named = LOCAL if is_lopsided else num_experts  # then only rank 0 receives
            ids = [ref.random_ids(world.rng, length, TOP_K, named) for length in lengths]
            rules = model.Normal(ids, num_experts)
            received = [len(one) for one in rules.origins]
            xs, weights, out_grads = (draw(world, lengths, one) for one in (HIDDEN, TOP_K, 40))
            ys, row_grads, weight_grads = (
                draw(world, received, one) for one in (40, HIDDEN, TOP_K)
            )
            x, probs, y = (tensor(one[rank], grad=True) for one in (xs, weights, ys))

            rows, row_probs, states = fused.fused_dispatch(
                x, tensor(ids[rank]), probs, num_experts, group
            )
            assert_bits(rows, rules.rows(xs, rank))
            assert_bits(states["dispatched_indices"], rules.slots(weights, rank)[0])
            assert_bits(row_probs, rules.slots(weights, rank)[1])
            assert states["tokens_per_expert"] == rules.counts(rank)
            out = fused.fused_combine(y, group, states["handle"])  # wider, so on a new Buffer
            assert_bits(out, rules.combine(ys, rank, "float32"))

            backward(out, out_grads[rank])
            assert_bits(y.grad, rules.rows(out_grads, rank))
            backward([rows, row_probs], [row_grads[rank], weight_grads[rank]])
            assert_bits(x.grad, rules.combine(row_grads, rank, "float32"))
            assert_bits(probs.grad, rules.combine(weight_grads, rank, "float32"))


def scenario_the_nodes_of_its_pipeline_with_float8_and_events(world):
    rank, group, num_experts = world.rank, paddle.distributed.get_group(), LOCAL * world.size
    lengths = [4, 7, 0, 2][: world.size]
    ids = [ref.random_ids(world.rng, length, TOP_K, num_experts) for length in lengths]
    rules = model.Normal(ids, num_experts)
    xs = [ref.random_bits(world.rng, (length, 128), "float8_e4m3fn") for length in lengths]
    scales, weights = draw(world, lengths, 1), draw(world, lengths, TOP_K)
    ys = draw(world, [len(one) for one in rules.origins], HIDDEN)
    pair = (tensor(xs[rank], "float8_e4m3fn"), tensor(scales[rank]))
    with callers() as (fused, _):
        sending, summing = fused.DispatchNode(), fused.CombineNode()
        options = {"async_finish": True, "allocate_on_comm_stream": True}
        options["previous_event"] = fused.deep_ep.get_event_from_calc_stream(group.id)
        inputs = (pair, tensor(ids[rank]), tensor(weights[rank]), num_experts, group)
        sent, row_probs, states = sending.forward(*inputs, **options)
        out = summing.forward(tensor(ys[rank]), group, states["handle"], **options)
        sent_again = summing.backward(pair, **options)
        x_grad, _, probs_grad = sending.backward(tensor(ys[rank]), row_probs, **options)
        fused.deep_ep.get_event_from_comm_stream(group.id).calc_stream_wait(group.id)
    for rows, scale in (sent, sent_again):
        assert_bits(rows, rules.rows(xs, rank))
        assert_bits(scale, rules.rows(scales, rank))
    for sums in (out, x_grad):
        assert_bits(sums, rules.combine(ys, rank, "float32"))
    assert_bits(probs_grad, np.where(ids[rank] >= 0, weights[rank], np.float32(0)))


def scenario_its_token_dispatcher(world):
    """Expert e multiplies by a matrix. The reference is the dense sum over a token's experts."""
    rank, group, num_experts = world.rank, paddle.distributed.get_group(), LOCAL * world.size
    own = slice(rank * LOCAL, (rank + 1) * LOCAL)
    with callers() as (_, module):
        dispatcher = module.MoEFlexTokenDispatcher(LOCAL, TOP_K, num_experts, group)
        for lengths in ([5, 9, 6, 4], [12, 0, 3, 7]):
            lengths = lengths[: world.size]
            xs, grads, scores = (draw(world, lengths, one) for one in (HIDDEN, HIDDEN, num_experts))
            matrices = ref.random_values(world.rng, (num_experts, HIDDEN, HIDDEN), "float32")
            chosen = [one >= np.sort(one)[:, [-TOP_K]] for one in scores]
            gates = [np.exp(one) * mask for one, mask in zip(scores, chosen)]
            x, probs = tensor(xs[rank], grad=True), tensor(gates[rank], grad=True)
            experts = tensor(matrices[own], grad=True)

            rows, counts = dispatcher.token_permutation(x, probs, tensor(chosen[rank]))
            results = [part @ one for part, one in zip(paddle.split(rows, counts), experts)]
            out, _ = dispatcher.token_unpermutation(paddle.concat(results))
            backward(out, grads[rank])

            assert counts == np.concatenate(chosen).sum(axis=0)[own].tolist()
            gate, grad, wide = gates[rank], grads[rank], matrices.astype(np.float64)
            together = [np.concatenate(one).astype(np.float64) for one in (gates, xs, grads)]
            for found, expected in [
                (out, np.einsum("te,th,eho->to", gate, xs[rank], wide)),
                (x.grad, np.einsum("te,to,eho->th", gate, grad, wide)),
                (probs.grad, np.einsum("th,eho,to->te", xs[rank], wide, grad) * chosen[rank]),
                (experts.grad, np.einsum("te,th,to->eho", *together)[own]),
            ]:
                error = np.abs(array(found) - expected).max(initial=0)
                assert found.shape == list(expected.shape)
                assert error <= 1e-6 * np.abs(expected).max(initial=0)


test_on_ranks = on_ranks(__name__, formers_case.TWO + formers_case.FOUR, formers_case.QUEUE)
