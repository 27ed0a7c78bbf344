"""Time `moe_a2a_dispatch` from Python, beside the floor and a sort and gather in PyTorch.

    python benchmarks/main_job.py
    python -m paddle.distributed.launch --gpus 0,1,2,3 benchmarks/main_job.py

The floor and PyTorch count one rank's local work, and leave out the link.
"""

from __future__ import annotations

import argparse

import timing
import torch_peers
from shapes import MAIN_JOB, Shape, draw_bfloat16, draw_ids, num_buffers

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import paddle


def time_dispatch(shape: Shape, repeats: int) -> tuple[float, float]:
    """One call until the device is idle, and each of many calls in a row."""
    rank, count = paddle.distributed.get_rank(), num_buffers(shape) if timing.on_gpu() else 1
    values = draw_bfloat16(shape.tokens, shape.hidden)
    xs = [paddle.to_tensor(values) for _ in range(count)]
    ids = [paddle.to_tensor(draw_ids(shape, rank * count + i)) for i in range(count)]
    results: list[object] = [None] * count

    def step(i: int) -> None:
        results[i % count] = pmd.moe_a2a_dispatch(xs[i % count], ids[i % count], shape.experts)

    return timing.wall_us(step, repeats), timing.wall_us(step, max(repeats // 10, 1), calls=10)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--shape", type=int, nargs=4, metavar=("T", "H", "K", "E"))
    parser.add_argument("--repeats", type=int, default=200 if timing.on_gpu() else 10)
    options = parser.parse_args()
    shapes = [Shape("given", *options.shape)] if options.shape else MAIN_JOB
    num_ranks = paddle.distributed.get_world_size()
    if num_ranks > 1:
        paddle.distributed.init_parallel_env()
    ours = [time_dispatch(shape, options.repeats) for shape in shapes]
    if paddle.distributed.get_rank() > 0:
        return

    bandwidth = timing.copy_bytes_per_us()
    peers = torch_peers.measure("main_job", shapes, paddle.get_device().replace("gpu", "cuda"))
    print(f"{timing.device_name()}, {num_ranks} rank(s), bfloat16, copy {bandwidth / 1e3:.0f} GB/s")
    columns = (
        "T, H, K, E",
        "us",
        "GB/s",
        "floor us",
        "x floor",
        "in a row us",
        "PyTorch us",
        "in a row us",
    )
    print(f"{columns[0]:>20}" + "".join(f"{name:>14}" for name in columns[1:]))
    for shape, (alone, in_a_row), peer in zip(shapes, ours, peers):
        moved = shape.floor_bytes()
        floor = moved / bandwidth
        figures: tuple[float | None, ...] = (
            alone,
            moved / alone / 1e3,
            floor,
            alone / floor,
            in_a_row,
        )
        figures += (peer.get("alone"), peer.get("in a row"))
        cells = ("-" if one is None else f"{one:.2f}" for one in figures)
        print(f"{str(shape[1:])[1:-1]:>20}" + "".join(f"{cell:>14}" for cell in cells))


if __name__ == "__main__":
    main()
