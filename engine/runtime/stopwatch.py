"""Measures the share of one step that is spent inside graphs, without making a GPU wait in between."""

import time
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []
        self.mark()

    def mark(self) -> None:
        """Called before and after each graph."""
        if self._device.type == "cpu":
            self._marks.append(time.perf_counter())
        else:
            backend = getattr(torch, self._device.type)
            self._marks.append(backend.Event(enable_timing=True))
            self._marks[-1].record(backend.current_stream(self._device))

    def share(self) -> float:
        self.mark()
        times = self._marks
        if self._device.type != "cpu":
            times[-1].synchronize()
            times = [times[0].elapsed_time(mark) for mark in times]
        inside = sum(end - start for start, end in zip(times[1:-1:2], times[2:-1:2], strict=False))
        return float(inside / max(times[-1] - times[0], 1e-9))
