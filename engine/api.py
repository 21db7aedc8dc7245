"""The Python API for any torch module."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from . import attach
from .host import Host
from .options import Options
from .report import report
from .runtime import memory
from .runtime.model import Setup
from .status import status

__all__ = ["compile_module", "free_cache", "report", "status", "uncompile_module"]

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def compile_module(module: ModuleT, *, options: Mapping[str, Any] | None = None) -> ModuleT:
    """Graphs are built when the module is called with gradients off. Returns the same module."""
    attach.attach(module, Host(), Setup(Options(**options or {})), lambda *_: None)
    return module


def uncompile_module(module: ModuleT) -> ModuleT:
    attach.detach(module)
    return module


def free_cache(*, disk: bool = False) -> dict[str, int]:
    """Empties the pool and drops the loaded graphs, and with `disk` the automatic cache. Returns what was freed."""
    return memory.free(disk)
