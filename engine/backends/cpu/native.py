"""Loads a CPU graph from its own bytes, with no compiler and none of Inductor's folders."""

import ctypes
import functools
import hashlib
import importlib.abc
import importlib.util
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ... import settings
from . import kernels, pool, widen

_C_TYPES = {"pointer": ctypes.c_void_p, "int64_t": ctypes.c_int64, "float": ctypes.c_float, "double": ctypes.c_double}
_SOFT_PAUSE = 1

# Native libraries cannot be unloaded safely, so each is loaded once and then reused.
_libraries: dict[str, ctypes.CDLL] = {}


def _end_openmp_threads() -> None:
    """GNU OpenMP would wait for them in a forked child, and graphs use threads for work where torch uses none."""
    for library in list(_libraries.values()):
        if pause := getattr(library, "omp_pause_resource_all", None):
            pause(_SOFT_PAUSE)
            return


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_openmp_threads)


def open_library(binary: bytes) -> ctypes.CDLL:
    name = hashlib.sha256(binary).hexdigest()[:16]
    if name not in _libraries:
        try:
            _libraries[name] = _open_in(None, name, binary)
        except OSError:
            # Containers often forbid running anything from the temporary folder.
            _libraries[name] = _open_in(settings.cache_dir(), name, binary)
    return _libraries[name]


def _open_in(parent: Path | None, name: str, binary: bytes) -> ctypes.CDLL:
    folder = tempfile.mkdtemp(prefix="kiln-", dir=parent)
    try:
        path = Path(folder) / f"{name}.so"
        path.write_bytes(binary)
        return ctypes.CDLL(str(path))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def bind(library: ctypes.CDLL, name: str, types: list[str]) -> Callable[..., None]:
    """A function that takes tensors for pointers. The native one returns an error message or null."""
    native = ctypes.CFUNCTYPE(ctypes.c_char_p, *map(_C_TYPES.__getitem__, types))((name, library))
    vars(function := _caller(tuple(types))(native))["native"] = native
    return function


@functools.cache
def _caller(types: tuple[str, ...]) -> Callable[[Any], Callable[..., None]]:
    """Written out for each list of types, because a loop over the arguments takes longer than a small kernel."""
    names = [f"a{index}" for index in range(len(types))]
    passed = [f"{name}.data_ptr()" if kind == "pointer" else name for name, kind in zip(names, types, strict=True)]
    source = f"lambda function: lambda {', '.join(names)}: check(function({', '.join(passed)}))"
    return eval(source, {"check": _check})  # type: ignore[no-any-return]


def _check(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(error.decode(errors="replace"))


class _Source(importlib.abc.InspectLoader):
    def __init__(self, text: str) -> None:
        self._text = text

    def get_source(self, fullname: str) -> str:
        return self._text

    def is_package(self, fullname: str) -> bool:
        return False


def load(code: dict[str, Any], other_kernels: dict[str, Any]) -> Callable[[list[Any]], Any]:
    """The module is in no registry, so it goes when the returned function does."""
    binaries = dict(code["libraries"])
    for name, helper in (("pool", pool), ("widen", widen)):
        if (binary := binaries.pop(name, None)) and not helper.exists():
            with suppress(OSError):
                helper.adopt(open_library(binary))
    libraries = {name: open_library(binary) for name, binary in binaries.items()}
    spec = importlib.util.spec_from_loader("kiln_graph", _Source(code["wrapper"]))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    functions = {name: bind(libraries[library], name, types) for name, (library, types) in code["functions"].items()}
    vars(module).update(
        functions, kernels=kernels.Kernels(functions), **other_kernels, **pickle.loads(code["constants"])
    )
    spec.loader.exec_module(module)
    return module.call  # type: ignore[no-any-return]
