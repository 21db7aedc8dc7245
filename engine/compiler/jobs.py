"""The queue of graphs to build. Each lane is a thread with a worker, and both end when there is nothing to do."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from .. import settings, stats
from ..errors import CompileError, WorkerLostError, first_line
from ..program import Program
from ..store import cache
from . import inductor
from .worker import Worker, WorkerMemoryError

_POLL_S = 0.1
_CANCEL_S = 0.5


class Job:
    def __init__(self, name: str, program: Program, autotune: bool, low_priority: bool, replaces: bool) -> None:
        """With `replaces`, what the cache holds under this name does not load."""
        self.name = name
        self.replaces = replaces
        self.program = program
        self.low_priority = low_priority
        imports = inductor.operator_modules(program)
        self.request = inductor.Request(tuple(program), autotune, imports)
        self.done = threading.Event()
        self.cancelled = False
        self.payload: bytes | None = None
        self.error: CompileError | None = None
        # False if another process had built the graph by the time its turn came.
        self.built = False

    def wait(self, check_cancel: Callable[[], None]) -> bytes:
        while not self.done.wait(_POLL_S):
            check_cancel()
        if isinstance(self.error, WorkerMemoryError) and self.program.device.type != "cpu":
            self._build_here()
        if self.payload is None:
            raise self.error or WorkerLostError("the compile was stopped.")
        return self.payload

    def _build_here(self) -> None:
        """A full card may have no room for a second process's context, but the server has one already."""
        try:
            self.finish(inductor.build_here(self.request))
        except Exception as error:
            self.error = CompileError(f"the compiler failed ({first_line(error)})")

    def finish(self, payload: bytes) -> None:
        cache.write(self.name, payload)
        stats.count("compiles")
        self.payload, self.error, self.built = payload, None, True


_changed = threading.Condition()
_waiting: deque[Job] = deque()
_unfinished: dict[str, Job] = {}
_lanes: list["_Lane"] = []


class _Lane(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="kiln-compile", daemon=True)
        self.job: Job | None = None
        self.worker: Worker | None = None
        self.retired = False

    def run(self) -> None:
        try:
            while job := self._next():
                try:
                    self._build(job)
                except Exception as error:
                    known = isinstance(error, CompileError)
                    job.error = error if known else CompileError(f"the compiler did not start ({first_line(error)})")  # type: ignore[assignment]
                finally:
                    with _changed:
                        _finish(job)
                        self.job = None
                if self.worker and not self.worker.alive:
                    self._close_worker()
        finally:
            self._close_worker()

    def _next(self) -> Job | None:
        with _changed:
            _changed.wait_for(lambda: _waiting or self.retired, settings.worker_idle_time())
            if _waiting and not self.retired:
                # A job that a run is waiting for goes before background work.
                self.job = min(_waiting, key=lambda job: job.low_priority)
                _waiting.remove(self.job)
            elif self in _lanes:
                _lanes.remove(self)
            return self.job

    def _build(self, job: Job) -> None:
        patience = time.monotonic() + settings.compile_timeout()
        with cache.building(job.name, lambda: not job.cancelled and time.monotonic() < patience):
            job.payload = None if job.replaces else cache.read(job.name)
            if job.payload is not None:
                return
            # A process cannot get its priority back, so a foreground job needs a new worker.
            if self.worker and (not self.worker.alive or self.worker.low_priority != job.low_priority):
                self._close_worker()
            if not job.cancelled:
                self.worker = self.worker or Worker(job.low_priority)
            if self.worker and not job.cancelled:
                job.finish(self.worker.build(job.request))

    def _close_worker(self) -> None:
        worker, self.worker = self.worker, None
        if worker:
            worker.close()


def _finish(job: Job) -> None:
    if _unfinished.get(job.name) is job:
        del _unfinished[job.name]
    job.done.set()


def submit(name: str, program: Program, autotune: bool, low_priority: bool, replaces: bool = False) -> Job:
    with _changed:
        job = _unfinished.get(name)
        if job is None:
            job = _unfinished[name] = Job(name, program, autotune, low_priority, replaces)
            _waiting.append(job)
        job.low_priority &= low_priority
        # Tuning needs the device to itself, and background work should stay out of the way.
        wanted = 1 if autotune or low_priority else min(settings.workers(), len(_unfinished))
        if len(_lanes) < wanted:
            _lanes.append(_Lane())
            _lanes[-1].start()
        _changed.notify_all()
        return job


def cancel(jobs: Iterable[Job]) -> None:
    """A graph that is finished at this very moment is still kept, and is counted before this returns."""
    unfinished = [job for job in jobs if not job.done.is_set()]
    _abort(unfinished)
    deadline = time.monotonic() + _CANCEL_S
    for job in unfinished:
        job.done.wait(max(deadline - time.monotonic(), 0))


def _abort(jobs: Iterable[Job]) -> None:
    with _changed:
        for job in jobs:
            if job.done.is_set() or job.cancelled:
                continue
            job.cancelled = True
            _unfinished.pop(job.name, None)
            if job in _waiting:
                _waiting.remove(job)
                job.done.set()
        for lane in _lanes:
            if lane.job and lane.job.cancelled and (worker := lane.worker):
                worker.kill()


def stop() -> None:
    """Cancels everything, and returns when the workers' processes are gone."""
    with _changed:
        _abort(list(_unfinished.values()))
        lanes = list(_lanes)
        _lanes.clear()
        for lane in lanes:
            lane.retired = True
        _changed.notify_all()
    for lane in lanes:
        lane.join(10)


def pending() -> int:
    return len(_unfinished)
