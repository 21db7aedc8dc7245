"""Compares a graph with the host again after it has been verified: the net under the guard."""

import copy
import weakref
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from ..backends.graph import Binding
from ..capture.signature import Trace
from ..diagnostics.reasons import LeftToHost, Reason, pack_of
from ..diagnostics.stats import log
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
        if _count_modes():
            self._check_under_modes(trace, binding, values, tape)
        run = self._run
        if run.audit == "off" or not (self._turns.takes(binding.graph.name, path) or run.audit == "all"):
            return None
        if run.backend.is_capturing():
            return None
        stopwatch = run.stopwatch
        # The tape is freed inside the host's scope, so its copies are made there.
        tape.preserve()
        with (
            run.own_work() as is_outside,
            stopwatch.stopped() if stopwatch else nullcontext(),
            _disable_current_modes(),
        ):
            outputs = self._audit(run.comparison(trace, binding, values, tape), path)
        run.stopwatch = stopwatch
        is_like_any_launch = not (is_outside or stopwatch or _count_modes() or run.replays_blocks)
        return outputs if is_like_any_launch else None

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
            # The graph alone may well fit.
            if is_out_of_memory(error.__cause__ or error if isinstance(error, HostError) else error):
                return None
            raise
        run.engine.stats.count("audits")
        self._turns.timings[binding.graph.name, path] = comparison.seconds
        return outputs

    def _check_under_modes(self, trace: Trace, binding: Binding, values: list[Any], tape: Tape) -> None:
        """A dispatch mode sees only part of what a graph does. That suits one that counts, not one that computes."""
        modes, name = _get_current_dispatch_mode_stack(), binding.graph.name
        known = self._modes.setdefault(modes[-1], {})
        if name not in known:
            with self._run.own_work(), _disable_current_modes(), ExitStack() as copies:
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
