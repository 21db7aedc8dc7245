"""Builds C++ in the worker, with Inductor's flags for this machine and its precompiled header."""

import functools
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch._inductor import codecache, config, cpu_vec_isa, exc

# The pool derives from a class in torch's core library, which Inductor's kernels do not link against.
_LINK_C10 = {"linux": ("-Wl,--no-as-needed", "-lc10"), "darwin": ("-lc10",)}.get(sys.platform, ())
_background = ThreadPoolExecutor(1)


class _Library(codecache.CppCodeCache):
    cache: dict[str, Any] = {}  # noqa: RUF012
    cpp_compile_command_flags = codecache.CppPythonBindingsCodeCache.cpp_compile_command_flags

    @classmethod
    def _get_uncompiled_header(cls, device: str) -> str | None:
        return codecache.CppPythonBindingsCodeCache._get_uncompiled_header(device)

    @classmethod
    def _load_library(cls, path: str, key: str) -> Any:
        return Path(path).read_bytes()


def compile_library(source: str) -> bytes:
    return _Library.load(source, "cpu", extra_flags=_LINK_C10)  # type: ignore[no-any-return]


@functools.cache
def prepare() -> None:
    """Inductor tests each instruction set with a compile and a new Python process. One trial is usually enough."""
    config.cpp.vec_isa_ok = True
    try:
        compile_library('#include <torch/csrc/inductor/cpp_prefix.h>\nextern "C" void trial() {}')
    except exc.CppCompileError:
        config.cpp.vec_isa_ok = None
        cpu_vec_isa.valid_vec_isa_list.cache_clear()


@functools.cache
def own_library(name: str) -> "Future[bytes | None]":
    """One of the C++ files in this folder, or None where it does not build. Graphs work without any of them."""

    def build() -> bytes | None:
        if sys.platform == "win32":
            return None
        try:
            return compile_library(Path(__file__).with_name(f"{name}.cpp").read_text(encoding="utf-8"))
        except exc.CppCompileError as error:
            print(error, file=sys.stderr)
            return None

    return _background.submit(build)
