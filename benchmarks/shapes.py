"""The shapes that are measured, their inputs, and the bytes that must move."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Shape(NamedTuple):
    name: str
    tokens: int
    hidden: int
    top_k: int
    experts: int

    def floor_bytes(self, passes: int = 1, item_bytes: int = 2) -> int:
        """The tokens once, and their rows `passes` times."""
        return self.tokens * self.hidden * item_bytes * (1 + passes * self.top_k)


TRAINING = [
    Shape("DeepSeek-V3", 4096, 7168, 8, 256),
    Shape("ERNIE-4.5-21B", 8192, 2560, 6, 64),
    Shape("Qwen3-30B", 8192, 2048, 8, 128),
    Shape("Qwen3-Next", 8192, 2048, 10, 512),
    Shape("Mixtral", 8192, 4096, 2, 8),
    Shape("top-1", 16384, 7168, 1, 256),
]
DECODE = Shape("decode", 128, 7168, 8, 256)
MAIN_JOB = [
    Shape("large", 16384, 7168, 1, 256),
    Shape("medium", 8192, 4096, 1, 64),
    Shape("decode", 128, 7168, 1, 256),
]


def num_buffers(shape: Shape) -> int:
    """Enough sets of inputs and results that none is still in L2 when its turn comes again."""
    size = shape.floor_bytes()
    return max(min(max(8, 2**30 // size), 64, 2**33 // size), 1)  # and few enough to fit


def draw_ids(shape: Shape, seed: int, routing: str = "uniform") -> NDArray[np.int32]:
    """Each token names distinct experts: evenly, by Zipf's law, or always the first one too."""
    waits = np.random.default_rng(seed).standard_exponential((shape.tokens, shape.experts))
    if routing == "zipf":
        waits *= np.arange(1, shape.experts + 1)
    elif routing == "hot":
        waits[:, 0] = 0
    return np.argpartition(waits, shape.top_k - 1, axis=1)[:, : shape.top_k].astype(np.int32)


def draw_bfloat16(rows: int, hidden: int) -> NDArray[np.uint16]:
    """The bits of random values. Zeros could move faster than real data."""
    values = np.random.default_rng(0).standard_normal(1 << 20, np.float32)
    return np.resize((values.view(np.uint32) >> 16).astype(np.uint16), (rows, hidden))


class LayerShape(NamedTuple):
    name: str
    tokens: int
    hidden: int
    inner: int
    experts: int
    top_k: int


LAYERS = [
    LayerShape("Qwen3-30B", 8192, 2048, 768, 128, 8),
    LayerShape("ERNIE-4.5-21B", 8192, 2560, 1536, 64, 6),
    LayerShape("Qwen3-Next", 8192, 2048, 512, 512, 10),
    LayerShape("fine-grained", 24576, 1536, 256, 128, 8),
    LayerShape("DeepSeek-V3 / 8", 8192, 7168, 2048, 32, 8),
    LayerShape("Mixtral", 8192, 4096, 14336, 8, 2),
]
OTHER_LAYERS = [
    LayerShape("OLMoE", 8192, 2048, 1024, 64, 8),
    LayerShape("DeepSeek-V2-Lite", 8192, 2048, 1408, 64, 6),
    LayerShape("gpt-oss-20b", 8192, 2880, 2880, 32, 4),
]
DECODE_LAYER = LayerShape("decode", 32, 2048, 768, 128, 8)
# Seconds before each timing of a layer. At its power limit a GPU slows down, and without a rest a
# time would depend on what ran before it.
REST = 0.2
