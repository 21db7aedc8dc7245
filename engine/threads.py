"""The model calls in progress. Calls of one model go one at a time, and freeing goes between calls."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from . import forks, leftovers, stalls

ResultT = TypeVar("ResultT")


class ModelCalls:
    def __init__(self) -> None:
        self._lock = forks.new_lock()
        self._changed = threading.Condition(self._lock)
        # Each call's thread, the model that it holds, and its kind.
        self._calls: dict[object, tuple[int, object, object]] = {}
        self._freeing: dict[object, int] = {}
        # Each waiting call's model and kind, and whether its graphs are known to exist.
        self._waiting: dict[object, tuple[object, object, bool]] = {}
        self._waiting_places: set[stalls.Place] = set()

    def threads(self, model: object = None) -> set[int]:
        """Those that are in a call, or the one that holds this model."""
        return {thread for thread, held, _ in list(self._calls.values()) if model is None or held is model}

    def is_holding_up(self, model: object) -> bool:
        """Whether a call is waiting for this model that may not need the graphs which its holder is waiting for."""
        kinds = [None, *(kind for _, held, kind in list(self._calls.values()) if held is model)]
        waiting = list(self._waiting.values())
        return any(wanted is model and (has_graphs or kind not in kinds) for wanted, kind, has_graphs in waiting)

    @contextmanager
    def entered(self, model: object = None, has_graphs: bool = False, kind: object = None) -> Iterator[bool]:
        """Gives whether this thread holds the model. It does without, rather than hold up the thread that does."""
        thread, detector = threading.get_ident(), stalls.StallDetector(self._waiting_places)

        def leave() -> None:
            with self._lock:
                self._calls.pop(leave, None)
                self._waiting.pop(leave, None)
                self._changed.notify_all()

        with leftovers.undoing(leave):
            with self._lock:
                while True:
                    holders = set() if model is None else self.threads(model) - {thread}
                    after_free = bool(self._freeing) and thread not in self.threads()
                    if not (holders or after_free) or any(map(detector.is_stalled, holders or self.threads())):
                        break
                    self._waiting[leave] = model, kind, has_graphs
                    self._changed.wait(stalls.POLL_S)
                self._waiting.pop(leave, None)
                self._calls[leave] = thread, None if holders else model, kind
            yield not holders
            detector.learn()

    def between(self, work: Callable[[], ResultT], may_be_helper: bool) -> ResultT:
        """Runs it before the next call, once no other thread is in one. A helper passes those that wait for it."""
        thread, detector = threading.get_ident(), stalls.StallDetector(self._waiting_places)
        with self._lock:
            try:
                self._freeing[work] = thread
                while not all([may_be_helper and detector.is_stalled(other) for other in self.threads() - {thread}]):
                    self._changed.wait(stalls.POLL_S)
                return work()
            finally:
                self._freeing.pop(work, None)
                self._changed.notify_all()

    def forget_other_threads(self) -> set[int]:
        """After a fork. Returns those that were in a call."""
        self._freeing.clear()
        self._waiting.clear()
        others = self.threads() - {threading.get_ident()}
        leftovers.clear(others)
        return others
