"""The path of one block call, in `Dispatcher.call`."""

import functools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..backends.graph import Binding
from ..capture.blocks import Block
from ..capture.signature import Replacement, Trace, call_block
from ..diagnostics.peak_memory import trim_heap
from ..diagnostics.reasons import CHANGING, LeftToHost, Reason
from ..diagnostics.stats import log
from ..errors import AuditError, Code, CompileError, GatherError, InternalError, first_line, is_out_of_memory
from ..ir import operators
from . import boundary, launch, stages, verify
from .audit import Auditor
from .binder import Binder
from .compare import HostError
from .forwards import Forwards
from .matching import Call, Matcher
from .run_state import RunState, Served
from .speeds import SLOWER
from .steady import SteadyCalls
from .tape import Tape
from .traces import TraceCache
from .turns import CALLS_PER_RUN

# When memory runs out a call gets this many tries, and after this many such calls a graph waits for the next run.
_TRIES = _MAX_SHORTAGES = 2
_NO_MEMORY = Reason(Code.OUT_OF_MEMORY, "memory ran out inside its graph")
# Each takes one more trace to find.
_MAX_CALL_OUTS = 64
_TOO_MANY = Reason(Code.FOREIGN_CODE, f"it calls code that cannot be traced more than {_MAX_CALL_OUTS} times")
# For calls that have no call-outs. It stays empty.
_NO_TAPE = Tape()


@dataclass(slots=True)
class _Attempt:
    """One block call, through all its tries."""

    path: str
    call: Call
    tape: Tape = _NO_TAPE
    ruled_out: tuple[Trace, ...] = ()
    tries: int = 0


