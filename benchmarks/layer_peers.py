"""The floor of a layer's time, and the same layer in PyTorch. layer.py runs this as a process."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from shapes import REST, LayerShape
from torch_peers import Times, graph_us

Passes = dict[str, Callable[[], object]]


def normal(*shape: int, scale: float = 1.0) -> Any:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, scale)


def floor(shape: LayerShape, gate_up: Any, down: Any) -> Passes:
    """cuBLAS on the experts' products alone, with the rows in place and evenly shared."""
    rows = max(shape.tokens * shape.top_k // shape.experts, 1)
    widths = (shape.hidden, shape.inner, 2 * shape.inner)
    wide, activated, pre_activation = (normal(shape.experts, rows, one) for one in widths)
    products = [(wide, gate_up), (activated, down)]
    gradients = [
        *((wide, down.mT), (activated.mT, wide)),
        *((pre_activation, gate_up.mT), (wide.mT, pre_activation)),
    ]
    return {
        "inference": lambda: [torch.bmm(*pair) for pair in products],
        "step": lambda: [torch.bmm(*pair) for pair in products + gradients],
    }


def grouped_mm(shape: LayerShape, gate_up: Any, down: Any) -> Passes:
    """No host read, one product for gate and up, and the weights applied at the narrowest point."""
    _, tokens, hidden, _, experts, top_k = shape
    x, grad = normal(tokens, hidden), normal(tokens, hidden)
    router = normal(hidden, experts, scale=hidden**-0.5)
    gate_up, down = (one.mT.contiguous().mT for one in (gate_up, down))  # as PyTorch's models do
    leaves = [one.detach().requires_grad_() for one in (x, router, gate_up, down)]
    last_ids = torch.arange(experts, device="cuda")

    def layer(x: Any, router: Any, gate_up: Any, down: Any) -> Any:
        logits, ids = torch.topk(x @ router, top_k)
        sorted_ids, slots = torch.sort(ids.flatten(), stable=True)
        ends = torch.searchsorted(sorted_ids, last_ids, right=True, out_int32=True)
        weights = torch.softmax(logits.float(), 1).flatten().index_select(0, slots).bfloat16()
        both = torch._grouped_mm(x.index_select(0, slots // top_k), gate_up, ends)
        gate, up = both.chunk(2, 1)
        rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up * weights[:, None], down, ends)
        return torch.empty_like(rows).index_copy_(0, slots, rows).view(tokens, top_k, -1).sum(1)

    return {
        "inference": lambda: layer(x, router, gate_up, down),
        "step": lambda: torch.autograd.grad(layer(*leaves), leaves, grad),
    }


def measure(shape: LayerShape, works: list[str]) -> Times:
    _, _, hidden, inner, experts, _ = shape
    gate_up = normal(experts, hidden, 2 * inner, scale=hidden**-0.5)
    down = normal(experts, inner, hidden, scale=inner**-0.5)
    times = {}
    for name, peer in [("floor", floor), ("PyTorch", grouped_mm)]:
        passes = peer(shape, gate_up, down)
        for work in works:
            time.sleep(REST)
            times[f"{name}/{work}"] = graph_us(torch, lambda one: one(), [passes[work]])
        del passes
        torch.cuda.empty_cache()
    return times


if __name__ == "__main__":
    job, shapes, _, path = json.loads(sys.argv[1])
    with torch.cuda.stream(torch.cuda.Stream()):  # a graph's backward pass cannot use the default
        found = [measure(LayerShape(*shape), job.split()) for shape in shapes]
    Path(path).write_text(json.dumps(found))
