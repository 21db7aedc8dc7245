"""Decides what a run times for its estimate of the gain. A model's first run times no more than its audit does."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..backends.graph import Binding
from ..capture.signature import Trace
from ..diagnostics.timings import Timing
from .compare import Comparison
from .meter import Meter

if TYPE_CHECKING:
    from .run_state import RunState

# The block calls of a run's first steps are timed. Later steps take two points each.
_TIMED_STEPS = 5
# A size that is new to a model may never come again, so the host is timed on it only in a run of more steps.
_LONG_RUN = 8
_ONE_OFFS = ("traces", "disk_loads", "verifications", "tunings")
_MAX_REMEMBERED = 4096


class Measuring:
    def __init__(self, run: "RunState") -> None:
        self._run, self._timings = run, run.engine.stats.timings
        self.meter = Meter(self._timings, run.summary, run.name)
        # Off for a run whose own time is being taken.
        self.times_host = True
        self._follows_a_run = self._timings.has_run(run.name)
        self._kinds: dict[Hashable, Hashable] = {}
        # The kinds of which this run has timed a call, and needs no timing of the host.
        self._settled: set[Hashable] = set()
        self._has_missed_calls = False
        self._one_offs = self._audits = 0

    def _count_one_offs(self) -> int:
        run, counters = self._run, self._run.engine.stats.counters()
        return sum(counters[name] for name in _ONE_OFFS) + len(run.model.used) + run.traces.links_made

    @contextmanager
    def step(self, resolution: str, has_end: bool, counts_gaps: bool) -> Iterator[None]:
        run, meter, turns = self._run, self.meter, self._run.model.turns
        meter.resolution, meter.is_off = meter.resolution or resolution, run.audit == "off"
        meter.steps += 1
        is_on = not (meter.is_off or run.backend.is_capturing())
        if not has_end and (meter.steps == 1 or turns.calls == 1):
            self._timings.publish(run.name, meter.resolution, meter.gain)
            if is_on:
                meter.read()
        # A call that verifies its graph passes the auditor by.
        used = {binding: binding.calls for binding in self._bindings()} if meter.steps == 1 else None
        outer, turns.measuring = turns.measuring, self
        served, audits, is_whole = run.summary.graph_calls, run.engine.stats.counters()["audits"], False
        self._one_offs, self._audits = self._count_one_offs(), 0
        if is_on:
            times_calls = turns.calls <= _TIMED_STEPS or self._has_missed_calls or turns.is_due or run.audit == "all"
            step = meter.begin_step(run.backend, times_calls, counts_gaps and turns.last_meter is meter)
        turns.last_meter, self._has_missed_calls = meter, False
        try:
            yield
            is_whole = is_on
        finally:
            turns.measuring = outer
            if is_whole:
                step.is_one_off = self._count_one_offs() != self._one_offs
                step.is_replayed = run.summary.graph_calls > served and not step.counts
                step.audits_replay = run.engine.stats.counters()["audits"] > audits + self._audits
            meter.end_step(is_whole)
            if used is not None:
                for binding in self._bindings():
                    if binding.calls > used.get(binding, 0):
                        self._note_use(binding)

    def _note_use(self, binding: Binding) -> None:
        turns = self._run.model.turns
        self._run.summary.graph_costs[binding.graph.name] = binding.graph.artifact.seconds
        if len(turns.first_met) > _MAX_REMEMBERED:
            turns.first_met.clear()
        turns.first_met.setdefault(binding.key, turns.runs)

    def _bindings(self) -> list[Binding]:
        return [binding for trace in self._run.traces.traces() for binding in list(trace.bindings.values())]

    def meet(self, trace: Trace, binding: Binding, values: list[Any]) -> bool:
        """Told of each call that a graph is to serve. Returns whether to time the host on it."""
        kind = self._kinds.get(binding.key) or self._new_kind(trace, binding, values)
        is_timed = self.meter.count(kind)
        if kind in self._settled or self.meter.is_off:
            return False
        if not is_timed:
            self._has_missed_calls = True
            return False
        turns = self._run.model.turns
        is_known = turns.first_met.get(binding.key, turns.runs) < turns.runs
        may_time = self.times_host and (is_known or self._follows_a_run)
        if may_time and self.meter.lacks(kind):
            self._has_missed_calls = True
            return (is_known or self.meter.steps > _LONG_RUN) and self._count_one_offs() == self._one_offs
        # Whether one timing is enough shows only when its step has been read.
        if not may_time or self._timings.ratio(kind) is not None:
            self._settled.add(kind)
        return False

    def begin_run(self) -> None:
        self._settled.clear()

    def _new_kind(self, trace: Trace, binding: Binding, values: list[Any]) -> Hashable:
        run = self._run
        weights = run.host.weight_mode(trace.casts_for(values)) if trace.casts else "resident"
        kind = self._kinds[binding.key] = *binding.key, weights, run.options.mode, run.backend_kind
        self._note_use(binding)
        return kind

    def note_audit(self, comparison: Comparison) -> None:
        self._audits += 1
        if not comparison.is_small:
            graph, host = comparison.seconds
            self.note(comparison.binding, Timing(host, graph if comparison.trace.call_outs else None))

    def note(self, binding: Binding, timing: Timing) -> None:
        self.meter.add(self._kinds[binding.key], timing)

    def finish(self) -> None:
        gain = self._run.summary.gain = self.meter.gain()
        if self.meter.steps:
            self._timings.publish(gain.model, gain.resolution, lambda: gain)
