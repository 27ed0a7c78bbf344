"""Times a whole `FusedMoE` layer on one GPU, beside the floor and PyTorch's `_grouped_mm`.

Everything is bfloat16 and SwiGLU, with the router included. A step is the forward pass and every
gradient. The floor is cuBLAS's time for the experts' products alone. Times are from a CUDA graph,
except in the column "eager". "Zipf" makes expert e about e + 1 times less likely than expert 0.
"float32" keeps the router's weight in that dtype. "sm_80" runs our kernels for GPUs before Hopper.
"float8" has `float8_experts`, beside the same floor. Its step includes quantising the weights, as
a step with no accumulation does.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timing
import torch_peers
from one_device import Feed
from shapes import DECODE_LAYER, LAYERS, OTHER_LAYERS, REST, LayerShape, draw_bfloat16
from torch_peers import Times

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._native.functions import force_plain_kernels
from paddle_moe_dispatch._paddle import paddle

ONE = 0x3F80  # in bfloat16
ZEROS = paddle.nn.initializer.Constant(0)
COLUMNS = ["ours", "eager", "Zipf", "float32", "sm_80", "float8", "PyTorch"]


def set_router(layer: pmd.FusedMoE, dtype: str = "bfloat16", zipf: bool = False) -> None:
    hidden, experts = shape = layer.router.weight.shape
    weight = np.random.default_rng(1).normal(0, hidden**-0.5, shape)
    weight[0] = -np.log(np.arange(1, experts + 1)) * zipf
    layer.router.weight = layer.create_parameter(shape, None, dtype, False, ZEROS)
    layer.router.weight.copy_(paddle.to_tensor(weight.astype(np.float32)).astype(dtype), True)


def make_layer(shape: LayerShape, is_float8: bool) -> pmd.FusedMoE:
    """The experts' values are drawn on the GPU in one go, which is quicker than the layer's way."""
    with paddle.LazyGuard():
        layer = pmd.FusedMoE(*shape[2:], renormalize=True, float8_experts=is_float8)
    for name, lazy in list(layer.experts.named_parameters()):
        parameter = layer.create_parameter(lazy.shape, None, "bfloat16", False, ZEROS)
        values = paddle.randn(lazy.shape) * lazy.shape[1] ** -0.5
        parameter.copy_(values.astype("bfloat16"), True)
        setattr(layer.experts, name, parameter)
    set_router(layer)
    return layer


def make_passes(
    shape: LayerShape, is_float8: bool = False
) -> tuple[pmd.FusedMoE, dict[str, Callable[[], object]]]:
    layer = make_layer(shape, is_float8)
    size = (shape.tokens, shape.hidden)
    tokens = np.random.default_rng(0).choice(draw_bfloat16(1, 1 << 16)[0], size)
    tokens[:, 0] = ONE  # so the router's first row acts as a bias
    x, grad = paddle.to_tensor(tokens, stop_gradient=False), paddle.to_tensor(draw_bfloat16(*size))

    seed = paddle.to_tensor([1.0])

    def infer() -> object:
        with paddle.no_grad():
            return layer(x)

    def step() -> object:
        loss = Feed.apply(lambda: (grad,), layer(x))
        return paddle.grad([loss], [x, *layer.parameters()], [seed])

    return layer, {"inference": infer, "step": step, "forward": lambda: layer(x)}


def rested_us(run: Callable[[], object], count: int = 1) -> float:
    run()
    timing.synchronize()
    time.sleep(REST)
    return timing.graph_us(run, count)


def time_shape(shape: LayerShape) -> Times:
    (layer, passes), times = make_passes(shape), {}
    for work, set_mode in (("inference", layer.eval), ("step", layer.train)):
        set_mode()
        run = passes[work]
        for column in ("Zipf", "float32", "ours"):
            set_router(layer, "float32" if column == "float32" else "bfloat16", column == "Zipf")
            times[f"{column}/{work}"] = rested_us(run)
        time.sleep(REST)
        times[f"eager/{work}"] = timing.wall_us(lambda _, run=run: run(), 3, calls=6)  # type: ignore[misc]
        force_plain_kernels(True)
        times[f"sm_80/{work}"] = rested_us(run)
        force_plain_kernels(False)
    before = paddle.device.cuda.memory_allocated()
    out = passes["forward"]()
    held = paddle.device.cuda.memory_allocated() - before - 2 * shape.tokens * shape.hidden
    del out
    return times | {"saved": held / 2**20}


def time_float8(shape: LayerShape) -> Times:
    (layer, passes), times = make_passes(shape, is_float8=True), {}
    for work, set_mode in (("inference", layer.eval), ("step", layer.train)):
        set_mode()
        times[f"float8/{work}"] = rested_us(passes[work])
    return times


def print_table(results: dict[LayerShape, Times], work: str) -> None:
    print(f"\n{work:<18}{'floor ms':>10}{'ours ms':>10}", *(f"{one:>8}" for one in COLUMNS))
    ratios = {}
    for shape, times in results.items():
        floor = times.get(f"floor/{work}", np.nan)
        ratios[shape] = [times.get(f"{one}/{work}", np.nan) / floor for one in COLUMNS]
        cells = [f"{one:8.2f}" for one in ratios[shape]]
        cells += [f"  saves {times['saved']:.0f} MiB"] * (work == "step")
        print(f"{shape.name:<18}{floor / 1e3:10.3f}{times[f'ours/{work}'] / 1e3:10.3f}", *cells)
    if set(LAYERS) <= set(results):
        means = map(statistics.geometric_mean, zip(*(ratios[shape] for shape in LAYERS)))
        print(f"{'geometric mean of the first six':<38}", *(f"{one:8.2f}" for one in means))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--shape", type=int, nargs=5, metavar=("T", "H", "I", "E", "K"))
    options = parser.parse_args()
    if not timing.on_gpu():
        parser.error("this benchmark needs a GPU; benchmarks/layer_cpu.py is the CPU's")
    shapes = [*LAYERS, *OTHER_LAYERS, DECODE_LAYER]
    if options.shape:
        shapes = [LayerShape("given", *options.shape)]
    results = {}
    for shape in shapes:
        results[shape] = time_shape(shape) | time_float8(shape)
        print(shape.name, {key: round(one) for key, one in results[shape].items()}, file=sys.stderr)
        paddle.device.cuda.empty_cache()
    program = str(Path(__file__).with_name("layer_peers.py"))
    peers = torch_peers.measure("inference step", shapes, "cuda", program)
    for shape, times in zip(shapes, peers):
        results[shape] |= times
    print(f"{timing.device_name()}; the last seven columns are multiples of the floor")
    for work in ("inference", "step"):
        print_table(results, work)


if __name__ == "__main__":
    main()
