"""Triton's kernels on the mock card. Each is built to a real cubin, and its IR, appended to that, is what runs."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from . import control, ttir
from .operators import on_the_cpu

_C_TYPES: dict[torch.dtype, Any] = {
    torch.bool: ctypes.c_bool,
    torch.int8: ctypes.c_int8,
    torch.int16: ctypes.c_int16,
    torch.int32: ctypes.c_int32,
    torch.int64: ctypes.c_int64,
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
}

# Given a kernel, its grid and its arguments.
Watcher = Callable[[ttir.Kernel, tuple[int, int, int], list[Any]], None]
_watchers: list[Watcher] = []


@contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    _watchers.append(watcher)
    control.watch(True)
    try:
        yield
    finally:
        _watchers.remove(watcher)
        control.watch(bool(_watchers))


def install() -> None:
    from triton.backends.nvidia.compiler import CUDABackend

    add_stages = CUDABackend.add_stages

    def with_source(backend: Any, stages: dict[str, Any], *args: Any) -> None:
        add_stages(backend, stages, *args)
        lower, assemble, sources = stages["ttgir"], stages["cubin"], []

        def keep(module: Any, metadata: Any) -> Any:
            sources.append(module.str_nodebug())
            return lower(module, metadata)

        def append(ptx: str, metadata: Any) -> bytes:
            control.count(b"ptxas", 1)
            return bytes(assemble(ptx, metadata) + sources.pop().encode() + b"\0")

        stages.update(ttgir=keep, cubin=append)

    CUDABackend.add_stages = with_source
    control.connect(_launch)


@functools.lru_cache(1024)
def _parsed(source: bytes) -> ttir.Kernel:
    return ttir.parse(source.decode())


def _launch(source: bytes, dimensions: Any, threads: int, places: Any, stream: int | None) -> None:
    kernel, (x, y, z) = _parsed(source), dimensions[:3]
    values = [_C_TYPES[each.dtype].from_address(places[index]).value for index, each in enumerate(kernel.parameters)]
    for parameter, value in zip(kernel.parameters, values, strict=True):
        # The cubin loads whole vectors where it was promised such a multiple.
        if parameter.multiple_of and value % parameter.multiple_of:
            raise ValueError(f"{kernel.name}: {parameter.name} is no multiple of {parameter.multiple_of}")
        if parameter.is_pointer and value and control.owner(value) != torch.cuda.current_device():
            raise ValueError(f"{kernel.name}: {parameter.name} does not point into the card's memory")

    for watcher in _watchers:
        watcher(kernel, (x, y, z), values)

    def work(on: int) -> None:
        with on_the_cpu():
            ttir.run(kernel, (x, y, z), values, functools.partial(control.use, on))

    if control.COMPUTES:
        control.submit(stream or 0, control.Launch(kernel.name, x * y * z, threads), work)
