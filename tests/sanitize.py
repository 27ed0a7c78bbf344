"""Run the kernels' tests under sanitizers, with an exact allocation for each tensor.

    python tests/sanitize.py cpu           ASan and UBSan, on a build of its own
    python tests/sanitize.py gpu [TOOL...] compute-sanitizer; by default all four of its tools

The variables DRAWS and SEED choose the random cases; see `random_cases.draws`.
"""

import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Paddle's pooled allocator would hide an overrun.
EXACT = {"FLAGS_use_system_allocator": "1"}
GPU_TOOLS = ["memcheck", "racecheck", "initcheck", "synccheck"]
OVERRUN = (
    "import ctypes, paddle_moe_dispatch as pmd, paddle;"
    "route = pmd.routemap_digest(paddle.to_tensor([0]), 1);"
    "ctypes.memset(route.row_map.data_ptr(), 0, 5)"
)


def pytest_on(modules, selection):
    paths = [next(ROOT.glob(f"tests/*/test_{name}.py")) for name in modules.split()]
    # A sanitizer's report must not be lost with the captured output of a process that it ends.
    return [sys.executable, "-m", "pytest", "-q", "--capture=sys", *paths, "-k", selection]


def run(command, variables, **options):
    return subprocess.run(command, cwd=ROOT, env=os.environ | EXACT | variables, **options)


def on_cpu():
    compiler = shlex.split(os.environ.get("CXX", "g++"))
    runtimes = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {
        # vptr takes the types in Paddle's libraries for others than the same ones in its headers.
        "PADDLE_MOE_DISPATCH_CXXFLAGS": "-g1 -O1 -fsanitize=address,undefined,float-cast-overflow"
        " -fno-sanitize=vptr -fno-sanitize-recover=all",
        "LD_PRELOAD": " ".join(runtimes),
        # ASan wraps dlopen, which then no longer searches Paddle's own folder.
        "LD_LIBRARY_PATH": str(Path(importlib.util.find_spec("paddle").origin).with_name("libs")),
        # Python leaks at exit, and Paddle frees with `delete` some of what came from `new[]`.
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:allocator_may_return_null=1",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    print("building, and checking that an overrun of one byte is caught", flush=True)
    report = run([sys.executable, "-c", OVERRUN], variables, capture_output=True, text=True).stderr
    if "heap-buffer-overflow" not in report:
        sys.exit(f"ASan missed an overrun, so it would prove nothing:\n{report[-3000:]}")
    modules = "properties random_round_trips raw_operators bad_input paddle_permute"
    modules += " digest expert_choice permute unpermute topk_route router_logits router"
    modules += " grouped_matmul expert_mlp quantize float8_experts"
    return run(pytest_on(modules, "not gpu"), variables).returncode


def on_gpu(tools):
    # These need Paddle's pool: for a CUDA graph, for its counts, or for the same memory again.
    pooled = "graph or memory or inbox or left_alone"
    # These need objects to die, and compute-sanitizer keeps the Python frames that it has seen.
    freeing = "used_again or read_again or never_overwritten"
    selection = f"gpu and not (nccl or test_collective or {pooled} or {freeing})"
    # Only the products have other kernels for GPUs before Hopper.
    selection += " and (not plain or router_logits or grouped_matmul or expert_mlp or float8_exp)"
    modules = "properties random_round_trips launch_sizes paddle_permute raw_operators"
    modules += " peer every_transport topk_route router_logits router grouped_matmul expert_mlp"
    modules += " quantize float8_experts expert_choice"
    selection += " and not billion"  # too large for the sanitizer's pace
    failed = []
    for tool in tools:
        chosen, variables = selection, {}
        if tool == "initcheck":
            # Tests read rows that nobody wrote: by a corrupt row map, or past a peer exchange's.
            chosen += " and not test_raw_operators and (every_row_in_use or not test_peer)"
            variables["PADDLE_MOE_DISPATCH_NVCCFLAGS"] = "-DPMD_NO_TMA_STORES"  # it misses those
        if tool == "racecheck":
            # Corrupt ids repeat, and then two lanes add to one expert's gradient in shared memory.
            chosen += " and not (test_raw_operators and pmd_topk_route and _grad)"
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        sanitizer += ["--report-api-errors", "no"]  # Paddle and the bad input make calls fail
        if run([*sanitizer, *pytest_on(modules, chosen)], variables).returncode:
            failed.append(tool)
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    where, *chosen = sys.argv[1:] or [None]
    if where not in ("cpu", "gpu") or not set(chosen) <= set(GPU_TOOLS):
        sys.exit(__doc__)
    try:
        sys.exit(on_cpu() if where == "cpu" else on_gpu(chosen or GPU_TOOLS))
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} was not found; put it on PATH")
