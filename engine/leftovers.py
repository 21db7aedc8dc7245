"""Changes that have to be taken back even if the `finally` for it never ends, as after Ctrl-C or a fork."""

import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager

# With the thread that has made each change.
_pending: dict[Callable[[], None], int] = {}


@contextmanager
def undoing(undo: Callable[[], None]) -> Iterator[None]:
    """Make the change inside. `undo` may find it half made, or half taken back."""
    _pending[undo] = threading.get_ident()
    try:
        yield
    finally:
        _finish(undo)


def pending() -> set[object]:
    """This thread's."""
    return {undo for undo, thread in list(_pending.items()) if thread == threading.get_ident()}


def clear(threads: Container[int], keep: Container[object] = ()) -> None:
    for undo, thread in reversed(list(_pending.items())):
        if thread in threads and undo not in keep:
            _finish(undo)


def _finish(undo: Callable[[], None]) -> None:
    if undo in _pending:
        undo()
        del _pending[undo]
