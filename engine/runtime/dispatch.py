"""The path of one block call, in `Dispatcher._serve`, and the way back to the host when that fails."""

import functools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from ..errors import AuditError, Code, CompileError, GatherError, InternalError, first_line, is_out_of_memory
from ..guard.quick_guard import QuickGuards
from ..private import len_torch_dispatch_stack
from ..report.measuring import Measuring
from ..report.reasons import NO_MEMORY, LeftToHost, Reason, Withdrawn
from ..trace.blocks import Block
from ..trace.host import Cast
from ..trace.signature import Replacement, call_block
from . import boundary
from .audit import Auditor
from .compare import root_cause
from .entries import RECENT, Entry, EntryCache
from .execution import MismatchError, deliver, prepare
from .forwards import Dispatch, Forwards
from .lookup import Lookup
from .models import CALLS_PER_RUN
from .pieces import SupersededError
from .run import NO_TAPE, Call, Run, Step
from .variants import Variants

# When memory runs out a call gets this many tries, and after this many such calls a graph waits for the next run.
_TRIES = _MAX_SHORTAGES = 2
_SLOWER = Reason(Code.SLOWER, "its graph was slower than the host's own code on this device, and was set aside")
# Memory ran out in a graph, and may be made for another try.
_SHORTAGE = LeftToHost(NO_MEMORY)

Cause = LeftToHost | CompileError


class Observed(NamedTuple):
    """A block call. One that has been set aside has no entry."""

    entry: Entry | None
    casts: list[Cast]
    has_call_outs: bool


