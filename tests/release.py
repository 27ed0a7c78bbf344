"""Stores what a release promises in releases/VERSION: `python tests/release.py`.

Run it once with each major version of Paddle. It replaces nothing, as what users have stored does
not change either.
"""

import json
import pickle

from support import paddle, release_models
from support.internals import core
from support.release import (
    RELEASES,
    E,
    EveryOperator,
    H,
    K,
    exported_operators,
    layer_and_optimizer,
    model_inputs,
    public_interface,
    train_step,
)

import paddle_moe_dispatch as pmd


def store_model(prefix, model, inputs, **options):
    specs = [
        paddle.static.InputSpec([None, *one.shape[1:]], one.dtype.name, f"input_{i}", **options)
        for i, one in enumerate(inputs)
    ]
    paddle.jit.save(paddle.jit.to_static(model, specs, full_graph=True), str(prefix))
    path = prefix.with_suffix(".pdmodel")
    if path.exists():  # each operator there lists the source lines that made it
        program = core.ProgramDesc(path.read_bytes())
        for i in range(program.block(0).op_size()):
            program.block(0).op(i).remove_attr("op_callstack")
        path.write_bytes(program.serialize_to_string())


def store_models(folder):
    store_model(folder / "model", EveryOperator(), model_inputs())
    for name, make in release_models.MODELS.items():
        model = make()
        model.eval()
        for parameter in model.parameters():  # or Paddle 2 adds `assign` and `empty` for gradients
            parameter.stop_gradient = True
        store_model(folder / name / "model", model, model.inputs(), stop_gradient=True)


def store_checkpoint(folder, kind):
    layer, optimizer = layer_and_optimizer(1, kind)
    train_step(layer, optimizer)
    pmd.save_checkpoint(folder / "checkpoint", layer, optimizer, extra={"step": 1})
    outputs = [train_step(layer, optimizer) for _ in range(2)]
    (folder / "next_outputs.json").write_text(json.dumps(outputs) + "\n")


def store_pickle(folder):
    paddle.seed(3)
    options = [{"selection_bias": True, "padding_alignment": 2}, {"expert_choice": True}]
    layers = [pmd.MoELayer(H, 2, 4, K, shared_intermediate_size=2, **one) for one in options]
    options += [{"activation": "gelu", "expert_bias": True}, {"float8_experts": True}]
    layers += [pmd.FusedMoE(H, 2, E, K, shared_intermediate_size=2, **one) for one in options]
    served = pmd.FusedMoE(H, 2, E, K, shared_intermediate_size=2, float8_weights=True)
    served.set_state_dict(pmd.gather_state_dict(layers[-1]))
    layers.append(served)
    x = paddle.to_tensor(model_inputs()[1]).unsqueeze(0)
    pairs = [(layer, layer(x).numpy().tolist()) for layer in layers]
    (folder / "layers.pickle").write_bytes(pickle.dumps(pairs))


def main():
    paddle.set_device("cpu")
    release = RELEASES / pmd.__version__
    folder = release / f"paddle{paddle.__version__[0]}"
    folder.mkdir(parents=True)
    for name, facts in [("interface", public_interface()), ("operators", exported_operators())]:
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items()]
        if not (release / f"{name}.json").exists():
            (release / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    store_models(folder)
    store_checkpoint(folder, pmd.MoELayer)
    store_checkpoint(folder / "fused_training", pmd.FusedMoE)
    if folder.name != "paddle2":  # which cannot pickle a parameter
        store_pickle(folder)


if __name__ == "__main__":
    main()
