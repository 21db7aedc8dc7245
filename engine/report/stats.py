"""An engine's counters, and its latest fallbacks and runs."""

import logging
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .. import forks, ranks
from .eight_bits import EightBits
from .reasons import Reason
from .timings import Timings

log = logging.getLogger("kiln")

_MAX_FALLBACKS = 64
_COUNTERS = (
    "traces compiles disk_loads graph_calls eager_calls fallbacks pool_frees verifications tunings "
    "audits audit_failures call_outs prebuilds"
)


class Stats:
    def __init__(self) -> None:
        self.runs: deque[str] = deque(maxlen=8)
        # Of each model's latest run with `precision: int8`, the newest last.
        self.eight_bits: dict[str, EightBits] = {}
        self.timings = Timings()
        # By a host's name: remedies that depend on how it was started.
        self.advisers: dict[str, Callable[[Reason], str | None]] = {}
        # Why graph files could not be used.
        self.load_failures: deque[str] = deque(maxlen=64)
        # What calls of a model have spent on Kiln's own work.
        self.seconds = {"tracing": 0.0, "waiting": 0.0}
        # The collectives that this rank had issued, and those seconds by then.
        self._last_collective: tuple[int | None, float] = None, 0.0
        self._lock = forks.new_lock()
        self._counters = dict.fromkeys(_COUNTERS.split(), 0)
        # Each with what gives its model, for as long as that lives.
        self._fallbacks: list[tuple[dict[str, str | None], Callable[[], object]]] = []

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._counters[name] += amount

    def spend(self, name: str, seconds: float) -> None:
        with self._lock:
            self.seconds[name] += seconds

    @contextmanager
    def spending(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.spend(name, time.perf_counter() - start)

    def seconds_since_collective(self) -> float:
        """Other ranks may have been waiting through all of them, whichever models they were spent on."""
        issued = ranks.collectives()
        with self._lock:
            spent = sum(self.seconds.values())
            if issued != self._last_collective[0]:
                self._last_collective = issued, spent
            return spent - self._last_collective[1]

    def alerts(self) -> dict[str, Any]:
        """For the status."""
        return {"load_failures": list(self.load_failures), "seconds": dict(self.seconds), **ranks.fields()}

    def counters(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counters)

    def describe(self, block: str, reason: Reason, host: str) -> dict[str, str | None]:
        entry = {"block": block, "reason": reason.text, "code": reason.code.name.lower(), "pack": reason.pack}
        advice = self.advisers[host](reason) if host in self.advisers else None
        return entry | {"remedy": advice or reason.remedy(host)}

    def record_fallback(self, block: str, reason: Reason, host: str, model: object = None) -> None:
        """`model` is anything that lives as long as the block's model."""
        entry = self.describe(block, reason, host)
        with self._lock:
            self._counters["fallbacks"] += 1
            others = [each for each in self._fallbacks if each[0] != entry][1 - _MAX_FALLBACKS :]
            self._fallbacks = [*others, (entry, weakref.ref(self if model is None else model))]

    def forget_deleted_models(self) -> None:
        with self._lock:
            self._fallbacks = [each for each in self._fallbacks if each[1]() is not None]

    def fallbacks(self) -> list[dict[str, str | None]]:
        return [entry for entry, _ in self._fallbacks]
