"""Times candidates that are equal up to rounding on the user's own device, and remembers the winner for it."""

import statistics
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..diagnostics.stats import log
from ..errors import first_line, is_out_of_memory
from ..ir.program import digest

if TYPE_CHECKING:
    from .base import Backend

_ROUNDS = 5
# No further round of one choice starts after this long.
_BUDGET_S = 1.0
# A candidate that takes more than this share of the default's time ties with it.
_TIE = 0.95


class _Thread(threading.local):
    is_allowed = False


class Tuner:
    def __init__(self, backend: "Backend") -> None:
        self._backend, self._thread = backend, _Thread()

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Inside, this thread's graphs may wait for the device and take memory, to tune what they have not yet."""
        before, self._thread.is_allowed = self._thread.is_allowed, True
        try:
            yield
        finally:
            self._thread.is_allowed = before

    @property
    def is_allowed(self) -> bool:
        return self._thread.is_allowed

    def recall(self, key: Any) -> str | None:
        stored = self._backend.cache.read(self._mark(key))
        return stored.decode() if stored else None

    def choose(
        self, key: Any, candidates: Mapping[str, Callable[[], Any]], agrees: Callable[[Any, Any], bool] | None = None
    ) -> str:
        """The first candidate is the default, and only its errors are raised. `agrees` gets a result and that one's."""
        default, *others = candidates
        expected, errors = candidates[default](), list[bool]()

        def attempt(name: str, work: Callable[[], Any]) -> Any:
            try:
                return work()
            except Exception as error:
                log.debug("Kiln skips %s: %s", name, first_line(error))
                errors.append(is_out_of_memory(error))
                return None

        def is_right(name: str) -> bool:
            result = candidates[name]()
            return agrees is None or agrees(result, expected)

        # This also warms each one up.
        times: dict[str, list[float]] = {name: [] for name in others if attempt(name, lambda: is_right(name))}  # noqa: B023
        expected, own, spent = None, list[float](), 0.0
        while times and len(own) < _ROUNDS and spent < _BUDGET_S:
            own.append(self._seconds(candidates[default]))
            spent += own[-1]
            for name, taken in list(times.items()):
                seconds = attempt(name, lambda: self._seconds(candidates[name]))  # noqa: B023
                taken.append(seconds)
                spent += seconds or 0
                if seconds is None or min(taken) >= min(own):
                    del times[name]
        medians = {name: statistics.median(taken) for name, taken in times.items()}
        winner = min(medians, key=medians.__getitem__, default=default)
        if winner != default and medians[winner] > _TIE * statistics.median(own):
            winner = default
        if winner != default:
            log.info(
                "Kiln chose %s over %s: %.2f of its time.", winner, default, medians[winner] / statistics.median(own)
            )
        # With more room, another might win.
        if not any(errors):
            self._backend.cache.write(self._mark(key), winner.encode())
        return winner

    def _seconds(self, work: Callable[[], Any]) -> float:
        start = self._backend.timestamp()
        work()
        return self._backend.elapsed([start, self._backend.timestamp()])[1]

    def _mark(self, key: Any) -> str:
        return digest("choice", key, self._backend.identity)
