"""Gives a trace its graph: one that exists, or one that the run waits for or has built in the background."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..backends.graph import Binding, Graph
from ..build.jobs import Job
from ..build.look_ahead import LookAhead
from ..build.resolver import Resolver
from ..capture.signature import Trace
from ..capture.trace import trace_generic
from ..diagnostics.reasons import LeftToHost
from ..errors import CompileError
from ..ir.program import Program
from . import launch
from .run_state import RunState


class Binder:
    def __init__(self, run: RunState, saved: Mapping[str, bytes], progress: Callable[[int, int], None]) -> None:
        engine, options = run.engine, run.options
        self._run, self._progress = run, progress
        self._resolver = Resolver(engine.graphs, engine.jobs, engine.stats, run.backend_for, run.host, options, saved)
        self.look_ahead = LookAhead(run.host, self._resolver, engine.blocks)
        # Runs of one kind need the same graphs.
        self.kind: Any = None
        # With `when: background` a run that lacks graphs only asks for them. None until its first block decides.
        self.only_asks: bool | None = None if options.when == "background" else False
        self._may_wait = True
        self._policy = (options.sizes, options.autotune, run.backend_kind)
        self._failed: weakref.WeakKeyDictionary[Trace, tuple[type[CompileError], str]] = weakref.WeakKeyDictionary()
        self._asked: weakref.WeakSet[Trace] = weakref.WeakSet()

    def bind(self, trace: Trace, path: str, values: list[Any]) -> Binding:
        """Raises LeftToHost while the graph is being built in the background, and CompileError if there is none."""
        if self.only_asks is None:
            # If this is cancelled, the jobs that it has started go on.
            self.only_asks = True
            self.only_asks = not self._has_its_graphs(trace)
        binding: Binding | None = trace.bindings.get(self._policy)
        if self.only_asks:
            if binding is None and trace not in self._asked:
                with self._run.own_work():
                    self._asked.add(trace)
                    self._request(trace, path, values)
            raise LeftToHost(None)
        if binding and not binding.graph.failure:
            return binding
        if (stale := trace.bindings.pop(self._policy, None)) and stale.graph.failure:
            self._failed[trace] = type(stale.graph.failure), str(stale.graph.failure)
        if trace in self._failed:
            kind, text = self._failed[trace]
            raise kind(text)
        try:
            with self._run.own_work():
                found = self._await_graph(trace, path, values)
                if not trace.call_outs:
                    launch.add_index_check(trace)
        except CompileError as error:
            self._failed[trace] = type(error), str(error)
            raise
        binding = trace.bindings[self._policy] = Binding(*found, block=type(values[0]).__name__)
        if self._policy[0] == "per-resolution":
            # A resolution that was warmed up uses its own graphs from then on.
            trace.bindings[("auto", *self._policy[1:])] = binding
        return binding

    def graphs_for(self, programs: list[Program]) -> list[Graph] | None:
        """For tuning. None where the user counts on not waiting for the compiler."""
        resolver = self._resolver
        if resolver.saved or self._run.options.when == "background":
            return None
        for program in programs:
            resolver.request(program.key(), program, lambda: None)
        self._await_jobs()
        found = [resolver.request(program.key(), program, lambda: None) for program in programs]
        graphs = [each[0] for each in found if isinstance(each, tuple) and not each[1]]
        return graphs if len(graphs) == len(programs) else None

    def _request(self, trace: Trace, path: str, values: list[Any]) -> tuple[Graph, list[int]] | Job:
        module, args, kwargs = values[:3]
        return self._resolver.request(
            path, trace.program, lambda: trace_generic(self._run.host, module, args, kwargs, trace)
        )

    def _await_graph(self, trace: Trace, path: str, values: list[Any]) -> tuple[Graph, list[int]]:
        while isinstance(found := self._request(trace, path, values), Job):
            if not self._may_wait:
                self.only_asks = True
                raise LeftToHost(None)
            self.look_ahead.run(trace.call_outs)
            self._await_jobs()
            try:
                self._resolver.collect(found)
            except CompileError:
                # A block that cannot be compiled for any size may still compile for this one.
                if not found.program.symbols:
                    raise
        return found

    def _await_jobs(self) -> None:
        """All of them, before any block runs: sharing the cores with the compiler slows both many times over."""
        jobs = list(self._resolver.jobs.values())
        for number, job in enumerate(jobs, 1):
            if job.name not in self._resolver.found and job.error is None and not job.cancelled:
                self._progress(number, len(jobs))
                # A failure is reported by the block that needs the graph.
                with suppress(CompileError):
                    self._resolver.collect(job)

    def _has_its_graphs(self, trace: Trace) -> bool:
        """Whether a background run can go through graphs without waiting for the compiler."""
        resolver, awaited = self._resolver, self._run.model.awaited
        resolver.low_priority = True
        if self.kind not in awaited:
            # They may be on disk from an earlier start, from a graph file or from Warm Up.
            with self._run.own_work():
                is_complete = self.look_ahead.run(trace.call_outs)
            ready = not resolver.jobs
            if ready and not is_complete:
                # A refused block has hidden the rest of the model. The run goes on graphs for as long as it finds them.
                self._may_wait = False
                return True
        elif ready := all(job.done.is_set() for job in awaited[self.kind]):
            ready = resolver.adopt(awaited[self.kind])
            del awaited[self.kind]
        if ready:
            awaited[self.kind], resolver.low_priority = [], False
        return ready

    def end_step(self) -> None:
        """A run may be kept for long, so between steps it holds no graph and no job."""
        resolver = self._resolver
        if not self.only_asks and (resolver.jobs or resolver.found):
            backends = {job.backend for job in resolver.jobs.values() if job.built}
            self._run.summary.compiled += resolver.settle()
            for backend in backends:
                self._run.engine.end_idle_workers(backend)

    def finish(self, has_met_all_blocks: bool) -> None:
        resolver, summary = self._resolver, self._run.summary
        if self.only_asks:
            if has_met_all_blocks:
                self._run.model.awaited[self.kind] = list(resolver.jobs.values())
            summary.in_background = len(resolver.jobs)
            summary.background_ends = [job.done for job in resolver.jobs.values()]
            if resolver.jobs or resolver.found:
                summary.note("Graphs take over in a later run.")
        summary.loaded, summary.compile_seconds = resolver.loaded, resolver.waited
