"""Ctrl-C may come between any two instructions, also inside the code that would clean up after it."""

import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from .. import forks, leftovers
from ..private import (
    len_torch_dispatch_stack,
    len_torch_function_stack,
    pop_torch_dispatch_stack,
    pop_torch_function_stack,
)


class HeldInterrupt:
    """Keeps Ctrl-C until a point where it is safe. A second one does not wait."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._is_due = False

    @contextmanager
    def holding(self) -> Iterator[None]:
        handler = signal.getsignal(signal.SIGINT)
        if not _is_main_thread() or not callable(handler) or handler == self._note:
            yield
            return

        def put_back() -> None:
            if signal.getsignal(signal.SIGINT) == self._note:
                signal.signal(signal.SIGINT, handler)

        self._handler = handler
        try:
            with leftovers.undoing(put_back):
                signal.signal(signal.SIGINT, self._note)
                yield
        finally:
            self.deliver()

    def deliver(self) -> None:
        if self._is_due and _is_main_thread():
            self._is_due = False
            self._handler(signal.SIGINT, sys._getframe())

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.deliver()
        self._is_due = True


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Checkpoint:
    """This thread's state before a model call."""

    def __init__(self) -> None:
        self._pending, self._profile, self._tracer = leftovers.pending(), sys.getprofile(), sys.gettrace()
        self._modes = len_torch_dispatch_stack(), len_torch_function_stack()

    def restore(self, interrupt: BaseException) -> None:
        for frame, _ in reversed(list(traceback.walk_tb(interrupt.__traceback__))):
            # A context that was cut off while it began or ended would stay open for as long as the traceback lives.
            if frame.f_code.co_name in ("__enter__", "__exit__"):
                with suppress(Exception):
                    frame.f_locals["self"].gen.close()
        leftovers.clear({threading.get_ident()}, keep=self._pending)
        if not leftovers.pending():
            forks.release_all()
        sys.settrace(self._tracer)
        if self._profile is None:
            sys.setprofile(None)
        while len_torch_dispatch_stack() > self._modes[0]:
            pop_torch_dispatch_stack(None)
        while len_torch_function_stack() > self._modes[1]:
            pop_torch_function_stack()
