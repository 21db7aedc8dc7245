"""Compares a graph with the host again after it has been verified: the net under the guard.

It also times the host on the calls that the estimate of the gain asks for.
"""

import copy
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from ..backends.graph import Binding
from ..capture.signature import Trace
from ..diagnostics.reasons import LeftToHost, Reason, pack_of
from ..diagnostics.stats import log
from ..diagnostics.timings import Timing
from ..errors import AuditError, Code, WrongResultError, is_out_of_memory
from . import verify
from .compare import Comparison, HostError, NothingToCompareError, Outputs
from .run_state import RunState
from .tape import Tape

_count_modes = torch._C._len_torch_dispatch_stack


class Auditor:
    def __init__(self, run: RunState) -> None:
        self._run, self._turns = run, run.model.turns
        # For each dispatch mode, whether each graph gives the host's result under it.
        self._modes: weakref.WeakKeyDictionary[Any, dict[str, bool]] = weakref.WeakKeyDictionary()

    def check(self, trace: Trace, binding: Binding, path: str, values: list[Any], tape: Tape) -> Outputs | None:
        """Before each launch. Returns the call's outputs if an audit has left them. Raises AuditError."""
        run, measuring = self._run, self._turns.measuring
        assert measuring
        if _count_modes():
            self._check_under_modes(trace, binding, values, tape)
        times_host = measuring.meet(trace, binding, values)
        is_due = run.audit != "off" and (self._turns.takes(binding.graph.name, path) or run.audit == "all")
        if not (is_due or times_host) or run.backend.is_capturing():
            return None
        # The journal is freed inside the host's scope, so its copies are made there.
        with tape.journal.undone():
            return self._compare(trace, binding, path, values, tape, times_host, is_due)

    def _compare(
        self, trace: Trace, binding: Binding, path: str, values: list[Any], tape: Tape, times_host: bool, is_due: bool
    ) -> Outputs | None:
        run, measuring = self._run, self._turns.measuring
        assert measuring
        if times_host and not _count_modes():
            with measuring.meter.paused(is_audit=False), self._aside():
                measuring.note(binding, self._time_host(trace, binding, values, tape))
        if not is_due:
            return None
        with measuring.meter.paused(is_audit=True), self._aside() as is_outside:
            comparison = run.comparison(trace, binding, values, tape)
            if run.replays_blocks and not trace.call_outs:
                comparison.kernel = comparison.backend.replayed(run.host, values[0], trace, binding, captures=False)
            outputs = self._audit(comparison, path)
        if outputs is None or is_outside or run.stopwatch or _count_modes() or run.replays_blocks:
            return None
        # It was like any launch.
        measuring.meter.reuse(0 if trace.call_outs else comparison.seconds[0])
        return outputs

    @contextmanager
    def _aside(self) -> Iterator[bool]:
        """Gives whether that is outside a scope of the host's."""
        run, stopwatch = self._run, self._run.stopwatch
        with (
            run.own_work() as is_outside,
            stopwatch.stopped() if stopwatch else nullcontext(),
            _disable_current_modes(),
        ):
            yield is_outside
        run.stopwatch = stopwatch

    def _time_host(self, trace: Trace, binding: Binding, values: list[Any], tape: Tape) -> Timing:
        try:
            return Timing(*self._run.comparison(trace, binding, values, tape).time_host())
        except LeftToHost:
            raise
        except Exception as error:
            self._raise_if_cancel(error)
            log.debug("Kiln could not time the host on %s", binding.block, exc_info=True)
            # Equal times: no gain is claimed for it.
            return Timing(0, 0)

    def _raise_if_cancel(self, error: Exception) -> None:
        cause = error.__cause__ or error if isinstance(error, HostError) else error
        if self._run.host.is_cancel(cause):
            raise cause from None

    def _audit(self, comparison: Comparison, path: str) -> Outputs | None:
        run, binding = self._run, comparison.binding
        try:
            outputs = comparison.run(tolerances=binding.tolerances)
            if comparison.backend.aims_at_speed and "never-slower" not in run.disabled:
                if run.model.speeds.judge(comparison):
                    run.summary.note(f"A graph of {binding.block} was slower than the host, which runs it next time.")
        except WrongResultError as mismatch:
            failure = AuditError(
                f"an audit found that its graph no longer gives the host's result ({mismatch}). "
                "The graph was withdrawn. Earlier steps or images may be affected."
            )
            log.error("Kiln: %s: %s", path or run.name, failure)
            run.engine.stats.count("audits")
            run.engine.stats.count("audit_failures")
            verify.forget(comparison.backend, comparison.trace, binding)
            raise failure from None
        except NothingToCompareError:
            return None
        except Exception as error:
            self._raise_if_cancel(error)
            # The graph alone may well fit.
            if is_out_of_memory(error.__cause__ or error if isinstance(error, HostError) else error):
                return None
            raise
        run.engine.stats.count("audits")
        self._turns.timings[binding.graph.name, path] = comparison.seconds
        if self._turns.measuring:
            self._turns.measuring.note_audit(comparison)
        return outputs

    def _check_under_modes(self, trace: Trace, binding: Binding, values: list[Any], tape: Tape) -> None:
        """A dispatch mode sees only part of what a graph does. That suits one that counts, not one that computes."""
        modes, name = _get_current_dispatch_mode_stack(), binding.graph.name
        known = self._modes.setdefault(modes[-1], {})
        if name not in known:
            with tape.journal.undone(), self._run.own_work(), _disable_current_modes(), ExitStack() as copies:
                try:
                    # Copies, so that the modes do not count this.
                    for mode in modes:
                        copies.enter_context(copy.deepcopy(mode))
                    self._run.comparison(trace, binding, values, tape).run()
                    known[name] = True
                except (WrongResultError, TypeError, copy.Error):
                    known[name] = False
        if not known[name]:
            text = f"it calls foreign code (the dispatch mode {type(modes[-1]).__name__})"
            raise LeftToHost(Reason(Code.FOREIGN_CODE, text, pack_of(modes[-1])))
