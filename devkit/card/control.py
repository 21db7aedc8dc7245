"""The mock card as a test in its process sees it: counters, the clock, and work on a stream."""

import ctypes
import itertools
import os
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_double, c_int, c_long, c_size_t, c_uint, c_void_p
from typing import Any, NamedTuple

COUNTERS = (
    "triton", "native", "copies", "uploads", "side_uploads", "syncs", "captures", "captured", "replays", "loads",
    "races", "ptxas", "flash_attention", "efficient_attention", "cudnn_attention", "overlapped_bytes", "serial_bytes",
    "invalidated",
)  # fmt: skip
# Without arithmetic, full-size models run at the speed of their launches, and all that is read back is zero.
COMPUTES = not int(os.environ.get("KILN_CARD_COUNT_ONLY", "0"))
CARDS = len(os.environ.get("KILN_CARD_SM", "").split(","))


class Launch(NamedTuple):
    """`name` is an operator's, a Triton kernel's or "replay". Only a Triton kernel has the other two."""

    name: str
    programs: int = 0
    threads: int = 0


# Given the stream that it runs on.
Work = Callable[[int], None]


def _function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.PyDLL(None)))


count = _function("card_count", c_long, c_char_p, c_long)
owns = _function("card_owns", c_bool, c_void_p)
owner = _function("card_owner", c_int, c_void_p)
use = _function("card_use", None, c_void_p, c_void_p, c_size_t)
is_capturing = _function("card_is_capturing", c_bool, c_void_p)
workspace = _function("card_workspace", c_long, c_void_p)
copy = _function("cudaMemcpyAsync", c_int, c_void_p, c_void_p, c_size_t, c_int, c_void_p)
synchronize = _function("cudaStreamSynchronize", c_int, c_void_p)
take_error = _function("cudaGetLastError", c_int)
watch = _function("card_watch", None, c_bool)
_capture_status = _function("card_capture_status", c_int, c_void_p)
_capture = _function("card_capture", None, c_void_p, c_long)
_set_timed = _function("card_set_timed", None, c_bool)
_advance = _function("card_advance", None, c_double)

_cost: Callable[[Launch], float] | None = None
_captured: dict[int, Work] = {}
_numbers = itertools.count()
_replaying = threading.local()
_callbacks: list[Any] = []


def counters() -> Counter[str]:
    return Counter({name: count(name.encode(), 0) for name in COUNTERS})


@contextmanager
def clock(cost: Callable[[Launch], float]) -> Iterator[None]:
    """Inside, each launch takes `cost(launch)` milliseconds by CUDA's events. Outside, all work takes equally long."""
    global _cost
    _cost = cost
    _set_timed(True)
    try:
        yield
    finally:
        _cost = None
        _set_timed(False)


def tick(launch: Launch) -> None:
    if _cost:
        _advance(_cost(launch))


def submit(stream: int, launch: Launch, work: Work) -> None:
    """Runs work now, or at each replay if the stream is capturing. It holds addresses, and no tensor of the card."""
    if is_capturing(stream):
        if _capture_status(stream):
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        _captured[number := next(_numbers)] = work
        _capture(stream, number)
    else:
        tick(launch)
        work(stream)


def connect(launch: Callable[[bytes, Any, int, Any, int | None], None]) -> None:
    """`launch` gets each Triton kernel's source, grid, threads, parameters and stream."""

    def begin_replay(stream: int | None) -> None:
        _replaying.stream = stream or 0
        tick(Launch("replay"))

    _callbacks[:] = [
        _callback(launch, c_char_p, ctypes.POINTER(c_uint), c_uint, ctypes.POINTER(c_void_p), c_void_p),
        _callback(begin_replay, c_void_p),
        _callback(lambda number: _captured[number](_replaying.stream), c_long),
    ]
    _function("card_connect", None, c_void_p)((c_void_p * 3)(*(ctypes.cast(each, c_void_p) for each in _callbacks)))


def _callback(function: Callable[..., None], *parameters: Any) -> Any:
    def call(*args: Any) -> int:
        try:
            function(*args)
        except BaseException:
            # The caller gets CUDA's error for a kernel that failed.
            traceback.print_exc()
            return 1
        return 0

    return ctypes.CFUNCTYPE(c_int, *parameters)(call)
