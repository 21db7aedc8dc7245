"""The first step of a call: finds the entry whose guard it matches. It traces and builds what is missing."""

import dataclasses
import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from .. import settings
from ..backends.graph import Graph
from ..callouts.callees import Callee
from ..compile import migrations
from ..compile.jobs import Job
from ..compile.resolver import TraceGeneric
from ..compile.supplier import Supplier
from ..errors import Code, CompileError, is_out_of_memory
from ..ir import dump
from ..report.reasons import CHANGING, NO_MEMORY, LeftToHost, Reason, Withdrawn
from ..report.stats import log
from ..trace import tracer
from ..trace.signature import Refusal, Trace
from .chunks import Chunks
from .entries import RECENT, Entry, State
from .execution import Compiled, MismatchError, with_index_check
from .pieces import Pieces, SupersededError
from .run import Call, Run

# A block gets this many traces in a run, and one more for every so many calls.
_FREE_TRACES = 8
_CALLS_PER_EXTRA_TRACE = 16
# Each takes one more trace to find.
_MAX_CALL_OUTS = 64
_TOO_MANY = Reason(Code.FOREIGN_CODE, f"it calls code that cannot be traced more than {_MAX_CALL_OUTS} times")


class Lookup:
    """Lives for one run."""

    def __init__(self, run: Run, supplier: Supplier) -> None:
        self.calls: Counter[str] = Counter()
        self._run, self._supplier, options = run, supplier, run.options
        # A resolution that was warmed up uses its own graphs from then on, so `auto` shares its entries.
        self._policy = (
            options.sizes == "any-size",
            options.autotune,
            run.backend_kind,
            run.replays_blocks,
            options.precision,
        )
        self.is_saved, self.chunks = supplier.is_saved, Chunks(run, supplier.is_saved)
        self._traced: Counter[str] = Counter()
        self._callees: dict[str, dict[int, Callee]] = {}
        # By the block's class, so that few traces are made only to find that it looks at them.
        self._labels: dict[type, frozenset[str]] = {}
        # The host keeps these until the run ends: with a failure, or with None while they build in the background.
        self._without_graph: weakref.WeakKeyDictionary[Entry, CompileError | None] = weakref.WeakKeyDictionary()

    def entry_for(self, call: Call) -> Entry:
        """One that has its graph. Raises LeftToHost or CompileError."""
        while True:
            call.own_tape().rewind()
            entry = self._match(call)
            if entry.reason:
                is_news = entry.reason.code is not Code.NOTHING_TO_COMPUTE
                raise LeftToHost(entry.reason if is_news else None, try_children=True)
            if entry.trace.is_unfinished:
                self._make_call_out(entry, call)
            elif not self.chunks.begin(entry, call) and self.build(entry, call):
                return entry

    def _match(self, call: Call) -> Entry:
        """An unfinished one needs its last call-out made."""
        cache = call.step.entries
        if entry := self._first_match(cache.recent.get(call.path, ()), call):
            return entry
        # While another thread traces, the host's functions are swapped and no guard would match.
        with tracer.lock:
            candidates = cache.candidates(_key(call))
            entry = self._first_match(candidates, call) or self._new_entry(call, candidates)
        if entry.reason or not entry.trace.is_unfinished:
            cache.prefer(call.path, entry)
        return entry

    def _first_match(self, entries: Iterable[Entry], call: Call, any_policy: bool = False) -> Entry | None:
        for entry in entries:
            if entry.is_superseded or entry in call.ruled_out or not (any_policy or entry.policy == self._policy):
                continue
            if call.tape.records and isinstance(entry.signature, Trace) and not call.tape.fits(entry.trace.call_outs):
                continue
            if values := entry.signature.match(call.module, call.args, call.kwargs):
                call.values = values
                return entry
        return None

    def _new_entry(self, call: Call, candidates: list[Entry]) -> Entry:
        other = self._first_match(candidates, call, any_policy=True)
        signature = other.signature if other else self._renamed(call, candidates) or self._trace(call, candidates)
        entry = Entry(signature, type(call.module).__name__, self._policy, other.reason if other else None)
        if entry.reason or not entry.trace.is_unfinished:
            call.step.entries.add(_key(call), entry)
        return entry

    def _renamed(self, call: Call, candidates: list[Entry]) -> Trace | None:
        usable = (each for each in candidates if not (each.reason or each.is_superseded or call.tape.records))
        for entry in itertools.islice((each for each in usable if each.trace.template), RECENT):
            trace = tracer.renamed(self._run.host, *call.arguments, entry.trace)
            if trace and (values := trace.match(*call.arguments)):
                call.values = values
                return trace
        return None

    def _trace(self, call: Call, candidates: list[Entry]) -> Trace | Refusal:
        run, path, tape = self._run, call.path, call.tape
        if self._traced[path] >= _FREE_TRACES + self.calls[path] // _CALLS_PER_EXTRA_TRACE:
            if not self._call_out_to_patches(call):
                raise LeftToHost(CHANGING, try_children=True)
        tape.known.callees |= self._callees.get(path, {})
        tape.known.labels = self._labels.get(type(call.module), run.host.labels)
        with call.step.own_work(), run.engine.stats.spending("tracing"):
            trace = functools.partial(tracer.trace, run.host, *call.arguments)
            if isinstance(found := trace(tape.known), Trace) and run.setup.saved:
                released = dataclasses.replace(tape.known, widens=False)
                found = migrations.as_saved(found, self.is_saved, lambda: trace(released))
            self._labels[type(call.module)] = tape.known.labels
            if isinstance(found, Refusal) or not found.is_unfinished:
                self._traced[path] += 1
                run.engine.stats.count("traces")
                _dump(found, call, candidates)
        if isinstance(found, Refusal) and found.is_passing:
            raise LeftToHost(found.reason)
        if isinstance(found, Refusal) and tape.records and tape.records[-1].error:
            # The host will raise it, and the next call may fare better.
            self._traced[path] -= 1
            raise LeftToHost(None)
        call.values = found.match(*call.arguments)
        if call.values is None:
            raise LeftToHost(found.reason if isinstance(found, Refusal) else CHANGING, try_children=True)
        return found

    def _call_out_to_patches(self, call: Call) -> bool:
        """For a block whose calls keep changing. If a patch is the cause, calling out to it ends that."""
        signatures = (each.signature for each in call.step.entries.recent.get(call.path, ()))
        patches = {key: one for each in signatures if isinstance(each, Trace) for key, one in each.patches.items()}
        if call.path in self._callees or not patches:
            return False
        self._callees[call.path], self._traced[call.path] = patches, 0
        return True

    def _make_call_out(self, entry: Entry, call: Call) -> None:
        """The one at which a trace has ended, so that the next can go on with its result."""
        if len(call.tape.records) >= _MAX_CALL_OUTS:
            raise LeftToHost(_TOO_MANY)
        call.step.check_not_capturing()
        try:
            with suppress(MismatchError, SupersededError):
                Pieces(entry.trace, self._run.backend_for(entry.trace.device)).fill_tape(entry, call)
        except Withdrawn as withdrawn:
            # Calls like this one then go straight to the host.
            entry.reason = withdrawn.reason
            self._traced[call.path] += 1
            call.step.entries.add(_key(call), entry)
            raise
        except Exception as error:
            if isinstance(error, LeftToHost) or self._run.host.is_cancel(error):
                raise
            log.debug("Kiln could not get to a call-out of %s", call.path, exc_info=True)
            # The host will meet the same error, unless it is memory that ran out.
            raise LeftToHost(NO_MEMORY if is_out_of_memory(error) else None) from None

    def build(self, entry: Entry, call: Call) -> bool:
        """Returns False if the call needs another entry."""
        if entry.graph and entry.graph.failure:
            self._without_graph[entry], entry.graph = entry.graph.failure, None
        if entry in self._without_graph and ((failure := self._without_graph[entry]) is None or not entry.graph):
            raise type(failure)(str(failure)) if failure else LeftToHost(None)
        step, trace = call.step, entry.trace
        generic = functools.partial(tracer.trace_generic, self._run.host, *call.arguments, trace)
        if entry.state is State.BUILDING or (self._run.options.sizes == "per-resolution" and entry.graph.is_generic):
            try:
                with step.own_work():
                    self.attach(entry, *self._graph_for(entry, call, generic))
            except CompileError as error:
                # A copy, because the original's traceback holds the model.
                self._without_graph[entry] = type(error)(str(error))
                raise
            except LeftToHost as cause:
                if cause.reason is not CHANGING or not self._call_out_to_patches(call):
                    raise
                entry.is_superseded = True
                return False
        if self._supplier.planner.is_due(trace) and not step.backend.is_capturing():
            with step.own_work():
                self._supplier.planner.plan(trace, generic)
        return True

    def _graph_for(self, entry: Entry, call: Call, generic: TraceGeneric) -> tuple[Graph, list[int]]:
        if isinstance(found := self._supplier.graph_for(call.path, entry.trace, generic), Job):
            self._without_graph[entry] = None
            self._run.model.awaited[found.name], self._run.model.used[found.name] = found, found.backend
            raise LeftToHost(None)
        return found

    def attach(self, entry: Entry, graph: Graph, sizes: list[int], may_replay: bool = True) -> None:
        trace, backend = entry.trace, self._run.backend_for(entry.trace.device)
        if trace.call_outs:
            name = entry.block if may_replay and self._run.replays_blocks else None
            entry.attach(graph, sizes, pieces := Pieces(trace, backend, graph, sizes, name), pieces)
            return
        plain = Compiled(graph, sizes, trace.output_types, trace.autocasts)
        launched = (
            backend.replayed(plain, trace.program, entry.block) if may_replay and self._run.replays_blocks else plain
        )
        entry.scope = backend.launch_scope(trace.cast_dtypes)
        entry.attach(graph, sizes, plain, with_index_check(launched, trace.program, trace.literal_inputs))


def _key(call: Call) -> Any:
    tensors = (value for value in (*call.args, *call.kwargs.values()) if isinstance(value, torch.Tensor))
    return type(call.module).__name__, tuple(tensor.shape for tensor in tensors if not tensor.is_nested)


def _dump(found: Trace | Refusal, call: Call, candidates: list[Entry]) -> None:
    def sections() -> tuple[str, ...]:
        cache, why = call.step.entries, "the first call of its kind with these shapes"
        if closest := next(iter((*cache.recent.get(call.path, ()), *candidates)), None):
            listing = closest.signature.guard.listing
            unlisted = "torch's switches, the sharing of objects or the form of its cast weights changed"
            why = (listing and listing.difference(*call.arguments)) or unlisted
        body = found.reason.text if isinstance(found, Refusal) else f"# Program\n\n{dump.text(found.program)}"
        return f"# {call.path or cache.model} at {cache.resolution}: {why}", body, "# Guard", str(found.guard.listing)

    if folder := settings.dump_dir():
        dump.write(folder, "refused" if isinstance(found, Refusal) else f"{found.program.key()}-trace", sections)
