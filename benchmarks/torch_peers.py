"""The peers, in a process of their own: PyTorch and Paddle may need different CUDA libraries.

Transformer Engine's and Liger's Triton kernels are loaded from their installed packages by path,
which needs neither's compiled parts. A peer that is not installed is left out.
"""

from __future__ import annotations

import functools
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from shapes import Shape, draw_ids, num_buffers

Times = dict[str, float]


def measure(
    job: str, shapes: Sequence[object], device: str, program: str = __file__
) -> list[Times]:
    """Microseconds by peer and work, for each shape. Empty without PyTorch."""
    if importlib.util.find_spec("torch") is None:
        print("PyTorch is not installed, so no peer is measured")
        return [{} for _ in shapes]
    with tempfile.NamedTemporaryFile("r") as results:
        request = json.dumps([job, shapes, device, results.name])
        subprocess.run([sys.executable, program, request], check=True)
        return list(json.load(results))


def _main_job(torch: Any, shape: Shape, device: str) -> Times:
    """A stable `argsort` and an `index_select`: one rank's rows, without the counts."""
    x = torch.randn(shape.tokens, shape.hidden, device=device).bfloat16()
    ids = torch.from_numpy(draw_ids(shape, 0)).to(device).flatten()

    def median_us(calls: int) -> float:
        times = []
        for _ in range(42 if device != "cpu" else 5):
            start = time.perf_counter()
            for _ in range(calls):
                order = torch.argsort(ids, stable=True)
                x.index_select(0, order if shape.top_k == 1 else order // shape.top_k)
            if device != "cpu":
                torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e6 / calls)
        return statistics.median(times[2:])

    return {"alone": median_us(1), "in a row": median_us(10)}


def _load(name: str) -> Any:
    package, *rest = name.split(".")
    found = importlib.util.find_spec(package)
    if name in sys.modules or found is None or not found.submodule_search_locations:
        return sys.modules.get(name)
    path = Path(found.submodule_search_locations[0], *rest).with_suffix(".py")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _forget_tunings(module: Any) -> None:
    """The peers tune once for each H, whatever T is. Have them tune for the next shape, briefly."""
    import triton

    for kernel in vars(module).values():
        if isinstance(kernel, triton.runtime.Autotuner):
            kernel.cache.clear()
            kernel.do_bench = functools.partial(triton.testing.do_bench, warmup=1, rep=5)


def graph_us(torch: Any, step: Callable[[Any], object], sets: list[Any]) -> float:
    step(sets[0])  # compiles and tunes
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [step(one) for one in sets]
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(15):
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(results))
    return float(statistics.median(times))


def _one_device(torch: Any, shape: Shape, device: str, backward: bool = True) -> Times:
    _, tokens, hidden, top_k, experts = shape
    rows, sets = tokens * top_k, []
    times: Times = {}
    for seed in range(num_buffers(shape)):
        ids = torch.from_numpy(draw_ids(shape, seed)).to(device).long()
        weights = torch.rand(tokens, top_k, device=device)
        dense = torch.zeros(tokens, experts, device=device).scatter(1, ids, weights + 1)
        order = ids.flatten().argsort(stable=True)
        x, y = (torch.randn(n, hidden, device=device, dtype=torch.bfloat16) for n in (tokens, rows))
        sets.append(
            {
                "x": x,
                "y": y,
                "weights": weights,
                "probs": dense,
                "mask": dense > 0,
                "rows": order.argsort().int(),
            }
        )

    if kernels := _load("transformer_engine.common.triton.permutation"):
        _forget_tunings(kernels)
        te = _load("transformer_engine.pytorch.triton.permutation")
        for one in sets:
            one["map"] = te.make_row_id_map(one["mask"], tokens, experts)
        steps = {
            "permute": lambda s: te.permute_with_mask_map(
                s["x"],
                te.make_row_id_map(s["mask"], tokens, experts),
                None,
                None,
                None,
                tokens,
                experts,
                rows,
                hidden,
                None,
            ),
            "unpermute": lambda s: te.unpermute_with_mask_map(
                s["y"], s["map"], s["probs"], None, None, tokens, experts, hidden
            ),
            "backward": lambda s: te.unpermute_with_mask_map_bwd_with_merging_probs(
                s["x"], s["map"], s["y"], s["probs"], None, tokens, experts, rows, hidden
            ),
        }
        if not backward:
            del steps["backward"]
        times |= {f"TE Triton/{work}": graph_us(torch, step, sets) for work, step in steps.items()}

    if liger := _load("liger_kernel.ops.fused_moe_kernels"):
        _forget_tunings(liger)
        kernel = liger._token_gather_weighted_sum_kernel
        # Its loop over H is unrolled, so the tunings with narrow tiles take minutes to compile.
        kernel.configs = [one for one in kernel.configs if one.kwargs["BLOCK_H"] == 512]

        def gather(s: dict[str, Any]) -> object:
            out = torch.empty_like(s["x"])
            sizes = (hidden, top_k, hidden, 1, hidden, 1)
            kernel[(tokens,)](s["y"], s["weights"], s["rows"], out, *sizes, w_is_None=False)
            return out

        times["Liger/unpermute"] = graph_us(torch, gather, sets)
    return times


def _serve(request: str) -> None:
    import torch

    job, shapes, device, path = json.loads(request)
    jobs: dict[str, Callable[..., Times]] = {
        "main_job": _main_job,
        "one_device": _one_device,
        "forward": functools.partial(_one_device, backward=False),
    }
    run = jobs[job]
    Path(path).write_text(json.dumps([run(torch, Shape(*shape), device) for shape in shapes]))


if __name__ == "__main__":
    _serve(sys.argv[1])
