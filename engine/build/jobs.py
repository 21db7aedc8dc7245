"""The queue of graphs to build. Each of its threads has a worker, and both end when there is nothing to do."""

import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from .. import forks, settings
from ..backends.base import Backend
from ..diagnostics.stats import Stats
from ..errors import CompileError, WorkerLostError, first_line
from ..ir.program import Program
from ..store import cache
from .worker import Worker, WorkerEndedError, WorkerMemoryError

_POLL_S = 0.1
_CANCEL_S = 0.5


@dataclass(eq=False)
class Job:
    name: str
    program: Program
    backend: Backend
    stats: Stats
    autotune: bool
    low_priority: bool
    # Whether the cache holds something under this name that does not load.
    replaces: bool
    done: threading.Event = field(default_factory=threading.Event)
    cancelled: bool = False
    payload: bytes | None = None
    error: CompileError | None = None
    # False if another process had built the graph by the time its turn came.
    built: bool = False

    def wait(self, check_cancel: Callable[[], None]) -> bytes:
        while not self.done.wait(_POLL_S):
            check_cancel()
        if isinstance(self.error, WorkerMemoryError) and self.backend.worker_uses_device:
            # A full card may have no room for a second process's context, but the server has one already.
            with _scratch_for_inductor():
                self.build_here()
        if self.payload is None:
            raise self.error or WorkerLostError("the compile was stopped.")
        return self.payload

    def build_here(self) -> None:
        try:
            self.finish(self.backend.compile(self.program, self.autotune, settings.dump_dir()))
        except Exception as error:
            self.error = CompileError(f"the compiler failed ({first_line(error)})")

    def finish(self, payload: bytes) -> None:
        self.backend.cache.write(self.name, payload)
        self.stats.count("compiles")
        self.payload, self.error, self.built = payload, None, True


@contextmanager
def _scratch_for_inductor() -> Iterator[None]:
    from torch._inductor.utils import fresh_cache

    with tempfile.TemporaryDirectory(prefix="kiln-", ignore_cleanup_errors=True) as folder:
        with fresh_cache(dir=folder, delete=False):
            yield


class _BuildThread(threading.Thread):
    def __init__(self, queue: "JobQueue") -> None:
        super().__init__(name="kiln-compile", daemon=True)
        self._queue = queue
        self.job: Job | None = None
        self.worker: Worker | None = None
        self.retired = False

    def run(self) -> None:
        try:
            while job := self._queue.take(self):
                try:
                    self._build(job)
                except Exception as error:
                    known = isinstance(error, CompileError)
                    job.error = error if known else CompileError(f"the compiler did not start ({first_line(error)})")  # type: ignore[assignment]
                finally:
                    self._queue.finish(self, job)
                if self.worker and (job.cancelled or not self.worker.alive):
                    self._close_worker()
        finally:
            self._close_worker()

    def _build(self, job: Job) -> None:
        patience = time.monotonic() + settings.compile_timeout()
        with cache.building(job.name, lambda: not job.cancelled and time.monotonic() < patience):
            job.payload = None if job.replaces else job.backend.cache.read(job.name)
            if job.payload is not None:
                return
            # A process cannot get its priority back, so a foreground job needs a new worker.
            if self.worker and (not self.worker.alive or self.worker.low_priority != job.low_priority):
                self._close_worker()
            if not job.cancelled:
                self.worker = self.worker or Worker(job.low_priority)
            if self.worker and not job.cancelled:
                job.finish(self.worker.build(job.backend, job.program, job.autotune))

    def _close_worker(self) -> None:
        worker, self.worker = self.worker, None
        if worker:
            worker.close()


class JobQueue:
    def __init__(self) -> None:
        self._lock = forks.new_lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[Job] = deque()
        self._unfinished: dict[str, Job] = {}
        self._threads: list[_BuildThread] = []
        self.workers_ended = 0
        forks.reset_in_child(self, JobQueue._after_fork)

    def _after_fork(self) -> None:
        """The parent's threads are not here to finish its jobs. Whoever needs one submits it again."""
        for job in (*self._unfinished.values(), *(thread.job for thread in self._threads if thread.job)):
            job.cancelled, job.done = True, threading.Event()
            job.done.set()
        self._waiting, self._unfinished, self._threads = deque(), {}, []

    def submit(self, wanted: Job) -> Job:
        """Returns the job that builds this graph, which may be an earlier one."""
        if not wanted.backend.builds_in_worker:
            wanted.build_here()
            wanted.done.set()
            return wanted
        with self._lock:
            job = self._unfinished.setdefault(wanted.name, wanted)
            # So written that it completes a submission which was interrupted.
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if job not in (*self._waiting, *(thread.job for thread in self._threads)):
                self._waiting.append(job)
            job.low_priority &= wanted.low_priority
            # Tuning needs the device to itself, and background work should stay out of the way.
            is_alone = wanted.autotune or wanted.low_priority
            if len(self._threads) < (1 if is_alone else min(settings.workers(), len(self._unfinished))):
                self._threads.append(_BuildThread(self))
                self._threads[-1].start()
            self._changed.notify_all()
            return job

    def take(self, thread: _BuildThread) -> Job | None:
        with self._lock:
            self._changed.wait_for(lambda: self._waiting or thread.retired, settings.worker_idle_time())
            if self._waiting and not thread.retired:
                # A job that a run is waiting for goes before background work.
                thread.job = min(self._waiting, key=lambda job: job.low_priority)
                self._waiting.remove(thread.job)
            elif thread in self._threads:
                self._threads.remove(thread)
            return thread.job

    def finish(self, thread: _BuildThread, job: Job) -> None:
        with self._lock:
            if self._unfinished.get(job.name) is job:
                del self._unfinished[job.name]
            self.workers_ended += isinstance(job.error, WorkerEndedError) and not job.cancelled
            job.done.set()
            thread.job = None

    def cancel(self, jobs: Iterable[Job]) -> None:
        """A graph that is finished at this very moment is still kept, and is counted before this returns."""
        unfinished = [job for job in jobs if not job.done.is_set()]
        self._abort(unfinished)
        deadline = time.monotonic() + _CANCEL_S
        for job in unfinished:
            job.done.wait(max(deadline - time.monotonic(), 0))

    def _abort(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            for job in jobs:
                if job.done.is_set() or job.cancelled:
                    continue
                job.cancelled = True
                self._unfinished.pop(job.name, None)
                if job in self._waiting:
                    self._waiting.remove(job)
                    job.done.set()
            for thread in self._threads:
                if thread.job and thread.job.cancelled and (worker := thread.worker):
                    worker.kill()

    def stop(self) -> None:
        """Cancels everything, and returns when the workers' processes are gone."""
        with self._lock:
            self._abort(list(self._unfinished.values()))
            threads = list(self._threads)
            self._threads.clear()
            for thread in threads:
                thread.retired = True
            self._changed.notify_all()
        for thread in threads:
            thread.join(10)

    def pending(self) -> int:
        return len(self._unfinished)
