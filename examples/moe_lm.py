"""The text and the model of train_moe_lm.py: a small Transformer over bytes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

import paddle_moe_dispatch as pmd

VOCABULARY, CONTEXT, WIDTH, HEADS, BLOCKS, EXPERTS, TOP_K = 256, 64, 64, 4, 2, 8, 2


def read_text(path: Path | None) -> NDArray[np.uint8]:
    """A file's bytes, or by default the documentation that `help()` shows."""
    if path is None:
        from pydoc_data.topics import topics

        data = "\n".join(topics[name] for name in sorted(topics)).encode()
    else:
        data = path.read_bytes()
    if len(data) <= CONTEXT:
        raise ValueError(f"{path} has {len(data)} bytes; expected more than {CONTEXT}")
    return np.frombuffer(data, np.uint8)


def draw_batch(text: NDArray[np.uint8], step: int, size: int) -> NDArray[np.int64]:
    """`[size, CONTEXT + 1]`. It depends on the step alone, so any number of ranks can resume."""
    starts = np.random.default_rng(step).integers(len(text) - CONTEXT, size=(size, 1))
    return np.asarray(text[starts + np.arange(CONTEXT + 1)], np.int64)


class Block(paddle.nn.Layer):
    def __init__(self, **moe_options: Any) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = paddle.nn.LayerNorm(WIDTH), paddle.nn.LayerNorm(WIDTH)
        self.attention = paddle.nn.MultiHeadAttention(WIDTH, HEADS)
        self.moe = pmd.FusedMoE(
            WIDTH, 2 * WIDTH, EXPERTS, TOP_K, aux_loss_weight=0.01, **moe_options
        )

    def forward(self, x: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
        x = x + self.attention(self.attention_norm(x), attn_mask=mask)
        return x + self.moe(self.moe_norm(x))


class LanguageModel(paddle.nn.Layer):
    """From bytes `[B, S]`, with S at most `CONTEXT`, to the next bytes' logits."""

    def __init__(self, **moe_options: Any) -> None:
        super().__init__()
        self.embedding = paddle.nn.Embedding(VOCABULARY, WIDTH)
        self.position = paddle.nn.Embedding(CONTEXT, WIDTH)
        self.blocks = paddle.nn.LayerList([Block(**moe_options) for _ in range(BLOCKS)])
        self.norm, self.head = paddle.nn.LayerNorm(WIDTH), paddle.nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: paddle.Tensor) -> paddle.Tensor:
        positions = paddle.arange(paddle.shape(tokens)[1], dtype="int64")
        mask = (positions.unsqueeze(0) > positions.unsqueeze(1)).astype("float32") * -1e9
        x = self.embedding(tokens) + self.position(positions)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))
