"""Runs each `MODEL-T.npz` of a folder, its inputs and then its result, through the saved MODEL."""

import json
import sys
from pathlib import Path

import numpy as np

import paddle_moe_dispatch  # noqa: F401
from support import paddle


def by_jit(prefix, inputs):
    return paddle.jit.load(prefix)(*map(paddle.to_tensor, inputs)).numpy()


def by_inference(prefix, inputs):
    suffix = ".json" if Path(prefix + ".json").exists() else ".pdmodel"
    has_weights = Path(prefix + ".pdiparams").exists()
    config = paddle.inference.Config(prefix + suffix, prefix + ".pdiparams" if has_weights else "")
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(inputs[int(name.rpartition("_")[2])])
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


def main(folder):
    paddle.set_device("cpu")
    checked = 0
    for case in sorted(folder.glob("*.npz")):
        *inputs, expected = np.load(case).values()
        for runner in (by_jit, by_inference):
            actual = runner(str(folder / case.stem.rpartition("-")[0]), inputs)
            np.testing.assert_array_equal(actual, expected, f"{case.name}, {runner.__name__}")
            checked += 1
    (folder / "checked.json").write_text(json.dumps(checked))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