class Dispatcher:
    """Lives for one run."""

    # For the length of a step. The quick guards are by each block's path.
    _step: Step
    _quick: dict[str, QuickGuards]

    def __init__(self, run: Run, lookup: Lookup, measuring: Measuring) -> None:
        self._run, self._lookup, self._measuring = run, lookup, measuring
        self._auditor, self._forwards = Auditor(run, measuring), Forwards()
        self.variants = Variants(run, lookup, self._auditor)
        self._thread: int | None = None
        # They go with their entries.
        self._all_quick: weakref.WeakKeyDictionary[EntryCache, dict[str, QuickGuards]] = weakref.WeakKeyDictionary()
        # Whether this step's steady calls too are audited, timed, set aside or observed.
        self._is_watched = False
        self._observed: list[Observed] | None = None
        self._may_capture = True
        self._shortages: Counter[str] = Counter()
        self._broken: dict[str, InternalError] = {}
        self._waited, self._pause = 0, 1
        # The blocks whose replaced `forward` cannot be traced, and does not call their own.
        self._rewritten: set[str] = set()

    def call(self, module: nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._thread != threading.get_ident() or torch.is_grad_enabled():
            return call_block(module, args, kwargs)
        self._run.host.check_cancel()
        self._lookup.calls[path] += 1
        call, cause = Call(self._step, path, module, args, kwargs, self._may_capture), None
        try:
            while cause is None:
                try:
                    return self._serve(call)
                except Exception as error:
                    cause = self._diagnose(call, error)
                # Outside the handler, whose traceback holds the tensors of the failed try.
                cause = self._make_room(call) if cause is _SHORTAGE else cause
            return self._leave_to_host(call, cause)
        finally:
            if call.tape is not NO_TAPE:
                call.tape.close()
            if call.chunks:
                call.chunks.close()

    def _serve(self, call: Call) -> Any:
        entry = call.entry = self._look_up(call)
        is_plain = call.is_steady and not (self._is_watched or len_torch_dispatch_stack())
        # A comparison with the host may leave the call's outputs.
        outputs = None if is_plain else self._before(entry, call)
        if outputs is None:
            with entry.scope(), prepare(entry, call) as inputs:
                outputs = entry.executable(inputs, call)
        if not is_plain:
            self._after(entry, call)
        call.entry = None
        result = deliver(entry.trace, call.values, outputs)
        call.step.served.append(entry)
        return result

    def _look_up(self, call: Call) -> Entry:
        for guard, entry in self._quick[call.path].confirmed:
            if entry.graph and not entry.graph.failure and (values := guard.match(call.module, call.args, call.kwargs)):
                call.values, call.is_steady = values, True
                return entry  # type: ignore[no-any-return]
        if call.path in self._broken:
            raise InternalError(str(self._broken[call.path]))
        call.is_steady = False
        return self.variants.choose(self._lookup.entry_for(call), call)

    def _before(self, entry: Entry, call: Call) -> list[Any] | None:
        if entry.key in call.step.set_aside:
            self._note(entry, call, is_served=False)
            raise LeftToHost(_SLOWER)
        if not call.is_steady and self._shortages[entry.graph.name] >= _MAX_SHORTAGES:
            raise LeftToHost(NO_MEMORY)
        outputs = None if call.is_steady else self._auditor.verify(entry, call)
        if entry.trace.call_outs:
            return None
        return self._auditor.audit(entry, call, is_verified=outputs is not None) or outputs

    def _after(self, entry: Entry, call: Call) -> None:
        if entry.trace.call_outs:
            # Both of its sides take the results of the call-outs from the tape.
            self._auditor.audit(entry, call)
            call.step.call_outs += len(call.tape.records)
        if call.path in self.variants.watched:
            self.variants.watch(entry, call)
        self._note(entry, call, is_served=True)

    def _note(self, entry: Entry, call: Call, is_served: bool) -> None:
        trace, call.entry = entry.trace, None
        if not (call.is_steady or trace.call_outs or call.chunks):
            self._quick[call.path].note(entry, trace.guard, trace.flags, call.values)
        if is_served and not call.is_steady:
            self._run.model.used[entry.graph.name] = self._run.backend_for(trace.device)
        # A step with a call in chunks then has too few, and is not linked.
        if self._observed is not None and not call.chunks:
            casts = trace.casts_for(call.values)
            self._observed.append(Observed(entry if is_served else None, casts, bool(trace.call_outs)))

    def _diagnose(self, call: Call, raised: Exception) -> Cause | None:
        """None for another try. What it gives has no traceback."""
        run, error, entry = self._run, root_cause(raised), call.entry
        if run.host.is_cancel(error):
            raise error from None
        if entry and isinstance(error, Withdrawn):
            entry.reason = error.reason
        if isinstance(error, LeftToHost):
            call.entry = None
            return LeftToHost(error.reason, error.try_children)
        self._quick[call.path].confirmed.clear()
        if entry is None:
            if isinstance(failure := boundary.as_failure(run.host, error), InternalError):
                if is_out_of_memory(error):
                    return LeftToHost(NO_MEMORY)
                self._broken[call.path] = failure
            return failure
        if is_out_of_memory(error) and not call.is_steady:
            return _SHORTAGE
        call.entry = None
        if isinstance(error, MismatchError | SupersededError):
            call.ruled_out += (entry,)
            entry.is_superseded |= isinstance(error, SupersededError)
            return None
        if call.is_steady and not isinstance(error, AuditError):
            return None
        if isinstance(error, GatherError):
            return LeftToHost(Reason(Code.HOST_FAILED, str(error)))
        if error is not raised:
            # The host will meet its own error again, and report it as it would without Kiln.
            return LeftToHost(None)
        # Kernels have had their arguments from a wrong graph, and they alone may be called again.
        if isinstance(error, AuditError) and call.tape.has_only_kernels:
            call.tape.forget()
        failure = error if isinstance(error, CompileError) else CompileError(f"its graph failed ({first_line(error)})")
        exact = entry.exact() if entry.exact and isinstance(error, AuditError) else None
        for graph in filter(None, (entry.graph, exact and exact.graph)):
            boundary.harmlessly(run.engine.graphs.drop, run.backend_for(entry.trace.device), graph, failure)
        return type(failure)(str(failure))

    def _make_room(self, call: Call) -> Cause | None:
        engine, entry, call.entry = self._run.engine, call.entry, None
        boundary.harmlessly(engine.make_room, call.step.backend)
        call.shortages += 1
        if call.shortages < _TRIES or entry is None or self._lookup.chunks.find(entry, call):
            return None
        self._shortages[entry.graph.name] += 1
        return LeftToHost(NO_MEMORY)

    def _leave_to_host(self, call: Call, cause: Cause) -> Any:
        run, forwards, path, tape = self._run, self._forwards, call.path, call.own_tape()
        own, call.values = functools.partial(call_block, *call.arguments), None
        tape.rewind()
        # A child's own call-outs would not be on this tape.
        tries_children = isinstance(cause, LeftToHost) and cause.try_children and not tape.records
        if tries_children and call.args and type(call.args[0]) is Replacement and path not in self._rewritten:
            # Most such code wraps the block's own, whose call is then caught and served.
            with forwards.catching(call.module, path, self._dispatch):
                result = own()
            if path not in forwards.caught:
                self._rewritten.add(path)
                run.fall_back(path, cause)
                call.step.eager_calls += 1
            return result
        run.fall_back(path, cause)
        call.step.eager_calls += 1

        def with_children(own: Callable[[], Any]) -> Any:
            inside = run.engine.blocks.inside(call.module) if tries_children else []
            with (
                forwards.serving(inside, f"{path}.".lstrip("."), self._dispatch, call.step.backend),
                forwards.catching(call.module, path, self._note_wrapper) if path in self._rewritten else nullcontext(),
            ):
                return own()

        with tape.replaying():
            return boundary.around(run.host, with_children, own, functools.partial(run.fall_back, path))

    def _note_wrapper(self, module: nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a replaced `forward` that calls the block's own after all, though it did not the first time."""
        self._rewritten.discard(path)
        return call_block(module, args, kwargs)

    @property
    def _dispatch(self) -> Dispatch:
        return self._timed if self._measuring.meter.times_calls else self.call

    def _timed(self, module: nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run, call = self._run, functools.partial(self.call, module, path, args, kwargs)
        if self._thread != threading.get_ident():
            return call()
        return boundary.around(run.host, self._measuring.meter.timed, call, functools.partial(run.fall_back, path))

    def begin_image(self) -> None:
        """For a run that may never end. Weights may have changed since its blocks' graphs were chosen."""
        if self._run.options.precision == "int8":
            self.variants.begin_image()
            self._all_quick.clear()

    def forget_setbacks(self) -> None:
        """At each step of a run that may never end. A lack of memory gets another try, ever more seldom."""
        self._waited += bool(self._shortages or self._broken)
        if self._waited >= self._pause:
            self._waited, self._pause = 0, min(2 * self._pause, CALLS_PER_RUN)
            self._shortages.clear()
            self._broken.clear()

    @contextmanager
    def serving(self, step: Step, blocks: list[Block]) -> Iterator[None]:
        """Inside, this thread's calls of the blocks come to `call`."""
        self._quick = self._all_quick.setdefault(step.entries, defaultdict(functools.partial(QuickGuards, RECENT)))
        self._is_watched = self._measuring.meter.times_calls or bool(step.set_aside or self.variants.watched)
        self._step, self._thread = step, threading.get_ident()
        try:
            with self._forwards.step(blocks, self._dispatch, step.backend):
                yield
        finally:
            self._thread = None
            del self._step, self._quick

    @contextmanager
    def observing(self, may_capture: bool) -> Iterator[list[Observed]]:
        """Inside `serving`. Gives a list that fills with the block calls that have an entry."""
        before = self._is_watched
        self._observed, self._is_watched, self._may_capture = [], True, may_capture
        try:
            yield self._observed
        finally:
            self._observed, self._is_watched, self._may_capture = None, before, True
