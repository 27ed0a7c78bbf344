"""One MoE block of a published model: its weights in the layer's layout, and back."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import _arguments as check
from . import names
from .config import Config, family_of, layer_arguments, require_known, text_config
from .encodings import BLOCK, Encodings, Float8, Weight
from .families import spellings
from .folder import ModelFolder
from .names import Link

Part = tuple[str, "int | None"]
"""A key of the layer's `state_dict`, with an expert's id if that tensor is a stack."""

_DEQUANTIZED = "bfloat16"
_STRIP = 64


class Origin(NamedTuple):
    """What a layer keeps of its source, to give its weights back in that form."""

    prefix: str
    asked_as: str | int
    links: Sequence[Link]
    dtypes: Mapping[str, str]  # by the links' names
    unused: Mapping[str, NDArray[Any]]  # what is stored of a shared expert of no width

    def name_for(self, prefix: str | int | None) -> str:
        if prefix is None or (prefix := checked_prefix(prefix)) == self.asked_as:
            return self.prefix
        return names.in_layer(self.prefix, prefix) if isinstance(prefix, int) else prefix

    def arrays(
        self, parts: Iterable[tuple[Part, NDArray[Any]]], dtype: str | None
    ) -> dict[str, NDArray[Any]]:
        """The stored tensors, by their names within the block, from every part of the layer."""
        links, arrays = _by_part(self.links), {}
        for part, values in parts:
            for link in links.get(part, []):
                if link.name not in arrays:
                    is_kept = dtype is None or link.key == "router.selection_bias"
                    arrays[link.name] = np.empty(
                        link.shape, self.dtypes[link.name] if is_kept else dtype
                    )
                stored = arrays[link.name][link.at]
                target = stored.T if link.is_transposed else stored
                for theirs, ours in link.columns:
                    _copy(target[..., theirs], _cast(values[..., ours], stored.dtype, link.name))
        unused = {name: one.astype(dtype or one.dtype) for name, one in self.unused.items()}
        return {name: arrays[name] for name in self.dtypes} | unused


class PublishedBlock:
    """A block whose config and headers have been checked. No weight is read until it is asked for.

    Attributes:
        arguments: `FusedMoE`'s.
        origin: what the layer needs for `to_pretrained`.
    """

    def __init__(self, path: str | os.PathLike[str], prefix: str | int, changes: Config) -> None:
        folder, asked_as = ModelFolder(path), checked_prefix(prefix)
        config = text_config(folder.config, changes)
        family = family_of(config)
        require_known(changes, text_config(folder.config, {}), family)
        self.arguments = arguments = layer_arguments(config, family)
        encodings = Encodings(folder, config)
        block = names.find_block(folder.files, family, asked_as)
        stored = {name for name in folder.files if name.startswith(f"{block}.")}

        biases = [one for one in spellings(family.selection_bias) if f"{block}.{one}" in stored]
        shapes = {one: folder.header(f"{block}.{one}").shape for one in biases}
        outer = list(names.outer_links(family, arguments, shapes))
        is_stacked = any(name.startswith(f"{block}.experts.gate_up_proj") for name in stored)
        layout = names.stacked_links if is_stacked else names.separate_links
        links = [*outer, *layout(family, arguments)]
        self._links = _by_part(links)
        self._weights: dict[str, Weight] = {
            name: encodings.find(f"{block}.{name}", shape)
            for name, shape in {link.name: link.shape for link in links}.items()
        }
        spare = stored.difference(*(one.tensors for one in self._weights.values()))
        unused = {
            name.removeprefix(f"{block}."): folder.read(name)
            for name in sorted(spare)
            if 0 in folder.header(name).shape or name == f"{block}.{family.shared_gate}.weight"
            if not arguments.get("shared_intermediate_size")
        }
        if spare := spare - {f"{block}.{name}" for name in unused}:
            raise ValueError(
                f"the model has {min(spare)}, which a {config['model_type']} block of this"
                " config.json has no use for"
            )

        self._is_quantized = any(one.dtype is None for one in self._weights.values())
        if self._is_quantized and family.inputs_first:  # Llama-4 is unstacked only to be quantised
            links = [*outer, *names.stacked_links(family, arguments)]
        dtypes = {name: one.dtype for name, one in self._weights.items()}
        written = {link.name: dtypes.get(link.name) or _DEQUANTIZED for link in links}
        self.origin = Origin(block, asked_as, links, written, unused)

    def dtypes(self, dtype: str | None) -> dict[str, str]:
        """For each of the layer's keys, given the dtype that was asked for.

        The selection bias is float32. So is a router that is stored so beside narrower experts,
        since rounding it would change its choices.
        """
        stored: dict[str, dict[str, str]] = {"router": {}, "experts": {}}  # a name for each dtype
        for link in self.origin.links:
            if link.key != "router.selection_bias":
                kind = "router" if link.key.startswith("router.") else "experts"
                stored[kind].setdefault(self.origin.dtypes[link.name], link.name)
        routers, experts = stored["router"], stored["experts"]
        if dtype is None and not self._is_quantized and len(experts) > 1:
            found = " and ".join(f"{name} is {one}" for one, name in experts.items())
            raise ValueError(f"in {self.origin.prefix}, {found}; pass the dtype to load them as")
        dtype = dtype or (_DEQUANTIZED if self._is_quantized else next(iter(experts)))
        is_apart = dtype != "float64" and not routers.keys() <= experts.keys()
        special = dict.fromkeys(["router.weight", "router.bias"], "float32" if is_apart else dtype)
        special["router.selection_bias"] = "float32"
        return {key: special.get(key, dtype) for key, _ in self._links}

    def read(self, part: Part, out: NDArray[Any]) -> None:
        """Fill `out`, which has the part's shape in the layer, and any float dtype."""
        for link in self._links[part]:
            stored = self._weights[link.name].read(link.at)
            values = _cast(stored, out.dtype, f"{self.origin.prefix}.{link.name}")
            for theirs, ours in link.columns:
                _copy(out[..., ours], (values.T if link.is_transposed else values)[..., theirs])

    def read_float8(self, part: Part) -> Float8 | None:
        """An expert's matrix as it is stored: codes `[O, C]`, and a scale for each 128 x 128.
        None if it is not stored so, or if one such block would span the gate and the rest."""
        pairs = []
        for link in self._links[part]:
            read, (theirs, ours) = self._weights[link.name].read_float8, link.columns[0]
            if read is None or theirs != slice(None) or (ours.start or 0) % BLOCK:
                return None
            pairs.append([one if link.is_transposed else one.T for one in read(link.at)])
        codes, scales = (np.ascontiguousarray(np.concatenate(one)) for one in zip(*pairs))
        return codes, scales


