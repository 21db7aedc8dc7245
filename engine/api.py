"""The Python API, for diffusers pipelines and for any torch module."""

from typing import TypeVar

from torch import nn

from . import attach
from .console import Console
from .diffusers import arguments
from .diffusers.folder import load_pipe, save_pipe
from .diffusers.host import HOST
from .diffusers.pipeline import compile_pipe, uncompile_pipe
from .errors import KilnError
from .options import OptionError
from .report import report
from .runtime import memory
from .status import status

__all__ = [
    "KilnError",
    "compile_module",
    "compile_pipe",
    "free_cache",
    "load_pipe",
    "report",
    "save_pipe",
    "status",
    "uncompile_module",
    "uncompile_pipe",
]

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def compile_module(module: ModuleT, *, options: arguments.GivenOptions = None) -> ModuleT:
    """Graphs are built when the module is called with gradients off. Returns the same module."""
    _check_module(module)
    attach.check(module, type(module).__name__)
    attach.attach(module, HOST, arguments.read(options), Console())
    return module


def uncompile_module(module: ModuleT) -> ModuleT:
    """Undoes `compile_module`. Returns the same module."""
    _check_module(module)
    attach.detach(module)
    return module


def free_cache(*, disk: bool = False) -> dict[str, int]:
    """Empties the pool and drops the loaded graphs, and with `disk` the automatic cache. Returns what was freed."""
    return memory.free(disk)


def _check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise OptionError(f"{type(module).__name__} is not a torch module. For a pipeline, use kiln.compile_pipe.")
