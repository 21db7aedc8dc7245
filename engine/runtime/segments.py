"""The executable for a whole model call whose blocks call kernels: a segment, then a kernel, and so on.

A segment writes into none of its inputs, and only tensors that own their memory pass between segments, so each can be
replayed like a block. One also ends where the next block with a call-out begins: otherwise the tensors around two
kernels would need room at once.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from ..backends.executable import Executable
from ..callouts import outcomes, stand_in
from ..callouts.callees import CallOut
from ..ir import execute, flags, pieces
from ..ir.program import CALL_OUT, InputType, Operand, Program
from ..ir.values import operands_of
from ..private import DisableAutocast
from ..report.stats import log
from ..trace.signature import Trace
from .execution import as_types, with_index_check
from .linked import Linked, LinkError, Stage, dead_after, run_stages
from .run import Call

_CUT = CALL_OUT, (("list",),) * 3, ()


class _Segment:
    """Runs a piece of the whole program on the link's stages. `start` is the position of its first op."""

    def __init__(self, linked: Linked, piece: pieces.Piece, stages: list[Stage], start: int) -> None:
        def is_older(operand: Operand) -> bool:
            return operand[0] == "in" or linked.maker(operand) < start

        # Views from before the call-out are made again where they are used.
        stages, views = [stage for stage in stages if stage.position is None or stage.position >= start], set[int]()
        pending = [each for stage in stages for each in stage.uses if is_older(each)]
        while pending:
            if (operand := pending.pop()) not in piece.inputs and (maker := linked.maker(operand)) not in views:
                if operand[0] == "in" or not execute.operator(linked.program.ops[maker][0]).is_view:
                    raise LinkError("a tensor that is no view cannot be made again after a call-out")
                views.add(maker)
                pending += operands_of(linked.program.ops[maker])
        self._piece, self._stages = piece, [*map(linked.operator_stage, sorted(views)), *stages]
        self._dead = dead_after(self._stages, piece.outputs)
        self.written = set(piece.inputs).intersection(piece.outputs)
        # For its replay.
        self.peak_bytes, self.programs = linked.peak_of(self._stages, self._dead), linked.programs_of(self._stages)
        self.lent = frozenset(at for at, each in enumerate(piece.outputs) if each not in linked.program.outputs)

    def __call__(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        tensors = dict(zip(self._piece.inputs, inputs, strict=True))
        tensors |= {each: execute.copy_like(tensors[each], tensors[each]) for each in self.written}
        run_stages(self._stages, self._dead, tensors, call)
        return as_types([tensors[each] for each in self._piece.outputs], self._piece.types)


class Segments:
    """`replayed` wraps each segment, given its program."""

    def __init__(self, trace: Trace, linked: Linked, replayed: Callable[[Executable, Program], Executable]) -> None:
        self._trace, self.peak_bytes = trace, linked.peak_bytes
        cuts = [stage for stage in linked.stages if stage.run is None]
        ops, calls = list(trace.program.ops), iter(trace.call_outs)
        if sum(bool(cut.uses) for cut in cuts) != len(trace.call_outs):
            raise LinkError("it calls foreign code between its blocks")
        stages, starts, call_outs = [list[Stage]()], [0], list[CallOut | None]()
        for stage in linked.stages:
            if stage.run or stage.position is None:
                stages[-1].append(stage)
                continue
            if not stage.uses:
                ops.insert(stage.position + len(ops) - len(trace.program.ops), _CUT)
            stages.append([])
            starts.append(stage.position + bool(stage.uses))
            call_outs.append(next(calls) if stage.uses else None)
        whole = trace.program._replace(ops=tuple(ops))
        # Each as it is and as it is replayed, with its inputs and its outputs.
        self._parts: list[tuple[Executable, Executable, Sequence[Operand], Sequence[Operand]]] = []
        shared = set[Operand]()
        for piece, own, start, call_out in zip_longest(pieces.split(whole), stages, starts, call_outs):
            if program := piece.program:
                segment = _Segment(linked, piece, own, start)
                # The kernel may hold on to it, and would not see the write.
                if shared & segment.written:
                    raise LinkError("it writes into a tensor that a kernel has had")
                constants = {
                    at for at, (kind, n) in enumerate(piece.inputs) if kind == "in" and n in trace.literal_inputs
                }
                checked = with_index_check(replayed(segment, program), program, constants)
                self._parts.append((segment, checked, piece.inputs, piece.outputs))
            if call_out:
                kernel = self._kernel(call_out, piece.result_types)
                self._parts.append((kernel, kernel, piece.given, piece.results))
                shared.update(piece.given, piece.results)
        uses = [Stage(None, [*given, *made]) for *_, given, made in self._parts]
        self._dead = dead_after(uses, trace.program.outputs)

    def __call__(self, inputs: Sequence[Any], call: Call, is_replayed: bool = False) -> list[Any]:
        tensors, before = {("in", number): tensor for number, tensor in enumerate(inputs)}, call.step.call_outs
        try:
            for (plain, replayed, given, made), dead in zip(self._parts, self._dead, strict=True):
                executable = replayed if is_replayed else plain
                tensors.update(zip(made, executable([tensors[each] for each in given], call), strict=True))
                for operand in dead:
                    tensors.pop(operand, None)
        except Exception as error:
            if (made_already := call.step.call_outs - before) and not call.step.run.host.is_cancel(error):
                log.warning(
                    "Kiln starts a step again, and repeats %d calls of kernels from outside torch", made_already
                )
            raise
        return [tensors[operand] for operand in self._trace.program.outputs]

    def _kernel(self, call_out: CallOut, types: Sequence[InputType]) -> Executable:
        slots, outcome = self._trace.guard.slots, call_out.outcome

        def run(given: Sequence[Any], call: Call) -> list[Any]:
            with call_out.arguments.made(lambda index: call.values[slots[index]], given) as ((function, *passed), _, _):
                if outcome is None:
                    with DisableAutocast():
                        made = execute.as_values(function(*passed[0], **passed[1]))
                    return as_types([each for each in made if each is not None], types)
                arguments = tuple(passed)
                if call.step.has_stand_ins:
                    result = stand_in.result(outcome, arguments)
                else:
                    call.step.call_outs += 1
                    with flags.entered(call_out.contexts):
                        result = function(*passed[0], **passed[1])
                found, tensors = outcomes.outcome_of(result, None, [], outcomes.objects_in(arguments, ()))
            if (found.form, found.types) != (outcome.form, outcome.types):
                raise LinkError("a kernel has returned another kind of result")
            return tensors

        return run
