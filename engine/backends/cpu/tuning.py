"""Picks the fastest of several kernels by timing them, once for each machine."""

import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ...store.files import write_atomically
from ..base import Backend

_ROUNDS = 7
# A candidate has to beat torch's own kernel by this much, so that noise does not decide.
_MARGIN = 0.93
# A kernel that is this many times slower than the best, two rounds in a row, is timed no further.
_HOPELESS = 3
# Windows counts processor time in ticks of 15.6 ms.
_LEAST_SECONDS = 0.1 if sys.platform == "win32" else 0.005

Candidates = Mapping[str, Callable[[], object]]


class Choices:
    def __init__(self, cache_dir: Path, backend: Backend) -> None:
        self.path = cache_dir / f"kernels-{backend.identity[:8]}{backend.fingerprint}.json"
        self._known = self._read()

    def _read(self) -> dict[str, str]:
        try:
            return {key: str(choice) for key, choice in json.loads(self.path.read_bytes()).items()}
        except (OSError, ValueError, AttributeError):
            return {}

    def fastest(self, key: str, prepare: Callable[[], Candidates]) -> str:
        """The first candidate is torch's own. `prepare` makes the inputs, and is called only to measure."""
        if key not in self._known:
            with _disable_current_modes():
                choice = _measure(prepare())
            # Another worker may have measured meanwhile. Its answer stands, so that all graphs agree.
            self._known = {key: choice} | self._known | self._read()
            try:
                write_atomically(self.path, json.dumps(self._known, indent=1).encode(), durable=False)
            except OSError:
                pass
        return self._known[key]


def _measure(candidates: Candidates) -> str:
    # One thread's processor time stays comparable while the server keeps every core busy.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _race(candidates)
    finally:
        torch.set_num_threads(threads)


def _race(candidates: Candidates) -> str:
    own = next(iter(candidates))
    # A machine's speed can halve from one moment to the next, so each time is divided by the best of its round.
    lags: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(_ROUNDS):
        times = {name: _time(candidates[name]) * (_MARGIN if name == own else 1) for name in lags}
        if math.isinf(best := min(times.values())):
            return own
        lags = {name: [*lags[name], seconds / best] for name, seconds in times.items()}
        lags = {name: past for name, past in lags.items() if len(past) < 2 or min(past[-2:]) < _HOPELESS}
        if len(lags) == 1:
            break
    return min(lags, key=lambda name: statistics.median(lags[name]))


def _time(run: Callable[[], object]) -> float:
    start, calls = time.thread_time(), 0
    try:
        while calls == 0 or time.thread_time() - start < _LEAST_SECONDS:
            run()
            calls += 1
    except (RuntimeError, AttributeError, OSError):
        # This build of torch or this processor lacks the kernel.
        return float("inf")
    return (time.thread_time() - start) / calls
