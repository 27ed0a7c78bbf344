"""From a model's `config.json` to its family and the layer's arguments."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ... import _arguments as check
from .families import MODEL_FAMILIES, SIZE_KEYS, ModelFamily, spellings

Config = Mapping[str, Any]

_SIZE = partial(check.integer, low=1)
_COUNT = partial(check.integer, low=0)
# The layer checks these too, but its errors would not name the config's key.
_CHECKS: dict[str, Callable[[Any, str], object]] = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "top_k"], _SIZE),
    **dict.fromkeys(["num_groups", "top_groups"], _SIZE),
    **dict.fromkeys(["num_shared_experts", "shared_intermediate_size"], _COUNT),
    "num_experts": partial(_SIZE, high=check.MAX_EXPERTS),
    "routed_scale": check.number,
    "renormalize": check.flag,
}
_MEANING_OF_NULL = {
    **dict.fromkeys(["num_groups", "top_groups"], 1),
    **dict.fromkeys(["num_shared_experts", "shared_intermediate_size"], 0),
    "renormalize": False,
}


def text_config(config: Config, changes: Config) -> Config:
    """The language model's part of a config, which a multimodal model nests."""
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        return {**config, **changes}
    outer = {key: config[key] for key in ("model_type", "quantization_config") if config.get(key)}
    if _is_known(nested.get("model_type")):
        outer.pop("model_type", None)
    return {**nested, **outer, **changes}


def _is_known(model_type: Any) -> bool:
    return isinstance(model_type, str) and model_type in MODEL_FAMILIES


def family_of(config: Config) -> ModelFamily:
    if not _is_known(model_type := config.get("model_type")):
        raise ValueError(
            f"config.json has {_entry('model_type', model_type)}; expected one of"
            f" {', '.join(MODEL_FAMILIES)}. Add other families to MODEL_FAMILIES."
        )
    family = MODEL_FAMILIES[str(model_type)]
    if not isinstance(family, ModelFamily):
        raise TypeError(
            f"MODEL_FAMILIES[{model_type!r}] is of type {type(family).__name__};"
            " expected a ModelFamily"
        )
    return family


def require_known(changes: Config, stored: Config, family: ModelFamily) -> None:
    """A misspelt key would change nothing."""
    read = ["model_type", "quantization_config", *family.choices]
    read += [
        key for keys in {**SIZE_KEYS, **family.config_keys}.values() for key in spellings(keys)
    ]
    for key in changes:
        if key not in stored and key not in read:
            raise ValueError(
                f"config has {key!r}, which config.json lacks; this family reads {', '.join(read)}"
            )


def layer_arguments(config: Config, family: ModelFamily) -> dict[str, Any]:
    """`FusedMoE`'s arguments for a block of this model."""
    arguments = {"renormalize": True, **family.options}
    for name, keys in {**SIZE_KEYS, **family.config_keys}.items():
        found = {key: config[key] for key in spellings(keys) if key in config}
        if found:
            arguments[name] = _value_for(name, found)
        elif name in SIZE_KEYS and name not in arguments:
            raise ValueError(f"config.json lacks {' or '.join(spellings(keys))}")
    for key, choices in family.choices.items():
        usual = {key: next(iter(choices))}
        value = usual[key] if config.get(key) is None else config[key]
        if value not in list(choices):  # a list, since the value may not be hashable
            raise ValueError(
                f"config.json has {_entry(key, value)}, which FusedMoE cannot run; expected"
                f" {' or '.join(map(json.dumps, choices))}. Pass config={usual} to override it."
            )
        arguments |= choices[value]
    if count := arguments.pop("num_shared_experts", 0):
        arguments["shared_intermediate_size"] = count * arguments["intermediate_size"]
    if not arguments.get("shared_intermediate_size"):
        arguments.pop("shared_gate", None)
    return arguments


def _value_for(name: str, found: dict[str, Any]) -> Any:
    (key, value), *others = ({k: v for k, v in found.items() if v is not None} or found).items()
    for other in others:
        if other[1] != value:
            raise ValueError(
                f"config.json has {_entry(key, value)} and {_entry(*other)}; expected one value"
            )
    if value is None and name in _MEANING_OF_NULL:
        return _MEANING_OF_NULL[name]
    try:
        if name in _CHECKS:
            _CHECKS[name](value, key)
    except (TypeError, ValueError) as error:
        raise ValueError(f"config.json has {_entry(key, value)}: {error}") from None
    return value


def _entry(key: str, value: Any) -> str:
    return f'"{key}": {json.dumps(value, default=repr)}'
