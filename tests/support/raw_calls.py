"""A working call of each raw operator, for tests that spoil its arguments.

For a new operator, add a line to `CALLS`, and one for its gradient operator.
"""

import numpy as np

from support import reference as ref

T, H, K, E, W = 6, 8, 3, 4, 2
IDS = np.array([[0, 1, 3], [3, -1, 0], [1, 1, 2], [0, 2, 3], [-1, -1, -1], [2, 0, 1]], np.int32)
CHOSEN = np.resize(np.arange(E, dtype=np.int32), (T, K))  # distinct for each token
ROUTE = ref.digest(IDS, E, padding_alignment=2)
MAP, INDICES, N = ROUTE.row_map, ROUTE.expert_indices, len(ROUTE.expert_indices)
HOMES = np.array([0, 4096, 1, 4097], np.int32)
COPIES = np.array([0, 2, 3, 4, 5, 0, 4096, 4097, 1, 4098], np.int32)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, Y, WEIGHTS = ones(T, H), ones(N, H), ones(T, K)
X8, Y8 = ones(T, H, dtype=np.uint8), ones(N, H, dtype=np.uint8)
OFFSETS, TALLY = ROUTE.expert_offsets, ones(3, E + 1, dtype=np.int64)
IS_TOKEN, LOSS = np.arange(T) != 4, ones(1)
GATHER = [MAP, INDICES, OFFSETS, WEIGHTS, ones(E, H), X]
FACTOR = int(np.float64(2.5).view(np.int64))
TOP_K = [2, "sigmoid", True, FACTOR, 2, 1, "top2", False]


def expert_calls(dtype, repeats, activation):
    """Half precision takes a GPU's tensor cores, and few rows its kernel for decoding."""
    ids = np.tile(IDS, (repeats, 1))
    route, width = ref.digest(ids, E), 16 if activation == "swiglu" else 8
    row_map, offsets = route.row_map, route.expert_offsets
    shapes = [(E, H, width), (E, 8, H), (E, width), (E, H), (len(ids), H), ids.shape]
    *mlp, x, weights = (ones(*shape, dtype=dtype) for shape in shapes)
    rows, saved = ones(ids.size, H, dtype=dtype), ones(ids.size, width, dtype=dtype)
    grouped, attributes = [rows, mlp[0], offsets, mlp[2]], [activation, -1]
    return [
        ("pmd_grouped_matmul", grouped, [-1]),
        ("pmd_grouped_matmul_grad", [*grouped, saved], [-1]),
        ("pmd_expert_mlp", [x, ids, weights, *mlp], [activation, 3 * repeats, -1]),
        ("pmd_expert_mlp_grad", [x, weights, *mlp, saved, row_map, offsets, x], attributes),
        ("pmd_expert_mlp_grad", [x, weights, *mlp, saved[:0], row_map, offsets, x], attributes),
        ("pmd_expert_rows", [rows, offsets, *mlp], attributes),
        ("pmd_expert_rows_grad", [rows, offsets, *mlp, saved, rows], attributes),
    ]


def float8_calls(dtype, hidden, inner):
    """Hopper's float8 kernels need half precision, and widths that are multiples of 16."""
    route = ref.digest(IDS, E)
    row_map, offsets = route.row_map, route.expert_offsets
    shapes = [(E, hidden, 2 * inner), (E, inner, hidden), (E, 2 * inner), (E, hidden)]
    mlp = [ones(*shape, dtype=dtype) for shape in shapes]
    x, rows = ones(T, hidden, dtype=dtype), ones(IDS.size, hidden, dtype=dtype)
    saved, attributes = ones(IDS.size, 2 * inner, dtype=dtype), ["swiglu", -1]
    pairs = [one for wide in mlp[:2] for one in (wide.swapaxes(1, 2).astype("u1"), ones(E, 1, 1))]
    routed, grouped = ([*mlp, one.astype("u1"), ones(len(one), 1), *pairs] for one in (x, rows))
    return [
        ("pmd_quantize_weights", mlp[:1], []),
        ("requantize", [mlp[0], *pairs[:2], ones(E, 256)], [True]),
        ("pmd_float8_expert_mlp", [x, IDS, WEIGHTS, *routed], ["swiglu", 3, -1]),
        ("pmd_float8_expert_mlp_grad", [WEIGHTS, *routed, saved, row_map, offsets, x], attributes),
        ("pmd_float8_expert_rows", [rows, offsets, *grouped], attributes),
        ("pmd_float8_expert_rows_grad", [offsets, *grouped, saved, rows], attributes),
    ]


