"""Times `FusedMoE`'s inference on a GPU at each power of two of T, beside PyTorch's `_grouped_mm`.

Everything is bfloat16, with the router included, and replayed from a CUDA graph. "Reading" is the
time to read the weights of the experts that the tokens chose, at the speed of a copy. The calls in
a graph take different tokens, so that few of their weights are still in L2.
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

import numpy as np
import timing
import torch_peers
from layer import make_layer, rested_us
from shapes import LAYERS, OTHER_LAYERS, LayerShape

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import paddle

SHAPES = [LAYERS[0], OTHER_LAYERS[-1]]
COLUMNS = ["ours", "reading", "PyTorch", "floor"]


def time_size(layer: pmd.FusedMoE, shape: LayerShape) -> torch_peers.Times:
    size = [shape.tokens, shape.hidden]
    xs = [paddle.randn(size).astype("bfloat16") for _ in range(8 if shape.tokens <= 128 else 1)]
    chosen = []
    with paddle.no_grad():
        for x in xs:
            layer(x)
            assert layer.counts
            chosen.append(int(np.count_nonzero(layer.counts.slots)))
        ours = rested_us(lambda: [layer(x) for x in xs], len(xs))
    weight_bytes = statistics.fmean(chosen) * 2 * 3 * shape.hidden * shape.inner
    return {"ours/inference": ours, "reading/inference": weight_bytes / timing.copy_bytes_per_us()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--shape", type=int, nargs=4, metavar=tuple("HIEK"))
    options = parser.parse_args()
    if not timing.on_gpu():
        parser.error("this benchmark needs a GPU")
    results = {}
    for shape in [LayerShape("given", 0, *options.shape)] if options.shape else SHAPES:
        layer = make_layer(shape, is_float8=False)
        layer.eval()
        for sized in (shape._replace(tokens=2**power) for power in range(17)):
            results[sized] = time_size(layer, sized)
            paddle.device.cuda.empty_cache()
    program = str(Path(__file__).with_name("layer_peers.py"))
    peers = torch_peers.measure("inference", list(results), "cuda", program)
    print(f"{timing.device_name()}, in us\n{'T':>20}", *(f"{one:>9}" for one in COLUMNS))
    for (shape, ours), theirs in zip(results.items(), peers):
        cells = ((ours | theirs).get(f"{one}/inference", np.nan) for one in COLUMNS)
        print(f"{shape.name:<14}{shape.tokens:>6}", *(f"{one:9.1f}" for one in cells))


if __name__ == "__main__":
    main()
