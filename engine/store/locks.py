"""Locks among processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock


@contextmanager
def locked(path: Path, keep_waiting: Callable[[], bool]) -> Iterator[None]:
    """The system frees a dead holder's lock. Where none can be had, this goes ahead without."""
    lock = filelock.FileLock(path)
    try:
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            while not lock.is_locked and keep_waiting():
                with suppress(filelock.Timeout):
                    lock.acquire(timeout=0.2)
        yield
    finally:
        lock.release()
