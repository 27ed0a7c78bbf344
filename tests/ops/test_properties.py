"""Shapes, dtypes, strides, alignments and options, drawn together. See `random_cases.draws`."""

import numpy as np
from support import reference as ref
from support.arrays import assert_bits, backward, poison
from support.op_checks import (
    OPERANDS,
    assert_route,
    check_choice,
    check_unpermute,
    well_separated_logits,
)
from support.random_cases import draws, in_any_layout, one_of, size

import paddle_moe_dispatch as pmd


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
