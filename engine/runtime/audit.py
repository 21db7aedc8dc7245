"""The occasions for comparing a graph with the host: its verification, and the audit that is the net under the guard.

The audit's times also go to the estimate of the gain, and find the graphs that are slower than the host.
"""

import copy
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..errors import AuditError, Code, WrongResultError, is_out_of_memory
from ..ir import operators
from ..ir.program import digest
from ..private import disable_current_modes, get_current_dispatch_mode_stack, len_torch_dispatch_stack
from ..report.clock import RaceRules, race
from ..report.measuring import Measuring
from ..report.reasons import LeftToHost, Reason, pack_of
from ..report.stats import log
from ..report.timings import Timing
from .compare import Comparison, NothingToCompareError, Outputs, root_cause
from .entries import Entry, State
from .pieces import Pieces
from .run import Call, Run

# A graph is set aside if it loses the audit's own round to the host, and each of five more, by these margins.
_SLOWER, _GAP_S = RaceRules(margin=1 / 1.2, rounds=5), 2e-4
# Threads that wait for a core say nothing about a graph. So others may have at most this share of the device.
_BUSY = 0.2


class Auditor:
    """Lives for one run."""

    def __init__(self, run: Run, measuring: Measuring) -> None:
        self._run, self._measuring = run, measuring
        # For each dispatch mode, whether each graph gives the host's result under it.
        self._modes: weakref.WeakKeyDictionary[Any, dict[str, bool]] = weakref.WeakKeyDictionary()

    def verify(self, entry: Entry, call: Call) -> Outputs | None:
        """At each new kind of size and weight mode, and for each new code. A pass is remembered for this machine.

        Raises WrongResultError. Returns the call's outputs if it has left them.
        """
        run, graph, mode = self._run, entry.graph, self.weight_mode(entry, call)
        if mode in entry.verified:
            return None
        backend, tunes = run.backend_for(entry.trace.device), graph.needs_tuning
        call.step.check_not_capturing()
        if isinstance(entry.plain, Pieces):
            entry.plain.fill_tape(entry, call)
        call.tape.rewind()
        with call.step.own_work() as is_outside, backend.tuner.allowed():
            comparison, outputs = Comparison(entry, call, entry.reference), None
            graph_mark, *size_marks = self._marks(entry, mode)
            missing = [mark for mark in (graph_mark, *size_marks) if not graph.has_passed(mark, backend.cache)]
            if set(missing) - {graph_mark}:
                run.engine.stats.count("verifications")
                outputs = _first_comparison(comparison, is_new=graph_mark in missing)
                for mark in missing:
                    backend.cache.write(mark, b"")
                graph.passed |= {graph_mark, *size_marks}
            if graph.needs_tuning:
                comparison.time_candidate()
        run.engine.stats.count("tunings", tunes)
        entry.verified.add(mode)
        # A CUDA graph is captured on a block's second launch, and verification's does not count.
        return None if run.replays_blocks or is_outside else outputs

    def weight_mode(self, entry: Entry, call: Call) -> str:
        return self._run.host.weight_mode(entry.trace.casts_for(call.values)) if entry.trace.casts else "resident"

    def _marks(self, entry: Entry, weight_mode: str) -> list[str]:
        """The graph's own, and then those that a size needs."""
        trace, graph = entry.trace, entry.graph
        identity, releases = self._run.backend_for(trace.device).identity, operators.releases_for(trace.program)
        graph_mark = digest("verified in parts", graph.checksum, identity, trace.code_hash, *releases)
        traits = graph.artifact.traits(entry.sizes) if entry.sizes else [trace.program.key()]
        return [graph_mark, *(digest(graph_mark, trait, weight_mode) for trait in traits)]

    def audit(self, entry: Entry, call: Call, is_verified: bool = False) -> Outputs | None:
        """Compares the call if it is due, unless it has just been. Raises AuditError. May leave the call's outputs."""
        run, step, measuring = self._run, call.step, self._measuring
        if not measuring.knows(entry.key):
            kind = *entry.key, self.weight_mode(entry, call), run.options.mode, run.backend_kind
            measuring.introduce(entry.key, kind, entry.graph.name, entry.graph.artifact.seconds)
        times_host = measuring.meet(entry.key, step.is_one_off)
        if is_verified:
            return None
        # The host's result is that of the exact graph, whose trace a variant in fewer bits shares.
        checked: Any = entry.exact() if entry.reference and entry.exact else entry
        if checked is None or checked.state is not State.READY:
            return None
        if has_modes := len_torch_dispatch_stack():
            self._check_under_modes(checked, call)
        is_due = step.audit != "off" and (run.model.audits.takes(entry.graph.name, call.path) or step.audit == "all")
        if not (is_due or times_host) or step.backend.is_capturing():
            return None
        # The journal is freed inside the host's scope, so its copies are made there.
        with call.own_tape().journal.undone():
            if times_host and not has_modes:
                with self.aside(call, is_audit=False):
                    measuring.note(entry.key, self._time_host(entry, call))
            if not is_due:
                return None
            with self.aside(call, is_audit=True) as is_outside:
                outputs = self._compare(comparison := Comparison(checked, call))
        if outputs is None or checked is not entry or is_outside or has_modes or run.replays_blocks:
            return None
        # It was like any launch.
        measuring.meter.reuse(0 if entry.trace.call_outs else comparison.seconds[0])
        return outputs

    @contextmanager
    def aside(self, call: Call, is_audit: bool) -> Iterator[bool]:
        """Gives whether that is outside a scope of the host's."""
        with self._measuring.meter.paused(is_audit), call.outside_scopes() as is_outside, disable_current_modes():
            yield is_outside

    def _time_host(self, entry: Entry, call: Call) -> Timing:
        """The graph is timed too if it has call-outs, which neither side makes again."""
        try:
            comparison = Comparison(entry, call)
            host = comparison.time_reference(limits_peak=not comparison.is_small)
            return Timing(host, comparison.time_candidate() if entry.trace.call_outs else None)
        except Exception as error:
            if isinstance(error, LeftToHost) or self._run.host.is_cancel(root_cause(error)):
                raise
            log.debug("Kiln could not time the host on %s", entry.block, exc_info=True)
            # Equal times: no gain is claimed for it.
            return Timing(0, 0)

    def _compare(self, comparison: Comparison) -> Outputs | None:
        run, entry, backend = self._run, comparison.entry, comparison.backend
        try:
            outputs = comparison.run(tolerances=entry.tolerances)
            if backend.aims_at_speed and "never-slower" not in run.disabled and entry.key not in run.model.slower:
                if _is_slower(comparison):
                    run.model.slower |= {entry.key}
                    run.summary.note(f"A graph of {entry.block} was slower than the host, which runs it next time.")
        except WrongResultError as mismatch:
            # The same graph may be built again, and is then verified anew.
            for mark in (mark for mode in entry.verified for mark in self._marks(entry, mode)):
                backend.cache.remove(mark)
            text = f"its graph no longer gives the host's result ({mismatch}). The graph"
            raise failed_audit(run, comparison.call.path, text) from None
        except Exception as error:
            # Without the host's side, the graph may well fit.
            if isinstance(error, NothingToCompareError) or is_out_of_memory(root_cause(error)):
                return None
            raise
        run.engine.stats.count("audits")
        if not comparison.is_small and self._measuring.knows(entry.key):
            graph, host = comparison.seconds
            self._measuring.note(entry.key, Timing(host, graph if entry.trace.call_outs else None))
        return outputs

    def _check_under_modes(self, entry: Entry, call: Call) -> None:
        """A dispatch mode sees only part of what a graph does. That suits one that counts, not one that computes."""
        modes, name = get_current_dispatch_mode_stack(), entry.graph.name
        known = self._modes.setdefault(modes[-1], {})
        if name not in known:
            with call.own_tape().journal.undone(), call.step.own_work(), disable_current_modes(), ExitStack() as copies:
                try:
                    # Copies, so that the modes do not count this.
                    for mode in modes:
                        copies.enter_context(copy.deepcopy(mode))
                    Comparison(entry, call).run()
                    known[name] = True
                except (WrongResultError, TypeError, copy.Error):
                    known[name] = False
        if not known[name]:
            text = f"it calls foreign code (the dispatch mode {type(modes[-1]).__name__})"
            raise LeftToHost(Reason(Code.FOREIGN_CODE, text, pack_of(modes[-1])))


