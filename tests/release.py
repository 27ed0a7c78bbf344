"""What a release promises: its public interface, an exported model and a checkpoint.

`python tests/release.py` stores them in releases/VERSION. Run it once with each major version of
Paddle. It replaces nothing, as what users have stored does not change either.
"""

import dataclasses
import inspect
import json
from pathlib import Path

import numpy as np

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import core, framework, paddle
from paddle_moe_dispatch.compat import moe_permute, moe_unpermute

RELEASES = Path(__file__).with_name("releases")
H, E, K = 4, 4, 2
# An exchange is never traced, so no saved model holds these.
INTERNAL = ("pmd_exchange_", "pmd_local_dispatch")
_KINDS = {"POSITIONAL_OR_KEYWORD": "", "KEYWORD_ONLY": "*, ", "VAR_KEYWORD": "**"}


def parameters_of(function):
    return [
        _KINDS[one.kind.name] + one.name + ("" if one.default is one.empty else f"={one.default!r}")
        for one in inspect.signature(function).parameters.values()
    ]


def public_interface():
    """Each public name's parameters, or None if it is no function."""
    found = {}
    for prefix, module in (("", pmd), ("compat.", pmd.compat)):
        for name in module.__all__:
            value = getattr(module, name)
            found[prefix + name] = parameters_of(value) if inspect.isfunction(value) else None
            if not inspect.isclass(value):
                continue
            members = {**vars(value), **dict.fromkeys(documented_attributes(value))}
            for member, item in members.items():
                is_made_by_users = member == "__init__" and value is not pmd.Dispatched
                if not member.startswith("_") or is_made_by_users:
                    signature = parameters_of(item) if inspect.isfunction(item) else None
                    found[f"{prefix}{name}.{member}"] = signature
    return found


def documented_attributes(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    section = inspect.getdoc(kind).partition("Attributes:\n")[2].partition("\n\n")[0]
    return [line.split(":")[0].strip() for line in section.splitlines() if line[4] != " "]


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
        if name.startswith("pmd_") and not name.startswith(INTERNAL)
    }


class EveryOperator(paddle.nn.Layer):
    """One vector that depends on each operator that a saved model can hold."""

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


def layer_and_optimizer(seed):
    paddle.seed(seed)
    layer = pmd.MoELayer(H, 2, E, K, selection_bias=True, shared_intermediate_size=2)
    rate = paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)
    return layer, paddle.optimizer.AdamW(rate, parameters=layer.parameters())


def train_step(layer, optimizer):
    out = layer(paddle.to_tensor(np.sin(model_inputs()[1])))
    (out - 1).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    optimizer._learning_rate.step()
    return out.numpy().ravel().tolist()


def store_model(folder):
    shapes = [([None, K], "int64"), ([None, H], "float32"), ([None, K], "float32")]
    specs = [paddle.static.InputSpec(*one, f"input_{i}") for i, one in enumerate(shapes)]
    paddle.jit.save(
        paddle.jit.to_static(EveryOperator(), specs, full_graph=True), f"{folder}/model"
    )
    for path in folder.glob("*.pdmodel"):  # each operator there lists the source lines that made it
        program = core.ProgramDesc(path.read_bytes())
        for i in range(program.block(0).op_size()):
            program.block(0).op(i).remove_attr("op_callstack")
        path.write_bytes(program.serialize_to_string())


def store_checkpoint(folder):
    layer, optimizer = layer_and_optimizer(seed=1)
    train_step(layer, optimizer)
    pmd.save_checkpoint(folder / "checkpoint", layer, optimizer, extra={"step": 1})
    outputs = [train_step(layer, optimizer) for _ in range(2)]
    (folder / "next_outputs.json").write_text(json.dumps(outputs) + "\n")


def main():
    paddle.set_device("cpu")
    release = RELEASES / pmd.__version__
    folder = release / f"paddle{paddle.__version__[0]}"
    folder.mkdir(parents=True)
    for name, facts in [("interface", public_interface()), ("operators", exported_operators())]:
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items()]
        if not (release / f"{name}.json").exists():
            (release / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    store_model(folder)
    store_checkpoint(folder)


if __name__ == "__main__":
    main()
