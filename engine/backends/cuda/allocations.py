"""Lets a thread see, and take over, the allocations that generated code makes for its buffers."""

import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ...ir.sizes import span

# What Inductor's code calls, with a shape, strides and a type.
_NAME = "empty_strided_cuda"


class _Thread(threading.local):
    # Gets the usual function, and its arguments.
    allocate: Callable[..., torch.Tensor] | None = None


_thread = _Thread()


def as_asked(call: Any) -> Any:
    """A graph's function, or a copy of it if this thread has taken over. Other threads may be running the original."""
    if (allocate := _thread.allocate) is None or not (usual := call.__globals__.get(_NAME)):
        return call
    twin = types.FunctionType(call.__code__, call.__globals__ | {_NAME: lambda *layout: allocate(usual, *layout)})
    return types.MethodType(twin, call.__self__) if isinstance(call, types.MethodType) else twin


@contextmanager
def _through(allocate: Callable[..., torch.Tensor]) -> Iterator[None]:
    before, _thread.allocate = _thread.allocate, allocate
    try:
        yield
    finally:
        _thread.allocate = before


def watch(work: Callable[[], list[Any]], device: torch.device) -> tuple[list[Any], dict[int, int], int]:
    """Gives the results, the position among them of each allocation that became one, and the peak without those."""
    start, made, used = torch.cuda.memory_allocated(device), list[weakref.ref[Any]](), list[int]()

    def allocate(usual: Any, *layout: Any) -> torch.Tensor:
        tensor: torch.Tensor = usual(*layout)
        made.append(weakref.ref(tensor.untyped_storage()))
        used.append(torch.cuda.memory_allocated(device) - start)
        return tensor

    with _through(allocate):
        results = work()
    own = {each.data_ptr(): at for at, each in enumerate(results) if isinstance(each, torch.Tensor)}
    positions, kept, peak = {}, 0, 0
    for number, (reference, size) in enumerate(zip(made, used, strict=True)):
        if (storage := reference()) is not None and storage.data_ptr() in own:
            positions[number], kept = own[storage.data_ptr()], kept + storage.nbytes()
        peak = max(peak, size - kept)
    return results, positions, peak


def placed(positions: Mapping[int, int], storages: Sequence[torch.UntypedStorage]) -> Any:
    """Inside, each allocation that `watch` has found to be a result gets that result's storage, if it fits."""
    count = 0

    def allocate(usual: Any, shape: Any, strides: Any, dtype: torch.dtype) -> Any:
        nonlocal count
        storage, count = storages[positions[count]] if count in positions else None, count + 1
        if storage is None or span(shape, strides) * dtype.itemsize > storage.nbytes():
            return usual(shape, strides, dtype)
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, shape, strides)

    return _through(allocate)