def failed_audit(run: Run, path: str, text: str) -> AuditError:
    failure = AuditError(f"an audit found that {text} was withdrawn. Earlier steps or images may be affected.")
    log.error("Kiln: %s: %s", path or run.name, failure)
    run.engine.stats.count("audits")
    run.engine.stats.count("audit_failures")
    return failure


def _first_comparison(comparison: Comparison, is_new: bool) -> Outputs | None:
    try:
        if is_new:
            comparison.run_on_small_residual()
        return comparison.run()
    except WrongResultError as mismatch:
        raise WrongResultError(
            f"its graph gave a wrong result ({mismatch}) and was dropped. "
            "Please report this, with the model and the device."
        ) from None


def _is_slower(comparison: Comparison) -> bool:
    def with_gap(host: float) -> float:
        return max(host, (host + _GAP_S) * _SLOWER.margin)

    graph, host = comparison.seconds
    if with_gap(host) >= graph * _SLOWER.margin:
        return False
    start, taken = time.perf_counter(), (others := comparison.backend.taken_by_others)()
    contenders = {"host": lambda: with_gap(comparison.time_reference())}
    ratios = race(comparison.time_candidate, contenders, _SLOWER).get("host", [1])
    return max(ratios) < _SLOWER.margin and others() - taken <= _BUSY * (time.perf_counter() - start)
