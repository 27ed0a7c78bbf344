"""Shapes, dtypes, strides, alignments and options, drawn together. See `support.draws`."""

from types import SimpleNamespace

import numpy as np
import reference as ref
from dispatch_case import Case
from ranks import NCCL, on_ranks
from support import (
    assert_bits,
    assert_route,
    backward,
    builtins_work,
    draws,
    offset_tensor,
    poison,
    tensor,
)
from test_expert_choice import check_choice, well_separated_logits
from test_unpermute import OPERANDS, check_unpermute

import paddle_moe_dispatch as pmd


def one_of(rng, *choices):
    return choices[rng.integers(len(choices))]


def size(rng, low, high):
    """Even over the scales, and often at a power of two or beside one."""
    value = np.exp(rng.uniform(0, np.log(high + 1)))
    if rng.random() < 0.4:
        value = 2 ** round(np.log2(value)) + rng.integers(-1, 2)
    return low if rng.random() < 0.04 else int(np.clip(value, low, high))


def in_any_layout(rng):
    """A stand-in for `tensor`: the same values, at an offset or with gaps."""

    def place(values, dtype=None, grad=False):
        if values is None or values.size == 0:
            return tensor(values, dtype, grad)
        layout = rng.integers(4 if builtins_work() else 2)
        if layout == 0:
            result = tensor(values, dtype)
        elif layout == 1:
            result = offset_tensor(values, int(rng.integers(1, 17)), dtype)
        elif layout == 2:
            result = tensor(values.T, dtype).transpose(list(range(values.ndim))[::-1])
        else:
            result = tensor(np.repeat(values, 2, axis=0), dtype)[1::2]
        result = result.detach()
        result.stop_gradient = not grad
        return result

    return place


