"""Times one run's steps, and the block calls of a few. It takes points on the device's clock, and reads them later."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from . import estimate, gain
from .clock import Clock
from .estimate import StepTimes
from .stats import log
from .summary import Summary
from .timings import Timing, Timings

_KEPT_STEPS = 200


@dataclass(slots=True)
class _TimedCall:
    """Its points are places in the step's list of them."""

    start: int
    end: int = 0
    kind: Hashable = None
    # From and to where the host was compared or timed, and whether that was for an audit.
    pauses: list[tuple[int, int, bool]] = field(default_factory=list)
    # The graph's time inside an audit whose outputs served the call.
    reused: float = 0.0


@dataclass
class _Points:
    step: StepTimes
    clock: Clock
    stamps: list[Any]
    # Whether the first is the end of the step before.
    has_gap: bool
    calls: list[_TimedCall] | None

    def take(self) -> int:
        self.stamps.append(self.clock.timestamp())
        return len(self.stamps) - 1

    def read(self) -> StepTimes:
        step, times = self.step, self.clock.elapsed(self.stamps)
        step.seconds, step.gap = times[-1] - times[self.has_gap], times[1] if self.has_gap else None
        if self.calls is not None:
            step.in_blocks = sum(times[call.end] - times[call.start] for call in self.calls)
        for call in self.calls or ():
            pauses = [(times[end] - times[start], is_audit) for start, end, is_audit in call.pauses]
            step.timing += sum(seconds for seconds, is_audit in pauses if not is_audit)
            own = times[call.end] - times[call.start] - sum(seconds for seconds, _ in pauses)
            step.calls.append((call.kind, own + call.reused))
        return step


class Meter:
    """It holds no model and no graph, and any thread may ask for its gain."""

    def __init__(self, timings: Timings, summary: Summary, model: str) -> None:
        self._timings, self._summary, self._model = timings, summary, model
        self.resolution = ""
        self.is_off = False
        self.steps = 0
        # Whether a graph has served it at a size that is new to the model.
        self.has_new_graphs = False
        self._lock = timings.lock
        self._unread: list[_Points] = []
        self._read: deque[StepTimes] = deque(maxlen=_KEPT_STEPS)
        # This run's, with the step that each was taken in.
        self._taken: deque[tuple[Hashable, Timing, int]] = deque()
        self._last_end: tuple[Clock, Any] | None = None
        self._points: _Points | None = None
        self._call: _TimedCall | None = None

    @property
    def times_calls(self) -> bool:
        return self._points is not None and self._points.calls is not None

    def begin_step(self, clock: Clock, times_calls: bool, follows_last: bool) -> StepTimes:
        last = [self._last_end[1]] if follows_last and self._last_end and self._last_end[0] is clock else []
        self._points = _Points(StepTimes(), clock, last, bool(last), [] if times_calls else None)
        self._points.take()
        return self._points.step

    def end_step(self, is_whole: bool) -> None:
        points, self._points, self._call, self._last_end = self._points, None, None, None
        if points is None or not is_whole:
            return
        self._last_end = points.clock, points.stamps[points.take()]
        with self._lock:
            self._unread.append(points)
        # A step that has timed the host has waited for the device already.
        if len(self._unread) >= _KEPT_STEPS or (self._taken and self._taken[-1][2] == self.steps):
            self.read()

    def timed(self, call: Callable[[], Any]) -> Any:
        """Makes a block call. One that the host runs has no kind, and counts as time outside graphs."""
        points, outer = self._points, self._call
        if points is None or points.calls is None or points.clock.is_capturing():
            return call()
        record = self._call = _TimedCall(points.take())
        try:
            result = call()
        finally:
            self._call = outer
        if record.kind is not None:
            record.end = points.take()
            points.calls.append(record)
        return result

    def label(self, kind: Hashable) -> bool:
        """For a call that a graph serves. Returns whether that call is being timed."""
        if self._call is not None:
            self._call.kind = kind
        return self._call is not None

    @contextmanager
    def paused(self, is_audit: bool) -> Iterator[None]:
        points, call = self._points, self._call
        start = points.take() if points and call else 0
        yield
        if points and call:
            call.pauses.append((start, points.take(), is_audit))

    def reuse(self, seconds: float) -> None:
        if self._call:
            self._call.reused = seconds

    def add(self, kind: Hashable, timing: Timing) -> None:
        self._timings.add(kind, timing)
        with self._lock:
            self._taken.append((kind, timing, self.steps))

    def lacks(self, kind: Hashable) -> bool:
        with self._lock:
            pending = Counter(each for each, timing, _ in self._taken if timing.ratio is None)
        return self._timings.lacks(kind, pending[kind])

    def read(self) -> None:
        """Waits for the device."""
        with self._lock:
            unread, self._unread = self._unread, []
            try:
                self._read.extend(points.read() for points in unread)
            except Exception:
                log.debug("Kiln could not read the times of %s", self._model, exc_info=True)
            kiln = estimate.call_seconds(self._read) if self._taken else {}
            for kind, timing, _ in self._taken:
                if kind in kiln:
                    timing.set_against(kiln[kind])
            while self._taken and self._taken[0][2] < self.steps - _KEPT_STEPS:
                self._taken.popleft()

    def gain(self) -> gain.Gain:
        about = self._model, self.resolution
        if self._summary.background:
            # What the first few graphs gain says nothing of all.
            return gain.Gain(*about, "waiting", self.steps)
        if not self._summary.graph_calls:
            # With no reason given, the host has stood in for graphs that are on their way.
            is_waiting = self._summary.eager_calls and not self._summary.fallbacks
            return gain.Gain(*about, "waiting" if is_waiting else "no graphs", self.steps)
        cost = gain.total_cost(dict(self._summary.graph_costs))
        if self.is_off:
            return gain.Gain(*about, "off", self.steps, cost)
        self.read()
        with self._lock:
            steps = list(self._read)
            times = estimate.step_seconds(steps, self._timings.ratio)
        known = gain.Gain(*about, "measuring", self.steps, cost, in_graphs=estimate.share_in_graphs(steps))
        if times is None:
            return known
        kiln, eager = (seconds * self.steps for seconds in times)
        if self._summary.loaded and not self.has_new_graphs:
            # Work that has been done before may be done in every run, as in a workflow with Free Cache.
            reload = estimate.one_off_seconds(steps)
            known, kiln = replace(known, reload_seconds=reload), kiln + reload
        figures = {"speedup": eager / kiln, "seconds": kiln, "saved_seconds": eager - kiln}
        return replace(known, state=gain.verdict(eager / kiln), **figures)  # type: ignore[arg-type]
