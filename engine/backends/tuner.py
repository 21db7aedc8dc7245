"""Times candidates that are equal up to rounding on the user's own device, and remembers the winner for it."""

import functools
import math
import statistics
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..errors import first_line, is_out_of_memory
from ..ir.program import digest
from ..report.clock import Clock, RaceRules, race
from ..report.stats import log
from ..store.cache import Cache

Candidates = Mapping[str, Callable[[], Any]]


class _Permission(threading.local):
    is_given = False


class Tuner:
    """`identity` names the device. It and the cache are asked for late, since both take time."""

    def __init__(self, clock: Clock, rules: RaceRules, cache: Callable[[], Cache], identity: Callable[[], str]) -> None:
        self._clock, self._rules, self._cache, self._identity = clock, rules, cache, identity
        self._permission = _Permission()

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Inside, this thread's graphs may wait for the device and take memory, to tune what they have not yet."""
        before, self._permission.is_given = self._permission.is_given, True
        try:
            yield
        finally:
            self._permission.is_given = before

    @property
    def is_allowed(self) -> bool:
        return self._permission.is_given

    def recall(self, key: Any) -> str | None:
        stored = self._cache().read(digest("choice", key, self._identity()))
        return stored.decode() if stored else None

    def remember(self, key: Any, choice: str) -> None:
        self._cache().write(digest("choice", key, self._identity()), choice.encode())

    def choose(self, key: Any, candidates: Candidates, agrees: Callable[[Any, Any], bool] | None = None) -> str:
        """The first candidate is the default. `agrees` gets another's result and that one's, which warms both up."""
        (default, own), *others = candidates.items()
        shortages: list[bool] = []

        def attempt(name: str, work: Callable[..., Any], *args: Any) -> Any:
            try:
                return work(*args)
            except Exception as error:
                if name == default and is_out_of_memory(error):
                    raise
                log.debug("Kiln skips %s: %s", name, first_line(error))
                shortages.append(is_out_of_memory(error))
                return None

        def measure(name: str) -> float:
            seconds = attempt(name, self._clock.seconds, candidates[name])
            return math.inf if seconds is None else float(seconds)

        if agrees:
            expected = own()
            others = [each for each in others if attempt(each[0], lambda work: agrees(work(), expected), each[1])]
            expected = None
        measures = {name: functools.partial(measure, name) for name, _ in others}
        ratios = race(functools.partial(measure, default), measures, self._rules)
        medians = {default: self._rules.margin} | {name: statistics.median(each) for name, each in ratios.items()}
        if (winner := min(medians, key=medians.__getitem__)) != default:
            log.info("Kiln chose %s over %s: %.2f of its time.", winner, default, medians[winner])
        # Another process may have measured meanwhile. Its answer stands, so that all graphs agree.
        if (earlier := self.recall(key)) in candidates:
            return str(earlier)
        # With more room, another might win.
        if not any(shortages):
            self.remember(key, winner)
        return winner
