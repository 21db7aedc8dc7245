"""Gives a trace its graph: one that exists, or one that the run waits for or has built in the background."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from .. import ranks
from ..backends.graph import Graph
from ..errors import CompileError
from ..report.summary import Summary
from ..trace.blocks import BlockFinder
from ..trace.signature import Trace
from .ahead import Planner, Prebuilds
from .graphs import exact_name, generic_prefix
from .jobs import Job
from .look_ahead import LookAhead
from .migrations import earlier_names
from .resolver import OutOfTimeError, Resolver, TraceGeneric

_OUT_OF_TIME = (
    "Rank {rank} is still compiling, and the other ranks wait at most {seconds:g} s for it. So it goes on without the "
    "missing graphs, which are built in the background."
)


class Supplier:
    """Lives for one run. `awaited` has the model's jobs from earlier runs in the background."""

    def __init__(
        self,
        resolver: Resolver,
        prebuilds: Prebuilds,
        blocks: BlockFinder,
        summary: Summary,
        awaited: dict[str, Job],
        progress: Callable[[int, int], None],
    ) -> None:
        self._resolver, self._prebuilds, self._summary, self._progress = resolver, prebuilds, summary, progress
        self._saved, self._may_wait = resolver.saved, resolver.options.when != "background"
        self.look_ahead = LookAhead(resolver.host, resolver, blocks)
        self.planner = Planner(prebuilds, resolver, self.look_ahead)
        resolver.adopt(awaited)

    def is_saved(self, trace: Trace) -> bool:
        """Whether a graph file may have a graph for it."""
        backend = self._resolver.backend_for(trace.device)
        named = backend, backend.keyed(trace.program), self._resolver.options.autotune
        starts = exact_name(*named), generic_prefix(*named), *earlier_names(self._saved, *named)
        return any(name.startswith(starts) for name in self._saved)

    def graph_for(self, path: str, trace: Trace, generic: TraceGeneric) -> tuple[Graph, list[int]] | Job:
        """With its sizes, or else the job that builds it in the background. Raises CompileError if there is none."""
        resolver = self._resolver
        while isinstance(found := resolver.request(path, trace.program, generic), Job):
            if not self._may_wait:
                self._summary.background = [job.ended for job in resolver.jobs.values()]
                break
            if resolver.deadline == math.inf:
                # The other ranks may be waiting for this one in their next collective.
                resolver.deadline = time.monotonic() + ranks.patience() - resolver.stats.seconds_since_collective()
            try:
                self._wait_for(found, trace, generic)
            except OutOfTimeError:
                self._may_wait = False
                if time.monotonic() > resolver.deadline:
                    self._summary.note(_OUT_OF_TIME.format(**ranks.fields(), seconds=ranks.timeout()))
        self.planner.note(found.name if isinstance(found, Job) else found[0].name, trace)
        return found

    def _wait_for(self, job: Job, trace: Trace, generic: TraceGeneric) -> None:
        resolver = self._resolver
        with resolver.stats.spending("tracing"):
            self.look_ahead.run(trace.call_outs)
            if not job.ended.done():
                resolver.queue.make_way()
            if self.planner.is_due(trace):
                # This thread has nothing else to do meanwhile.
                self._progress(1, len(resolver.jobs))
                self.planner.plan(trace, generic)
        self._await_jobs()
        try:
            resolver.collect(job)
        except CompileError:
            # A block that cannot be compiled for any size may still compile for this one.
            if not job.program.symbols:
                raise

    def _await_jobs(self) -> None:
        """All of them, before any block runs: sharing the cores with the compiler slows both many times over."""
        jobs = list(self._resolver.jobs.values())
        for number, job in enumerate(jobs, 1):
            if job.name not in self._resolver.found and job.error is None and not job.cancelled:
                self._progress(number, len(jobs))
                # A failure is reported by the block that needs the graph.
                with suppress(CompileError):
                    self._resolver.collect(job)

    def end_step(self) -> None:
        """A run may be kept for long, so between steps it holds no graph, and no job that it has waited for."""
        resolver = self._resolver
        resolver.deadline = math.inf
        if not self._may_wait:
            resolver.found.clear()
        elif resolver.jobs or resolver.found:
            held_the_device = any(job.built and job.backend.worker_uses_device for job in resolver.jobs.values())
            self._summary.compiled += resolver.settle()
            if held_the_device:
                resolver.queue.end_idle_workers()

    def finish(self) -> None:
        self._summary.loaded, self._summary.compile_seconds = self._resolver.loaded, self._resolver.waited
        # Hosts end a run in `finally`, and a Cancel may come between its steps.
        if (raised := sys.exc_info()[1]) and self._resolver.host.is_cancel(raised):
            self._prebuilds.drop()
        else:
            self._prebuilds.start()
