"""Serves a whole model call at once, where its weights stay in place and its code can be traced.

The first call of each kind in a run still goes block by block. That verifies and audits the graphs as usual, and shows
that the link's are still the ones to use.
"""

import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..capture.host import Cast
from ..capture.signature import Refusal, Trace, call_block
from ..diagnostics.stats import log
from ..errors import AuditError, WrongResultError, first_line, is_out_of_memory
from . import boundary, launch
from .binder import Binder
from .block_runs import BlockRuns
from .linked import Member
from .links import Link, Linker, NotInPlaceError
from .matching import Call
from .run_state import RunState, Served
from .tape import Tape

# Tracing a whole model takes seconds, so a resolution gets only so many tries.
_MAX_LINKS = 6
# A run stops looking after this many calls in a row whose weights were not in place.
_MAX_MISSES = 4


class WholeSteps:
    # For the length of a step. Inside it, graphs serve the blocks.
    _serving_blocks: Callable[[], AbstractContextManager[Any]]
    # For the length of a call of the model: makes that call.
    _forward: Callable[[], Any]

    def __init__(self, run: RunState, binder: Binder) -> None:
        self._run, self._linker = run, Linker(run, binder.graphs_for)
        self._runs = BlockRuns(run)
        is_tuned = run.options.autotune and "tuning" not in run.disabled
        self._is_wanted = (is_tuned or run.options.mode == "reduce-overhead") and "runs" not in run.disabled
        self._confirmed: weakref.WeakSet[Link] = weakref.WeakSet()
        self.begin_run()

    def begin_run(self) -> None:
        self._confirmed.clear()
        self._misses, self._is_promising = 0, False

    @contextmanager
    def step(self, root: nn.Module, serving_blocks: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
        run = self._run
        is_on = self._is_wanted and run.backend.can_replay and self._misses < _MAX_MISSES and run.audit != "all"
        if not is_on or "forward" in vars(root) or not any(block.path for block in run.engine.blocks.of_model(root)):
            with serving_blocks():
                yield
            return
        # With Kiln in front of its blocks the model cannot be traced, so that waits until the call needs it.
        waits, calls, inside = run.traces.goes_through_root, self._calls(), list[int]()

        def serve(call: Call, is_wrapped: bool) -> Any:
            def through_graphs(forward: Callable[[], Any]) -> Any:
                self._forward = forward
                if is_wrapped:
                    with self._serving_blocks():
                        return forward()
                return self._call(call) if waits else self._observed()[0]

            before, own = self._calls(), functools.partial(call[0].forward, *call[1], **call[2])
            try:
                own = functools.partial(call_block, *call) if is_wrapped else own
                return boundary.around(run.host, through_graphs, own, functools.partial(run.fall_back, ""))
            finally:
                vars(self).pop("_forward", None)
                inside.append(self._calls() - before)

        self._serving_blocks = serving_blocks if waits else ExitStack
        try:
            with ExitStack() if waits else serving_blocks(), _RootForward(root, serve):
                yield
        finally:
            del self._serving_blocks
        run.traces.goes_through_root = 0 < sum(inside) == self._calls() - calls

    def _calls(self) -> int:
        return self._run.summary.graph_calls + self._run.summary.eager_calls

    def _call(self, call: Call) -> Any:
        run = self._run
        if torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack() or run.backend.is_capturing():
            return self._observed()[0]
        run.host.check_cancel()
        link, values = self._match(call) if self._is_promising or not self._misses else (None, [])
        if link is None:
            may_link = self._is_promising and run.traces.links_made < _MAX_LINKS
            return self._link(call) if may_link else self._observed()[0]
        if link.binding is None:
            self._misses = _MAX_MISSES
            return self._observed()[0]
        if link not in self._confirmed or any(each and each.graph.failure for each in link.served_by):
            return self._confirm(link, values)
        if link.runs:
            return self._in_runs(link, values)
        if run.stopwatch:
            run.stopwatch.mark()
        if (outputs := self._attempt(link, lambda: self._linker.compute(link, values))) is None:
            run.stopwatch = None
            return self._observed()[0]
        if run.stopwatch:
            run.stopwatch.mark()
        return self._delivered(link, values, outputs)

    def _in_runs(self, link: Link, values: list[Any]) -> Any:
        run, tape, binding = self._run, Tape(self._run.host.untraceable), link.binding
        assert binding
        run.stopwatch = None

        def compute() -> list[Any]:
            is_audit = bool(binding.verified) and run.audit != "off" and run.model.turns.takes(binding.graph.name, "")
            if is_audit or not binding.verified:
                try:
                    self._runs.check(link, values, tape)
                except WrongResultError:
                    if is_audit:
                        mismatches.append(link)
                    raise
                run.engine.stats.count("audits", is_audit)
                binding.verified.add("in place")
            return [self._delivered(link, values, self._runs.compute(link, values, tape))]

        mismatches: list[Link] = []
        try:
            if self._are_in_place(link.trace.casts_for(values)) and (results := self._attempt(link, compute)):
                run.summary.call_outs += len(tape.entries)
                return results[0]
            tape.rewind()
            if mismatches:
                self._withdraw(link)
            if not tape.entries:
                return self._observed()[0]
            # Only the host's own code is sure to make the calls on the tape in their order.
            run.summary.eager_calls += len(link.served_by)
            with tape.replaying():
                return self._forward()
        finally:
            tape.close()

    def _delivered(self, link: Link, values: list[Any], outputs: list[torch.Tensor]) -> Any:
        run, result = self._run, launch.deliver(link.trace, values, outputs)
        for binding in filter(None, link.served_by):
            binding.calls += 1
        run.summary.eager_calls += (set_aside := link.served_by.count(None))
        run.summary.graph_calls += len(link.served_by) - set_aside
        return result

    def _match(self, call: Call) -> tuple[Link | None, list[Any]]:
        for link in self._run.traces.links:
            if link.options == self._run.options and (values := link.signature.match(*call)):
                return link, values
        return None, []

    def _observed(self, is_linked: bool = False) -> tuple[Any, list[Served] | None]:
        """Makes the call block by block. Gives what served them, unless other code had a part in it."""
        run = self._run
        served = run.served = []
        calls, run.replays_blocks = self._calls(), run.replays_blocks and not is_linked
        try:
            with self._serving_blocks():
                result = self._forward()
        finally:
            run.served, run.replays_blocks = None, run.options.mode == "reduce-overhead"
        if len(served) != self._calls() - calls or any(each.trace.call_outs for each in served):
            self._misses, self._is_promising = _MAX_MISSES, False
            return result, None
        self._is_promising = bool(served) and self._are_in_place([cast for each in served for cast in each.casts])
        self._misses = 0 if self._is_promising and self._misses < _MAX_MISSES else self._misses + 1
        return result, served

    def _are_in_place(self, casts: list[Cast]) -> bool:
        def ask() -> bool:
            with self._run.host.gather_in_place(casts, {}) as gathered:
                return gathered is not None

        return bool(self._attempt(None, ask))

    def _link(self, call: Call) -> Any:
        run = self._run
        run.traces.links_made += 1
        with run.own_work():
            traced = self._attempt(None, lambda: self._linker.trace(call))
        if traced is None:
            self._misses = _MAX_MISSES
            return self._observed()[0]
        signature, make = traced
        if isinstance(signature, Refusal) and run.options.mode == "reduce-overhead":
            with run.own_work():
                cut = self._attempt(None, lambda: self._runs.trace(call))
            if cut:
                return self._link_runs(cut)
        link, values = Link(signature, run.options), signature.match(*call)
        result, served = self._observed(is_linked=bool(make and values))
        if make and values and served:

            def complete() -> Link:
                with run.own_work():
                    return self._linker.complete(link, make, _members(served), values, result)

            link.served_by = [each.binding for each in served]
            link = self._attempt(link, complete) or link
        run.traces.links = (link, *run.traces.links)
        self._confirmed.add(link)
        return result

    def _link_runs(self, trace: Trace) -> Any:
        run = self._run
        if trace.is_unfinished:
            with self._runs.learning():
                return self._observed()[0]
        result, served = self._observed()
        link = Link(trace, run.options, served_by=[each.binding for each in served or ()])
        with run.own_work():
            link = self._attempt(link, lambda: self._runs.complete(link, _members(served or []))) or link
        run.traces.links = (link, *run.traces.links)
        self._confirmed.add(link)
        return result

    def _confirm(self, link: Link, values: list[Any]) -> Any:
        run, linker, outputs = self._run, self._linker, None
        assert link.binding
        if run.audit != "off" and not link.runs and run.model.turns.takes(link.binding.graph.name, ""):
            with run.own_work():
                outputs = self._attempt(link, lambda: linker.compute(link, values))
        result, served = self._observed(is_linked=True)
        if is_current := served is not None and [each.binding for each in served] == link.served_by:
            self._confirmed.add(link)
        else:
            run.traces.links = tuple(each for each in run.traces.links if each is not link)
        if outputs:
            with run.own_work():
                agrees = (
                    self._attempt(link, lambda: linker.agrees(link, values, result, outputs)) if is_current else None
                )
                outputs.clear()
            run.engine.stats.count("audits", agrees is not None)
            if agrees is False:
                self._withdraw(link)
        return result

    def _withdraw(self, link: Link) -> None:
        link.binding = None
        failure = AuditError(
            "an audit found that the replay of a whole step no longer gives the result of its blocks. "
            "The replay was withdrawn. Earlier steps or images may be affected."
        )
        log.error("Kiln: %s: %s", self._run.name, failure)
        self._run.engine.stats.count("audit_failures")
        self._run.fall_back("", failure)

    def _attempt(self, link: Link | None, work: Callable[[], Any]) -> Any:
        """None if it failed. Nothing that the caller can see has changed then."""
        run = self._run
        try:
            return work()
        except NotInPlaceError:
            return None
        except Exception as error:
            if run.host.is_cancel(error):
                raise
            log.info("Kiln runs %s block by block: %s", run.name, first_line(error))
            lacks_memory = is_out_of_memory(error)
        if link:
            link.binding = None
        if lacks_memory:
            run.engine.empty_pool()
        return None


def _members(served: list[Served]) -> list[Member]:
    return [Member(trace.program, trace.output_types, binding) for trace, binding, _ in served if binding]


class _RootForward:
    """Stands as the model's `forward` for a step, but not during its own calls. A pack may wrap it, or keep it."""

    def __init__(self, root: nn.Module, serve: Callable[[Call, bool], Any]) -> None:
        self.__wrapped__ = types.MethodType(type(root).forward, root)
        self._root, self._thread, self._beneath = root, threading.get_ident(), vars(root).get("forward")
        self._serve: Callable[[Call, bool], Any] | None = serve
        self._is_busy = False

    def __enter__(self) -> None:
        vars(self._root)["forward"] = self

    def __exit__(self, *raised: object) -> None:
        self._serve = None
        self._lift()

    def _lift(self) -> bool:
        if is_on_top := (attributes := vars(self._root)).get("forward") is self:
            del attributes["forward"]
            if self._beneath is not None:
                attributes["forward"] = self._beneath
        return is_on_top

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._serve is None or self._is_busy or threading.get_ident() != self._thread:
            return self.__wrapped__(*args, **kwargs)
        self._is_busy, was_on_top = True, self._lift()
        try:
            return self._serve((self._root, args, kwargs), not was_on_top)
        finally:
            self._is_busy = False
            if was_on_top and vars(self._root).get("forward") is self._beneath:
                self.__enter__()
