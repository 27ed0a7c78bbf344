"""A layer with any options in NumPy float64, and the same layer as a `MoELayer`."""

import math

import numpy as np

import paddle_moe_dispatch as pmd
from support import layer_reference as ref
from support import paddle
from support.arrays import array, backward, tensor
from support.internals import dtype_name
from support.reference import widen

F = paddle.nn.functional
GATED = ("swiglu", "clamped_swiglu")
ACTIVATIONS = (*GATED, "gelu", "relu")
ROUTING = ("score", "renormalize", "routed_scale")


def activate(activation, gate, up):
    if activation == "swiglu":
        return gate * ref.sigmoid(gate) * up
    if activation == "clamped_swiglu":
        gate = np.minimum(gate, 7)
        return gate * ref.sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)
    if activation == "gelu":
        return up * (1 + np.vectorize(math.erf)(up / math.sqrt(2))) / 2
    return np.maximum(up, 0)


def expert(state, number, activation, row):
    def linear(name, values):
        key = f"experts.{number}.{name}_proj"
        return values @ state[f"{key}.weight"] + state.get(f"{key}.bias", 0)

    gate = linear("gate", row) if activation in GATED else None
    return linear("down", activate(activation, gate, linear("up", row)))


def route(state, x, top_k, options):
    """Ids with -1 for dropped slots, weights, and the balancing loss."""
    if "router.bias" in state:  # the weight of one more input, which is 1
        x = np.concatenate([x, np.ones((*x.shape[:-1], 1))], axis=-1)
        state = state | {"router.weight": np.vstack([state["router.weight"], state["router.bias"]])}
    capacity = options.get("capacity")
    if options.get("expert_choice"):
        x = x.reshape(-1, *x.shape[-2:])
        return *ref.expert_choice(state, x, capacity, [x.shape[1]] * len(x)), 0
    routing = {name: options[name] for name in ROUTING if name in options}
    ids, weights, aux_loss = ref.route(state, x, top_k, **routing)
    if "capacity_factor" in options:
        capacity = math.ceil(
            options["capacity_factor"] * ids.size / state["router.weight"].shape[1]
        )
    return ids if capacity is None else ref.drop(ids, weights, capacity), weights, aux_loss


def forward(state, x, top_k, options):
    """The output, the weighted balancing loss and the ids, from a state under `MoELayer`'s keys."""
    if not x.size:
        return x, 0, np.zeros(0, int)
    ids, weights, aux_loss = route(state, x, top_k, options)
    rows, activation = x.reshape(-1, x.shape[-1]), options.get("activation", "swiglu")
    out = np.zeros(rows.shape)
    for token, slot in zip(*np.nonzero(ids >= 0)):
        scales = (weights[token, slot], 1)
        before, after = scales if options.get("weights_on_input") else scales[::-1]
        out[token] += after * expert(state, ids[token, slot], activation, before * rows[token])
    if options.get("shared_intermediate_size"):
        gate = ref.sigmoid(rows @ state["shared_gate.weight"]) if options.get("shared_gate") else 1
        out += gate * ref.swiglu(state, "shared_experts", rows)
    return out.reshape(x.shape), aux_loss * options.get("aux_loss_weight", 0), ids


class PlainExpert(paddle.nn.Layer):
    """An expert for `MoELayer`, with the names that a `FusedMoE`'s checkpoint gives its parts."""

    def __init__(self, hidden, inner, activation, has_bias):
        super().__init__()
        self.activation, bias = activation, None if has_bias else False
        if activation in GATED:
            self.gate_proj = paddle.nn.Linear(hidden, inner, bias_attr=bias)
        self.up_proj = paddle.nn.Linear(hidden, inner, bias_attr=bias)
        self.down_proj = paddle.nn.Linear(inner, hidden, bias_attr=bias)

    def forward(self, x):
        up = self.up_proj(x)
        if self.activation == "swiglu":
            return self.down_proj(F.silu(self.gate_proj(x)) * up)
        if self.activation == "clamped_swiglu":
            gate = self.gate_proj(x).clip(max=7.0)
            return self.down_proj(gate * F.sigmoid(1.702 * gate) * (up.clip(-7.0, 7.0) + 1))
        return self.down_proj(getattr(F, self.activation)(up))


def looped(hidden, inner, *sizes, activation="swiglu", expert_bias=False, **options):
    """The `MoELayer` that equals a `FusedMoE` of these arguments."""
    if expert_bias or activation != "swiglu":
        options["experts"] = lambda _: PlainExpert(hidden, inner, activation, expert_bias)
    return pmd.MoELayer(hidden, inner, *sizes, **options)


def values_of(value):
    return widen(array(value), dtype_name(value.dtype))


def whole_state(model):
    return {key: values_of(one) for key, one in pmd.gather_state_dict(model).items()}


def by_expert(layer, tensors):
    """Arrays under the names of a layer's parameters, with stacked ones cut up by hand."""
    found = {name: one for name, one in tensors.items() if not name.startswith("experts.")}
    for name in tensors.keys() - found.keys():
        if not isinstance(layer, pmd.FusedMoE):
            found[name] = tensors[name]
            continue
        linears = ["gate", "up"] if layer.experts.activation in GATED else ["up"]
        linears = ["down"] if "down" in name else linears
        kind = "bias" if name.endswith("bias") else "weight"
        for number, values in zip(layer.dispatcher.local_experts, tensors[name]):
            for linear, part in zip(linears, np.split(values, len(linears), axis=-1)):
                found[f"experts.{number}.{linear}_proj.{kind}"] = part
    return found


def step(layer, x, grad, call=None):
    """The output, and every gradient under `MoELayer`'s keys. `x` and `grad` are arrays."""
    for parameter in layer.parameters():
        parameter.clear_gradient(False)
    leaf = tensor(x, grad=True)
    out = (call or layer)(leaf)
    backward(out, grad)
    named = [*[("x", leaf)] * bool(x.size), *layer.named_parameters()]
    grads = {name: values_of(one.grad) for name, one in named if not one.stop_gradient}
    return {"out": values_of(out), **by_expert(layer, grads)}


def assert_close(found, expected, tolerance=1e-4):
    """Each array is within `tolerance` of the expected one's norm."""
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert found[name].shape == values.shape, name
        error = np.linalg.norm(found[name] - values)
        assert error <= tolerance * (np.linalg.norm(values) + 0.01), (name, error)
