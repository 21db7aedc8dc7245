"""Building ahead: finds the shape-generic graphs that a model's next jobs will need, and has idle workers build them.

Only the model's own process can trace it, so that is done once, in its first run, and the cache keeps the programs.
"""

import pickle
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path

from .. import settings
from ..backends.base import Backend
from ..errors import RejectedError, first_line
from ..ir.program import Program, digest
from ..report.stats import Stats, log
from ..trace.host import Host
from ..trace.signature import Trace
from .graphs import generic_name, generic_prefix
from .jobs import Job, JobQueue, Urgency
from .look_ahead import LookAhead
from .resolver import Resolver, TraceGeneric

_MAX_TRIES = 2
_MAX_PER_PLAN = 6
# After this long a background run leaves the other blocks to later ones.
_BACKGROUND_S = 1.0
# The steps of a script follow each other sooner.
_PAUSE_S = 2.0


class Prebuilds:
    """An engine's graphs to build ahead. They are programs, and hold no model."""

    def __init__(self, queue: JobQueue, is_in_step: Callable[[], bool]) -> None:
        self._queue, self._is_in_step = queue, is_in_step
        self._wanted: dict[str, Job] = {}
        self._started: dict[str, Job] = {}
        # A cache that is too small for them, or a worker that keeps ending, must not have them built for ever.
        self._tries: Counter[tuple[Path, str]] = Counter()
        self._last_start = 0.0
        # What has been looked at since the last `drop`.
        self.traces: weakref.WeakSet[Trace] = weakref.WeakSet()
        self.prefixes: set[str] = set()
        # For each graph that has served: the prefix of its block's plan, and whether it was tuned.
        self.plans: dict[str, tuple[str, bool]] = {}

    def jobs_for(self, graphs: Mapping[str, Backend], stats: Stats) -> dict[str, Job]:
        """For all that is planned with these graphs, whether it is built or not. None is submitted."""
        waiting = [(backend, *self.plans[name]) for name, backend in graphs.items() if name in self.plans]
        seen, jobs = set[str](), {}
        for backend, prefix, autotune in waiting:
            if prefix not in seen and (plan := _read(backend, prefix)):
                seen.add(prefix)
                waiting += [(backend, other, autotune) for other in plan.others]
                for program in plan.programs:
                    name = generic_name(backend, program, autotune)
                    jobs[name] = Job(name, program, backend, stats, autotune, Urgency.WAITED_FOR)
        return jobs

    def add(self, job: Job, host: Host) -> None:
        def must_wait() -> bool:
            is_busy = self._is_in_step() or host.is_busy() or time.monotonic() < self._last_start + _PAUSE_S
            return is_busy and not job.backend.has_room_for_worker()

        if self._tries[settings.cache_dir(), job.name] < _MAX_TRIES:
            job.is_unwanted, job.must_wait = host.is_cancelling, must_wait if job.backend.worker_uses_device else bool
            self._wanted.setdefault(job.name, job)

    def start(self) -> None:
        """After a run, or a call of a model whose runs have no known end."""
        self._last_start = time.monotonic()
        self._note_ended()
        for job in list(self._wanted.values()):
            if job.name not in self._started:
                self._started[job.name] = self._queue.submit(replace(job, ended=Future()))

    def drop(self, forget: bool = False) -> None:
        """Ends their worker. The next run of each model finds its own again."""
        self._queue.cancel_ahead()
        self._note_ended()
        self._wanted, self._started, self.traces, self.prefixes = {}, {}, weakref.WeakSet(), set()
        if forget:
            self._tries.clear()

    def _note_ended(self) -> None:
        for name, job in list(self._started.items()):
            if job.ended.done():
                self._started.pop(name, None)
                is_final = job.payload is not None or isinstance(job.error, RejectedError)
                self._tries[entry := (settings.cache_dir(), name)] += _MAX_TRIES if is_final else not job.cancelled
                if self._tries[entry] >= _MAX_TRIES:
                    self._wanted.pop(name, None)


@dataclass
class _Plan:
    """For the blocks whose programs have one outline."""

    programs: list[Program] = field(default_factory=list)
    # The prefixes of the plans that were made with it. Some are for blocks that only other sizes call this way.
    others: list[str] = field(default_factory=list)
    # The keys of the exact programs for which no generic one was found, or needed.
    passed_over: list[str] = field(default_factory=list)

    def is_open_to(self, exact: Program) -> bool:
        """Whether it may lack a program for this call."""
        if len(self.programs) + len(self.passed_over) >= _MAX_PER_PLAN or exact.key() in self.passed_over:
            return False
        return all(each.sizes_for(exact) is None for each in self.programs)


