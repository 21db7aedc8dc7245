"""Measures the share of one step that is spent inside graphs, without making a GPU wait in between."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..backends.base import Backend


class Stopwatch:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._marks = backend, [backend.timestamp()]
        self._stops: list[tuple[Any, Any]] = []

    def mark(self) -> None:
        """Called before and after each graph."""
        self._marks.append(self._backend.timestamp())

    @contextmanager
    def stopped(self) -> Iterator[None]:
        start = self._backend.timestamp()
        yield
        self._stops.append((start, self._backend.timestamp()))

    def share(self) -> float:
        self.mark()
        times = self._backend.elapsed(self._marks)
        inside = sum(end - start for start, end in zip(times[1:-1:2], times[2:-1:2], strict=False))
        return inside / max(times[-1] - sum(self._backend.elapsed(list(stop))[1] for stop in self._stops), 1e-9)
