"""Finds the trace whose guard a call matches, and traces the call if there is none."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import nn

from .. import settings
from ..build.graphs import exact_name, generic_prefix
from ..capture import trace as capture
from ..capture.call_outs import Cut
from ..capture.signature import Refusal, Trace
from ..diagnostics.reasons import CHANGING, LeftToHost
from ..errors import Code
from ..ir import dump
from .run_state import RunState
from .tape import Tape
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
        self._cuts: dict[str, dict[int, Cut]] = {}
        # By the block's class, so that few traces are made only to find that it looks at them.
        self._labels: dict[type, frozenset[str]] = {}

    def match(self, path: str, call: Call, ruled_out: tuple[Trace, ...], tape: Tape) -> tuple[Trace, list[Any]]:
        """The trace, and the values that its guard has read. An unfinished one needs its last call-out made."""
        found, values = _first_match(self._run.traces.recent.get(path, ()), call, ruled_out, tape)
        if found is None:
            self._run.stopwatch = None
            # While another thread traces, the host's functions are swapped and no guard would match.
            with capture.lock:
                found, values = self._search(path, call, ruled_out, tape)
            if isinstance(found, Refusal) or not found.is_unfinished:
                self._run.traces.prefer(path, found)
        if isinstance(found, Refusal):
            raise LeftToHost(None if found.reason.code is Code.NOTHING_TO_COMPUTE else found.reason, try_children=True)
        if found.withdrawn:
            raise LeftToHost(found.withdrawn, try_children=True)
        return found, values

    def cut_patches(self, path: str) -> bool:
        """For a block whose calls keep changing. If a patch is the cause, calling out to it ends that."""
        traces = (each for each in self._run.traces.recent.get(path, ()) if isinstance(each, Trace))
        if path in self._cuts or not (patches := {key: cut for each in traces for key, cut in each.patches.items()}):
            return False
        self._cuts[path], self._traced[path] = patches, 0
        return True

    def remember(self, path: str, call: Call, trace: Trace) -> None:
        """For an unfinished trace that was withdrawn, so that calls like this one go straight to the host."""
        self._traced[path] += 1
        self._run.traces.add(_key(call), trace)

    def _is_saved(self, trace: Trace) -> bool:
        run, backend = self._run, self._run.backend_for(trace.device)
        named = backend, backend.keyed(trace.program), run.options.autotune
        return any(name.startswith((exact_name(*named), generic_prefix(*named))) for name in run.setup.saved)

    def _search(
        self, path: str, call: Call, ruled_out: tuple[Trace, ...], tape: Tape
    ) -> tuple[Trace | Refusal, list[Any]]:
        run = self._run
        candidates = run.traces.candidates(_key(call))
        found, values = _first_match(candidates, call, ruled_out, tape)
        if found is not None:
            return found, values
        if self._traced[path] >= _FREE_TRACES + self.calls[path] // _CALLS_PER_EXTRA_TRACE:
            if not self.cut_patches(path):
                raise LeftToHost(CHANGING, try_children=True)
        tape.known.cuts |= self._cuts.get(path, {})
        tape.known.labels = self._labels.get(type(call[0]), run.host.labels)
        with run.own_work():
            found = capture.trace(run.host, *call, tape.known)
            if isinstance(found, Trace) and found.has_widened and run.setup.saved and not self._is_saved(found):
                # An earlier release has made a graph for each whole factor.
                earlier = capture.trace(run.host, *call, dataclasses.replace(tape.known, widens=False))
                found = earlier if isinstance(earlier, Trace) and self._is_saved(earlier) else found
            self._labels[type(call[0])] = tape.known.labels
            is_final = isinstance(found, Refusal) or not found.is_unfinished
            self._traced[path] += is_final
            run.engine.stats.count("traces", is_final)
            if is_final and (folder := settings.dump_dir()):
                closest = next(iter((*run.traces.recent.get(path, ()), *candidates)), None)
                name = "refused" if isinstance(found, Refusal) else f"{found.program.key()}-trace"
                title = f"# {path or run.name} at {run.traces.resolution}"
                dump.write(folder, name, lambda: (f"{title}: {_why_traced(closest, call)}", *_describe(found)))
        if isinstance(found, Refusal) and found.is_passing:
            raise LeftToHost(found.reason)
        if isinstance(found, Refusal) and tape.entries and tape.entries[-1].error:
            # The host will raise it, and the next call may fare better.
            self._traced[path] -= 1
            raise LeftToHost(None)
        if (matched := found.match(*call)) is None:
            raise LeftToHost(found.reason if isinstance(found, Refusal) else CHANGING, try_children=True)
        if is_final:
            run.traces.add(_key(call), found)
        return found, matched


def _key(call: Call) -> Any:
    return type(call[0]).__name__, shapes_of(*call[1:])


def _first_match(
    candidates: Iterable[Trace | Refusal], call: Call, ruled_out: tuple[Trace, ...], tape: Tape
) -> tuple[Trace | Refusal | None, list[Any]]:
    for found in candidates:
        if isinstance(found, Trace) and (found.is_superseded or (tape.entries and not tape.fits(found.call_outs))):
            continue
        if found not in ruled_out and (values := found.match(*call)):
            return found, values
    return None, []


def _why_traced(closest: Trace | Refusal | None, call: Call) -> str:
    if closest is None:
        return "the first call of its kind with these shapes"
    if difference := closest.guard.listing and closest.guard.listing.difference(*call):
        return str(difference)
    return "torch's switches, the sharing of objects or the form of its cast weights changed"


def _describe(found: Trace | Refusal) -> tuple[str, ...]:
    body = found.reason.text if isinstance(found, Refusal) else f"# Program\n\n{dump.text(found.program)}"
    return body, "# Guard", str(found.guard.listing)
