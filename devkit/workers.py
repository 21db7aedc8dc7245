"""Keeps one compiler process from test to test, since starting it takes several times as long as a small graph."""

import os
import sys
from typing import Any

from kiln.engine.compile.worker import Worker

# A worker is told these with each graph, or has no use for them.
_PASSING = ("PYTEST_CURRENT_TEST", "KILN_CACHE_DIR", "KILN_DUMP", "KILN_BACKEND", "KILN_AUDIT", "KILN_PREBUILD")
_idle: list["KeptWorker"] = []


def _surroundings() -> Any:
    return {name: value for name, value in os.environ.items() if name not in _PASSING}, os.getpid(), list(sys.path)


class KeptWorker(Worker):
    def __init__(self) -> None:
        super().__init__()
        self.surroundings = _surroundings()

    def close(self) -> None:
        if not self.alive or self.low_priority:
            return super().close()
        end_kept()
        return _idle.append(self)


def start() -> Worker:
    """In place of `Worker`."""
    try:
        worker = _idle.pop()
    except IndexError:
        return KeptWorker()
    if worker.alive and worker.surroundings == _surroundings():
        return worker
    Worker.close(worker)
    return KeptWorker()


def end_kept() -> None:
    while _idle:
        Worker.close(_idle.pop())
