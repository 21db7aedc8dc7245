"""Replays the runs of blocks between the calls of patches that cannot be traced, and makes those calls as usual.

It is a whole step's link with call-outs: each piece of the model's program is linked and captured by itself.
"""

import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..backends.graph import Binding, Kernel, Pieces
from ..capture import redirect
from ..capture import trace as capture
from ..capture.call_outs import Known
from ..capture.host import Cast, Host, Weights
from ..capture.signature import Trace
from ..ir import execute
from ..ir.program import Program
from ..ir.values import Values
from . import calling, stages
from .linked import Linked, LinkError, Member
from .links import Link, NotInPlaceError, linked_binding
from .matching import Call
from .run_state import RunState
from .tape import Entry, Tape


class BlockRuns:
    def __init__(self, run: RunState) -> None:
        self._run, self._known = run, Known()
        self._functions: set[types.FunctionType] = set()

    def trace(self, call: Call) -> Trace | None:
        """It is unfinished if it has met a function whose results `learning` has not seen."""
        found = capture.trace(self._run.host, *call, self._known)
        if not isinstance(found, Trace) or not found.call_outs or found.written or not found.is_on_one_device:
            return None
        held = (each for each in found.guard.values(*call) if type(each) is types.FunctionType)
        self._functions = {each for each in held if id(redirect.own_code(each.__code__)) in self._known.cuts}
        self._functions.update(each for cut in self._known.cuts.values() for each in cut.functions)
        return found

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Around a call that goes block by block. It notes a guess, which each later call is checked against."""
        seen, inside = [], list[Any]()

        def note(function: types.FunctionType, *call: Any) -> Any:
            if inside or redirect.is_out_of_sight():
                return redirect.PASS
            entry, tape = Entry(function, is_kernel=False), Tape()
            inside.append(function)
            try:
                calling.make(tape, entry, call, calling.Reach(), frozenset(), is_thorough=True)
            finally:
                inside.clear()
            if entry.error:
                raise entry.error
            seen.append((redirect.own_code(function.__code__), entry.outcome))
            return entry.result

        functions, self._functions = self._functions, set()
        with redirect.redirected(functions, note):
            yield
        self._known = Known(self._known.cuts, seen)

    def complete(self, link: Link, members: Sequence[Member]) -> Link:
        """Raises if a block runs inside a patch, or the runs are too short to gain anything."""
        trace = link.trace
        plan, kernels, runs = stages.plan_of(trace), list[Kernel | None](), list[tuple[Trace, Binding] | None]()
        if sum(piece.program is not None for piece in plan.pieces) >= len(members):
            raise LinkError("its patches leave no runs of blocks")
        for piece in plan.pieces:
            if (program := piece.program) is None:
                kernels.append(None)
                runs.append(None)
                continue
            values = Values(program)
            kinds = [values.fakes.get(("val", number)) for number in range(values.starts[-1])]
            value_types = [each if each is None else capture.type_of(each) for each in kinds]
            linked = Linked(program, value_types, values.starts, members, takes_all=False)
            members = members[linked.members :]
            kernels.append(kernel := functools.partial(_leaving_inputs, program, linked))
            own = dataclasses.replace(trace, program=program, input_slots=list(range(len(program.inputs))), bindings={})
            runs.append((own, linked_binding(program, kernel, self._run.name)))
        if members:
            raise LinkError(f"a patch runs {members[0].binding.block}")
        binding = linked_binding(trace.program, Pieces(kernels, plan.boundaries), self._run.name)
        return dataclasses.replace(link, binding=binding, runs=runs)

    def check(self, link: Link, values: list[Any], tape: Tape) -> None:
        """Against the host's own model. It makes the call-outs, with arguments from torch's own operators."""
        run, trace = self._run, link.trace
        assert link.binding
        stages.fill_tape(run.host, run.backend, trace, values, tape)
        tape.rewind()
        with run.own_work():
            run.comparison(trace, link.binding, values, tape).run(tolerances=link.binding.tolerances)

    def compute(self, link: Link, values: list[Any], tape: Tape) -> list[torch.Tensor]:
        run, trace = self._run, link.trace
        kernels = [each and run.backend.replayed(run.host, values[0], *each) for each in link.runs]
        graph = Pieces(kernels, stages.plan_of(trace).boundaries)  # type: ignore[arg-type]
        return stages.compute(_in_place(run.host, link), run.backend, trace, values, graph, [], tape)


def _leaving_inputs(program: Program, linked: Callable[[list[Any]], list[Any]], inputs: list[Any]) -> list[Any]:
    """As any graph, it gives the new values of those that it would have written into."""
    copies = {number: execute.copy_like(inputs[number], inputs[number]) for number in program.written}
    return linked([copies.get(number, each) for number, each in enumerate(inputs)]) + list(copies.values())


def _in_place(host: Host, link: Link) -> Host:
    """The host, with weights that are always at the same addresses."""

    @contextmanager
    def gather(casts: Sequence[Cast]) -> Iterator[Weights]:
        with host.gather_in_place(casts, link.buffers) as gathered:
            if gathered is None:
                raise NotInPlaceError
            yield gathered

    vars(steady := copy.copy(host))["gather"] = gather
    return steady
