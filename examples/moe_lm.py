"""The text and the model of train_moe_lm.py: a small Transformer over bytes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.sequence_parallel_utils import GatherOp, ScatterOp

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
        if self.moe.sequence_parallel:  # each tensor-parallel rank takes a part of the first axis
            return x + GatherOp.apply(self.moe(ScatterOp.apply(self.moe_norm(x))))
        return x + self.moe(self.moe_norm(x))


def positions_in(x: paddle.Tensor) -> paddle.Tensor:
    return paddle.arange(paddle.shape(x)[1], dtype="int64")


def causal_mask(x: paddle.Tensor) -> paddle.Tensor:
    positions = positions_in(x)
    return (positions.unsqueeze(0) > positions.unsqueeze(1)).astype("float32") * -1e9


class LanguageModel(paddle.nn.Layer):
    """From bytes `[B, S]`, with S at most `CONTEXT`, to the next bytes' logits."""

    def __init__(self, **moe_options: Any) -> None:
        super().__init__()
        self.embedding = paddle.nn.Embedding(VOCABULARY, WIDTH)
        self.position = paddle.nn.Embedding(CONTEXT, WIDTH)
        self.blocks = paddle.nn.LayerList([Block(**moe_options) for _ in range(BLOCKS)])
        self.norm, self.head = paddle.nn.LayerNorm(WIDTH), paddle.nn.Linear(WIDTH, VOCABULARY)

    def embed(self, tokens: paddle.Tensor) -> paddle.Tensor:
        return self.embedding(tokens) + self.position(positions_in(tokens))

    def predict(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.head(self.norm(x))

    def forward(self, tokens: paddle.Tensor) -> paddle.Tensor:
        x, mask = self.embed(tokens), causal_mask(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return self.predict(x)


def pipeline_stage(model: LanguageModel) -> paddle.nn.Layer:
    """This rank's stage. Its layers keep their names in `model`, so that a checkpoint fits both.

    A model too large to build whole would give `PipelineLayer` a `LayerDesc` for each step.
    """
    blocks = [lambda x, block=block: block(x, causal_mask(x)) for block in model.blocks]
    groups = fleet.get_hybrid_communicate_group()
    stage = fleet.meta_parallel.PipelineLayer(
        [model.embed, *blocks, model.predict],
        topology=groups.topology(),
        loss_fn=paddle.nn.functional.cross_entropy,
    )
    first, *middle, last = (
        stage.get_stage_from_index(step) == groups.get_stage_id() for step in range(BLOCKS + 2)
    )
    if first:
        stage.embedding, stage.position = model.embedding, model.position
    stage.blocks = paddle.nn.LayerDict(
        {str(i): model.blocks[i] for i, is_here in enumerate(middle) if is_here}
    )
    if last:
        stage.norm, stage.head = model.norm, model.head
    return stage
