"""Time digest + permute, unpermute and its backward pass on a GPU, beside the floor and the peers.

The peers need `pip install torch` and `pip install --no-deps transformer-engine liger-kernel`.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timing
import torch_peers
from shapes import DECODE, TRAINING, Shape, draw_bfloat16, draw_ids, num_buffers

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import paddle

Step = Callable[[int], object]


class Feed(paddle.autograd.PyLayer):
    """Hands ready gradients to a backward pass. Given to `backward`, they would be copied first."""

    @staticmethod
    def forward(
        ctx: Any, grads: Callable[[], tuple[paddle.Tensor, ...]], *_: paddle.Tensor
    ) -> paddle.Tensor:
        ctx.grads = grads
        return paddle.empty([1], "float32")

    @staticmethod
    def backward(ctx: Any, _: paddle.Tensor) -> object:
        grads = ctx.grads()
        return grads if len(grads) > 1 else grads[0]


def copies(values: Any, count: int) -> list[paddle.Tensor]:
    first = paddle.to_tensor(values)
    return [first, *(first.clone() for _ in range(count - 1))]


def replayed(step: Step, count: int) -> float:
    step(0)
    return timing.graph_us(lambda: [step(i) for i in range(count)], count)


class Inputs:
    """Several sets of inputs for one shape, and the steps that are timed on set `i`."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.count = shape, num_buffers(shape)
        weights = np.random.default_rng(0).random((shape.tokens, shape.top_k), np.float32)
        self.xs = copies(draw_bfloat16(shape.tokens, shape.hidden), self.count)
        self.weights = copies(weights, self.count)
        self.reroute("uniform")

    def reroute(self, routing: str) -> None:
        self.ids = [paddle.to_tensor(draw_ids(self.shape, i, routing)) for i in range(self.count)]
        self.routes = [pmd.routemap_digest(one, self.shape.experts) for one in self.ids]
        self.ys = [pmd.permute(x, route) for x, route in zip(self.xs, self.routes)]

    def digest(self, i: int, reads: bool = False) -> pmd.Route:
        rows = None if reads else self.shape.tokens * self.shape.top_k
        return pmd.routemap_digest(self.ids[i], self.shape.experts, max_rows=rows)

    def permute(self, i: int, reads: bool = False) -> object:
        return pmd.permute(self.xs[i], self.digest(i, reads))

    def unpermute(self, i: int) -> object:
        return pmd.unpermute(self.ys[i], self.routes[i], self.weights[i])

    def eager_us(self, step: Step, repeats: int) -> float:
        return timing.wall_us(lambda i: step(i % self.count), repeats, calls=self.count)


def time_shape(shape: Shape) -> dict[str, float]:
    inputs = Inputs(shape)
    times = {
        "digest": replayed(inputs.digest, inputs.count),
        "permute, eager": inputs.eager_us(inputs.permute, 20),
        "permute with a read, eager": inputs.eager_us(lambda i: inputs.permute(i, True), 20),
        "unpermute, eager": inputs.eager_us(inputs.unpermute, 20),
    }
    times |= time_float8(shape, inputs.ids)
    for routing, suffix in [("uniform", ""), ("zipf", " zipf"), ("hot", " hot")]:
        inputs.reroute(routing)
        times["permute" + suffix] = replayed(inputs.permute, inputs.count)
        times["unpermute" + suffix] = replayed(inputs.unpermute, inputs.count)
        times["backward" + suffix] = time_backward(inputs)
    return times


def time_backward(inputs: Inputs) -> float:
    leaves = [[one.detach() for one in pair] for pair in zip(inputs.ys, inputs.weights)]
    for y, weight in leaves:
        y.stop_gradient = weight.stop_gradient = False
    outs = [pmd.unpermute(y, route, weight) for (y, weight), route in zip(leaves, inputs.routes)]
    loss, seed = Feed.apply(lambda: tuple(inputs.xs), *outs), paddle.to_tensor([1.0])
    return timing.graph_us(lambda: loss.backward(seed), len(outs))


def time_float8(shape: Shape, ids: list[paddle.Tensor]) -> dict[str, float]:
    """Its floor counts the scales and the padding that must be zeroed."""
    rng, width = np.random.default_rng(0), shape.hidden // 128
    xs = copies(rng.integers(0, 256, (shape.tokens, shape.hidden), np.uint8), len(ids))
    scales = copies(rng.random((shape.tokens, width), np.float32), len(ids))
    options: dict[str, Any] = {"num_experts": shape.experts, "padding_alignment": 128}
    rows = [pmd.routemap_digest(one, **options).expert_indices.shape[0] for one in ids]

    def step(i: int) -> object:
        return pmd.permute(
            (xs[i], scales[i]), pmd.routemap_digest(ids[i], max_rows=rows[i], **options)
        )

    moved = (shape.tokens + sum(rows) / len(rows)) * (shape.hidden + 4 * width)
    return {"float8": replayed(step, len(ids)), "floor/float8": moved / timing.copy_bytes_per_us()}


def print_table(results: dict[str, dict[str, float]], work: str, title: str) -> None:
    known = {key for times in results.values() for key in times}
    peers = sorted(key for key in known if key.endswith(f"/{work}") and not key.startswith("floor"))
    others = [
        key
        for key in (f"{work} zipf", f"{work} hot", f"{work}, eager", f"{work} with a read, eager")
        if key in known
    ]
    others += ["digest"] * (work == "permute")
    names = ["us", "GB/s", "floor", "x floor", *(key.split("/")[0] for key in peers)]
    names += [
        key.removeprefix(work).strip(", ").replace("with a read, eager", "eager+read")
        for key in others
    ]
    print(f"\n{title:<22}" + "".join(f"{name:>11}" for name in names))
    for shape, times in results.items():
        ours, floor = times[work], times[f"floor/{work}"]
        speed = floor / ours * timing.copy_bytes_per_us() / 1e3
        figures = [ours, speed, floor, ours / floor, *(times[key] for key in peers + others)]
        print(
            f"{shape:<22}"
            + "".join(
                f"{one:>11.{3 if i == 3 else 2 if one < 20 else 1}f}"
                for i, one in enumerate(figures)
            )
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--chart", type=Path, help="draw this image; needs matplotlib")
    parser.add_argument("--json", type=Path, help="write the times, in microseconds")
    options = parser.parse_args()
    if not timing.on_gpu():
        parser.error("this benchmark needs a GPU; benchmarks/cpu.py is the CPU's")

    shapes, bandwidth = [*TRAINING, DECODE], timing.copy_bytes_per_us()
    results = {shape.name: time_shape(shape) for shape in shapes}
    for shape in shapes:
        for work, passes in [("permute", 1), ("unpermute", 1), ("backward", 2)]:
            results[shape.name][f"floor/{work}"] = shape.floor_bytes(passes) / bandwidth
    if not options.no_peers:
        paddle.device.cuda.empty_cache()
        for shape, times in zip(shapes, torch_peers.measure("one_device", shapes, "cuda")):
            results[shape.name] |= times

    print(f"{timing.device_name()}, bfloat16, median us, copy {bandwidth / 1e3:.0f} GB/s")
    titles = {
        "permute": "digest + permute",
        "unpermute": "weighted unpermute",
        "backward": "its backward pass",
    }
    for work, title in {**titles, "float8": "float8 permute"}.items():
        print_table(results, work, title)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    if options.chart:
        from chart import draw

        draw(results, titles, ["TE Triton", "Liger"], timing.device_name(), options.chart)


if __name__ == "__main__":
    main()
