"""Stacked experts that multiply in float8."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._native.tensors import upload
from .._paddle import current_place, paddle
from .._paddle.precision import KeepsDtypes
from .._paddle.tensors import filled
from ..checkpoint.pretrained.encodings import BLOCK
from ..ops.experts import Float8Operands
from ..ops.float8_weights import QuantizedCopy, quantize_weights
from ..ops.quantize import Pair
from .stacked import Part, StackedExperts, values_of

MATRICES = ("gate_up", "down")


class QuantizingExperts(StackedExperts):
    """For training: the parameters stay as they are, beside a float8 copy."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._copies = QuantizedCopy(), QuantizedCopy()

    def hold(self, expert_ids: Sequence[int]) -> None:
        super().hold(expert_ids)
        self._copies = QuantizedCopy(), QuantizedCopy()

    def float8_operands(self, rows: Pair | None = None) -> Float8Operands:
        first, second = self._copies
        return Float8Operands(
            first.of(self.gate_up, self.training), second.of(self.down, self.training), rows
        )


class Float8Experts(StackedExperts, KeepsDtypes):
    """For inference: the matrices are float8 alone, and are zeros until they are loaded.

    Attributes:
        gate_up_codes: uint8 `[L, 2I, H]` that holds e4m3.
        gate_up_scale: float32 `[L, ceil(2I / 128), ceil(H / 128)]`.
        down_codes: `[L, H, I]`.
        down_scale: `[L, ceil(H / 128), ceil(I / 128)]`. All four are buffers, and None if L is 0.
    """

    kept_buffers = tuple(f"{name}_{kind}" for name in MATRICES for kind in ("codes", "scale"))

    def add_stack(self, name: str, shape: list[int], is_wanted: bool) -> None:
        super().add_stack(name, shape, is_wanted and name not in MATRICES)
        if name not in MATRICES:
            return
        count, sizes = len(self.expert_ids), shape[::-1]
        for kind, dtype, widths in (
            ("codes", paddle.uint8, sizes),
            ("scale", paddle.float32, [-(-size // BLOCK) for size in sizes]),
        ):
            zeros = filled(0.0, [count, *widths], dtype, current_place()) if count else None
            self.register_buffer(f"{name}_{kind}", zeros)

    def _draw(self, seed_for: Callable[[int], object], has_bias: bool) -> None:
        pass

    def pair(self, matrix: str) -> Pair:
        return getattr(self, f"{matrix}_codes"), getattr(self, f"{matrix}_scale")

    def float8_operands(self, rows: Pair | None = None) -> Float8Operands:
        return Float8Operands(self.pair("gate_up"), self.pair("down"), rows)

    def parts(self) -> dict[str, dict[str, Part]]:
        whole = slice(None), slice(None)
        return super().parts() | {
            name: {f"{e}.{name}": (row, *whole) for row, e in enumerate(self.expert_ids)}
            for name in self.kept_buffers
            if self.expert_ids
        }

    def adapt_keys(self, state: dict[str, Any], prefix: str) -> list[str]:
        """Also quantise the matrices that `state` has as floats, stacked or not."""
        for matrix, (linears, *_) in self._layout.items() if self.expert_ids else ():
            keys = [[f"{prefix}{e}.{one}.weight" for one in linears] for e in self.expert_ids]
            if prefix + matrix in state:
                wide = values_of(state.pop(prefix + matrix))
            elif all(key in state for row in keys for key in row):
                wide = np.stack([np.hstack([values_of(state.pop(k)) for k in row]) for row in keys])
            else:
                continue
            pair = quantize_weights(upload(wide, self.pair(matrix)[0].place))
            state[f"{prefix}{matrix}_codes"], state[f"{prefix}{matrix}_scale"] = pair
        self._drop_stray_scales(state, prefix)
        return super().adapt_keys(state, prefix)

    def _drop_stray_scales(self, state: dict[str, Any], prefix: str) -> None:
        """Codes of another shape are skipped. Their scales may fit, and would spoil those here."""
        for matrix in MATRICES if self.expert_ids else ():
            shape = list(self.pair(matrix)[0].shape)
            owners = {prefix: shape} | {f"{prefix}{e}.": shape[1:] for e in self.expert_ids}
            for owner, expected in owners.items():
                codes = state.get(f"{owner}{matrix}_codes")
                if codes is not None and list(codes.shape) != expected:
                    state.pop(f"{owner}{matrix}_scale", None)
