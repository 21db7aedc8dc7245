"""Which operators a worker can have, and what it has to import for them."""

import functools
import importlib.metadata
import sys
from importlib.machinery import PathFinder

from .program import CALL_OUT, Program

_TORCHS = frozenset("aten prim prims quantized _quantized mkldnn onednn mkl inductor sparse".split())


@functools.cache
def _module(name: str) -> str | None:
    """The module that registers a custom operator, if it can be imported by name. A node pack cannot."""
    from torch._library.custom_ops import OPDEFS

    namespace, packet, _ = name.split(".")
    definition = OPDEFS.get(f"{namespace}::{packet}")
    module = str(definition._init_fn.__module__) if definition else namespace
    package = sys.modules.get(top := module.partition(".")[0])
    found = PathFinder.find_spec(top) if package and top.isidentifier() and top != "__main__" else None
    return module if found and found.origin == getattr(package, "__file__", None) else None


def is_portable(name: str) -> bool:
    return name.partition(".")[0] in _TORCHS or _module(name) is not None


@functools.cache
def _release(module: str) -> str | None:
    try:
        return importlib.metadata.version(module.partition(".")[0])
    except importlib.metadata.PackageNotFoundError:
        return None


def releases_for(program: Program) -> list[str | None]:
    """Of the packages whose operators it calls. A graph may have spelled those out, as they were in another."""
    return list(map(_release, modules_for(program)))


def modules_for(program: Program) -> list[str]:
    names = {name for name, *_ in program.ops if name != CALL_OUT and name.partition(".")[0] not in _TORCHS}
    return sorted(set(filter(None, map(_module, names))))
