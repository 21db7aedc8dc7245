"""Makes and runs the link of one kind of model call: its trace, and a kernel that goes through all its blocks."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ..backends.graph import Artifact, Binding, Graph, Kernel
from ..capture import trace as capture
from ..capture.host import Buffers
from ..capture.signature import Signature, Trace
from ..diagnostics.stats import log
from ..errors import first_line
from ..ir.distance import Tolerance, between, last_rounding
from ..ir.program import Program
from ..options import Options
from ..passes.layouts import channels_last
from . import launch
from .compare import tensors_in
from .linked import Linked, LinkError, Member
from .matching import Call
from .run_state import RunState

_BY_BLOCKS, _REPLAY, _CHANNELS_LAST, _BOTH = "block by block", "replay", "channels-last", "channels-last with replay"
# How many times the last rounding those of a whole model may add up to.
_MOST_ROUNDINGS = 16
_NONE = Tolerance(0.0, 0.0)


@dataclass(eq=False)
class Link:
    """With no binding, calls that match go block by block."""

    signature: Signature
    options: Options
    binding: Binding | None = None
    # What served each block call when it was made. None for one that has been set aside.
    served_by: list[Binding | None] = field(default_factory=list)
    replays: bool = True
    # If its trace has call-outs: what is replayed for each piece.
    runs: list[tuple[Trace, Binding] | None] = field(default_factory=list)
    # How far rounding alone moves its result from that of the blocks, beyond the last rounding.
    slack: Tolerance = _NONE
    buffers: Buffers = field(default_factory=weakref.WeakKeyDictionary)

    @property
    def trace(self) -> Trace:
        assert isinstance(self.signature, Trace)
        return self.signature


class NotInPlaceError(Exception):
    """Some weights would have to be sent or converted first."""


def linked_binding(program: Program, kernel: Kernel, model: str) -> Binding:
    """Its graph was never built, and is not stored."""
    return Binding(Graph(program.key(), b"", Artifact("linked", None, None, []), kernel), [], model)


class Linker:
    def __init__(self, run: RunState, graphs_for: Callable[[list[Program]], list[Graph] | None]) -> None:
        self._run, self._graphs_for = run, graphs_for

    def trace(self, call: Call) -> tuple[Signature, Callable[[Sequence[Member]], Linked] | None]:
        """Also gives what links it, if it can be."""
        run = self._run
        run.engine.stats.count("traces")
        found, types, starts = capture.trace_whole(run.host, *call)
        if not isinstance(found, Trace) or found.written or not found.is_on_one_device:
            reason = getattr(found, "reason", "it writes into its arguments, or has some on another device")
            log.debug("Kiln runs %s block by block: %s", run.name, reason)
            return found, None
        return found, functools.partial(Linked, found.program, types, starts)

    def complete(
        self,
        link: Link,
        make: Callable[[Sequence[Member]], Linked],
        members: list[Member],
        values: list[Any],
        result: Any,
    ) -> Link:
        """After the call has been made block by block. Raises if the link does not give its result."""
        launch.add_index_check(link.trace)
        link = replace(self._with_kernel(link, make(members)), replays=self._run.options.tries_replay)
        if not self.agrees(link, values, result):
            raise LinkError("it gave another result")
        return self._tuned(link, make, members, values) if self._run.options.autotune else link

    def _with_kernel(self, link: Link, kernel: Any) -> Link:
        return replace(link, binding=linked_binding(link.trace.program, kernel, self._run.name))

    def compute(self, link: Link, values: list[Any]) -> list[torch.Tensor]:
        run, trace, binding = self._run, link.trace, link.binding
        assert binding
        root: nn.Module = values[0]
        kernel = run.backend.replayed(run.host, root, trace, binding) if link.replays else binding.graph.kernel
        with run.host.gather_in_place(trace.casts_for(values), link.buffers) as gathered:
            if gathered is None or (weights := trace.cast_guard.match(gathered)) is None:
                raise NotInPlaceError
            inputs = trace.pick_inputs([*values, *weights, *trace.literals])
            return launch.run_kernel(kernel, list(inputs), trace.output_types, trace.autocasts)

    def agrees(self, link: Link, values: list[Any], result: Any, outputs: list[torch.Tensor] | None = None) -> bool:
        """With the result of the same call, made block by block."""
        outputs = outputs or self.compute(link, values)
        slots = link.trace.guard.slots
        actual = tensors_in(link.trace.results.returned(lambda read: values[slots[read]], dict(enumerate(outputs))))
        expected = tensors_in(result)
        if not expected or [(t.shape, t.dtype) for t in actual] != [(t.shape, t.dtype) for t in expected]:
            return False
        errors = [(between(*pair), last_rounding(pair[1].dtype)) for pair in zip(actual, expected, strict=True)]

        def are_within(slack: Tolerance) -> bool:
            return all(error.is_within(Tolerance(*map(operator.add, last, slack))) for error, last in errors)

        # Some kernels sum in another order each time.
        try:
            return are_within(link.slack) or are_within(
                _rounding(*(self.compute(link, values) for _ in range(2))).times(2)
            )
        except LinkError:
            return False

    def _tuned(
        self, link: Link, make: Callable[[Sequence[Member]], Linked], members: list[Member], values: list[Any]
    ) -> Link:
        run, key = self._run, ("step", link.trace.program.key(), link.replays)
        tuner, ways = run.backend.tuner, {_BY_BLOCKS: replace(link, replays=False)}
        ways |= {_REPLAY: link} if link.replays else {}
        chosen = tuner.recall(key)
        if chosen not in ways:
            try:
                ways |= self._in_channels_last(ways[_BY_BLOCKS], make, members, values)
            except Exception as error:
                if run.host.is_cancel(error):
                    raise
                log.debug("Kiln skips %s: %s", _CHANNELS_LAST, first_line(error))
        if chosen not in ways:
            chosen = tuner.choose(key, {name: functools.partial(self.compute, ways[name], values) for name in ways})
            # The losers' captures go.
            run.backend.release()
        return Link(link.signature, link.options) if chosen == _BY_BLOCKS else ways[chosen]

    def _in_channels_last(
        self, link: Link, make: Callable[[Sequence[Member]], Linked], members: list[Member], values: list[Any]
    ) -> dict[str, Link]:
        # A graph for any size is there to spare a compile at each.
        exact = {each.binding: each for each in members if not each.binding.sizes}
        found = {key: pair for key, each in exact.items() if (pair := channels_last(each.program, each.output_types))}
        if not found or not (graphs := self._graphs_for([program for program, _ in found.values()])):
            return {}
        others = {
            key: Member(*found[key], Binding(graph, [], key.block), exact[key])
            for key, graph in zip(found, graphs, strict=True)
        }
        kernel = make([others.get(each.binding, each) for each in members])
        with self._run.backend.tuner.allowed():
            checked = self.compute(self._with_kernel(link, functools.partial(kernel, checks=True)), values)
        link = replace(self._with_kernel(link, kernel), slack=_rounding(checked, self.compute(link, values)).times(4))
        if not self._run.options.tries_replay:
            return {_CHANNELS_LAST: link}
        replayed = replace(link, replays=True)
        # The first call at an address is never captured.
        self.compute(replayed, values)
        return {_CHANNELS_LAST: link, _BOTH: replayed}


def _rounding(outputs: list[torch.Tensor], expected: list[torch.Tensor]) -> Tolerance:
    """The distance between two results that should differ by rounding alone."""
    errors = list(map(between, outputs, expected))
    limits = (last_rounding(each.dtype).times(_MOST_ROUNDINGS) for each in expected)
    if not all(error.is_within(limit) for error, limit in zip(errors, limits, strict=True)):
        raise LinkError("it gives results that rounding does not explain")
    return Tolerance(max(error.whole for error in errors), max(error.worst for error in errors))
