"""Changes to the whole process that several threads need at overlapping times, as those of several cards do."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from . import forks, leftovers


class SharedChange:
    """The first thread to enter makes it, and the last to leave takes it back. None waits for another."""

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self._make, self._made, self._lock = make, ExitStack(), forks.new_lock()
        self._threads: dict[object, int] = {}

    def is_this_threads(self) -> bool:
        return threading.get_ident() in list(self._threads.values())

    @contextmanager
    def entered(self) -> Iterator[None]:
        def leave() -> None:
            with self._lock:
                self._threads.pop(leave, None)
                if not self._threads:
                    self._made.close()

        with leftovers.undoing(leave):
            with self._lock:
                if not self._threads:
                    self._made.enter_context(self._make())
                self._threads[leave] = threading.get_ident()
            yield


def _pause_collector() -> ExitStack:
    undo = ExitStack()
    if gc.isenabled():
        undo.callback(gc.enable)
        gc.disable()
    return undo


without_collector = SharedChange(_pause_collector).entered
