"""Decides which graph serves a trace: one that exists, or an exact or a shape-generic one to build."""

import math
import time
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from ..backends.base import Backend
from ..backends.graph import Graph
from ..errors import CompileError, NotBuiltError, ToolchainError, WorkerLostError
from ..ir.program import Program, digest
from ..options import Options
from ..report.reasons import CHANGING, LeftToHost
from ..report.stats import Stats
from ..trace.host import Host
from . import failures, migrations
from .graphs import GraphTable, exact_name, generic_name, generic_prefix, is_generic
from .jobs import Job, JobQueue, Urgency

TraceGeneric = Callable[[], Program | None]
_MAX_GENERIC_VARIANTS = 8
_MAX_VARIANTS_BY_VALUE = 2
_MAX_LOST_WORKERS = 3


class OutOfTimeError(Exception):
    """The job goes on."""


@dataclass
class Resolver:
    """Lives for one run."""

    graphs: GraphTable
    queue: JobQueue
    stats: Stats
    backend_for: Callable[[torch.device], Backend]
    host: Host
    options: Options
    saved: Mapping[str, bytes]
    jobs: dict[str, Job] = field(default_factory=dict)
    # Graphs found are held here until traces hold them.
    found: dict[str, Graph] = field(default_factory=dict)
    waited: float = 0.0
    loaded: int = 0
    # `collect` gives up at this time, or when others are waiting for the model.
    deadline: float = math.inf
    is_holding_up: Callable[[], bool] = bool
    _variants: dict[object, set[str]] = field(default_factory=dict)
    # For each job, whom it is for here. An equal card may have asked for it first.
    _backends: dict[str, Backend] = field(default_factory=dict)
    _reported: set[str] = field(default_factory=set)
    _lost_workers: int = 0
    # Stands for the run in its jobs, which must not hold it.
    _token: object = field(default_factory=object)

    def request(self, block: str, recorded: Program, trace_generic: TraceGeneric) -> tuple[Graph, list[int]] | Job:
        """A graph with its sizes, or the job that is building one."""
        backend, graphs = self.backend_for(recorded.device), self.graphs
        exact, policy, autotune = backend.keyed(recorded), self.options.sizes, self.options.autotune
        # With their strides: a chunk of a video keeps its shape, and has those of the whole.
        shapes = tuple(kind[:2] for index, kind in enumerate(exact.inputs) if index not in exact.weights)
        varies = self._has_varied(block, exact, shapes)
        name, prefix = exact_name(backend, exact, autotune), generic_prefix(backend, exact, autotune)
        names = [name, *migrations.saved_on_its_card(self.saved, backend, exact, autotune)]
        if policy != "any-size" and (found := self._find(backend, names, exact)):
            return found
        generic_names = self._generic_names(backend, prefix, exact) if policy != "per-resolution" else []
        if policy != "per-resolution" and (
            generic_found := self._find(backend, generic_names, exact) or self._generic_job(backend, prefix, exact)
        ):
            return generic_found
        if self.options.when == "never":
            if found := self._find(backend, names, exact):
                return found
            raise NotBuiltError("no saved or cached graph serves it, and `when` is `never`.")
        self._limit_variants(block, exact, shapes)
        wants_generic = policy == "any-size" or (policy == "auto" and varies and name not in self.jobs)
        generic_names = [each for each in generic_names if not graphs.needs_rebuilding(each)]
        has_failed = wants_generic and any(self.failure(backend, each) for each in (prefix, *generic_names))
        if wants_generic and len(generic_names) < _MAX_GENERIC_VARIANTS and not has_failed:
            _check_toolchain(backend)
            self.host.check_cancel()
            self.stats.count("traces")
            with self.stats.spending("tracing"):
                generic = trace_generic()
            if generic:
                generic = backend.keyed(generic)
                # An earlier graph may have failed to serve because the compiler took its batch to be above one.
                generic = generic.with_ones_of(exact) if generic_names else generic
                if (new := generic_name(backend, generic, autotune)) not in generic_names:
                    return self._submit(backend, new, generic)
        return self._find(backend, names, exact) or self._submit(backend, name, exact)

    def failure(self, backend: Backend, name: str) -> CompileError | None:
        return self.graphs.failure(name) or failures.recall(backend, name)

    def has_generic(self, recorded: Program) -> bool:
        """Whether a generic graph for this program exists or is on its way. Nothing is loaded."""
        backend = self.backend_for(recorded.device)
        prefix = generic_prefix(backend, exact := backend.keyed(recorded), self.options.autotune)
        return bool(self._on_its_way(prefix, exact)) or any(
            self.graphs.serves(backend, name, exact, self.saved) for name in self._generic_names(backend, prefix, exact)
        )

    def _generic_names(self, backend: Backend, prefix: str, exact: Program) -> list[str]:
        earlier = migrations.earlier_names(self.saved, backend, exact, self.options.autotune)
        return list(dict.fromkeys([*self.graphs.names(backend, prefix, self.saved), *filter(is_generic, earlier)]))

    def _has_varied(self, block: str, exact: Program, shapes: tuple[object, ...]) -> bool:
        """In its tensors' layouts, its tables' lengths or the bounds of its slices."""
        tables, has_varied = exact.tables(), self.graphs.has_varied
        weights = [exact.inputs[index][0][index in tables :] for index in exact.weights]
        lengths = [exact.inputs[index][0][0] for index in tables]
        in_shapes = has_varied(digest(block, weights), (*shapes, *lengths))
        return has_varied(digest(block, exact.outline(), shapes), exact.bounds()) or in_shapes

    def _find(self, backend: Backend, names: list[str], exact: Program) -> tuple[Graph, list[int]] | None:
        # This run's own jobs are collected, and not read back from the disk.
        for name in (name for name in names if name in self.found or name not in self.jobs):
            was_loaded = self.graphs.is_loaded(name)
            if found := self.graphs.find(backend, name, exact, self.saved):
                self.found[name] = found[0]
                if not was_loaded:
                    self._count_load()
                return found
        return None

    def _count_load(self) -> None:
        self.loaded += 1
        self.stats.count("disk_loads")

    def _generic_job(self, backend: Backend, prefix: str, exact: Program) -> Job | None:
        """It takes over one that no run was waiting for."""
        job = None if self.options.when == "never" else self._on_its_way(prefix, exact)
        return None if job is None or self.failure(backend, job.name) else self._submit(backend, job.name, job.program)

    def _on_its_way(self, prefix: str, exact: Program) -> Job | None:
        """A generic graph that may serve this size too."""
        jobs = {job.name: job for job in self.queue.unfinished()} | self.jobs
        unfinished = (job for name, job in jobs.items() if name.startswith(prefix) and name not in self.found)
        usable = (job for job in unfinished if not job.error and not job.cancelled)
        return next((job for job in usable if job.program.sizes_for(exact) is not None), None)

    def _limit_variants(self, block: str, exact: Program, shapes: tuple[object, ...]) -> None:
        variants = self._variants.setdefault((block, exact.outline(any_tables=False), shapes), set())
        if len(variants | {exact.key()}) > _MAX_VARIANTS_BY_VALUE:
            raise LeftToHost(CHANGING, try_children=True)
        variants.add(exact.key())

    def _submit(self, backend: Backend, name: str, program: Program) -> Job:
        # Also for a graph that this very run has built, and has dropped since.
        if error := self.failure(backend, name):
            raise type(error)(str(error))
        if name not in self.jobs or (self.jobs[name].cancelled and name not in self._reported):
            _check_toolchain(backend)
            if self._lost_workers >= _MAX_LOST_WORKERS:
                raise WorkerLostError("the compiler's process keeps ending, so the rest waits for the next run.")
            urgency = Urgency.BACKGROUND if self.options.when == "background" else Urgency.WAITED_FOR
            job = Job(name, program, backend, self.stats, self.options.autotune, urgency)
            job.may_get_room = backend.worker_uses_device and self.host.makes_room_for_workers()
            job.replaces = self.graphs.needs_rebuilding(name)
            self._backends[name] = backend
            self.jobs[name] = self.queue.submit(job, self._token)
        return self.jobs[name]

    def collect(self, job: Job) -> None:
        """Waits for a job. A new `request` then finds its graph."""
        if job.name in self.found:
            return
        start = time.perf_counter()
        try:
            self.found[job.name] = self.graphs.load(self._backends[job.name], job.name, job.wait(self._check))
        except CompileError as error:
            if job.name not in self._reported:
                self._reported.add(job.name)
                self._lost_workers += isinstance(error, WorkerLostError)
                self.graphs.record_failure(job.name, error)
            if self._lost_workers >= _MAX_LOST_WORKERS:
                self.queue.release(self.jobs.values(), self._token)
            raise type(error)(str(error)) from None
        finally:
            self.waited += (seconds := time.perf_counter() - start)
            self.stats.spend("waiting", seconds)
        self.graphs.record_success(job.name)
        if not job.built:
            self._count_load()

    def _check(self) -> None:
        self.host.check_cancel()
        if time.monotonic() > self.deadline or self.is_holding_up():
            raise OutOfTimeError

    def adopt(self, background: dict[str, Job]) -> None:
        """Takes the results of the jobs that have ended. One stays in `background` if the cache could not keep it."""
        kept = {}
        for name, job in list(background.items()):
            if job.ended.done():
                if job.error and not job.cancelled:
                    self.graphs.record_failure(name, job.error)
                if job.payload is not None:
                    self.graphs.record_success(name)
                if job.payload is None or job.backend.cache.has(name):
                    background.pop(name, None)
                else:
                    kept[name] = job.payload
        self.saved = ChainMap(kept, self.saved)  # type: ignore[arg-type]

    def settle(self) -> int:
        """Stops the jobs that nothing waits for, lets go of all graphs, and returns how many were built."""
        self.queue.release(self.jobs.values(), self._token)
        own = (job for name, job in self.jobs.items() if job.backend is self._backends[name])
        built = sum(job.built for job in own if job.name not in self._reported)
        self.jobs = {name: job for name, job in self.jobs.items() if name in self._reported}
        self.found.clear()
        return built


def _check_toolchain(backend: Backend) -> None:
    if problem := backend.missing_toolchain():
        raise ToolchainError(problem)
