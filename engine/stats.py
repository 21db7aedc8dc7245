"""Counters and recent fallbacks, for the whole process."""

import logging
import threading
from collections import deque

log = logging.getLogger("kiln")

_lock = threading.Lock()
_NAMES = "traces compiles disk_loads graph_calls eager_calls fallbacks pool_frees verifications tunings"
_counters = dict.fromkeys(_NAMES.split(), 0)
_fallbacks: deque[dict[str, str]] = deque(maxlen=64)


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _counters[name] += amount


def counters() -> dict[str, int]:
    with _lock:
        return dict(_counters)


def record_fallback(block: str, reason: str) -> None:
    entry = {"block": block, "reason": reason}
    with _lock:
        _counters["fallbacks"] += 1
        if entry in _fallbacks:
            _fallbacks.remove(entry)
        _fallbacks.append(entry)


def fallbacks() -> list[dict[str, str]]:
    with _lock:
        return list(_fallbacks)
