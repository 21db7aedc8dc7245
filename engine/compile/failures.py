"""Graphs that the compiler has rejected, kept in the cache so that a restart does not wait for the same answer."""

import time

from ..backends.base import Backend
from ..errors import CompileError
from ..ir.program import digest
from ..store import cache

# No graph's name has a hyphen this early.
_PREFIX = "f-"
# A compiler does not always say that the cause was the machine's, so no rejection stands for good.
_KEPT_S = 24 * 3600


def _entry(backend: Backend, name: str) -> str:
    # A generic graph's full name depends on the sizes that it was traced at.
    return _PREFIX + digest(*name.partition("-")[:2], backend.toolchain())


def remember(backend: Backend, name: str, error: CompileError) -> None:
    backend.cache.write(_entry(backend, name), f"{time.time():.0f} {error}".encode(errors="replace"))


def recall(backend: Backend, name: str) -> CompileError | None:
    """For a graph's name, or the prefix of generic ones."""
    when, _, reason = (backend.cache.read(_entry(backend, name)) or b"0").decode().partition(" ")
    return CompileError(reason) if time.time() - int(when) < _KEPT_S else None


def forget_all() -> None:
    cache.remove_all(_PREFIX)