# Calls that work: the name, the inputs, the attributes.
CALLS = [
    ("pmd_routemap_digest", [IDS, WEIGHTS, None], [E, 2, 3, True, -1]),
    ("pmd_routemap_digest", [IDS, None, ROUTE.tokens_per_expert], [E, 2, -1, False, N]),
    ("pmd_permute", [X, None, MAP, INDICES], []),
    ("pmd_permute", [X8, ones(T, 1), MAP, INDICES], []),
    ("pmd_quantize", [ones(T, 16)], [False]),
    ("pmd_quantize_permute", [X, MAP, INDICES], [False]),
    ("pmd_quantize_permute", [ones(T, 144), MAP, INDICES], [True]),
    ("pmd_dequantize", [Y8, ones(N, 1)], ["float32"]),
    ("pmd_digest_permute", [X, None, IDS], [E]),
    ("pmd_sum_rows", [Y, MAP, INDICES], []),
    ("pmd_unpermute", [Y, None, *GATHER], [""]),
    ("pmd_unpermute", [Y8, ones(N, 1), *GATHER], ["e4m3"]),
    ("pmd_permute_weights", [WEIGHTS, MAP, INDICES], []),
    ("pmd_unpermute_weights", [ones(N), MAP], []),
    ("pmd_dispatch_layout", [IDS], [E, W]),
    ("pmd_expert_choice", [ones(2, 3, E), np.array([3, 1])], [2]),
    ("pmd_router_logits", [X, ones(H, E), ones(E)], [True]),
    ("pmd_topk_route", [ones(T, E), ones(E), ones(T, dtype=bool)], TOP_K),
    ("pmd_topk_route_with_loss", [ones(T, E), ones(E)], [*TOP_K, 3]),
    ("pmd_clear_padding", [ones(2, 3, H), np.array([3, 1]), None], [False]),
    ("pmd_clear_padding", [X, None, ones(T, dtype=bool)], [True]),
    ("pmd_first_slots", [IDS], []),
    ("pmd_densify_row_map", [MAP, INDICES], [E]),
    ("pmd_sparsify_row_map", [np.resize(MAP, (T, E)), IDS, Y, ones(N)], [E]),
    ("dispatch_on_one_rank", [X, None, IDS, WEIGHTS, WEIGHTS], [E, 2, 3]),
    ("exchange_plan", [X, None, IDS, WEIGHTS, None, HOMES], [E, W, 0, False, -1, [0, E], True]),
    ("exchange_plan", [X, None, IDS, None, None, COPIES], [E, W, 1, True, -1, [0, E], True]),
    ("exchange_pack", [X, None, IDS, WEIGHTS, MAP], [N, False]),
    ("exchange_pack", [X, None, IDS, WEIGHTS, MAP], [N, True]),
    ("exchange_fan_out", [None, X, None, IDS, WEIGHTS], [0, 2, 2, False]),
    ("exchange_fan_out", [ones(T, 64, dtype=np.uint8), X, None, IDS, WEIGHTS], [2, 1, 2, False]),
    (
        "exchange_unpack",
        [ones(T, 64, dtype=np.uint8), X, None, IDS, WEIGHTS, ones(W * 4130, dtype=np.int32), HOMES],
        [E, W, 0, 2, 2, N, False],
    ),
    ("check_send", [X8, ones(T, 1), MAP], []),
    ("check_sum", [Y, None, MAP, INDICES, WEIGHTS], [""]),
    ("count_slots", [IDS, IS_TOKEN, TALLY], [False]),
    ("limit_slots", [IDS, WEIGHTS, TALLY * 4], [FACTOR]),
    ("fill_scaled", [ones(3), LOSS], [FACTOR]),
    ("router_losses", [ones(T, E), IS_TOKEN, TALLY], [K, 1, W]),
    *expert_calls(np.float32, 1, "swiglu"),
    *expert_calls(np.float16, 12, "gelu"),
    *float8_calls(np.float32, H, 8),
    *float8_calls(np.float16, 16, 64),
    # A backward pass hands these only what the forward pass has accepted, so call them directly.
    ("pmd_permute_grad", [MAP, Y], []),
    ("pmd_digest_permute_grad", [MAP, Y], []),
    ("dispatch_on_one_rank_grad", [MAP, Y], []),
    ("pmd_sum_rows_grad", [MAP, INDICES, X], []),
    ("pmd_unpermute_grad", [Y, None, *GATHER, X], [""]),
    ("pmd_unpermute_grad", [Y8, ones(N, 1), *GATHER, X.astype(np.uint16)], ["e4m3"]),
    ("pmd_permute_weights_grad", [WEIGHTS, MAP, ones(N)], []),
    ("pmd_unpermute_weights_grad", [ones(N), MAP, WEIGHTS], []),
    ("pmd_expert_choice_grad", [ones(2, 3, E), np.resize(IDS, (T, E)), ones(T, E)], []),
    ("pmd_router_logits_grad", [X, ones(H, E), ones(E), ones(T, E)], [True]),
    ("pmd_topk_route_grad", [ones(T, E), CHOSEN, WEIGHTS], [K, "softmax", False, FACTOR]),
    (
        "pmd_topk_route_with_loss_grad",
        [ones(T, E), CHOSEN.astype(np.int64), ones(3, E, dtype=np.int32), WEIGHTS, LOSS],
        [K, "sigmoid", True, FACTOR],
    ),
    ("pmd_clear_padding_grad", [IS_TOKEN, X], []),
    ("router_losses_grad", [ones(T, E), IS_TOKEN, TALLY, LOSS, LOSS], [K, 1, W]),
]
# The inputs that each of these writes into.
WRITTEN = {"count_slots": [2], "fill_scaled": [0], "requantize": [1, 2, 3]}
ALWAYS_REFUSE = [
    *("pmd_quantize_grad", "pmd_quantize_permute_grad", "pmd_quantize_weights_grad"),
    "pmd_dequantize_grad",
]
# These need a GPU, and all but the first an open channel. No saved model can hold them.
NOT_CALLED = [
    "use_streams_pool",
    *("peer_open", "peer_connect", "peer_connect_here", "peer_disconnect", "peer_close"),
    *("peer_follow", "peer_check", "peer_refuse"),
    *("peer_dispatch", "peer_outward", "peer_outward_weighted", "peer_homeward"),
]
