"""How kernels are timed on a CPU, where the server may keep every core busy meanwhile."""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from ...report.clock import Clock, RaceRules

RULES = RaceRules(margin=0.93, rounds=7, budget_s=1.0, least_rounds=3, grace=2)
# Windows counts processor time in ticks of 15.6 ms.
_LEAST_SECONDS = 0.1 if sys.platform == "win32" else 0.005


class ThreadClock(Clock):
    """One thread's processor time. For a worker only, since it sets the number of threads."""

    def timestamp(self) -> Any:
        return time.thread_time()

    def seconds(self, work: Callable[[], Any]) -> float:
        threads, times = torch.get_num_threads(), list[float]()
        torch.set_num_threads(1)
        try:
            while sum(times) < _LEAST_SECONDS:
                times.append(super().seconds(work))
        finally:
            torch.set_num_threads(threads)
        return sum(times) / len(times)
