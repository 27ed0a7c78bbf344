"""GPU architectures: which ones to compile for, and which code runs on which GPU."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ..._paddle import paddle
from .errors import BuildError

OLDEST = 70


class Architecture(NamedTuple):
    """A compute capability: 90 for sm_90.

    Code for a `specific` one, such as sm_90a, may use instructions that no other GPU has.
    """

    number: int
    specific: bool = False

    @classmethod
    def parse(cls, word: str) -> Architecture:
        """Read "9.0", "90", "9.0a" or "90a"."""
        return cls(int(word.rstrip("a").replace(".", "")), word.endswith("a"))

    def __str__(self) -> str:
        return f"{self.number}{'a' * self.specific}"

    def serves(self, wanted: Architecture) -> bool:
        """Ordinary machine code also runs on the later GPUs of its major version."""
        if self.specific:
            return self.number == wanted.number
        same_major = self.number // 10 == wanted.number // 10
        return same_major and self.number <= wanted.number and not wanted.specific


def wanted_architectures() -> list[Architecture]:
    """Those that PADDLE_CUDA_ARCH_LIST names, or else those of the visible GPUs."""
    listed = os.environ.get("PADDLE_CUDA_ARCH_LIST", "")
    words = re.findall(r"[^\s,;]+", listed)
    if not all(re.fullmatch(r"\d{1,2}\.?\da?", word) for word in words):
        raise BuildError(
            f"PADDLE_CUDA_ARCH_LIST is {listed!r}; expected a list such as '8.0 9.0' or '9.0a'"
        )
    wanted = {Architecture.parse(word) for word in words}
    if not wanted:
        cuda = paddle.device.cuda
        capabilities = (cuda.get_device_capability(i) for i in range(cuda.device_count()))
        wanted = {Architecture(10 * major + minor) for major, minor in capabilities}
    usable = sorted(one for one in wanted if one.number >= OLDEST)
    if wanted and not usable:
        raise BuildError(f"paddle_moe_dispatch needs sm_{OLDEST} or later; got sm_{max(wanted)}")
    return usable