class Dispatcher:
    # For the length of a step, by each block's path.
    _steady: dict[str, SteadyCalls]

    def __init__(self, run: RunState, binder: Binder) -> None:
        self.thread: int | None = None
        self._run, self._binder, self._matcher = run, binder, Matcher(run)
        self._auditor = Auditor(run)
        # They go with their traces.
        self._all_steady: weakref.WeakKeyDictionary[TraceCache, dict[str, SteadyCalls]] = weakref.WeakKeyDictionary()
        self._shortages: Counter[str] = Counter()
        self._broken: dict[str, InternalError] = {}
        self._waited, self._pause = 0, 1
        self._has_verified = False
        self._forwards = Forwards(run)
        # The blocks whose replaced `forward` cannot be traced, and does not call their own.
        self._rewritten: set[str] = set()

    def call(self, module: nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = self._run
        if self.thread != threading.get_ident() or torch.is_grad_enabled():
            return call_block(module, args, kwargs)
        run.host.check_cancel()
        attempt = _Attempt(path, (module, args, kwargs))
        try:
            try:
                return self._serve(attempt)
            except LeftToHost as error:
                # Its traceback would keep the tensors of the failed try while the host runs.
                cause: LeftToHost | CompileError = LeftToHost(error.reason, error.try_children)
            except Exception as error:
                cause = self._note_failure(path, error)
            return self._leave_to_host(attempt, cause)
        finally:
            attempt.tape.close()

    def _note_failure(self, path: str, error: Exception) -> LeftToHost | CompileError:
        failure = boundary.as_failure(self._run.host, error)
        if isinstance(failure, InternalError):
            if is_out_of_memory(error):
                return LeftToHost(_NO_MEMORY)
            self._broken[path] = failure
        return failure

    def _serve(self, attempt: _Attempt) -> Any:
        run, path = self._run, attempt.path
        if path in self._broken:
            raise InternalError(str(self._broken[path]))
        steady, outputs = self._steady[path], None
        self._matcher.calls[path] += 1
        while outputs is None:
            # A call that is like an earlier one of this run goes straight to its graph.
            is_steady = None if run.stopwatch else steady.match(*attempt.call)
            trace, binding, values = is_steady or self._look_up(attempt)
            if run.set_aside and binding.key in run.set_aside:
                if not (is_steady or trace.call_outs):
                    steady.note(trace, binding, values)
                if run.served is not None:
                    run.served.append(Served(trace, None, trace.casts_for(values)))
                raise LeftToHost(SLOWER)
            outputs = self._execute(attempt, trace, binding, values, bool(is_steady))
        if not is_steady:
            if not trace.call_outs:
                steady.note(trace, binding, values)
            run.model.used[binding.graph.name] = run.backend_for(trace.device)
        served = run.served is not None and Served(trace, binding, trace.casts_for(values))
        result = launch.deliver(trace, values, outputs)
        if served and run.served is not None:
            run.served.append(served)
        binding.calls += 1
        run.summary.graph_calls += 1
        run.summary.call_outs += len(attempt.tape.entries)
        return result

    def _look_up(self, attempt: _Attempt) -> tuple[Trace, Binding, list[Any]]:
        if attempt.tape is _NO_TAPE:
            attempt.tape = Tape(self._run.host.untraceable)
        while True:
            attempt.tape.rewind()
            trace, values = self._matcher.match(attempt.path, attempt.call, attempt.ruled_out, attempt.tape)
            if trace.is_unfinished:
                self._learn(trace, attempt.path, values, attempt.tape)
                continue
            try:
                return trace, self._binder.bind(trace, attempt.path, values), values
            except LeftToHost as cause:
                if cause.reason is not CHANGING or not self._matcher.cut_patches(attempt.path):
                    raise
                trace.is_superseded = True

    def _execute(
        self, attempt: _Attempt, trace: Trace, binding: Binding, values: list[Any], is_steady: bool
    ) -> list[Any] | None:
        """The graph's outputs, or None for another try."""
        run, tape = self._run, attempt.tape
        try:
            outputs = None if is_steady else self._verify(trace, binding, values, tape)
            if trace.call_outs:
                # The audit's two sides then take the results of the call-outs from the tape.
                outputs = self._launch(values[0], trace, binding, values, tape)
                self._auditor.check(trace, binding, attempt.path, values, tape)
            if outputs is None:
                outputs = self._auditor.check(trace, binding, attempt.path, values, tape)
            return self._launch(attempt.call[0], trace, binding, values, tape) if outputs is None else outputs
        except LeftToHost:
            raise
        except Exception as error:
            # Nothing that the caller can see has changed yet, or else the tape takes it back.
            run.stopwatch = outputs = None
            self._steady[attempt.path].confirmed.clear()
            if isinstance(error, launch.WeightsChangedError | stages.OtherOutcomeError):
                attempt.ruled_out += (trace,)
                return None
            if is_steady and not (run.host.is_cancel(error) or isinstance(error, AuditError)):
                return None
            # Kernels have had their arguments from a wrong graph, and they alone may be called again.
            if isinstance(error, AuditError) and tape.has_only_kernels and not operators.has_other_ranks():
                tape.forget()
            self._raise_unless_out_of_memory(error, trace, binding)
        # Outside the handler, whose traceback holds the tensors of the failed try.
        run.engine.empty_pool()
        run.engine.end_idle_workers(run.backend)
        attempt.tries += 1
        if attempt.tries == _TRIES:
            self._shortages[binding.graph.name] += 1
            raise LeftToHost(_NO_MEMORY)
        return None

    def _leave_to_host(self, attempt: _Attempt, cause: LeftToHost | CompileError) -> Any:
        run, forwards, path, tape = self._run, self._forwards, attempt.path, attempt.tape
        module, args, _ = attempt.call
        tape.rewind()
        # A child's own call-outs would not be on this tape.
        tries_children = isinstance(cause, LeftToHost) and cause.try_children and not tape.entries
        if tries_children and args and type(args[0]) is Replacement and path not in self._rewritten:
            # Most such code wraps the block's own, whose call is then caught and served.
            with forwards.catching(module, path, self.call):
                result = call_block(*attempt.call)
            if path not in forwards.caught:
                self._rewritten.add(path)
                run.fall_back(path, cause)
                run.summary.eager_calls += 1
            return result
        run.fall_back(path, cause)
        run.summary.eager_calls += 1

        def with_children(call: Callable[[], Any]) -> Any:
            inside = run.engine.blocks.inside(module) if tries_children else []
            with (
                forwards.serving(inside, f"{path}.".lstrip("."), self.call),
                forwards.catching(module, path, self._note_wrapper) if path in self._rewritten else nullcontext(),
            ):
                return call()

        with tape.replaying():
            report = functools.partial(run.fall_back, path)
            return boundary.around(run.host, with_children, functools.partial(call_block, *attempt.call), report)

    def forget_setbacks(self) -> None:
        """At each step of a run that may never end. A lack of memory gets another try, ever more seldom."""
        self._waited += bool(self._shortages or self._broken)
        if self._waited >= self._pause:
            self._waited, self._pause = 0, min(2 * self._pause, CALLS_PER_RUN)
            self._shortages.clear()
            self._broken.clear()

    def _note_wrapper(self, module: nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a replaced `forward` that calls the block's own after all, though it did not the first time."""
        self._rewritten.discard(path)
        return call_block(module, args, kwargs)

    def _learn(self, trace: Trace, path: str, values: list[Any], tape: Tape) -> None:
        """Makes the call at which a trace has ended, so that the next can go on with its result."""
        run = self._run
        if len(tape.entries) >= _MAX_CALL_OUTS:
            raise LeftToHost(_TOO_MANY)
        try:
            run.interrupt_step()
            with suppress(stages.OtherOutcomeError):
                stages.fill_tape(run.host, run.backend_for(trace.device), trace, values, tape)
        except LeftToHost:
            if trace.withdrawn:
                self._matcher.remember(path, (*values[:3],), trace)
            raise
        except Exception as error:
            if run.host.is_cancel(error):
                raise
            log.debug("Kiln could not get to a call-out of %s", path, exc_info=True)
            # The host will meet the same error, unless it is memory that ran out.
            raise LeftToHost(_NO_MEMORY if is_out_of_memory(error) else None) from None

    def _verify(self, trace: Trace, binding: Binding, values: list[Any], tape: Tape) -> list[Any] | None:
        """All that precedes a launch. Returns the call's outputs if a comparison with the host has left them."""
        run, graph = self._run, binding.graph
        if self._shortages.get(graph.name, 0) >= _MAX_SHORTAGES:
            raise LeftToHost(_NO_MEMORY)
        weight_mode = run.host.weight_mode(trace.casts_for(values)) if trace.casts else "resident"
        if weight_mode in binding.verified:
            return None
        backend, tunes = run.backend_for(trace.device), graph.needs_tuning
        run.interrupt_step()
        stages.fill_tape(run.host, backend, trace, values, tape)
        tape.rewind()
        with run.own_work() as is_outside, backend.tuner.allowed():
            comparison = run.comparison(trace, binding, values, tape)
            outputs = verify.verify(comparison, run.engine.stats, weight_mode)
            if graph.needs_tuning:
                comparison.launch()
        run.engine.stats.count("tunings", tunes)
        binding.verified.add(weight_mode)
        self._has_verified = True
        # A CUDA graph is captured on a block's second launch, and verification's does not count.
        return None if run.replays_blocks or is_outside else outputs

    def _launch(self, module: nn.Module, trace: Trace, binding: Binding, values: list[Any], tape: Tape) -> list[Any]:
        run, kernel = self._run, binding.graph.deferring
        backend = run.backend_for(trace.device)
        if run.replays_blocks and not trace.call_outs:
            kernel = backend.replayed(run.host, module, trace, binding)
        if run.stopwatch:
            run.stopwatch.mark()
        outputs = stages.compute(run.host, backend, trace, values, kernel, binding.sizes, tape)
        if run.stopwatch:
            run.stopwatch.mark()
        return outputs

    def _raise_unless_out_of_memory(self, raised: Exception, trace: Trace, binding: Binding) -> None:
        run = self._run
        error = raised.__cause__ if isinstance(raised, HostError) and raised.__cause__ else raised
        if run.host.is_cancel(error):
            raise error from None
        if isinstance(error, GatherError):
            raise LeftToHost(Reason(Code.HOST_FAILED, str(error))) from None
        if is_out_of_memory(error):
            return
        if error is not raised:
            # The host will meet its own error again, and report it as it would without Kiln.
            raise LeftToHost(None) from None
        failure = error if isinstance(error, CompileError) else CompileError(f"its graph failed ({first_line(error)})")
        run.engine.graphs.drop(run.backend_for(trace.device), binding.graph, failure)
        raise type(failure)(str(failure)) from None

    @contextmanager
    def step(self, blocks: list[Block]) -> Iterator[None]:
        """Inside, this thread's calls of the blocks come to `call`."""
        self._steady = self._all_steady.setdefault(self._run.traces, defaultdict(SteadyCalls))
        self.thread = threading.get_ident()
        try:
            with self._forwards.step(blocks, self.call):
                yield
        finally:
            self.thread = None
            del self._steady
            if self._has_verified:
                self._has_verified = False
                trim_heap()
