"""Gives a trace its graph: one that exists, or one that the run waits for or has built in the background."""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..backends.graph import Binding, Graph
from ..build.ahead import Planner
from ..build.jobs import Job
from ..build.look_ahead import LookAhead
from ..build.resolver import Resolver, TraceGeneric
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
        self._planner = Planner(engine.prebuilds, self._resolver, self.look_ahead)
        self._may_wait = options.when != "background"
        self._policy = (options.sizes, options.autotune, run.backend_kind)
        self._failed: weakref.WeakKeyDictionary[Trace, tuple[type[CompileError], str]] = weakref.WeakKeyDictionary()
        # Those whose graphs are being built in the background. The host keeps them until the run ends.
        self._left: weakref.WeakSet[Trace] = weakref.WeakSet()
        if not self._may_wait:
            self._resolver.adopt(run.model.awaited)

    @property
    def only_asks(self) -> bool:
        return bool(self._left)

    def bind(self, trace: Trace, path: str, values: list[Any]) -> Binding:
        """Raises LeftToHost while the graph is being built in the background, and CompileError if there is none."""
        if trace in self._left:
            raise LeftToHost(None)
        binding: Binding | None = trace.bindings.get(self._policy)
        if binding is None or binding.graph.failure:
            binding = self._new_binding(trace, path, values)
        if self._planner.is_due(trace) and not self._run.backend.is_capturing():
            with self._run.own_work():
                self._planner.plan(trace, self._generic_tracer(trace, values))
        return binding

    def _new_binding(self, trace: Trace, path: str, values: list[Any]) -> Binding:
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
        if resolver.saved or not self._may_wait:
            return None
        for program in programs:
            resolver.request(program.key(), program, lambda: None)
        self._await_jobs()
        found = [resolver.request(program.key(), program, lambda: None) for program in programs]
        graphs = [each[0] for each in found if isinstance(each, tuple) and not each[1]]
        return graphs if len(graphs) == len(programs) else None

    def _generic_tracer(self, trace: Trace, values: list[Any]) -> TraceGeneric:
        module, args, kwargs = values[:3]
        return functools.partial(trace_generic, self._run.host, module, args, kwargs, trace)

    def _await_graph(self, trace: Trace, path: str, values: list[Any]) -> tuple[Graph, list[int]]:
        for_any_size = self._generic_tracer(trace, values)
        while isinstance(found := self._resolver.request(path, trace.program, for_any_size), Job):
            if not self._may_wait:
                self._leave_to_background(trace, found)
                raise LeftToHost(None)
            self.look_ahead.run(trace.call_outs)
            if not found.done.is_set():
                self._run.engine.jobs.make_way()
            if self._planner.is_due(trace):
                # This thread has nothing else to do meanwhile.
                self._progress(1, len(self._resolver.jobs))
                self._planner.plan(trace, for_any_size)
            self._await_jobs()
            try:
                self._resolver.collect(found)
            except CompileError:
                # A block that cannot be compiled for any size may still compile for this one.
                if not found.program.symbols:
                    raise
        return found

    def _leave_to_background(self, trace: Trace, job: Job) -> None:
        model, summary, jobs = self._run.model, self._run.summary, self._resolver.jobs
        self._left.add(trace)
        model.awaited[job.name], model.used[job.name] = job, job.backend
        summary.in_background, summary.background_ends = len(jobs), [each.done for each in jobs.values()]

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
        if not self._may_wait:
            resolver.found.clear()
        elif resolver.jobs or resolver.found:
            backends = {job.backend for job in resolver.jobs.values() if job.built}
            self._run.summary.compiled += resolver.settle()
            for backend in backends:
                self._run.engine.end_idle_workers(backend)

    def finish(self) -> None:
        run, raised = self._run, sys.exc_info()[1]
        run.summary.loaded, run.summary.compile_seconds = self._resolver.loaded, self._resolver.waited
        # Hosts end a run in `finally`, and a Cancel may come between its steps.
        if raised and run.host.is_cancel(raised):
            run.engine.prebuilds.drop()
        else:
            run.engine.prebuilds.start()
