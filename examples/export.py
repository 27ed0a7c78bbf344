"""Export a model for any number of tokens, then run it in a fresh process."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle

import paddle_moe_dispatch as pmd  # registers the operators, which loading needs too

HIDDEN, EXPERTS, TOP_K = 16, 8, 2


class Mixture(paddle.nn.Layer):
    """Each expert is an elementwise gain and a bias."""

    def __init__(self) -> None:
        super().__init__()
        self.router = paddle.nn.Linear(HIDDEN, EXPERTS)
        self.gain = self.create_parameter([EXPERTS, HIDDEN])
        self.bias = self.create_parameter([EXPERTS, HIDDEN])

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        weights, expert_idx = paddle.topk(paddle.nn.functional.softmax(self.router(x)), TOP_K)
        route = pmd.routemap_digest(expert_idx, EXPERTS)
        rows = pmd.permute(x, route) * paddle.gather(self.gain, route.expert_indices)
        return pmd.unpermute(rows, route, weights, bias=self.bias, residual=x)


def export(folder: Path) -> None:
    model, spec = Mixture(), paddle.static.InputSpec([None, HIDDEN], "float32", "x")
    model.eval()
    for num_tokens in (1, 5, 300):
        x = paddle.randn([num_tokens, HIDDEN])
        np.savez(folder / f"case-{num_tokens}.npz", x=x.numpy(), out=model(x).numpy())
    traced = paddle.jit.to_static(model, [spec], full_graph=True)
    paddle.jit.save(traced, str(folder / "mixture"))


def serve(folder: Path) -> None:
    loaded = paddle.jit.load(str(folder / "mixture"))
    program = folder / "mixture.json"  # Paddle 2.6 writes .pdmodel
    program = program if program.exists() else program.with_suffix(".pdmodel")
    config = paddle.inference.Config(str(program), str(folder / "mixture.pdiparams"))
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    for path in sorted(folder.glob("case-*.npz")):
        case = np.load(path)
        predictor.get_input_handle("x").copy_from_cpu(case["x"])
        predictor.run()
        served = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
        for result in (served, loaded(paddle.to_tensor(case["x"])).numpy()):
            np.testing.assert_allclose(result, case["out"], atol=1e-5)
        print(f"T = {len(served)}: paddle.jit.load and paddle.inference agree with the model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the model and its test cases")
    parser.add_argument("--serve", action="store_true", help="only run what the folder holds")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    if arguments.serve:
        if not (folder / "mixture.pdiparams").is_file():
            parser.error(f"{folder} holds no model; run without --serve first")
        serve(folder)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        export(folder)
        subprocess.run([sys.executable, __file__, "--serve", folder], check=True)


if __name__ == "__main__":
    main()
