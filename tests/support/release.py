"""What a release promises: its public interface, exported models and checkpoints."""

import dataclasses
import inspect
from pathlib import Path

import numpy as np

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch.compat import moe_permute, moe_unpermute
from support import paddle
from support.internals import framework

RELEASES = Path(__file__).parents[1] / "releases"
CHECKPOINTS = sorted(path.parent for path in RELEASES.glob("*/*/checkpoint"))
FUSED_CHECKPOINTS = sorted(path.parent for path in RELEASES.glob("*/*/fused_training/checkpoint"))
H, E, K = 4, 4, 2
_KINDS = {
    "POSITIONAL_OR_KEYWORD": "",
    "VAR_POSITIONAL": "*",
    "KEYWORD_ONLY": "*, ",
    "VAR_KEYWORD": "**",
}
_MODULES = {"": pmd, "compat.": pmd.compat, "compat.deep_ep.": pmd.compat.deep_ep}


def name_of(folder):
    return "-".join(folder.relative_to(RELEASES).parts)


def parameters_of(function):
    return [
        _KINDS[one.kind.name] + one.name + ("" if one.default is one.empty else f"={one.default!r}")
        for one in inspect.signature(function).parameters.values()
    ]


def public_interface():
    """Each public name's parameters, or None if it is no function."""
    found = {}
    for prefix, module in _MODULES.items():
        for name in module.__all__:
            value = getattr(module, name)
            found[prefix + name] = parameters_of(value) if inspect.isfunction(value) else None
            if not inspect.isclass(value):
                continue
            members = {**members_of(value), **dict.fromkeys(documented_attributes(value))}
            for member, item in members.items():
                is_made_by_users = member == "__init__" and value is not pmd.Dispatched
                if not member.startswith("_") or is_made_by_users:
                    function = getattr(item, "__func__", item)  # of a class or static method
                    signature = parameters_of(function) if inspect.isfunction(function) else None
                    found[f"{prefix}{name}.{member}"] = signature
    return found


def members_of(kind):
    """With those that it inherits from this package's classes."""
    ours = [one for one in reversed(kind.__mro__) if one.__module__.startswith(pmd.__name__)]
    return {name: item for one in ours for name, item in vars(one).items()}


def documented_attributes(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    section = inspect.getdoc(kind).partition("Attributes:\n")[2].partition("\n\n")[0]
    heads = [line.split(":")[0].strip() for line in section.splitlines() if line[4] != " "]
    return [name for head in heads for name in head.split(", ")]


def exported_operators():
    protos = framework.OpProtoHolder.instance().op_proto_map
    common = {attribute.name for attribute in protos["pmd_permute"].attrs}  # Paddle's own
    return {
        name: {
            "inputs": " ".join(one.name for one in proto.inputs),
            "outputs": " ".join(one.name for one in proto.outputs),
            "attributes": " ".join(
                f"{one.name}:{one.type}" for one in proto.attrs if one.name not in common
            ),
        }
        for name, proto in sorted(protos.items())
        if name.startswith("pmd_")
    }


class EveryOperator(paddle.nn.Layer):
    """One vector that depends on each operator of the dispatch. `release_models` has the rest."""

    def __init__(self):
        super().__init__()
        self.bias = self.create_parameter([E, H])
        self.bias.set_value(np.arange(E * H, dtype=np.float32).reshape(E, H))

    def forward(self, ids, x, weights):
        route = pmd.routemap_digest(ids, E, padding_alignment=2, capacity=2, priority=weights)
        y = pmd.permute(x, route)
        rows, dense, probs, _ = moe_permute(
            x, None, ids, weights, E, [], 2, override_buffer_size=16
        )
        parts = [
            pmd.unpermute(y, route, weights, bias=self.bias, residual=x),
            pmd.unpermute(y, route),
            pmd.permute_weights(weights, route),
            pmd.moe_a2a_dispatch(x, ids, E)[0],
            pmd.dispatch_layout(ids, E, 2)[0],
            pmd.expert_choice_route(x.unsqueeze(0), 2)[0],
            *moe_unpermute(rows, dense, ids, probs, 0, E),
        ]
        return paddle.concat([part.astype("float32").flatten() for part in parts])


def model_inputs():
    """Small multiples of a quarter, so that no sum rounds."""
    ids = np.array([[0, 3], [3, -1], [1, 3], [0, 1], [3, 0]])
    x = (np.arange(5 * H) ** 2 % 13).reshape(5, H)
    return (
        ids,
        x.astype(np.float32),
        (np.arange(5 * K, dtype=np.float32) * 3 % 10).reshape(5, K) / 4,
    )


def layer_and_optimizer(seed, kind=pmd.MoELayer):
    paddle.seed(seed)
    layer = kind(H, 2, E, K, selection_bias=True, shared_intermediate_size=2)
    rate = paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)
    return layer, paddle.optimizer.AdamW(rate, parameters=layer.parameters())


def half_precision_pair(first, moe):
    model = paddle.nn.Sequential(first, moe).to(dtype="bfloat16")
    return model, paddle.optimizer.Momentum(parameters=model.parameters(), multi_precision=True)


def counting(shape, key):
    """The values in the checkpoint that is stored in slices. Bfloat16 holds them exactly."""
    return (np.arange(np.prod(shape), dtype=np.float32) + sum(key.encode()) % 200).reshape(shape)


def train_step(layer, optimizer):
    out = layer(paddle.to_tensor(np.sin(model_inputs()[1])))
    (out - 1).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    optimizer._learning_rate.step()
    return out.numpy().ravel().tolist()
