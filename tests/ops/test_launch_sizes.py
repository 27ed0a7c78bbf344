"""The CUDA kernels have one form for small input and another for large. These sizes reach each."""

import numpy as np
import pytest
from support import reference as ref
from support.arrays import array, assert_bits, backward, poison, tensor
from support.op_checks import check_unpermute, routes

import paddle_moe_dispatch as pmd


@pytest.mark.parametrize("num_experts", [7, 256, 512, 1024, 4096])
@pytest.mark.parametrize("host_reads", [True, False])
def test_the_digest_with_and_without_its_table(place, rng, num_experts, host_reads):
    for num_slots in [1024, 1025, 2049, 4096, 4097, 16384, 16385, 140_000, 262_145]:
        ids = ref.random_ids(rng, num_slots, 1, num_experts).astype(rng.choice(["int32", "int64"]))
        options = {} if host_reads else {"max_rows": num_slots}
        routes(ids, num_experts, **options)
        wrong = np.sort(rng.choice(num_slots, 300, replace=False))
        ids[wrong] = num_experts
        with pytest.raises(ValueError, match=rf"at token {wrong[0]}, .*invalid ids: 300\)"):
            pmd.routemap_digest(tensor(ids), num_experts, **options).check()


@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("num_tokens", [201, 2001])
def test_a_scatter_of_one_wave_and_of_several(place, rng, top_k, scaled, num_tokens):
    route, expected = routes(ref.random_ids(rng, num_tokens, top_k, 9), 9, padding_alignment=16)
    planes = [ref.random_bits(rng, (num_tokens, 7184), "uint8")]
    planes += [ref.random_bits(rng, (num_tokens, 57), "float32")] * scaled
    given, wanted = [tensor(one) for one in planes], [ref.permute(one, expected) for one in planes]
    poison(*(one.nbytes for one in wanted))
    results = pmd.permute(tuple(given), route) if scaled else [pmd.permute(given[0], route)]
    for result, plane in zip(results, wanted):
        assert_bits(result, plane)


@pytest.mark.parametrize(
    ("dtype", "top_k", "hidden"),
    [
        ("bfloat16", 6, 648),
        ("float16", 7, 648),
        ("float32", 32, 324),
        ("float64", 3, 2050),
        ("float8_e4m3fn", 5, 648),
    ],
)
def test_a_gather_of_many_tokens(place, rng, dtype, top_k, hidden):
    is_float8 = dtype in ref.FLOAT8S
    operands = dict.fromkeys(["weights", "residual"], "float32" if is_float8 else dtype)
    ids = ref.random_ids(rng, 1100, top_k, 40)
    check_unpermute(rng, ids, 40, hidden, dtype, operands, "float32" if is_float8 else None)


def test_many_tokens_and_far_more_padding(place, rng):
    ids = ref.random_ids(rng, 1100, 2, 40)
    check_unpermute(rng, ids, 40, 8, "bfloat16", {"weights": "float32"}, alignment=1000)


def test_a_tokens_bits_do_not_depend_on_its_batch(place, rng):
    ids = ref.random_ids(rng, 1100, 6, 16)
    by_slot, grad, weights = (
        ref.random_values(rng, shape, "float32")
        for shape in [(1100, 6, 648), (1100, 648), ids.shape]
    )
    results = []
    for count in (1100, 5):
        route, expected = routes(ids[:count], 16)
        kept = expected.row_map >= 0
        y = np.empty((kept.sum(), 648), np.float32)
        y[expected.row_map[kept]] = by_slot[:count][kept]
        leaf = tensor(weights[:count], grad=True)
        out = pmd.unpermute(tensor(y), route, leaf)
        backward(out, grad[:count])
        results.append([array(out)[:5], array(leaf.grad)[:5]])
    for in_large, in_small in zip(*results):
        assert_bits(in_large, in_small)
