"""The queue of graphs to build. Each of its threads has a worker, and both end when there is nothing to do."""

import atexit
import copy
import enum
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass, field

from .. import forks, private, settings
from ..backends.base import Backend
from ..errors import CompileError, PassingError, RejectedError, WorkerLostError, first_line, is_passing
from ..ir.program import Program
from ..report.stats import Stats
from ..report.summary import BUILT, CANCELLED
from ..store import cache
from . import failures
from .worker import Worker, WorkerEndedError, WorkerMemoryError

_POLL_S = 0.1
_CANCEL_S = 0.5


class Urgency(enum.IntEnum):
    WAITED_FOR = enum.auto()
    BACKGROUND = enum.auto()
    # No run has asked for it yet.
    AHEAD = enum.auto()


@dataclass(eq=False)
class Job:
    name: str
    program: Program
    backend: Backend
    stats: Stats
    autotune: bool
    urgency: Urgency
    # Both are asked while it is built ahead, when there may be no run to see a Cancel or a lack of memory.
    is_unwanted: Callable[[], bool] = bool
    must_wait: Callable[[], bool] = bool
    # Whether the cache holds something under this name that does not load.
    replaces: bool = False
    # Done when its build has ended in any way: with BUILT, CANCELLED or the words of its error.
    ended: "Future[str]" = field(default_factory=Future)
    cancelled: bool = False
    # The runs that count on it.
    wanted_by: set[object] = field(default_factory=set)
    # Its build is being stopped, to start again later.
    is_put_off: bool = False
    # Whether the host will make room on the device if its worker gets none, and whether it is waiting for that.
    may_get_room: bool = False
    needs_room: bool = False
    payload: bytes | None = None
    error: CompileError | None = None
    # False if another process had built the graph by the time its turn came.
    built: bool = False

    @property
    def is_ahead(self) -> bool:
        return self.urgency is Urgency.AHEAD

    def wait(self, check_cancel: Callable[[], None]) -> bytes:
        while wait([self.ended], _POLL_S).not_done:
            check_cancel()
        if isinstance(self.error, WorkerMemoryError) and self.backend.worker_uses_device:
            # A full card may have no room for a second process's context, but the server has one already.
            with settings.scratch_folder() as folder, private.fresh_cache(dir=folder, delete=False):
                self.build_here()
        if self.payload is None:
            # A copy, because its traceback would hold the model for as long as the job is kept.
            raise copy.copy(self.error) or WorkerLostError("the compile was stopped.")
        return self.payload

    def build_here(self) -> None:
        try:
            self.finish(self.backend.compile(self.program, self.autotune, settings.dump_dir()))
        except Exception as error:
            self.fail(
                (PassingError if is_passing(error, self.backend.device) else RejectedError)(
                    f"the compiler failed ({first_line(error)})"
                )
            )

    def end(self) -> None:
        failure = CANCELLED if self.cancelled or self.error is None else str(self.error)
        with suppress(InvalidStateError):
            self.ended.set_result(failure if self.payload is None else BUILT)

    def fail(self, error: CompileError) -> None:
        self.error = error
        if isinstance(error, RejectedError):
            failures.remember(self.backend, self.name, error)

    def finish(self, payload: bytes) -> None:
        self.backend.cache.write(self.name, payload)
        self.stats.count("prebuilds" if self.is_ahead else "compiles")
        self.payload, self.error, self.built = payload, None, True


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
                except CompileError as error:
                    job.fail(error)
                    if isinstance(error, WorkerMemoryError):
                        self._queue.wait_for_room(job)
                except Exception as error:
                    job.fail(PassingError(f"the compiler did not start ({first_line(error)})"))
                finally:
                    is_last = job.is_ahead and self._queue.pending() <= 1
                    if self.worker and (job.cancelled or job.is_put_off or is_last or not self.worker.alive):
                        self._close_worker()
                    self._queue.finish(self, job)
        finally:
            self._close_worker()

    def _build(self, job: Job) -> None:
        patience = time.monotonic() + settings.compile_timeout()
        with cache.building(job.name, lambda: not (job.cancelled or job.is_put_off) and time.monotonic() < patience):
            job.payload = None if job.replaces else job.backend.cache.read(job.name)
            if job.payload is not None or job.is_put_off:
                return
            if rejection := failures.recall(job.backend, job.name):
                # From a process that had the lock first.
                raise rejection
            is_urgent = job.urgency is Urgency.WAITED_FOR
            if self.worker and (not self.worker.alive or (self.worker.low_priority and is_urgent)):
                self._close_worker()
            if not job.cancelled:
                self.worker = self.worker or Worker()
            if self.worker and not job.cancelled:
                if not is_urgent:
                    self.worker.set_priority(low=True)
                poll = functools.partial(self._poll, job)
                try:
                    job.finish(self.worker.build(job.backend, job.program, job.autotune, poll))
                except RejectedError as error:
                    # Before the next process gets the lock.
                    job.fail(error)

    def _poll(self, job: Job) -> None:
        if job.is_ahead and job.is_unwanted():
            self._queue.cancel_ahead()
        elif job.is_put_off or (job.is_ahead and job.must_wait()):
            self._queue.make_way()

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
        # Builds that a run has asked for, and that may fare better at a second try.
        self.setbacks = 0
        forks.reset_in_child(self, JobQueue._after_fork)

    def _after_fork(self) -> None:
        """The parent's threads are not here to finish its jobs. Whoever needs one submits it again."""
        for job in (*self._unfinished.values(), *(thread.job for thread in self._threads if thread.job)):
            job.cancelled, job.ended = True, Future()
            job.end()
        self._waiting, self._unfinished, self._threads = deque(), {}, []

    def submit(self, wanted: Job, run: object = None) -> Job:
        """Returns the job that builds this graph, which may be an earlier one. `run` counts on it until `release`."""
        if not wanted.backend.builds_in_worker:
            wanted.build_here()
            self._end(wanted)
            return wanted
        with self._lock:
            job = self._unfinished.setdefault(wanted.name, wanted)
            # So written that it completes a submission which was interrupted.
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if job not in (*self._waiting, *(thread.job for thread in self._threads)):
                self._waiting.append(job)
            self.hurry(job, wanted.urgency)
            # Tuning needs the device to itself, and background work should stay out of the way.
            is_alone = wanted.autotune or wanted.urgency is not Urgency.WAITED_FOR
            if len(self._threads) < (1 if is_alone else min(settings.workers(), self.asked_for())):
                # A worker would end by itself, but not before it has imported torch.
                atexit.unregister(self.stop)
                atexit.register(self.stop)
                self._threads.append(_BuildThread(self))
                self._threads[-1].start()
            self._changed.notify_all()
            # Last, because a run that is interrupted before this never hears of the job.
            job.wanted_by = job.wanted_by | {run} - {None}
            return job

    def hurry(self, job: Job, urgency: Urgency) -> None:
        with self._lock:
            is_taken_over = urgency is Urgency.WAITED_FOR and job.urgency is not urgency
            job.urgency = min(job.urgency, urgency)
            for thread in self._threads:
                if is_taken_over and thread.job is job and (worker := thread.worker):
                    worker.set_priority(low=False)

    def wait_for(self, jobs: list[Job], check_cancel: Callable[[], None]) -> None:
        """Until jobs from the background have ended in any way."""
        for job in jobs:
            self.hurry(job, Urgency.WAITED_FOR)
        self.make_way()
        for job in jobs:
            with suppress(CompileError):
                job.wait(check_cancel)

    def wait_for_room(self, failed: Job) -> None:
        """A job in the background gets one more try, after `resume`. The others for its device would fail alike."""
        with self._lock:
            if failed.may_get_room and failed.urgency is Urgency.BACKGROUND:
                failed.is_put_off, failed.may_get_room, failed.needs_room = True, False, True
                for job in self._waiting:
                    job.needs_room |= job.may_get_room and job.backend is failed.backend

    def resume(self, make_room: Callable[[Backend], None]) -> None:
        jobs = [job for job in self.unfinished() if job.needs_room]
        for backend in {job.backend for job in jobs}:
            make_room(backend)
        with self._lock:
            for job in jobs:
                job.needs_room = False
            self._changed.notify_all()

    def take(self, thread: _BuildThread) -> Job | None:
        with self._lock:
            deadline = time.monotonic() + settings.worker_idle_time()
            while not thread.retired and not (job := self._next()):
                # The last thread stays for jobs that have to wait.
                is_needed = bool(self._waiting) and self._threads == [thread]
                if (left := deadline - time.monotonic()) <= 0 and not is_needed:
                    break
                if left <= 0 and thread.worker:
                    thread.worker.kill()
                self._changed.wait(_CANCEL_S if self._waiting else min(left, threading.TIMEOUT_MAX))
            if not thread.retired and job:
                thread.job = job
                self._waiting.remove(job)
            elif thread in self._threads:
                self._threads.remove(thread)
            return thread.job

    def _next(self) -> Job | None:
        """Building ahead is for when all workers are idle."""
        able = (job for job in self._waiting if not job.needs_room or job.urgency is Urgency.WAITED_FOR)
        job = min(able, key=lambda job: job.urgency, default=None)
        is_early = job and job.is_ahead and (any(thread.job for thread in self._threads) or job.must_wait())
        return None if is_early else job

    def finish(self, thread: _BuildThread, job: Job) -> None:
        with self._lock:
            was_put_off, job.is_put_off, thread.job = job.is_put_off, False, None
            if was_put_off and job.payload is None and not job.cancelled:
                job.error = None
                self._waiting.appendleft(job)
                return
            if self._unfinished.get(job.name) is job:
                del self._unfinished[job.name]
            self._end(job)

    def _end(self, job: Job) -> None:
        may_pass = isinstance(job.error, WorkerEndedError | PassingError)
        self.setbacks += may_pass and not (job.cancelled or job.is_ahead)
        job.end()

    def release(self, jobs: Iterable[Job], run: object) -> None:
        """Cancels those that no other run counts on."""
        with self._lock:
            for job in (jobs := list(jobs)):
                job.wanted_by = job.wanted_by - {run}
            self._abort(unwanted := [job for job in jobs if not job.wanted_by])
        self.cancel(unwanted)

    def cancel(self, jobs: Iterable[Job]) -> None:
        """A graph that is finished at this very moment is still kept, and is counted before this returns."""
        unfinished = [job for job in jobs if not job.ended.done()]
        self._abort(unfinished)
        wait([job.ended for job in unfinished], _CANCEL_S)

    def cancel_ahead(self) -> None:
        with self._lock:
            jobs = [job for job in self._unfinished.values() if job.is_ahead]
            self._abort(jobs)
        if jobs:
            self.cancel(jobs)
            self.end_idle_workers()

    def make_way(self) -> None:
        """Ends the workers that no run needs. What is being built ahead, and was not taken over, starts again later."""
        with self._lock:
            workers = []
            for thread in self._threads:
                if (job := thread.job) and (job.is_ahead or job.is_put_off):
                    job.is_put_off = True
                if (job.is_put_off if job else not self.asked_for()) and (worker := thread.worker):
                    workers.append(worker)
            for worker in workers:
                worker.kill()
        for worker in workers:
            # Its memory is free only then.
            worker.wait()

    def _abort(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            for job in jobs:
                if job.ended.done() or job.cancelled:
                    continue
                job.cancelled = True
                self._unfinished.pop(job.name, None)
                if job in self._waiting:
                    self._waiting.remove(job)
                    job.end()
            for thread in self._threads:
                if thread.job and thread.job.cancelled and (worker := thread.worker):
                    worker.kill()

    def stop(self) -> None:
        """Cancels everything, and returns when the workers' processes are gone."""
        with self._lock:
            self._abort(list(self._unfinished.values()))
        self._retire(lambda thread: True)

    def end_idle_workers(self) -> None:
        self._retire(lambda thread: not thread.job and not (self._waiting and thread is self._threads[0]))
        self.make_way()

    def _retire(self, is_due: Callable[[_BuildThread], bool]) -> None:
        with self._lock:
            threads = list(filter(is_due, self._threads))
            self._threads = [thread for thread in self._threads if thread not in threads]
            for thread in threads:
                thread.retired = True
            self._changed.notify_all()
        for thread in threads:
            thread.join(10)

    def pending(self) -> int:
        return len(self._unfinished)

    def asked_for(self) -> int:
        return sum(not job.is_ahead for job in self.unfinished())

    def unfinished(self) -> list[Job]:
        with self._lock:
            return list(self._unfinished.values())