def draw_ids(rng, most_slots):
    top_k, num_experts = size(rng, 1, one_of(rng, 40, 4096)), size(rng, 1, 4096)
    num_tokens = size(rng, 0, max(most_slots // top_k, 1))
    ids = ref.random_ids(rng, num_tokens, top_k, num_experts, one_of(rng, *ref.ROUTINGS))
    return ids.astype(one_of(rng, np.int32, np.int64)), num_experts


def draw_options(rng, ids, num_experts):
    """Of a digest, with at most some tens of thousands of padding rows."""
    spare = max(20_000 // num_experts, 2)
    options = {"padding_alignment": one_of(rng, 1, size(rng, 1, spare))}
    if rng.random() < 0.5:
        options |= {"capacity": size(rng, 0, spare), "pad_to_capacity": rng.random() < 0.3}
    if "capacity" in options and rng.random() < 0.6:
        options["priority"] = rng.choice([np.nan, -np.inf, -1, -0.0, 0, 0.5, 3], ids.shape)
    if rng.random() < 0.3:
        options["max_rows"] = size(rng, 0, 2 * ids.size + 9)
    return options


def routes_of(rng, place, ids, num_experts):
    options, dtype = draw_options(rng, ids, num_experts), one_of(rng, *ref.FLOATS)
    expected = ref.digest(ids, num_experts, **options)
    if "priority" in options:
        values = options["priority"]
        with np.errstate(invalid="ignore"):
            options["priority"] = place(ref.narrow(values, dtype))
    route = pmd.routemap_digest(place(ids), num_experts, **options)
    assert_route(route, expected)
    return route, expected


def test_digest(place):
    for rng in draws(60):
        routes_of(rng, in_any_layout(rng), *draw_ids(rng, 200_000))


def test_permute(place):
    for rng in draws(60):
        layout, (ids, num_experts) = in_any_layout(rng), draw_ids(rng, 5000)
        route, expected = routes_of(rng, layout, ids, num_experts)
        rows, dtype = len(expected.expert_indices), one_of(rng, *ref.DTYPES, *ref.FLOATS)
        hidden = size(rng, 1, min(9000, 500_000 // max(rows, len(ids), 1) + 1))
        x = ref.random_bits(rng, (len(ids), hidden), dtype)
        leaf = layout(x, dtype, grad=dtype in ref.FLOATS)
        poison(rows * hidden * x.itemsize)
        if dtype in ref.FLOAT8S:
            scale = ref.random_bits(
                rng, (len(ids), size(rng, 1, 70)), one_of(rng, "float32", "int32")
            )
            y, y_scale = pmd.permute((leaf, layout(scale)), route)
            assert_bits(y_scale, ref.permute(scale, expected))
        else:
            y = pmd.permute(leaf, route)
        assert_bits(y, ref.permute(x, expected))
        if dtype in ref.FLOATS and len(ids):
            grad = ref.random_values(rng, (rows, hidden), dtype)
            backward(y, grad)
            assert_bits(leaf.grad, ref.sum_rows(grad, expected.row_map, dtype))
        weights = ref.random_bits(rng, ids.shape, one_of(rng, *ref.FLOATS))
        assert_bits(
            pmd.permute_weights(layout(weights), route), ref.permute_weights(weights, expected)
        )


def test_unpermute(place):
    for rng in draws(60):
        layout, (ids, num_experts) = in_any_layout(rng), draw_ids(rng, 1500)
        both = routes_of(rng, layout, ids, num_experts)
        dtype = one_of(rng, *ref.FLOATS, *ref.FLOAT8S)
        result = "bfloat16" if dtype in ref.FLOAT8S else dtype
        beside = [result, "float32"] if result.endswith("16") else [result]
        operands = {name: one_of(rng, *beside) for name in OPERANDS if rng.random() < 0.6}
        scale = one_of(rng, None, "float32", "int32") if dtype in ref.FLOAT8S else None
        most = max(len(both[1].expert_indices), len(ids), num_experts)
        hidden = size(rng, 1, min(9000, 150_000 // most + 1))
        check_unpermute(
            rng, ids, num_experts, hidden, dtype, operands, scale, both=both, layout=layout
        )


def test_main_job(place):
    for rng in draws(40):
        layout, (ids, num_experts) = in_any_layout(rng), draw_ids(rng, 20_000)
        dtype, expected = one_of(rng, *ref.DTYPES), ref.digest(ids, num_experts)
        x = ref.random_bits(
            rng, (len(ids), size(rng, 1, min(9000, 500_000 // (ids.size + 1) + 1))), dtype
        )
        given = ids[:, 0] if ids.shape[1] == 1 and rng.random() < 0.5 else ids
        y, counts = pmd.moe_a2a_dispatch(layout(x, dtype), layout(given), num_experts)
        assert_bits(y, ref.permute(x, expected))
        assert_bits(counts, expected.tokens_per_expert[None])


def test_expert_choice(place):
    for rng in draws(25):
        num_experts, dtype = size(rng, 1, 400), one_of(rng, *ref.FLOATS)
        batch, seq_len = size(rng, 0, 5), size(rng, 0, 20_000 // num_experts)
        logits = well_separated_logits(rng, (batch, seq_len, num_experts), dtype)
        lengths = one_of(rng, None, rng.integers(0, seq_len + 1, batch))
        check_choice(rng, logits, dtype, size(rng, 0, seq_len + 3), lengths)


def scenario_round_trips(world):
    for rng in draws(25):
        capacity = one_of(rng, None, size(rng, 0, 30))
        Case(
            SimpleNamespace(**vars(world) | {"rng": rng}),
            top_k=size(rng, 1, 35),
            routing=one_of(rng, *ref.ROUTINGS),
            dtype=one_of(rng, *ref.FLOATS),
            hidden=size(rng, 1, 300),
            alignment=size(rng, 1, 20),
            owners=rng.integers(0, world.size, size(rng, 1, 70)),
            sizes=[size(rng, 0, 40) for _ in range(world.size)],
            weights=rng.random() < 0.7,
            capacity=capacity,
            ranked=capacity is not None and rng.random() < 0.5,
            layout=in_any_layout(np.random.default_rng([world.rank, rng.integers(2**31)])),
        ).round_trip(weighted=rng.random() < 0.7)


test_across_ranks = on_ranks(__name__, [("gloo", 3), *NCCL[:1]])


def test_round_trips_on_one_rank(place):
    scenario_round_trips(SimpleNamespace(rank=0, size=1, group=None))
