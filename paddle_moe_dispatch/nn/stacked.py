"""A rank's experts as stacked parameters, and the keys that each expert's part goes by."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native.tensors import read
from .._paddle import paddle, without_amp
from .._paddle.layers import KeyAdapter, deferred_init, initialize, is_init_deferred
from .._paddle.tensors import row_view
from ..ops.experts import ACTIVATIONS, Float8Operands
from ..ops.quantize import Pair
from .seeds import draw_later_from_here, generators_kept, own_seeds

Part = tuple[Any, ...]
"""A NumPy index into a stacked parameter."""


class StackedExperts(KeyAdapter):
    """The parameters of L experts, in the order of `expert_ids`.

    Attributes:
        gate_up: `[L, H, 2I]`, or `[L, H, I]` for an activation with no gate.
        down: `[L, I, H]`.
        gate_up_bias: `[L, 2I]` or `[L, I]`.
        down_bias: `[L, H]`. The biases are None unless asked for, and all four are None if L is 0.
    """

    has_idle_rank = False  # whether a rank of the group holds no expert

    def __init__(
        self, hidden: int, inner: int, expert_ids: Sequence[int], activation: str, has_bias: bool
    ) -> None:
        super().__init__()
        self.expert_ids, self.activation = list(expert_ids), activation
        first = ["gate_proj", "up_proj"][-ACTIVATIONS[activation] :]
        # For each matrix: the `Linear`s that lie side by side in it, and the shape of one.
        self._layout = {"gate_up": (first, hidden, inner), "down": (["down_proj"], inner, hidden)}
        self._has_bias = has_bias
        with own_seeds() as seed_for:
            self._add_stacks()
            if not is_init_deferred():
                self._draw(seed_for, has_bias)
            elif self.expert_ids:
                seed_for(self._number())
                draw_later_from_here(self.parameters())
        self._seeds = seed_for

    def apply(self, fn: Callable[[paddle.nn.Layer], None]) -> StackedExperts:
        """What `fn` draws comes from a seed of this rank's set of experts."""
        with self._seeds.renewed(self.has_idle_rank) as seed_for:
            seed_for(self._number())
            fn(self)
        return self

    def float8_operands(self, rows: Pair | None = None) -> Float8Operands | None:
        """With `rows` if those came as float8. None if the experts multiply in their own dtype."""
        return None

    def _number(self) -> int:
        """For a seed. The first id would not do, since ranks may hold copies of that expert."""
        return zlib.crc32(repr(self.expert_ids).encode()) >> 2

    def hold(self, expert_ids: Sequence[int]) -> None:
        """If these are other experts, take new parameters for them, which have no memory yet."""
        if list(expert_ids) != self.expert_ids:
            self.expert_ids = list(expert_ids)
            with generators_kept(), deferred_init():
                self._add_stacks()

    def _add_stacks(self) -> None:
        for name, (linears, rows, columns) in self._layout.items():
            self.add_stack(name, [rows, len(linears) * columns], True)
        for name, (linears, _, columns) in self._layout.items():
            self.add_stack(f"{name}_bias", [len(linears) * columns], self._has_bias)

    def add_stack(self, name: str, shape: list[int], is_wanted: bool) -> None:
        if not (is_wanted and self.expert_ids):
            setattr(self, name, None)
            return
        is_bias, (_, hidden, inner) = len(shape) == 1, self._layout["gate_up"]
        initializer = paddle.nn.initializer.Constant(0.0)
        if is_init_deferred() and not is_bias:  # the range of one `Linear`, and not of the stack
            initializer = paddle.nn.initializer.XavierUniform(hidden, inner)
        parameter = self.create_parameter(
            [len(self.expert_ids), *shape], None, paddle.get_default_dtype(), is_bias, initializer
        )
        setattr(self, name, parameter)

    def _draw(self, seed_for: Callable[[int], object], has_bias: bool) -> None:
        """Give each expert the values of a `SwiGLU` from its seed, one matrix at a time."""
        for row, expert_id in enumerate(self.expert_ids):
            seed_for(expert_id)
            for matrix, (linears, *shape) in self._layout.items():
                drawn = [
                    paddle.nn.Linear(*shape, bias_attr=None if has_bias else False) for _ in linears
                ]
                for name, kind in [(matrix, "weight"), (f"{matrix}_bias", "bias")][: 1 + has_bias]:
                    parts = [getattr(linear, kind).detach() for linear in drawn]
                    with without_amp():
                        values = paddle.concat(parts, -1).unsqueeze(0)
                    put_rows(getattr(self, name), row, values)

    def parts(self) -> dict[str, dict[str, Part]]:
        """For each parameter's name, its parts under their keys in a `MoELayer`'s `experts`."""
        found = {}
        for matrix, (linears, _, width) in self._layout.items():
            for name, kind, rows in (
                (matrix, "weight", [slice(None)]),
                (f"{matrix}_bias", "bias", []),
            ):
                if getattr(self, name) is not None:
                    found[name] = {
                        f"{expert_id}.{linear}.{kind}": (
                            i,
                            *rows,
                            slice(j * width, (j + 1) * width),
                        )
                        for i, expert_id in enumerate(self.expert_ids)
                        for j, linear in enumerate(linears)
                    }
        return found

    def adapt_keys(self, state: dict[str, Any], prefix: str) -> list[str]:
        """Stack what `state` has under `MoELayer`'s keys. As in Paddle, a part that is absent or of
        another shape gets a warning and keeps its values."""
        missing = []
        for name, parts in self.parts().items():
            if prefix + name in state or not any(prefix + key in state for key in parts):
                continue
            parameter = getattr(self, name)
            initialize(parameter)
            stack = state[prefix + name] = values_of(parameter)
            for key, part in ((prefix + key, part) for key, part in parts.items()):
                shape = list(stack[part].shape)
                if key not in state or list(state[key].shape) != shape:
                    found = (
                        f"has shape {list(state[key].shape)}" if key in state else "is not given"
                    )
                    warnings.warn(f"{key} {found}; expected {shape}. It is skipped.", stacklevel=4)
                    missing.append(key)
                    continue
                values = values_of(state.pop(key))
                if values.dtype != stack.dtype:
                    raise ValueError(f"{key} is {_dtype_of(values)}; expected {_dtype_of(stack)}")
                stack[part] = values
        return missing


def put_rows(stack: paddle.Tensor, first: int, rows: paddle.Tensor) -> None:
    """Overwrite a stack's rows from `first` on, with a tensor of its dtype and place."""
    row_view(stack.detach(), first, first + rows.shape[0]).copy_(rows, False)


def values_of(tensor: Any) -> NDArray[Any]:
    return read(tensor) if isinstance(tensor, paddle.Tensor) else np.asarray(tensor)


def _dtype_of(values: NDArray[Any]) -> str:
    return str(values.dtype).replace("uint16", "bfloat16")
