"""Builds C++ in the worker, with Inductor's flags for this machine and its precompiled header."""

import functools
import os
import re
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ...ir.program import digest
from ...private import (
    CppCodeCache,
    CppCompileError,
    CppPythonBindingsCodeCache,
    VecISA,
    codecache,
    config,
    valid_vec_isa_list,
)
from ...store.cache import Cache
from ...store.sources import source_hash
from .facts import processor

# Kiln's own libraries use parts of torch that Inductor's kernels do not link against.
_TORCH = ("-lc10", "-ltorch_cpu")
_LINK = {"linux": ("-Wl,--no-as-needed", *_TORCH), "darwin": _TORCH}.get(sys.platform, ())
# Debug information and warnings are of no use here, and the first would double each graph's size.
_QUIET = () if sys.platform == "win32" else ("-g0", "-w")
# Libraries that the server itself uses. They come to it with every graph.
HELPERS = ("pool", "widen")
_background = ThreadPoolExecutor(1)


class _Library(CppCodeCache):
    cache: dict[str, Any] = {}  # noqa: RUF012
    cpp_compile_command_flags = CppPythonBindingsCodeCache.cpp_compile_command_flags

    @classmethod
    def _get_uncompiled_header(cls, device: str) -> str | None:
        return CppPythonBindingsCodeCache._get_uncompiled_header(device)

    @classmethod
    def _load_library(cls, path: str, key: str) -> Any:
        return Path(path).read_bytes()


def compile_library(source: str) -> bytes:
    return _Library.load(source, "cpu", extra_flags=(*_QUIET, *_LINK))  # type: ignore[no-any-return]


def graph_library(source: str) -> bytes:
    prepare()
    try:
        return compile_library(source)
    except CppCompileError as error:
        # Its own first line says only that there was an error.
        causes = re.findall(r"^.*(?:error\b|cannot find).*$", error.output, flags=re.M)
        raise RuntimeError(f"C++: {(causes or ['no message'])[0][-200:]}") from error


def _cache() -> Cache:
    return Cache(source_hash([Path(__file__)])[:6])


def _cache_name(*parts: object) -> str:
    return digest(*parts, str(torch.__version__), sys.platform, processor(), os.environ.get("CXX"))


@functools.cache
def prepare() -> None:
    """Inductor tests each instruction set with a compile and a new Python process. One trial, ever, is enough."""
    folders = (str(Path(torch.__file__).with_name("lib")), os.environ.get("LIBRARY_PATH"))
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    _remember_probes()
    _precompile_without_linking()
    config.cpp.vec_isa_ok = True
    if _cache().read(mark := _cache_name("trial")) is None:
        try:
            compile_library('#include <torch/csrc/inductor/cpp_prefix.h>\nextern "C" void trial() {}')
            _cache().write(mark, b"")
        except CppCompileError:
            config.cpp.vec_isa_ok = None
            valid_vec_isa_list.cache_clear()


def _precompile_without_linking() -> None:
    """Older torch hands the link flags to the header's compile too, which the compiler then takes for a program."""
    precompile = codecache._precompile_header
    codecache._precompile_header = lambda *args, **options: precompile(*args, **options | {"extra_flags": _QUIET})


def _remember_probes() -> None:
    """Some extensions are probed whatever the setting. Only passes are kept, since a failure may not last."""
    probe = VecISA.check_build

    def check_build(isa: Any, code: str) -> bool:
        mark = _cache_name("probe", isa.build_arch_flags(), code)
        if _cache().read(mark) is None:
            if not probe(isa, code):
                return False
            _cache().write(mark, b"")
        return True

    VecISA.check_build = check_build


def start_helpers() -> None:
    """They build while Inductor is at work."""
    prepare()
    for name in HELPERS:
        own_library(name)


@functools.cache
def own_library(name: str) -> "Future[bytes | None]":
    """One of the C++ files in this folder, or None where it does not build. Graphs work without any of them."""

    def build() -> bytes | None:
        if sys.platform == "win32":
            return None
        files = [f"{name}.cpp"] if name in HELPERS else ["shared.h", f"{name}.cpp"]
        binary = _cache().read(_cache_name(name))
        if binary is None:
            try:
                binary = compile_library("".join(Path(__file__).with_name(f).read_text("utf-8") for f in files))
            except CppCompileError as error:
                print(error, file=sys.stderr)
                return None
            _cache().write(_cache_name(name), binary)
        return binary

    prepare()
    return _background.submit(build)
