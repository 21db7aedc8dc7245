"""Finds the trace whose guard a call matches, and traces the call if there is none."""

from collections import Counter
from typing import Any

from torch import nn

from .. import settings
from ..capture import trace as capture
from ..capture.trace import Refusal, Trace
from ..diagnostics.reasons import CHANGING, LeftToHost
from ..errors import Code
from ..ir import dump
from .run_state import RunState
from .traces import shapes_of

# A block gets this many traces in a run, and one more for every so many calls.
_FREE_TRACES = 8
_CALLS_PER_EXTRA_TRACE = 16

Call = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]


class Matcher:
    def __init__(self, run: RunState) -> None:
        self.calls: Counter[str] = Counter()
        self._run = run
        self._traced: Counter[str] = Counter()

    def match(self, path: str, call: Call, ruled_out: tuple[Trace, ...] = ()) -> tuple[Trace, list[Any]]:
        """The trace, and the values that its guard has read."""
        for found in self._run.traces.recent.get(path, ()):
            if found not in ruled_out and (values := found.match(*call)):
                break
        else:
            self._run.stopwatch = None
            # While another thread traces, the host's functions are swapped and no guard would match.
            with capture.lock:
                found, values = self._search(path, call, ruled_out)
            self._run.traces.prefer(path, found)
        if isinstance(found, Refusal):
            raise LeftToHost(None if found.reason.code is Code.NOTHING_TO_COMPUTE else found.reason, try_children=True)
        return found, values

    def _search(self, path: str, call: Call, ruled_out: tuple[Trace, ...]) -> tuple[Trace | Refusal, list[Any]]:
        run, key = self._run, (type(call[0]).__name__, shapes_of(*call[1:]))
        candidates = run.traces.candidates(key)
        for found in candidates:
            if found not in ruled_out and (values := found.match(*call)):
                return found, values
        if self._traced[path] >= _FREE_TRACES + self.calls[path] // _CALLS_PER_EXTRA_TRACE:
            raise LeftToHost(CHANGING, try_children=True)
        with run.own_work():
            self._traced[path] += 1
            run.engine.stats.count("traces")
            found = capture.trace(run.host, *call)
            if folder := settings.dump_dir():
                closest = next(iter((*run.traces.recent.get(path, ()), *candidates)), None)
                name = "refused" if isinstance(found, Refusal) else f"{found.program.key()}-trace"
                title = f"# {path or run.name} at {run.traces.resolution}"
                dump.write(folder, name, lambda: (f"{title}: {_why_traced(closest, call)}", *_describe(found)))
        if isinstance(found, Refusal) and found.is_passing:
            raise LeftToHost(found.reason)
        values = found.match(*call)
        if values is None:
            raise LeftToHost(found.reason if isinstance(found, Refusal) else CHANGING, try_children=True)
        run.traces.add(key, found)
        return found, values


def _why_traced(closest: Trace | Refusal | None, call: Call) -> str:
    if closest is None:
        return "the first call of its kind with these shapes"
    if difference := closest.guard.listing and closest.guard.listing.difference(*call):
        return str(difference)
    return "torch's switches, the sharing of objects or the form of its cast weights changed"


def _describe(found: Trace | Refusal) -> tuple[str, ...]:
    body = found.reason.text if isinstance(found, Refusal) else f"# Program\n\n{dump.text(found.program)}"
    return body, "# Guard", str(found.guard.listing)
