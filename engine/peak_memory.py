"""Watches the most memory in use on a device while some work runs."""

import threading
from collections.abc import Callable

import psutil
import torch

_INTERVAL_S = 0.01


def reader(device: torch.device) -> Callable[[], int]:
    """For a GPU, all that the driver has handed out, since dynamic VRAM and graph pools lie outside torch's count."""
    if device.type in ("cuda", "xpu"):
        backend = getattr(torch, device.type)
        return lambda: int((info := backend.mem_get_info(device))[1] - info[0])
    process = psutil.Process()
    return lambda: int(process.memory_info().rss)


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