class Planner:
    """Lives for one run."""

    def __init__(self, prebuilds: Prebuilds, resolver: Resolver, look_ahead: LookAhead) -> None:
        self._prebuilds, self._resolver, self._look_ahead = prebuilds, resolver, look_ahead
        self._options, self._host = resolver.options, resolver.host
        is_wanted = self._options.sizes != "per-resolution" and self._options.when != "never"
        self._is_on = is_wanted and settings.builds_ahead()

    def note(self, graph: str, trace: Trace) -> None:
        """A graph serves this trace, so whoever saves the one wants the other's plan too."""
        if self._is_on and graph not in self._prebuilds.plans:
            backend = self._resolver.backend_for(trace.device)
            self._prebuilds.plans[graph] = self._prefix(backend, trace.program), self._options.autotune

    def is_due(self, trace: Trace) -> bool:
        has_time = self._options.when != "background" or self._resolver.waited < _BACKGROUND_S
        return self._is_on and has_time and trace not in self._prebuilds.traces

    def plan(self, trace: Trace, trace_generic: TraceGeneric) -> None:
        """For a real call of a block."""
        self._prebuilds.traces.add(trace)
        backend = self._resolver.backend_for(trace.device)
        # Tuning would take the card's memory, and time it while the host is at work.
        if (self._options.autotune and backend.worker_uses_device) or backend.missing_toolchain():
            return
        try:
            prefix, start = self._prefix(backend, trace.program), time.perf_counter()
            plan = _read(backend, prefix)
            if (plan is None or plan.is_open_to(backend.keyed(trace.program))) and backend.cache.is_writable():
                self._make(backend, trace, trace_generic, walks=plan is None and self._options.when != "background")
                self._resolver.waited += time.perf_counter() - start
            self._take_up(backend, prefix)
        except Exception as error:
            if self._host.is_cancel(error):
                raise
            log.info("Kiln builds nothing ahead for a block: %s", first_line(error))

    def _prefix(self, backend: Backend, recorded: Program) -> str:
        return generic_prefix(backend, backend.keyed(recorded), self._options.autotune)

    def _make(self, backend: Backend, trace: Trace, trace_generic: TraceGeneric, walks: bool) -> None:
        plans: dict[str, _Plan] = {}

        def cover(_: str, recorded: Program, trace_generic: TraceGeneric) -> None:
            prefix, exact = self._prefix(backend, recorded), backend.keyed(recorded)
            plan = plans.get(prefix) or plans.setdefault(prefix, _read(backend, prefix) or _Plan())
            if plan.is_open_to(exact):
                self._host.check_cancel()
                if generic := None if self._resolver.has_generic(recorded) else trace_generic():
                    plan.programs.append(backend.keyed(generic))
                else:
                    plan.passed_over.append(exact.key())

        if walks:
            self._look_ahead.at_other_sizes(trace.call_outs, cover)
        cover("", trace.program, trace_generic)
        for prefix, plan in plans.items():
            stored = list(map(tuple, plan.programs)), sorted({*plan.others, *plans}), plan.passed_over
            backend.cache.write(_entry(prefix), pickle.dumps(stored))
            self._prebuilds.prefixes.discard(prefix)

    def _take_up(self, backend: Backend, prefix: str) -> None:
        known = self._prebuilds.prefixes
        if prefix in known or (plan := _read(backend, prefix)) is None:
            return
        known.add(prefix)
        for job in self._jobs(backend, plan):
            self._prebuilds.add(job, self._host)
        for other in plan.others:
            self._take_up(backend, other)

    def _jobs(self, backend: Backend, plan: _Plan) -> Iterator[Job]:
        resolver, autotune = self._resolver, self._options.autotune
        for program in plan.programs:
            name = generic_name(backend, program, autotune)
            if not (backend.cache.has(name) or name in resolver.saved or resolver.failure(backend, name)):
                yield Job(name, program, backend, resolver.stats, autotune, Urgency.AHEAD)


def _entry(prefix: str) -> str:
    return digest("plan", prefix)


def _read(backend: Backend, prefix: str) -> _Plan | None:
    if (stored := backend.cache.read(_entry(prefix))) is None:
        return None
    programs, *rest = pickle.loads(stored)
    return _Plan([Program(*fields) for fields in programs], *rest)
