"""Picks the fastest of several kernels by timing them, once for each machine."""

import json
import math
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .. import machine
from ..store.files import write_atomically

_ROUNDS = 7
# A candidate has to beat torch's own kernel by this much, so that noise does not decide.
_MARGIN = 0.93

Candidates = Mapping[str, Callable[[], object]]


class Choices:
    def __init__(self, cache_dir: Path) -> None:
        self.path = cache_dir / f"kernels-{machine.identity(torch.device('cpu'))[:8]}{machine.passes_version()}.json"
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
        rounds = [list(map(_time, candidates.values())) for _ in range(_ROUNDS)]
    finally:
        torch.set_num_threads(threads)
    # A machine's speed can halve from one moment to the next, so only times from the same round are compared.
    own, *others = candidates
    shares = {own: _MARGIN}
    for place, name in enumerate(others, 1):
        shares[name] = statistics.median(_share(times[place], times[0]) for times in rounds)
    return min(shares, key=shares.__getitem__)


def _share(part: float, whole: float) -> float:
    return part if math.isinf(part) else part / whole


def _time(run: Callable[[], object]) -> float:
    start, calls = time.thread_time(), 0
    try:
        while calls == 0 or time.thread_time() - start < 0.005:
            run()
            calls += 1
    except (RuntimeError, AttributeError, OSError):
        # This build of torch or this processor lacks the kernel.
        return float("inf")
    return (time.thread_time() - start) / calls
