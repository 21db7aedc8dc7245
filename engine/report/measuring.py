"""Decides what a run times for its estimate of the gain. A model's first run times no more than its audit does."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from .clock import Clock
from .meter import Meter
from .summary import Summary
from .timings import Timing, Timings

# The block calls of a run's first steps are timed. Later steps take two points each.
_TIMED_STEPS = 5
# A size that is new to a model may never come again, so the host is timed on it only in a run of more steps.
_LONG_RUN = 8
_MAX_REMEMBERED = 4096

# Is told the block calls that graphs served one by one, and whether the step did one-time work or was replayed.
NoteStep = Callable[[Counter[Hashable], bool, bool], None]


@dataclass
class History:
    """Of one model."""

    runs: int = 0
    # Of the latest run.
    steps: int = 0
    # The run in which each graph first served each size.
    first_met: dict[Hashable, int] = field(default_factory=dict)
    last_meter: Meter | None = None


class Measuring:
    """A key names a graph at one size. A kind adds all else that its time depends on."""

    def __init__(self, timings: Timings, summary: Summary, model: str, history: History) -> None:
        self._timings, self._summary, self._model, self._history = timings, summary, model, history
        self.meter = Meter(timings, summary, model)
        # Off for a run whose own time is being taken.
        self.times_host = True
        self._follows_a_run = timings.has_run(model)
        self._kinds: dict[Hashable, Hashable] = {}
        # The kinds of which this run has timed a call, and needs no timing of the host.
        self._settled: set[Hashable] = set()
        self._has_missed_calls = False

    def begin_run(self) -> None:
        self._settled.clear()
        self._history.runs, self._history.steps = self._history.runs + 1, 0

    @contextmanager
    def step(
        self, clock: Clock, resolution: str, is_on: bool, audits: bool, counts_gaps: bool, is_endless: bool
    ) -> Iterator[NoteStep]:
        """A step that does not get to its note counts for nothing."""
        meter, history, is_whole = self.meter, self._history, False
        meter.resolution, meter.is_off = meter.resolution or resolution, not is_on
        meter.steps, history.steps = meter.steps + 1, history.steps + 1
        is_on = is_on and not clock.is_capturing()
        if is_endless and 1 in (meter.steps, history.steps):
            self._timings.publish(self._model, meter.resolution, meter.gain)
            if is_on:
                meter.read()
        if is_on:
            times_calls = history.steps <= _TIMED_STEPS or self._has_missed_calls or audits
            times = meter.begin_step(clock, times_calls, counts_gaps and history.last_meter is meter)
        history.last_meter, self._has_missed_calls = meter, False

        def note(calls: Counter[Hashable], is_one_off: bool, is_replayed: bool) -> None:
            nonlocal is_whole
            if is_on:
                times.counts = Counter({self._kinds[key]: count for key, count in calls.items() if key in self._kinds})
                times.is_one_off, times.is_replayed, is_whole = is_one_off, is_replayed and not calls, True
                self._has_missed_calls |= not (times_calls or self._settled.issuperset(times.counts))

        try:
            yield note
        finally:
            meter.end_step(is_whole)

    def knows(self, key: Hashable) -> bool:
        return key in self._kinds

    def introduce(self, key: Hashable, kind: Hashable, graph: str, cost: float | None) -> None:
        first_met = self._history.first_met
        self._kinds[key], self._summary.graph_costs[graph] = kind, cost
        if len(first_met) > _MAX_REMEMBERED:
            first_met.clear()
        self.meter.has_new_graphs |= first_met.setdefault(key, self._history.runs) == self._history.runs

    def meet(self, key: Hashable, is_one_off: bool) -> bool:
        """Told of each timed call that a graph is to serve. Returns whether to time the host on it."""
        kind, runs = self._kinds[key], self._history.runs
        if not self.meter.label(kind) or kind in self._settled:
            return False
        is_known = self._history.first_met.get(key, runs) < runs
        may_time = self.times_host and (is_known or self._follows_a_run)
        if may_time and self.meter.lacks(kind):
            self._has_missed_calls = True
            return (is_known or self.meter.steps > _LONG_RUN) and not is_one_off
        # Whether one timing is enough shows only when its step has been read.
        if not may_time or self._timings.ratio(kind) is not None:
            self._settled.add(kind)
        return False

    def note(self, key: Hashable, timing: Timing) -> None:
        self.meter.add(self._kinds[key], timing)

    def finish(self) -> None:
        gain = self._summary.gain = self.meter.gain()
        if self.meter.steps:
            self._timings.publish(gain.model, gain.resolution, lambda: gain)
