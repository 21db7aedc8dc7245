"""Keeps Kiln's own allocations out of the host's malloc graph, which replays each block's in a scope of its own.

The host's pause is a plain switch. A pause inside another ends both, so Kiln follows that switch while it is in use.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ...shared import without_collector
from . import contract


class _ScopeState(threading.local):
    # Gives the malloc graph that this thread has paused, for as long as that lives.
    paused: Callable[[], Any] | None = None
    is_outside = False


_thread = _ScopeState()
_wrappers: dict[str, Any] = {}


def _pause() -> Any:
    return getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", None)


@contextmanager
def outside() -> Iterator[bool]:
    pause = _pause()
    if pause is None or _thread.is_outside:
        yield pause is not None
        return
    with ExitStack() as stack:
        # Freeing a scope's memory during a pause ends the process, and the collector might.
        stack.enter_context(without_collector())
        if not (_thread.paused and _thread.paused()):
            stack.enter_context(pause())
        _thread.is_outside = True
        try:
            yield True
        finally:
            _thread.is_outside = False


def watch() -> None:
    if _wrappers or _pause() is None or contract.problem(contract.DYNAMIC_VRAM):
        return
    graph_class = contract.find("comfy_aimdo.malloc_graph:MallocGraph")
    for name in ("pause", "resume") if graph_class else ():
        _wrappers[name] = _followed(getattr(graph_class, name), pauses=name == "pause")
        setattr(graph_class, name, _wrappers[name])


def _followed(method: Any, pauses: bool) -> Any:
    @functools.wraps(method)
    def switch(graph: Any, *args: Any, **kwargs: Any) -> None:
        if not _thread.is_outside:
            method(graph, *args, **kwargs)
            _thread.paused = weakref.ref(graph) if pauses else None

    return switch


def unwatch() -> None:
    """If another pack has wrapped a wrapper since, both have to stay."""
    graph_class = contract.find("comfy_aimdo.malloc_graph:MallocGraph") if _wrappers else None
    if all(getattr(graph_class, name) is wrapper for name, wrapper in _wrappers.items()):
        while _wrappers:
            name, wrapper = _wrappers.popitem()
            setattr(graph_class, name, wrapper.__wrapped__)
