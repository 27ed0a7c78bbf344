"""Loads the compiled library: into Paddle, and as the module of csrc/bindings/direct.cc."""

from __future__ import annotations

from importlib.machinery import ExtensionFileLoader, ModuleSpec

from .. import _paddle
from .build.cache import ensure_library

LIBRARY = ensure_library()
_paddle.load_operators(str(LIBRARY))

_loader = ExtensionFileLoader("pmd_direct", str(LIBRARY))
direct = _loader.create_module(ModuleSpec(_loader.name, _loader, origin=_loader.path))
