"""Where a model's blocks are, and which stored tensor each of the layer's comes from."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from .families import ModelFamily, spellings

_ALL = slice(None)
# The decoder's layers, and not those of a vision tower or of a head that predicts further tokens.
_IN_LAYER = re.compile(r"(?:(?:language_model|model)\.)*layers\.(\d+)\.")


class Link(NamedTuple):
    """A stored tensor, or one expert's part of a stored stack, and its place in the layer."""

    name: str  # within the block
    shape: tuple[int, ...]  # of the whole stored tensor
    key: str  # in the layer's `state_dict`
    expert: int | None = None
    at: tuple[int, ...] = ()  # the index of this part in the stored tensor
    is_transposed: bool = False
    columns: tuple[tuple[slice, slice], ...] = ((_ALL, _ALL),)  # the stored ones, and the layer's


def find_block(names: Collection[str], family: ModelFamily, prefix: str | int) -> str:
    """The stored name of the block that a name or a layer's index stands for."""
    router = f".{family.router}.weight"
    blocks = [name.removesuffix(router) for name in names if name.endswith(router)]
    if isinstance(prefix, int):
        what = f"layer {prefix}"
        matches = [block for block in blocks if _layer_of(block) == prefix]
        inside = [name for name in names if _layer_of(name) == prefix]
    else:
        what, (parent, _, last) = prefix, prefix.rpartition(".")
        others = spellings(family.block) if last in spellings(family.block) else []
        aliases = [prefix, *(f"{parent}.{one}" for one in others)]
        matches = [one for one in aliases if one in blocks][:1]
        inside = [name for name in names if name.startswith(f"{prefix}.")]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"{what} may be {' or '.join(sorted(matches))}; pass one as the prefix")
    if not inside:
        problem = f"the model has no {what}"
    elif any(".experts." in name for name in inside):
        problem = f"{what} has experts, but no {router[1:]} of its own"
    else:
        problem = f"{what} is dense: it has no experts"
    blocks.sort(key=lambda block: (_layer_of(block) is None, _layer_of(block), block))
    shown = blocks if len(blocks) < 5 else [*blocks[:3], "...", blocks[-1]]
    raise ValueError(f"{problem}. The MoE blocks are: {', '.join(shown) or 'none'}")


def _layer_of(name: str) -> int | None:
    found = _IN_LAYER.match(name)
    return int(found[1]) if found else None


def in_layer(block: str, index: int) -> str:
    """The name of the same block in another layer."""
    if not (found := _IN_LAYER.match(block)):
        raise ValueError(f"{block} is in no numbered layer; pass the block's name as the prefix")
    return f"{block[: found.start(1)]}{index}{block[found.end(1) :]}"


def outer_links(
    family: ModelFamily, arguments: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[Link]:
    """For the router and the shared expert. `shapes` has those of the selection bias's names."""
    hidden, count = arguments["hidden_size"], arguments["num_experts"]
    yield Link(f"{family.router}.weight", (count, hidden), "router.weight", is_transposed=True)
    if arguments.get("router_bias"):
        yield Link(f"{family.router}.bias", (count,), "router.bias")
    if arguments.get("selection_bias"):
        name = next(iter(shapes), spellings(family.selection_bias)[0])
        if len(shapes.get(name, ())) == 2:  # ERNIE has a row for each modality
            yield Link(name, (1, count), "router.selection_bias", at=(0,))
        else:
            yield Link(name, (count,), "router.selection_bias")
    if inner := arguments.get("shared_intermediate_size"):
        for theirs, ours in zip(family.projections, ModelFamily.projections):
            shape = (hidden, inner) if ours == "down_proj" else (inner, hidden)
            name, key = f"{family.shared_expert}.{theirs}.weight", f"shared_experts.{ours}.weight"
            yield Link(name, shape, key, is_transposed=True)
    if arguments.get("shared_gate"):
        name = f"{family.shared_gate}.weight"
        yield Link(name, (1, hidden), "shared_gate.weight", is_transposed=True)


def separate_links(family: ModelFamily, arguments: Mapping[str, Any]) -> Iterator[Link]:
    """For experts that are stored as three `torch.nn.Linear`s each."""
    hidden, inner = arguments["hidden_size"], arguments["intermediate_size"]
    places = [
        ("gate_up", (inner, hidden), slice(0, inner)),
        ("gate_up", (inner, hidden), slice(inner, None)),
        ("down", (hidden, inner), _ALL),
    ]
    for expert in range(arguments["num_experts"]):
        for linear, (key, shape, ours) in zip(family.projections, places):
            name, columns = f"experts.{expert}.{linear}", ((_ALL, ours),)
            yield Link(f"{name}.weight", shape, f"experts.{key}", expert, (), True, columns)
            if arguments.get("expert_bias"):
                key = f"experts.{key}_bias"
                yield Link(f"{name}.bias", shape[:1], key, expert, columns=columns)


def stacked_links(family: ModelFamily, arguments: Mapping[str, Any]) -> Iterator[Link]:
    """For experts that are stored in two stacks."""
    hidden, inner = arguments["hidden_size"], arguments["intermediate_size"]
    count, is_transposed = arguments["num_experts"], not family.inputs_first
    same = ((_ALL, _ALL),)
    in_turns = (slice(0, None, 2), slice(0, inner)), (slice(1, None, 2), slice(inner, None))
    for key, inputs, outputs, columns in (
        ("experts.gate_up", hidden, 2 * inner, in_turns if family.interleaved else same),
        ("experts.down", inner, hidden, same),
    ):
        shape = (count, outputs, inputs) if is_transposed else (count, inputs, outputs)
        for expert in range(count):
            part = expert, (expert,)
            yield Link(f"{key}_proj", shape, key, *part, is_transposed, columns)
            if arguments.get("expert_bias"):
                name = f"{key}_proj_bias"
                yield Link(name, (count, outputs), f"{key}_bias", *part, False, columns)
