"""A load takes extra memory for about one tensor. For other sizes:

PYTHONPATH=tests python tests/checkpoint/test_memory.py EXPERTS HIDDEN_SIZE
"""

import ctypes
import gc
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support import paddle
from support.checkpoints import write_version_1
from support.processes import CPU_ONLY, output_of

import paddle_moe_dispatch as pmd

INNER = 512
RESET = Path("/proc/self/clear_refs")


@pytest.mark.skipif(not os.access(RESET, os.W_OK), reason="the peak of memory cannot be reset")
def test_a_load_takes_memory_for_about_one_tensor():
    # With this, freed memory leaves the process, and cannot hide a later use.
    facts = json.loads(output_of(__file__, 8, 2048, MALLOC_MMAP_THRESHOLD_="65536", **CPU_ONLY))
    print(facts)
    # Around a read, the kernel maps up to 8 MiB of its own cache, whatever the tensor's size.
    tensor, slack = facts["one matrix, MiB"], 12
    assert facts["the checkpoint, MiB"] >= 70 * tensor
    # A stack's gate and up are one tensor, and a pickle is scanned a tensor at a time.
    for case, matrices in [("MoELayer", 1), ("FusedMoE", 2), ("version 1", 2)]:
        assert tensor <= facts[case]["MiB"] <= matrices * tensor + slack


def cost(call):
    """The rise in the peak of resident memory, mapped files included."""

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    RESET.write_text("5")
    before, started = peak(), time.perf_counter()
    call()
    return {"MiB": round(peak() - before, 1), "s": round(time.perf_counter() - started, 2)}


def measure(folder, experts, hidden):
    def make(kind):
        model = kind(hidden, INNER, experts, 2)
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        model(paddle.ones([1, hidden])).sum().backward()
        optimizer.step()
        return model, optimizer

    pair = make(pmd.MoELayer)
    write_version_1(folder / "1", {"rank-00000.pdparams": dict(pair[0].state_dict())})
    facts = {"save": cost(lambda: pmd.save_checkpoint(folder / "2", *pair))}
    facts["one matrix, MiB"] = hidden * INNER * 4 / 2**20
    facts["the checkpoint, MiB"] = sum(one.stat().st_size for one in folder.glob("2/*/*")) >> 20
    facts["MoELayer"] = cost(lambda: pmd.load_checkpoint(folder / "2", *pair))
    facts["version 1"] = cost(lambda: pmd.load_checkpoint(folder / "1", pair[0]))
    pair = make(pmd.FusedMoE)
    facts["FusedMoE"] = cost(lambda: pmd.load_checkpoint(folder / "2", *pair))
    return facts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print(json.dumps(measure(Path(name), *map(int, sys.argv[1:]))))
