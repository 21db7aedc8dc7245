"""The Python API, for diffusers pipelines and for any torch module."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from .errors import KilnError
from .hosts import attach, saving
from .hosts.console import Console
from .hosts.diffusers import arguments
from .hosts.diffusers.folder import load_pipe, save_pipe
from .hosts.diffusers.host import HOST
from .hosts.diffusers.pipeline import compile_pipe, uncompile_pipe
from .options import OptionError
from .report import text as reporting
from .runtime.engine import DEFAULT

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
    "wait_until_built",
]

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def compile_module(module: ModuleT, *, options: arguments.GivenOptions = None) -> ModuleT:
    """Graphs are built when the module is called with gradients off. Returns the same module."""
    _check_module(module)
    chosen, console = arguments.read(options), Console()
    if not attach.steps_aside(module, console):
        attach.attach(module, HOST, chosen, console)
    return module


def uncompile_module(module: ModuleT) -> ModuleT:
    """Undoes `compile_module`. Returns the same module."""
    _check_module(module)
    attach.detach(module)
    return module


def wait_until_built(timeout: float | None = None) -> bool:
    """Waits for the graphs that are built ahead or in the background. Returns False if `timeout` seconds pass first."""
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
        raise OptionError(f"timeout is {timeout!r}. Leave it out, or set it to a number of seconds.")
    return saving.wait_until_built(DEFAULT, DEFAULT.models(), math.inf if timeout is None else timeout)


def free_cache(*, disk: bool = False) -> dict[str, int]:
    """Empties the pool and drops the loaded graphs, and with `disk` the automatic cache. Returns what was freed."""
    return DEFAULT.free(arguments.switch("disk", disk), may_be_helper=True)


def status() -> dict[str, Any]:
    """Counters, loaded graphs, the latest fallbacks, and the use of memory and disk."""
    return DEFAULT.status()


def report(recent_runs: Iterable[str] = ()) -> str:
    """The status as text for people, with a line for each of `recent_runs`."""
    return reporting.report(status(), recent_runs)


def _check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise OptionError(f"{type(module).__name__} is not a torch module. For a pipeline, use kiln.compile_pipe.")
