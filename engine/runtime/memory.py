"""Everything that Kiln keeps between steps, and the ways to give it back."""

import ctypes
import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from .. import stats
from ..compiler import jobs
from ..cpu import pool
from ..store import cache
from . import graphs, model, replay, shelves

_idle = threading.Condition()
_stepping: list[int] = []
_waiting_to_free = 0


@contextmanager
def step() -> Iterator[None]:
    """Marks a model call in progress, so that `free` waits for its end and goes before the next."""
    thread = threading.get_ident()
    with _idle:
        _idle.wait_for(lambda: not _waiting_to_free or thread in _stepping)
        _stepping.append(thread)
    try:
        yield
    finally:
        with _idle:
            _stepping.remove(thread)
            _idle.notify_all()


def pool_sizes() -> dict[str, int]:
    return {"cpu": pool.size()} | replay.sizes()


def empty_pool(device: torch.device | None = None) -> int:
    """Safe at any moment, also in the middle of a step. Returns the bytes freed."""
    freed = replay.release(device) + (pool.release() if device is None or device.type == "cpu" else 0)
    if freed:
        stats.count("pool_frees")
    return freed


def end_idle_workers(device: torch.device) -> None:
    """A worker that has compiled for a GPU holds a context on it, which the host can neither see nor reclaim."""
    if device.type != "cpu" and not jobs.pending():
        jobs.stop()


def make_room(device: torch.device) -> None:
    empty_pool()
    end_idle_workers(device)


def free(disk: bool = False, spare_background: bool = False) -> dict[str, int]:
    """Empties the pool, drops loaded graphs and ends the workers, once no other thread is in a step.

    A workflow that frees on every queue has to spare its background jobs, or they would never finish.
    """
    global _waiting_to_free
    with _idle:
        _waiting_to_free += 1
        try:
            _idle.wait_for(lambda: set(_stepping) <= {threading.get_ident()})
            if disk or not spare_background:
                model.forget_background_jobs()
                jobs.stop()
            elif not jobs.pending():
                jobs.stop()
            loaded = graphs.count()
            shelves.clear()
            graphs.forget_failures()
            if loaded:
                gc.collect()
                trim_heap()
            return {"pool_bytes": empty_pool(), "graphs": loaded, "disk_bytes": cache.clear() if disk else 0}
        finally:
            _waiting_to_free -= 1
            _idle.notify_all()


def trim_heap() -> None:
    """The C library keeps what dropped graphs and their checks had allocated, unless it is asked."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
