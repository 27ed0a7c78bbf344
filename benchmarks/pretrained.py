"""Time and peak memory of `from_pretrained`, and its error against pretrained_reference.py."""

from __future__ import annotations

import argparse
import resource
import sys
import time
from pathlib import Path

import numpy as np
import timing
from safetensors.numpy import load_file

import paddle_moe_dispatch as pmd
from paddle_moe_dispatch._paddle import dtype_name, paddle

# The largest error that passes, as a share of the largest value.
LIMITS = {"float32": 1e-5, "bfloat16": 2**-6}


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def load(folder: Path, index: int, dtype: str | None) -> pmd.FusedMoE:
    pmd.FusedMoE(8, 8, 2, 2)  # Paddle starts the device on first use
    before, start, cpu_start = resident_mib(), time.perf_counter(), time.process_time()
    layer = pmd.FusedMoE.from_pretrained(folder, index, dtype=dtype)
    seconds, busy = time.perf_counter() - start, time.process_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10 - before
    size = sum(np.prod(one.shape) * one.element_size() for one in layer.parameters()) / 2**20
    print(f"{timing.device_name()}: loaded {size:.0f} MiB in {seconds:.2f} s, {busy:.2f} s of CPU")
    print(f"peak memory: {peak:.0f} MiB more on the host")
    if timing.on_gpu():
        print(
            f"peak memory: {paddle.device.cuda.max_memory_allocated() / 2**20:.0f} MiB on the GPU"
        )
    return layer


def agrees(layer: pmd.FusedMoE, folder: Path) -> bool:
    expected, dtype = load_file(folder / "expected.safetensors"), layer.experts.down.dtype
    x, grad = (paddle.to_tensor(expected[name]).astype(dtype) for name in ("x", "out_grad"))
    x.stop_gradient = False
    out = layer(x)
    out.backward(grad)
    errors = []
    for name, found in {"out": out, "x_grad": x.grad}.items():
        error = np.abs(found.astype("float32").numpy() - expected[name]).max()
        errors.append(error / np.abs(expected[name]).max())
        print(f"{name} in {dtype_name(dtype)}: largest error {errors[-1]:.1e} of the largest value")
    return all(error < LIMITS[dtype_name(dtype)] for error in errors)


def gives_bits_back(layer: pmd.FusedMoE, folder: Path) -> bool:
    start = time.perf_counter()
    block = layer.to_pretrained()
    seconds, same = time.perf_counter() - start, 0
    for path in folder.glob("model*.safetensors"):
        stored = load_file(path)
        same += sum(stored[key].tobytes() == block[key].tobytes() for key in stored.keys() & block)
    print(f"to_pretrained: {seconds:.2f} s, {same} of {len(block)} tensors bit for bit")
    return same == len(block)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what pretrained_reference.py wrote")
    parser.add_argument("--layer", type=int, default=0)
    parser.add_argument("--dtype", choices=list(LIMITS))
    arguments = parser.parse_args()
    layer = load(arguments.folder, arguments.layer, arguments.dtype)
    if not all([agrees(layer, arguments.folder), gives_bits_back(layer, arguments.folder)]):
        sys.exit("the block differs from its source")


if __name__ == "__main__":
    main()
