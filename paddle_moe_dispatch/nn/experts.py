"""A rank's experts: how they are made, and how they run on dispatched rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .. import _arguments as check
from .._native.tensors import zeros
from .._paddle import paddle, without_amp
from .._paddle.tracing import eager_only, untraced
from ..dispatch.handle import Dispatched
from ..ops.permutation import unpermute
from ..ops.route import routemap_digest
from ..ops.shapes import cast
from .gradients import attach
from .seeds import Seeds, draw_later_from_here, generators_kept, own_seeds


class SwiGLU(paddle.nn.Layer):
    """The default expert: `down_proj(silu(gate_proj(x)) * up_proj(x))`, with no biases.

    Args:
        hidden_size: the width of the input and the output.
        intermediate_size: the width between them.

    Returns:
        When called on `[..., H]`: `[..., H]`.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> pmd.SwiGLU(2, 8)(paddle.zeros([1, 2])).abs().tolist()
        [[0.0, 0.0]]
    """

    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        outer = check.integer(hidden_size, "hidden_size", 1)
        inner = check.integer(intermediate_size, "intermediate_size", 1)
        self.gate_proj = paddle.nn.Linear(outer, inner, bias_attr=False)
        self.up_proj = paddle.nn.Linear(outer, inner, bias_attr=False)
        self.down_proj = paddle.nn.Linear(inner, outer, bias_attr=False)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.down_proj(paddle.nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class _Recipe:
    """The function that makes an expert. A pickle leaves it out, since it may be a lambda, and only
    a layer on one rank can be pickled, whose experts never move."""

    def __init__(self, make: Callable[[int], paddle.nn.Layer]) -> None:
        self.make = make

    def __deepcopy__(self, memo: object) -> _Recipe:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()


class ExpertsById(paddle.nn.LayerDict):
    """Experts under their global ids, so that a parameter's path is the same on any rank."""

    has_idle_rank = False  # whether a rank of the group holds no expert

    def __init__(self, seeds: Seeds, make_expert: Callable[[int], paddle.nn.Layer]) -> None:
        super().__init__()
        self._seeds, self._recipe = seeds, _Recipe(make_expert)

    def make(self, expert_id: int) -> paddle.nn.Layer:
        """A new expert, from a seed of its own."""
        with generators_kept():
            self._seeds(expert_id)
            expert = self._recipe.make(expert_id)
            if not isinstance(expert, paddle.nn.Layer):
                raise TypeError(
                    f"experts({expert_id}) is of type {type(expert).__name__};"
                    " expected a paddle.nn.Layer"
                )
            draw_later_from_here(expert.parameters())
        return expert

    def hold(self, expert_ids: Sequence[int]) -> None:
        """Keep those of these experts that are here, make the others, and drop the rest."""
        held = {str(e): self[str(e)] if str(e) in self else self.make(e) for e in expert_ids}
        for key in held.keys() - self.keys() if not self.training else ():
            for layer in held[key].sublayers(include_self=True):
                layer.training = False  # `eval` would also switch the mode of the whole process
        self.clear()
        for key, expert in held.items():
            self[key] = expert

    def apply(self, fn: Callable[[paddle.nn.Layer], None]) -> ExpertsById:
        """What `fn` draws for an expert comes from a seed of that expert's own."""
        with self._seeds.renewed(self.has_idle_rank) as seed_for:
            for expert_id, expert in self.items():
                seed_for(int(expert_id))
                expert.apply(fn)
        fn(self)
        return self


def make_experts(
    make_expert: Callable[[int], paddle.nn.Layer], expert_ids: Sequence[int]
) -> ExpertsById:
    with own_seeds() as seed_for:
        experts = ExpertsById(seed_for, make_expert)
        experts.hold(expert_ids)
    return experts


@untraced
def scale_rows(rows: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
    """`rows [N, H]` times `weights [N]`, rounded once.

    It is a weighted sum of one slot a row. Unlike Paddle's product, that takes N = 0, and float32
    weights beside half precision.
    """
    count = rows.shape[0]
    ids = paddle.zeros_like(weights, "int32") if count else zeros([0], paddle.int32, rows.place)
    ids.stop_gradient = True
    return unpermute(rows, routemap_digest(ids, 1, max_rows=count if count >= 0 else None), weights)


@eager_only
def scale_tokens(sent: Dispatched) -> None:
    """Multiply what a dispatch brought by its weights."""
    sent.tokens = scale_rows(sent.tokens, sent.weights)


@untraced
def run_experts(
    experts: Sequence[paddle.nn.Layer], sent: Dispatched, alignment: int
) -> paddle.Tensor:
    """Each expert's output on its rows, in the shape and dtype of `sent.tokens`.

    A rank with no rows cannot learn what dtype other ranks' experts give under AMP, so all ranks
    return the tokens' own.
    """
    if not paddle.in_dynamic_mode():
        return _trace_experts(experts, sent)
    tokens: paddle.Tensor = sent.tokens
    sizes = [-(-count // alignment) * alignment for count in sent.tokens_per_expert_list]
    busy = [(expert, size) for expert, size in zip(experts, sizes) if size]
    idle = [one for expert, size in zip(experts, sizes) if not size for one in expert.parameters()]
    num_rows, width = tokens.shape
    if not busy:
        with without_amp():
            return attach(zeros([num_rows, width], tokens.dtype, tokens.place), idle, 0.0)
    spare = num_rows - sum(sizes)  # a transport may fix the number of rows
    with without_amp():
        chunks = paddle.split(tokens, [size for _, size in busy] + [spare] * (spare > 0))
    outputs = [_run(expert, chunk) for (expert, _), chunk in zip(busy, chunks)]
    if spare:
        outputs.append(paddle.zeros([spare, width], tokens.dtype))
    with without_amp():
        outputs[0] = attach(outputs[0], idle, 0.0)
        return paddle.concat(outputs)


def _run(expert: paddle.nn.Layer, rows: paddle.Tensor) -> paddle.Tensor:
    output = expert(rows)
    fits = [found == size or -1 in (found, size) for found, size in zip(output.shape, rows.shape)]
    if output.ndim != 2 or not all(fits):
        raise ValueError(
            f"an expert gave shape {list(output.shape)}; expected its input's, {list(rows.shape)}"
        )
    return cast(output, rows.dtype)


def _trace_experts(experts: Sequence[paddle.nn.Layer], sent: Dispatched) -> paddle.Tensor:
    """`run_experts` in a static program, where only the device knows the counts.

    Paddle's kernels fail on no rows, so each expert takes one row too many, which is then dropped.
    """
    tokens: paddle.Tensor = sent.tokens
    rows = paddle.concat([tokens, paddle.zeros([1, tokens.shape[1]], tokens.dtype)])
    offsets = sent.expert_offsets
    outputs = []
    for i, expert in enumerate(experts):
        chunk = paddle.slice(rows, [0], offsets[i : i + 1], offsets[i + 1 : i + 2] + 1)
        outputs.append(_run(expert, chunk.reshape([-1, tokens.shape[1]])))
    positions = paddle.arange(paddle.shape(tokens)[0], dtype="int32")
    return paddle.gather(paddle.concat(outputs), positions + sent.expert_indices.clip(min=0))
