"""Runs one operator and compares it with the reference, gradients included."""

import numpy as np

import paddle_moe_dispatch as pmd
from support import reference as ref
from support.arrays import array, assert_bits, assert_rounded, backward, poison, tensor
from support.internals import HAS_FLOAT8

ROUTE_FIELDS = ["row_map", "tokens_per_expert", "expert_offsets", "expert_indices", "num_dropped"]
TOP_K_EDGES = [*range(1, 18), 22, 32, 33, 128, 385]
OPERANDS = ["weights", "bias", "residual"]


def routes(ids, num_experts, priority=None, **options):
    """This package's route and the reference's, checked against each other."""
    route = pmd.routemap_digest(tensor(ids), num_experts, priority=tensor(priority), **options)
    expected = ref.digest(ids, num_experts, priority=priority, **options)
    assert_route(route, expected)
    return route, expected


def assert_route(route, expected):
    for field in ROUTE_FIELDS:
        assert_bits(getattr(route, field), getattr(expected, field))


def check_unpermute(
    rng,
    ids,
    num_experts,
    hidden,
    dtype,
    operands,
    scale_dtype=None,
    alignment=4,
    both=None,
    layout=tensor,
):
    """Forward and backward against float64, twice. `operands` maps names to dtypes.

    `both` is a ready route and the reference's, and `layout` makes the inputs' tensors.
    """
    route, expected = both or routes(ids, num_experts, padding_alignment=alignment)
    num_rows, is_float8 = len(expected.expert_indices), dtype in ref.FLOAT8S
    result_dtype = "bfloat16" if is_float8 else dtype
    shapes = {"weights": ids.shape, "bias": (num_experts, hidden), "residual": (len(ids), hidden)}
    dtypes = {"y": dtype, **operands}
    stored = {name: ref.random_values(rng, shapes[name], one) for name, one in operands.items()}
    stored["y"] = ref.random_values(rng, (num_rows, hidden), dtype)
    stored["y"][expected.expert_indices < 0] = 255 if is_float8 else ref.narrow(np.nan, dtype)
    exact = {name: ref.widen(stored[name], dtypes[name]) for name in stored}
    scale = None
    if scale_dtype == "float32":
        scale = rng.random((num_rows, -(-hidden // 128)), np.float32)
    elif scale_dtype == "int32":
        scale = rng.integers(120, 130, (num_rows, -(-hidden // 512) * 4), np.uint8).view(np.int32)
    if scale is not None:
        exact["y"] *= ref.column_scales(scale, hidden)
    sizes = {name: np.abs(values) for name, values in exact.items()}
    grad = ref.random_values(rng, (len(ids), hidden), result_dtype)
    wide_grad = ref.widen(grad, result_dtype)
    grads = ref.unpermute_grads(wide_grad, route=expected, **exact)
    grad_sizes = ref.unpermute_grads(np.abs(wide_grad), route=expected, **sizes)
    terms = {"y": 1, "weights": hidden, "bias": ids.size, "residual": 1}
    named_format = {"float8_format": dtype[7:11]} if is_float8 and not HAS_FLOAT8 else {}

    runs = []
    for _ in range(2):
        leaves = {name: layout(stored[name], grad=True) for name in operands}
        y = layout(stored["y"], dtype, grad=not is_float8)
        rows = y if scale is None else (y, layout(scale))
        out = pmd.unpermute(rows, route, **leaves, **named_format)
        wanted, size = (ref.unpermute(route=expected, **one) for one in (exact, sizes))
        assert_rounded(out, wanted, result_dtype, size, ids.shape[1] + 1)
        if not is_float8:
            leaves["y"] = y
        if leaves:
            poison(stored["y"].nbytes)
            backward(out, grad)
        for name, leaf in leaves.items():
            assert_rounded(leaf.grad, grads[name], dtypes[name], grad_sizes[name], terms[name])
        runs.append([array(one) for one in (out, *(leaf.grad for leaf in leaves.values()))])
    for first, second in zip(*runs):
        assert_bits(first, second)


def well_separated_logits(rng, shape, dtype):
    """Tokens repeat a few patterns, so scores either tie exactly or differ by more than float32
    can blur, and the reference's ranking is the only right one."""
    while True:
        patterns = ref.random_values(rng, (24 if shape[2] < 100 else 5, shape[2]), dtype)
        scores = np.sort(ref.softmax(ref.widen(patterns, dtype)), axis=0)
        if shape[2] == 1 or (np.diff(scores, axis=0) > 2e-6 * scores[1:]).all():
            return patterns[rng.integers(0, len(patterns), shape[:2])]


def check_choice(rng, logits, dtype, capacity, seq_lens=None):
    batch, seq_len, num_experts = logits.shape
    scores = ref.softmax(ref.widen(logits, dtype))
    chosen = ref.expert_choice(scores, capacity, seq_lens).reshape(-1, num_experts)
    if seq_lens is not None:
        logits = logits.copy()
        logits[np.arange(seq_len) >= seq_lens[:, None]] = ref.narrow(np.nan, dtype)
    leaf = tensor(logits, grad=True)
    ids, weights = pmd.expert_choice_route(leaf, capacity, tensor(seq_lens))
    assert ids.stop_gradient
    assert_bits(ids, np.where(chosen, np.arange(num_experts), -1).astype(np.int32))
    scores = scores.reshape(chosen.shape)
    assert_rounded(weights, scores * chosen, dtype, scores * chosen, 16)
    if batch * seq_len == 0:
        return
    grad = ref.random_values(rng, chosen.shape, dtype)
    backward(weights, grad)
    terms = ref.widen(grad, dtype) * chosen * scores
    exact = terms - scores * terms.sum(axis=1, keepdims=True)
    size = np.abs(terms) + scores * np.abs(terms).sum(axis=1, keepdims=True)
    assert_rounded(
        leaf.grad, exact.reshape(logits.shape), dtype, size.reshape(logits.shape), 32 + num_experts
    )
