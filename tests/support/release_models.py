"""The exported models of a release that have routers, experts or float8, and their NumPy twins.

Stored models are compared with `expected`, so a name in `MODELS` keeps its meaning for good.
The models avoid Paddle's own operators, which some builds cannot run on a GPU.
"""

import zlib
from functools import partial

import numpy as np

import paddle_moe_dispatch as pmd
from support import expert_checks, float8, float8_experts, layer_reference, paddle, router_reference
from support.internals import Float8Operands, expert_rows, quantize_weights, route_for_layer

T, H, INNER, E, K = 7, 8, 4, 4, 2
IDS = np.array([[0, 3], [3, -1], [1, 3], [0, 1], [3, 0], [-1, -1], [1, 0]])  # expert 2 is idle


def values(name, *shape):
    """Scattered over [-1, 1] by integer arithmetic, so that no library's version changes them."""
    words = [zlib.crc32(f"{name}{i}".encode()) ** 2 % 65521 for i in range(np.prod(shape))]
    return (np.array(words) / 32760 - 1).astype(np.float32).reshape(shape)


def matrices(is_gated):
    return {
        "gate_up": values("gate_up", E, H, INNER * (1 + is_gated)),
        "down": values("down", E, INNER, H),
    }


def biases(is_gated):
    return {
        "gate_up_bias": values("gate_up_bias", E, INNER * (1 + is_gated)),
        "down_bias": values("down_bias", E, H),
    }


def mix(x, ids, weights, experts, activation, is_float8=False):
    given = {"x": x, "weights": weights, **experts}
    given = {name: one.astype(np.float64) for name, one in given.items()}
    mlp = float8_experts.mlp if is_float8 else expert_checks.mlp
    return mlp(given, ids, np.zeros(x.shape), activation, "float32")["out"]


class Fused(paddle.nn.Layer):
    """A `FusedMoE` on tokens with padding."""

    def __init__(self, **options):
        super().__init__()
        self.layer, self.options = pmd.FusedMoE(H, INNER, E, K, **options), options
        is_gated = "swiglu" in self.layer.experts.activation
        self.experts = matrices(is_gated) | (biases(is_gated) if "expert_bias" in options else {})
        self.router = {"weight": values("router", H, E)}
        if "router_bias" in options:
            self.router["bias"] = values("router_bias", E)
        if "selection_bias" in options:
            self.router["selection_bias"] = values("selection_bias", E) / 2
        state = {f"experts.{name}": one for name, one in self.experts.items()}
        state |= {f"router.{name}": one for name, one in self.router.items()}
        assert self.layer.set_state_dict(state) == ([], [])

    def inputs(self):
        return values("x", T, H), np.arange(T) != 2

    def forward(self, x, mask):
        return self.layer(x, mask=mask)

    def expected(self, x, mask):
        options, router = self.options, self.router
        logits = x.astype(np.float64) @ router["weight"] + router.get("bias", 0)
        ids, margins = router_reference.choose(
            logits, K, bias=router.get("selection_bias"), **options
        )
        assert margins.min() > 1e-3  # so no rounding changes a choice
        weights = router_reference.weights_of(logits, ids, **options).real
        ids[~mask] = -1
        if "capacity" in options:
            ids = layer_reference.drop(ids, weights, options["capacity"])
        is_float8 = "float8_experts" in options or "float8_weights" in options
        return mix(x, ids, weights, self.experts, options.get("activation", "swiglu"), is_float8)


class Parts(paddle.nn.Layer):
    """Calls that a model makes itself, on parameters of its own."""

    def __init__(self, **arrays):
        super().__init__()
        self.arrays = arrays
        for name, array in arrays.items():
            parameter = self.create_parameter(array.shape)
            parameter.set_value(array)
            setattr(self, name, parameter)


class Rows(Parts):
    """Experts and one more product on permuted rows, behind the routing that gives a loss too."""

    def __init__(self):
        last = {"last": values("last", E, H, H), "last_bias": values("last_bias", E, H)}
        super().__init__(**matrices(False), **biases(False), **last)

    def inputs(self):
        return values("x", T, H), values("logits", T, E)

    def forward(self, x, logits):
        options = K, "softmax", False, 1.5, 1, 1, "top2"
        ids, weights, _ = route_for_layer(logits, None, None, options, 1)
        route = pmd.routemap_digest(ids, E)
        offsets = route.expert_offsets
        y = expert_rows(
            pmd.permute(x, route),
            offsets,
            self.gate_up,
            self.down,
            activation="relu",
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
        )
        y = pmd.grouped_matmul(y, self.last, offsets, self.last_bias)
        return pmd.unpermute(y, route, weights)

    def expected(self, x, logits):
        ids, _ = router_reference.choose(logits, K)
        weights = router_reference.weights_of(logits, ids, renormalize=False, routed_scale=1.5).real
        experts = {name: one.astype(np.float64) for name, one in self.arrays.items()}
        last, last_bias = experts.pop("last"), experts.pop("last_bias")
        experts["down"] = experts["down"] @ last
        experts["down_bias"] = (experts["down_bias"][:, None] @ last)[:, 0] + last_bias
        return mix(x, ids, weights, experts, "relu")


class Float8Rows(Parts):
    """Float8 experts on rows that are rounded as they are permuted, and a rounded residual."""

    def __init__(self):
        super().__init__(**matrices(True))

    def inputs(self):
        return IDS, values("x", T, H), values("weights", T, K)

    def forward(self, ids, x, weights):
        route = pmd.routemap_digest(ids, E)
        codes = quantize_weights(self.gate_up), quantize_weights(self.down)
        operands = Float8Operands(*codes, pmd.permute(x, route, quantize=True))
        rows = pmd.permute(x, route)
        y = expert_rows(rows, route.expert_offsets, self.gate_up, self.down, float8=operands)
        residual = pmd.dequantize(pmd.quantize(x, power_of_two=True), "float32")
        return pmd.unpermute(y, route, weights, residual=residual)

    def expected(self, ids, x, weights):
        residual = float8.dequantize(*float8.quantize(x, "float32", power_of_two=True), "float64")
        return mix(x, ids, weights, self.arrays, "swiglu", is_float8=True) + residual


MODELS = {
    "fused": Fused,
    "fused_biased": partial(
        Fused,
        activation="gelu",
        expert_bias=True,
        router_bias=True,
        capacity=3,
        score="sigmoid",
        routed_scale=2.5,
        num_groups=2,
        top_groups=1,
    ),
    "fused_clamped": partial(
        Fused,
        activation="clamped_swiglu",
        selection_bias=True,
        score="sqrtsoftplus",
        renormalize=False,
        num_groups=2,
        top_groups=1,
        group_score="max",
    ),
    "float8_experts": partial(Fused, float8_experts=True),
    "float8_weights": partial(Fused, float8_weights=True),
    "rows": Rows,
    "float8_rows": Float8Rows,
}
