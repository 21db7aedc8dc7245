"""The few calls of NVIDIA's driver that replay needs and torch does not make. With another driver they do nothing."""

import ctypes
import functools
import sys
from typing import Any

import torch

_RESERVED_NOW, _INVALIDATED, _THREAD_LOCAL = 2, 2, 1


@functools.cache
def _library() -> Any:
    try:
        return None if torch.version.hip else ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _call(name: str, *args: Any) -> bool:
    function = getattr(_library(), name, None)
    return function is not None and function(*args) == 0


def _handle(device: torch.device) -> ctypes.c_int:
    index = torch.cuda.current_device() if device.index is None else device.index
    _call("cuDeviceGet", ctypes.byref(handle := ctypes.c_int(index)), index)
    return handle


def graph_memory(device: torch.device) -> int:
    """What the driver holds for the allocations inside graphs, which they have under cudaMallocAsync."""
    _call("cuDeviceGetGraphMemAttribute", _handle(device), _RESERVED_NOW, ctypes.byref(size := ctypes.c_uint64()))
    return size.value


def trim_graph_memory(device: torch.device) -> None:
    """It outlasts the graphs, and `empty_cache` too."""
    _call("cuDeviceGraphMemTrim", _handle(device))


def restart_if_invalidated(stream: torch.cuda.Stream) -> bool:
    """Puts an empty capture in the place of a spoilt one, so that torch can end it.

    Torch does not survive ending a spoilt one: under cudaMallocAsync it frees memory while the error is pending, which
    aborts the process.
    """
    handle = ctypes.c_void_p(stream.cuda_stream)
    if not _call("cuStreamIsCapturing", handle, ctypes.byref(status := ctypes.c_int())) or status.value != _INVALIDATED:
        return False
    _call("cuStreamEndCapture", handle, ctypes.byref(ctypes.c_void_p()))
    _call("cuStreamBeginCapture_v2", handle, _THREAD_LOCAL)
    return True
