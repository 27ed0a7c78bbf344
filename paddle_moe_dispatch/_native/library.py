"""Loads the core library: into Paddle, and as the module of csrc/bindings/direct.cc.

The core asks for any other module when an operator first needs it; see csrc/ops/modules.h.
"""

from __future__ import annotations

import ctypes
import os
from importlib.machinery import ExtensionFileLoader, ModuleSpec

from .. import _paddle
from .._paddle.tracing import unseen_by_tracer
from .build.cache import Libraries

_libraries = Libraries()
LIBRARY = _libraries.ensure("core")
_paddle.load_operators(str(LIBRARY))

_loader = ExtensionFileLoader("pmd_direct", str(LIBRARY))
direct = _loader.create_module(ModuleSpec(_loader.name, _loader, origin=_loader.path))


@unseen_by_tracer
def _find_module(name: bytes, answer: int, capacity: int) -> bool:
    """The `ModuleFinder` of csrc/ops/modules.h. Any thread may call it; ctypes takes the GIL."""
    try:
        found, text = True, os.fsencode(_libraries.ensure(name.decode()))
    except BaseException as error:  # ctypes would only print it, and that goes for Ctrl-C too
        found, text = False, f"{type(error).__name__}: {error}".encode("ascii", "replace")
    text = text[: capacity - 1] + b"\0"
    ctypes.memmove(answer, text, len(text))
    return found


_ModuleFinder = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)
_finder = _ModuleFinder(_find_module)
ctypes.CDLL(str(LIBRARY)).pmd_set_module_finder(_finder)
