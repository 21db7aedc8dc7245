"""Serves a whole model call at once, where its weights stay in place and its code can be traced.

The first call of each kind in a run still goes block by block. That verifies and audits the graphs as usual, and shows
that the link's are still the ones to use.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .. import ranks
from ..backends.executable import Executable
from ..backends.graph import Artifact, Graph
from ..callouts import stand_in
from ..callouts.callees import CallOut
from ..errors import Code, WrongResultError, first_line, is_out_of_memory
from ..private import len_torch_dispatch_stack
from ..report.reasons import Reason
from ..report.stats import log
from ..trace import tracer
from ..trace.signature import Trace, call_block
from . import boundary
from .audit import failed_audit
from .compare import Comparison, HostError, NothingToCompareError, root_cause
from .dispatch import Dispatcher, Observed
from .entries import Link, State
from .execution import MismatchError, deliver, execute, with_index_check
from .forwards import RootForward
from .linked import Linked
from .run import Call, Run, Step
from .segments import Segments

# Tracing a whole model takes seconds, so a resolution gets only so many tries.
_MAX_LINKS = 6
# A run stops looking after this many calls in a row whose weights were not in place.
_MAX_MISSES = 4
# A link needs room for this many times its own peak: its comparison holds copies, and the peak is an estimate.
_ROOM_IN_STEPS = 2
_BY_BLOCKS, _REPLAY = "block by block", "replay"
_UNLINKED = Reason(Code.UNTRACEABLE, "it runs block by block")

Serving = Callable[[], AbstractContextManager[Any]]


class WholeSteps:
    """Lives for one run."""

    # For the length of a step. Inside it, graphs serve the blocks.
    _serving: Serving

    def __init__(self, run: Run, dispatcher: Dispatcher) -> None:
        self._run, self._dispatcher = run, dispatcher
        is_tuned = run.options.autotune and run.options.tries_replay and "tuning" not in run.disabled
        self._is_wanted = (is_tuned or run.replays_blocks) and "runs" not in run.disabled
        # The links that this run may use, each with whether its next call is to be audited.
        self._confirmed: weakref.WeakKeyDictionary[Link, bool] = weakref.WeakKeyDictionary()
        self.begin_run()

    def begin_run(self) -> None:
        self._confirmed.clear()
        self._misses, self._is_promising = 0, False
        # Those of the last step that went block by block.
        self._call_outs: list[CallOut] = []

    @contextmanager
    def step(self, step: Step, root: nn.Module, serving: Serving) -> Iterator[None]:
        run = self._run
        if step.backend.can_replay:
            boundary.harmlessly(self._give_way, step)
        is_on = self._is_wanted and step.backend.can_replay and self._misses < _MAX_MISSES and step.audit != "all"
        # A link is compared with a second call of the model, which would repeat its collectives.
        is_on = is_on and not (self._dispatcher.variants.watched or ranks.has_others())
        if not is_on or "forward" in vars(root) or not any(block.path for block in run.engine.blocks.of_model(root)):
            with serving():
                yield
            return
        # With Kiln in front of its blocks the model cannot be traced, so that waits until the call needs it.
        waits, inside = step.entries.goes_through_root, list[int]()

        def serve(args: tuple[Any, ...], kwargs: dict[str, Any], is_wrapped: bool) -> Any:
            def through_graphs(forward: Callable[[], Any]) -> Any:
                if is_wrapped:
                    with self._serving():
                        return forward()
                call = Call(step, "", root, args, kwargs)
                return self._call(call, forward) if waits else self._by_blocks(step, forward)[0]

            before = _calls(step)
            own = functools.partial(call_block, root, args, kwargs) if is_wrapped else _forward(root, args, kwargs)
            try:
                return boundary.around(run.host, through_graphs, own, functools.partial(run.fall_back, ""))
            finally:
                inside.append(_calls(step) - before)

        self._serving = serving if waits else ExitStack
        try:
            with ExitStack() if waits else serving(), RootForward(root, serve):
                yield
        finally:
            del self._serving
        step.entries.goes_through_root = 0 < sum(inside) == _calls(step)

    def _give_way(self, step: Step) -> None:
        """Replay goes before any weight does. What is not replayed needs about as much memory again."""
        backend, held = step.backend, _held(step)
        if held and not backend.is_capturing() and self._run.host.spare_memory(backend.device) < held:
            self._run.engine.empty_pool(backend.device)

    def _has_room(self, step: Step, link: Link | None = None) -> bool:
        """A link pins all weights at once. Dynamic VRAM then finds none to evict, and gives up the whole model."""
        need = link.plain.peak_bytes if link and isinstance(link.plain, Linked | Segments) else 0
        return self._run.host.spare_memory(step.backend.device) + _held(step) >= _ROOM_IN_STEPS * need

    def _call(self, call: Call, forward: Callable[[], Any]) -> Any:
        step = call.step
        if torch.is_grad_enabled() or len_torch_dispatch_stack() or step.backend.is_capturing():
            return self._by_blocks(step, forward)[0]
        self._run.host.check_cancel()
        link = self._look_up(call) if self._is_promising or not self._misses else None
        if link is None and self._is_promising and step.entries.links_made < _MAX_LINKS:
            return self._link(call, forward)
        if link and (link.state is State.LEFT_TO_HOST or not self._attempt(None, lambda: self._has_room(step, link))):
            self._misses = _MAX_MISSES
        elif link and (link not in self._confirmed or not link.is_current()):
            return self._confirm(link, call, forward)
        elif link and (outputs := self._attempt(link, functools.partial(self._execute, link, call))) is not None:
            result = deliver(link.trace, call.values, outputs)
            step.linked += filter(None, link.blocks)
            step.eager_calls += link.blocks.count(None)
            return result
        if link and self._confirmed.pop(link, None) and link.reason and link.reason.code is Code.AUDIT:
            text = "the replay of a whole step no longer gives the result of its blocks. The replay"
            self._run.fall_back("", failed_audit(self._run, "", text))
        return self._by_blocks(step, forward)[0]

    def _look_up(self, call: Call) -> Link | None:
        for link in call.step.entries.links:
            if link.policy == self._run.options and (values := link.signature.match(*call.arguments)):
                call.values = values
                return link
        return None

    def _execute(self, link: Link, call: Call) -> list[Any] | None:
        is_new = link.state is State.UNVERIFIED
        if not (is_new or self._confirmed[link]):
            return execute(link, call)
        try:
            with _with_stand_ins(call.step):
                comparison = Comparison(link, call, functools.partial(self._again, call.step))
                outputs = comparison.run(tolerances=link.tolerances)
        except WrongResultError as mismatch:
            if is_new:
                raise
            link.reason = Reason(Code.AUDIT, str(mismatch))
            return None
        self._confirmed[link] = False
        self._run.engine.stats.count("audits", not is_new)
        if is_new:
            link.verified.add("in place")
            call.step.is_one_off = True
            if self._run.options.autotune and self._faster_way(link, call) == _BY_BLOCKS:
                link.reason = _UNLINKED
        return execute(link, call) if outputs is None or link.trace.call_outs else outputs

    def _again(self, step: Step, root: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What a link is compared with: the model on its blocks' graphs, each of which is held against the host."""
        served, counts = len(step.served), (step.eager_calls, step.call_outs)
        try:
            with self._serving(), self._dispatcher.observing(may_capture=False):
                return call_block(root, args, kwargs)
        finally:
            step.eager_calls, step.call_outs = counts
            del step.served[served:]

    def _faster_way(self, link: Link, call: Call) -> str:
        tuner, key = call.step.backend.tuner, ("step", link.trace.program.key())
        if chosen := tuner.recall(key):
            return chosen
        replayed = link.executable

        def launch(executable: Any) -> None:
            link.executable = executable
            with _with_stand_ins(call.step):
                execute(link, call)

        try:
            # This one is captured.
            launch(replayed)
            ways = {_BY_BLOCKS: link.plain, _REPLAY: replayed}
            return tuner.choose(key, {name: functools.partial(launch, way) for name, way in ways.items()})
        finally:
            link.executable = replayed
            # Its capture goes, in case it has lost.
            call.step.backend.release()

    def _by_blocks(
        self, step: Step, forward: Callable[[], Any], is_linked: bool = False
    ) -> tuple[Any, list[Observed] | None]:
        """Also gives what served the blocks, unless other code had a part in it."""
        before = _calls(step)
        with self._serving(), self._dispatcher.observing(may_capture=not is_linked) as observed:
            result = forward()
        if len(observed) != _calls(step) - before or not all(map(_can_be_linked, observed)):
            self._misses, self._is_promising = _MAX_MISSES, False
            return result, None
        self._call_outs = [one for each in observed if each.entry for one in each.entry.trace.call_outs]
        self._is_promising = bool(observed) and self._are_in_place(step, observed)
        self._misses = 0 if self._is_promising and self._misses < _MAX_MISSES else self._misses + 1
        return result, observed

    def _are_in_place(self, step: Step, observed: list[Observed]) -> bool:
        def ask() -> bool:
            if not self._has_room(step):
                return False
            casts = [cast for each in observed for cast in each.casts]
            with self._run.host.gather_in_place(casts, {}) as gathered:
                return gathered is not None

        return bool(self._attempt(None, ask))

    def _link(self, call: Call, forward: Callable[[], Any]) -> Any:
        """The next call verifies it."""
        run, step = self._run, call.step
        step.entries.links_made += 1
        run.engine.stats.count("traces")
        with step.own_work():
            traced = self._attempt(None, lambda: tracer.trace_whole(run.host, *call.arguments, self._call_outs))
        if traced is None:
            self._misses = _MAX_MISSES
            return self._by_blocks(step, forward)[0]
        (trace, types, starts), link = traced, Link(traced[0], run.name, run.options)
        if not (isinstance(trace, Trace) and not trace.written and trace.program.is_on_one_device()):
            log.debug("Kiln runs %s block by block: %s", run.name, link.reason or "its arguments rule out a replay")
            link.reason = _UNLINKED
        result, observed = self._by_blocks(step, forward, is_linked=not link.reason)

        def attach() -> None:
            program, blocks = trace.program, list(filter(None, link.blocks))
            plain: Linked | Segments = (linked := Linked(trace, types, starts, blocks))
            wrapped = functools.partial(step.backend.replayed, name=run.name)
            if trace.call_outs:
                replayed: Executable = functools.partial(plain := Segments(trace, linked, wrapped), is_replayed=True)
            else:
                replayed = with_index_check(wrapped(plain, program), program, trace.literal_inputs)
            # Its graph was never built, and is not stored.
            link.attach(Graph(program.key(), b"", Artifact("linked", None, None, []), list), [], plain, replayed)

        if observed and not link.reason:
            link.blocks = [each.entry for each in observed]
            link.graphs = [entry.graph for entry in link.blocks if entry]
            with step.own_work():
                self._attempt(link, attach)
        link.reason = link.reason or (None if link.graph else _UNLINKED)
        step.entries.links, self._confirmed[link] = (link, *step.entries.links), False
        return result

    def _confirm(self, link: Link, call: Call, forward: Callable[[], Any]) -> Any:
        step = call.step
        is_audited = step.audit != "off" and self._run.model.audits.takes(link.graph.name, "")
        result, observed = self._by_blocks(step, forward, is_linked=True)
        if observed is not None and [each.entry for each in observed] == link.blocks and link.is_current():
            self._confirmed[link] = is_audited
        else:
            step.entries.links = tuple(each for each in step.entries.links if each is not link)
        return result

    def _attempt(self, link: Link | None, work: Callable[[], Any]) -> Any:
        """None if it failed. Nothing that the caller can see has changed then."""
        run = self._run
        try:
            return work()
        except (MismatchError, NothingToCompareError):
            return None
        except Exception as raised:
            if run.host.is_cancel(error := root_cause(raised)):
                raise error from None
            log.info("Kiln runs %s block by block: %s", run.name, first_line(error))
            lacks_memory, is_hosts = is_out_of_memory(error), isinstance(raised, HostError)
            del error
        if link and (lacks_memory or not is_hosts):
            link.reason = _UNLINKED
        if lacks_memory:
            run.engine.empty_pool()
        return None


def _can_be_linked(block: Observed) -> bool:
    return all(map(stand_in.exists_for, block.entry.trace.call_outs)) if block.entry else not block.has_call_outs


@contextmanager
def _with_stand_ins(step: Step) -> Iterator[None]:
    step.has_stand_ins = True
    try:
        yield
    finally:
        step.has_stand_ins = False


def _held(step: Step) -> int:
    return sum(step.backend.pool_sizes().values())


def _calls(step: Step) -> int:
    return len(step.served) + len(step.linked) + step.eager_calls


def _forward(root: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    return functools.partial(root.forward, *args, **kwargs)