def checked_prefix(prefix: Any) -> str | int:
    if isinstance(prefix, str):
        if not (name := prefix.rstrip(".")):
            raise ValueError(f"prefix is {prefix!r}; expected a block's name or a layer's index")
        return name
    if not hasattr(prefix, "__index__"):
        raise TypeError(
            f"prefix is of type {type(prefix).__name__}; expected a block's name or a layer's index"
        )
    return check.integer(prefix, "prefix", 0)


def _by_part(links: Iterable[Link]) -> dict[Part, list[Link]]:
    found = defaultdict(list)
    for link in links:
        found[link.key, link.expert].append(link)
    return dict(found)


def _cast(values: NDArray[Any], dtype: Any, name: str) -> NDArray[Any]:
    """Float16 is the one dtype whose range a published weight can pass."""
    with np.errstate(over="ignore"):
        cast = values.astype(dtype, copy=False)
    may_overflow = cast is not values and cast.dtype == np.float16
    if may_overflow and np.isfinite(values[np.isinf(cast)]).any():
        raise ValueError(f"{name} has values beyond float16's range; pass another dtype")
    return cast


def _copy(target: NDArray[Any], values: NDArray[Any]) -> None:
    """Copy bits. A transposition goes in strips, whose rows stay in the cache."""
    bits = f"u{target.itemsize}"
    target, values = target.view(bits), values.view(bits)
    if target.strides[0] < target.strides[-1]:
        target, values = target.T, values.T
    step = _STRIP if values.strides[0] < values.strides[-1] else target.shape[-1]
    for first in range(0, target.shape[-1], step):
        target[..., first : first + step] = values[..., first : first + step]
