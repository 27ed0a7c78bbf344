"""Time digest + quantising permute, quantize and dequantize on a GPU, each beside its own floor."""

from __future__ import annotations

import argparse

import timing
from one_device import copies, replayed
from shapes import DECODE, TRAINING, Shape, draw_bfloat16, draw_ids, num_buffers

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import paddle

COLUMNS = ["permute", "padded to 128", "in two passes", "quantize", "dequantize"]


def time_shape(shape: Shape) -> list[tuple[float, float]]:
    """For each column, the microseconds and the bytes that must move."""
    count, slots = num_buffers(shape), shape.tokens * shape.top_k
    xs = copies(draw_bfloat16(shape.tokens, shape.hidden), count)
    ids = [paddle.to_tensor(draw_ids(shape, i)) for i in range(count)]
    pairs = [pmd.quantize(x) for x in xs]
    padded = [
        pmd.routemap_digest(one, shape.experts, padding_alignment=128).expert_indices.shape[0]
        for one in ids
    ]

    def digest(i: int, alignment: int = 1) -> pmd.Route:
        rows = slots if alignment == 1 else padded[i]
        return pmd.routemap_digest(
            ids[i], shape.experts, padding_alignment=alignment, max_rows=rows
        )

    def moved(rows: float) -> float:
        scale_bytes = 4 * -(-shape.hidden // 128)
        return shape.tokens * shape.hidden * 2 + rows * (shape.hidden + scale_bytes)

    steps = [
        (lambda i: pmd.permute(xs[i], digest(i), quantize=True), slots),
        (lambda i: pmd.permute(xs[i], digest(i, 128), quantize=True), sum(padded) / count),
        (lambda i: pmd.permute(pmd.quantize(xs[i]), digest(i)), slots),
        (lambda i: pmd.quantize(xs[i]), shape.tokens),
        (lambda i: pmd.dequantize(pairs[i]), shape.tokens),
    ]
    return [(replayed(step, count), moved(rows)) for step, rows in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=4, metavar=("T", "H", "K", "E"))
    options = parser.parse_args()
    if not timing.on_gpu():
        parser.error("this benchmark needs a GPU")

    bandwidth = timing.copy_bytes_per_us()
    print(f"{timing.device_name()}, bfloat16, copy {bandwidth / 1e3:.0f} GB/s")
    print("Each cell is the median in us, and that over the floor. Permutes include the digest.")
    print(" " * 16 + "".join(f"{name:>16}" for name in COLUMNS))
    for shape in [Shape("given", *options.shape)] if options.shape else [*TRAINING, DECODE]:
        cells = (f"{us:>10.1f}{us * bandwidth / size:>6.2f}" for us, size in time_shape(shape))
        print(f"{shape.name:<16}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
