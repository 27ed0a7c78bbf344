"""`FusedMoE` and `MoELayer` against NumPy, with their options drawn together."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from support import fused_case as case
from support.dispatch_case import PEER
from support.ranks import GLOO, NCCL, on_one_rank, on_ranks

import paddle_moe_dispatch as pmd


def draw_options(rng, world, number):
    """The sizes H, I, E and K, and the options. `number` makes sure of each activation."""

    def maybe(chance=0.5):
        return bool(rng.random() < chance)

    num_experts = int(rng.integers(2, 8))
    top_k = int(rng.integers(1, min(num_experts, 3) + 1))
    sizes = int(rng.choice([3, 8, 17])), int(rng.choice([1, 8, 11])), num_experts, top_k
    options = {"activation": case.ACTIVATIONS[number % 4], "weights_on_input": number % 3 == 1}
    options |= {"expert_bias": maybe(), "router_bias": maybe()}
    options |= {"padding_alignment": int(rng.choice([1, 4]))}
    # On several ranks, this often leaves one with no experts.
    options["placement"] = rng.integers(0, world.size, num_experts).tolist()
    options["overlap_chunks"] = int(rng.choice([1, 2, 3, 9]))
    if world.size == 4 and maybe():
        options["ranks_per_node"] = 2
    if maybe():
        options |= {"shared_intermediate_size": 5, "shared_gate": maybe(0.7)}
    if maybe(0.15):
        return sizes, options | {"expert_choice": True, "capacity": 2}
    options |= {"score": str(rng.choice(["softmax", "sigmoid"])), "selection_bias": maybe()}
    options |= {"renormalize": top_k > 1 and maybe(), "routed_scale": float(rng.choice([1, 2.5]))}
    options |= {"aux_loss_weight": float(rng.choice([0, 0.5]))}
    limits = [{}, {}, {"capacity": int(rng.integers(0, 4))}, {"capacity_factor": 0.75}]
    return sizes, options | limits[rng.integers(4)]


def check_one_draw(world, number):
    rng = world.rng
    sizes, options = draw_options(rng, world, number)
    hidden, _, num_experts, top_k = sizes
    transport = PEER if world.peer else {}
    fused, plain = pmd.FusedMoE(*sizes, **options, **transport), case.looped(*sizes, **options)
    whole = case.looped(*sizes, **options, expert_parallel=False).state_dict()
    state = {key: rng.normal(0, 0.5, one.shape).astype(np.float32) for key, one in whole.items()}
    for layer in (fused, plain):
        assert layer.set_state_dict(state)[0] == []
    state = {key: one.astype(np.float64) for key, one in state.items()}
    leading = [(0,), (1,), (7,), (12,), (2, 5), (3, 1), (2, 0)]
    shapes = [(*leading[rng.integers(len(leading))], hidden) for _ in range(world.size)]
    xs, grads = ([rng.normal(size=one).astype(np.float32) for one in shapes] for _ in "xg")
    x, grad = xs[world.rank], grads[world.rank]

    found = case.step(fused, x, grad)
    case.assert_close(found, case.step(plain, x, grad))
    results = [case.forward(state, one.astype(np.float64), top_k, options) for one in xs]
    assert_allclose(found.pop("out"), results[world.rank][0], rtol=1e-4, atol=1e-4)
    slots = [np.bincount(ids[ids >= 0], minlength=num_experts) for _, _, ids in results]
    assert_array_equal(fused.counts.slots, slots)
    for ours, theirs in zip(fused.counts, plain.counts):
        assert_array_equal(ours, theirs)

    def loss(changes, ranks):
        total = 0
        for rank in ranks:
            out, aux_loss, _ = case.forward(
                state | changes, changes.get("x", xs[rank].astype(np.float64)), top_k, options
            )
            total += (out * grads[rank]).sum() + aux_loss
        return total

    # The slope along a random direction in each kind of tensor. All ranks' losses reach an expert.
    kinds = {}
    for name in sorted(found):
        kinds.setdefault(name.split(".", 2)[2] if name.startswith("experts.") else name, []).append(
            name
        )
    own_rng, start = np.random.default_rng(number), state | {"x": x.astype(np.float64)}
    for names in kinds.values():
        steps = {name: 1e-6 * own_rng.normal(size=found[name].shape) for name in names}
        ranks = range(world.size) if names[0].startswith("experts.") else [world.rank]
        up, down = (
            loss({name: start[name] + sign * one for name, one in steps.items()}, ranks)
            for sign in (1, -1)
        )
        terms = np.concatenate([(found[name] * one).ravel() for name, one in steps.items()])
        assert abs(terms.sum() - (up - down) / 2) <= 1e-4 * np.abs(terms).sum() + 1e-11, names
    fused.dispatcher.close()


def scenario_any_options_agree_with_numpy(world):
    for number in range(world.draws):
        print("draw", number)
        check_one_draw(world, number)


test_one_rank = on_one_rank(__name__, peer=False, draws=24)
test_on_gloo = on_ranks(__name__, GLOO, peer=False, draws=12)
test_on_nccl = on_ranks(__name__, NCCL[:1], peer=False, draws=4)
test_with_the_peer_transport = on_ranks(__name__, NCCL[:1], peer=True, draws=5)
