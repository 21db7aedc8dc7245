"""The one way to time work: a device's clock, and a race in which the contenders alternate."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# Does some work once, and gives its seconds. They are infinite if it has failed.
Measure = Callable[[], float]
_FOREVER_S = 1e9


class Clock:
    """For a device that does its work at once."""

    def timestamp(self) -> Any:
        """A point in the device's work, taken without waiting for it."""
        return time.perf_counter()

    def elapsed(self, stamps: list[Any]) -> list[float]:
        """From the first to each, in seconds. It waits for the device."""
        return [stamp - stamps[0] for stamp in stamps]

    def is_capturing(self) -> bool:
        """Whether the host is recording work on the device, which rules out waiting for any."""
        return False

    def seconds(self, work: Callable[[], Any]) -> float:
        start = self.timestamp()
        work()
        return self.elapsed([start, self.timestamp()])[1]


class RaceRules(NamedTuple):
    # A contender wins a round if it takes less than this share of the default's time.
    margin: float
    rounds: int = 5
    # After the least rounds, no further one starts once the race has taken this long.
    budget_s: float = math.inf
    least_rounds: int = 1
    # A contender is out when it has lost more rounds than it has won, by more than this.
    grace: int = 0


def race(default: Measure, others: Mapping[str, Measure], rules: RaceRules) -> dict[str, list[float]]:
    """For each contender that is not out: its time over the default's in each round, since a machine's speed jumps."""
    ratios: dict[str, list[float]] = {name: [] for name in others}
    spent = 0.0
    for number in range(rules.rounds):
        if not ratios or (spent >= rules.budget_s and number >= rules.least_rounds):
            break
        spent += (own := min(default(), _FOREVER_S))
        for name, past in list(ratios.items()):
            seconds = others[name]()
            past.append(seconds / own if own > 0 else math.inf)
            spent += seconds if math.isfinite(seconds) else 0
            if math.isinf(seconds) or sum(1 if each >= rules.margin else -1 for each in past) > rules.grace:
                del ratios[name]
    return ratios
