"""Measures the share of one step that is spent inside graphs, without making a GPU wait in between."""

from ..backends.base import Backend


class Stopwatch:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._marks = backend, [backend.timestamp()]

    def mark(self) -> None:
        """Called before and after each graph."""
        self._marks.append(self._backend.timestamp())

    def share(self) -> float:
        self.mark()
        times = self._backend.elapsed(self._marks)
        inside = sum(end - start for start, end in zip(times[1:-1:2], times[2:-1:2], strict=False))
        return inside / max(times[-1], 1e-9)
