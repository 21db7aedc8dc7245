"""Watches the most memory in use on a device while some work runs."""

import ctypes
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

_INTERVAL_S = 0.01


class PeakMemory:
    def __init__(self, read: Callable[[], int]) -> None:
        self.bytes = 0
        self._read = read
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def _watch(self) -> None:
        while True:
            self.bytes = max(self.bytes, self._read())
            if self._finished.wait(_INTERVAL_S):
                return

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._finished.set()
        self._thread.join()


def trim_heap() -> None:
    """The C library keeps what dropped graphs and their checks had allocated, unless it is asked."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
