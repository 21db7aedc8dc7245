"""Runs a trace that has call-outs: a piece of its graph, then a call, and so on."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import torch

from ..backends.base import Backend
from ..backends.graph import Kernel, Pieces
from ..backends.index_check import IndexCheck
from ..capture import outcomes
from ..capture.host import Host
from ..capture.outcomes import Outcome
from ..capture.reads import layout
from ..capture.signature import Trace
from ..diagnostics.reasons import LeftToHost, Reason, pack_of
from ..diagnostics.stats import log
from ..errors import Code, CompileError
from ..ir import execute, flags, pieces
from ..ir.fakes import storage_id
from ..ir.program import Operand
from . import calling, launch, side_effects
from .side_effects import Watch
from .tape import Entry, Tape


class OtherOutcomeError(Exception):
    """A call-out gave something else than it did for the trace."""


class Plan:
    """Kept with its trace."""

    def __init__(self, trace: Trace) -> None:
        self.pieces = pieces.cut(trace.program)
        self.boundaries = pieces.boundaries(self.pieces)
        self.checks = [piece.program and IndexCheck(piece.program, ()) for piece in self.pieces]
        # In steps, of which each piece takes one and each call-out the next: where each value is last used.
        last_use: dict[Operand, int] = {}
        for number, piece in enumerate(self.pieces):
            last_use |= dict.fromkeys(piece.inputs, 2 * number) | dict.fromkeys(piece.given, 2 * number + 1)
        kept = {*trace.program.outputs, *(("in", number) for number in trace.program.written)}
        self.dead = [
            [each for each, last in last_use.items() if last == step and each not in kept]
            for step in range(2 * len(self.pieces))
        ]
        # Foreign code may hold on to these, and has to see later writes.
        self.shared = {each for piece in self.pieces for each in (*piece.given, *piece.results) if each[0] == "val"}
        # For each call-out: the guard's slots of the inputs that are read before it, and that it might write into.
        self.at_risk: dict[int, list[int]] = {}
        # Weights are held no longer than needed: a call-out may cast others, into the same buffers.
        self.gathers: dict[int, tuple[int, list[int]]] = {}
        for number, (_, _, slots) in enumerate(trace.cast_groups):
            if uses := [last_use.get(("in", at), 0) for at, slot in enumerate(trace.input_slots) if slot in slots]:
                start = next((start for start, (end, _) in self.gathers.items() if end >= 2 * number), 2 * number)
                end, groups = self.gathers.get(start, (0, []))
                self.gathers[start] = max(end, *uses), [*groups, number]

    def interpreted(self) -> Pieces:
        kernels = [piece.program and functools.partial(execute.run, piece.program) for piece in self.pieces]
        return Pieces(kernels, self.boundaries)  # type: ignore[arg-type]


def plan_of(trace: Trace) -> Plan:
    if trace.plan is None:
        trace.plan = Plan(trace)
    return trace.plan  # type: ignore[no-any-return]


def compute(
    host: Host, backend: Backend, trace: Trace, values: list[Any], kernel: Kernel, sizes: list[int], tape: Tape
) -> list[torch.Tensor]:
    """As `launch.compute`, for any trace. A retry takes the results of the call-outs so far from the tape."""
    if not trace.call_outs:
        return launch.compute(host, backend, trace, values, kernel, sizes)
    if not isinstance(kernel, Pieces) or kernel.boundaries != plan_of(trace).boundaries:
        raise CompileError("its graph is cut otherwise than its trace")
    return _Stages(host, backend, trace, values, tape, is_thorough=False).run(kernel, sizes)


def fill_tape(host: Host, backend: Backend, trace: Trace, values: list[Any], tape: Tape) -> None:
    """Makes the calls that are still due, with arguments from torch's own operators and not from a graph."""
    is_full = len(tape.entries) == sum(each.cut is not None for each in trace.call_outs)
    if not is_full or not tape.fits(trace.call_outs) or any(entry.redo for entry in tape.entries):
        _Stages(host, backend, trace, values, tape, is_thorough=True).run(plan_of(trace).interpreted(), [])


class _Stages:
    def __init__(
        self, host: Host, backend: Backend, trace: Trace, values: list[Any], tape: Tape, is_thorough: bool
    ) -> None:
        self._host, self._backend, self._trace, self._tape = host, backend, trace, tape
        self._values, self._is_thorough, self._plan = values, is_thorough, plan_of(trace)
        self._tensors: dict[Operand, Any] = {}
        # What foreign code has had so far: the graph's tensors, and the lists and dicts that were made for it or by it.
        self._exposed: dict[Operand, torch.Tensor] = {}
        self._containers: list[Any] = []

    def run(self, graph: Pieces, sizes: list[int]) -> list[torch.Tensor]:
        trace, plan, tensors = self._trace, self._plan, self._tensors
        launch.check_separate(trace, self._values)
        self._tape.rewind()
        self._take(range(len(self._values)), self._values)
        self._take(trace.literal_slots, trace.literals)
        release_after = -1
        with ExitStack() as gathered:
            for step in range(2 * len(plan.pieces) - 1):
                number, is_call = divmod(step, 2)
                if step in plan.gathers:
                    release_after, groups = plan.gathers[step]
                    self._gather(gathered, groups)
                if is_call:
                    self._call(number)
                    if self._is_thorough and not any(each.cut for each in trace.call_outs[number + 1 :]):
                        return []
                elif kernel := graph.kernels[number]:
                    self._launch(number, kernel, sizes)
                for operand in plan.dead[step]:
                    tensors.pop(operand, None)
                if step == release_after:
                    gathered.close()
        return [tensors[each] for each in (*trace.program.outputs, *(("in", at) for at in trace.program.written))]

    def _take(self, slots: range, values: Sequence[Any]) -> None:
        for number, slot in enumerate(self._trace.input_slots):
            if slot in slots:
                self._tensors["in", number] = values[slot - slots.start]

    def _gather(self, held: ExitStack, numbers: list[int]) -> None:
        groups, casts = [self._trace.cast_groups[number] for number in numbers], self._trace.casts_for(self._values)
        with self._backend.launch_scope(self._trace.cast_dtypes):
            gathered = list(held.enter_context(self._host.gather([casts[at] for group in groups for at in group[0]])))
        for positions, guard, slots in groups:
            weights, gathered = guard.match(gathered[: len(positions)]), gathered[len(positions) :]
            if weights is None:
                raise launch.WeightsChangedError
            self._take(slots, weights)

    def _launch(self, number: int, kernel: Kernel, sizes: list[int]) -> None:
        piece, tensors = self._plan.pieces[number], self._tensors
        inputs = [tensors[operand] for operand in piece.inputs]
        written = [inputs[at] for at in piece.program.written] if piece.program else []
        if any(launch.overlap(target, each) for target in written for each in inputs if each is not target) or any(
            sum(each is target for each in inputs) > 1 for target in written
        ):
            self._withdraw("it writes into memory that foreign code has returned a view of")
        if check := self._plan.checks[number]:
            check(inputs)
        with self._backend.launch_scope(frozenset()):
            outputs = launch.run_kernel(kernel, [*sizes, *inputs], piece.types, self._trace.autocasts)
        # Foreign code may get at the block's inputs too. After the last call-out they can wait for the call's success.
        is_last = number == len(self._trace.call_outs)
        for operand, output in zip(piece.outputs, outputs, strict=True):
            if operand in tensors and (operand in self._plan.shared or (operand[0] == "in" and not is_last)):
                self._before_write(operand)
                execute.copy_into(tensors[operand], output)
            else:
                tensors[operand] = output

    def _before_write(self, operand: Operand) -> None:
        """A comparison has copies. A second run takes a tensor as it was when a call-out first had it."""
        if not self._tape.is_comparing and (operand[0] == "in" or operand in self._exposed):
            self._tape.journal.note(self._tensors[operand])

    def _call(self, number: int) -> None:
        tensors, slots, tape = self._tensors, self._trace.guard.slots, self._tape
        piece, call_out = self._plan.pieces[number], self._trace.call_outs[number]
        computed = [operand for operand in piece.given if operand[0] == "val"]
        entry = tape.next_entry(call_out.cut.code) if call_out.cut else None
        if entry and not tape.is_comparing:
            # The rest of the block goes on with the very tensors that the call had, for it may have kept them.
            for operand, original in zip(computed, entry.owners, strict=False):
                if original is not None and operand not in self._exposed:
                    tensors[operand] = original if layout(original) == layout(tensors[operand]) else tensors[operand]
        given = [tensors[operand] for operand in piece.given]
        with call_out.arguments.made(lambda index: self._values[slots[index]], given) as (made, containers, lent):
            if not call_out.cut:
                for operand in piece.written:
                    self._before_write(operand)
                tensors.update(zip(piece.results, self._call_operator(made[0], made[1:], piece), strict=True))
                return
            if entry:
                watch, is_allowed = Watch(self._trace, self._values) if entry.redo else None, True
                results = tape.replay(entry, made[1:])
            else:
                entry, watch, is_allowed = self._record(number, made, containers, lent)
                results = entry.made
        if watch:
            values = watch.current_values() if is_allowed and not self._has_changed_inputs(entry) else None
            self._values = values or self._start_over(watch, entry, is_allowed)
        is_expected, dead = bool(call_out.outcome and call_out.outcome.covers(entry.outcome)), self._plan.dead
        if entry.is_kernel and (is_expected or self._is_thorough) and not tape.is_comparing:
            computed = [operand for operand in computed if operand not in dead[2 * number + 1]]
            calling.let_go(entry, (each for operand, each in tensors.items() if operand not in dead[2 * number + 1]))
        if not is_expected:
            raise OtherOutcomeError
        tensors.update(zip(piece.results, results, strict=True))
        if tape.is_comparing:
            return
        self._exposed |= {operand: tensors[operand] for operand in (*computed, *piece.results)}
        self._containers += [*containers, *entry.containers()]

    def _call_operator(self, operator: Any, call: Any, piece: pieces.Piece) -> list[torch.Tensor]:
        try:
            with torch._C._DisableAutocast():
                results = execute.as_values(operator(*call[0], **call[1]))
        except Exception:
            # The host will meet the same error, and report it.
            raise LeftToHost(None) from None
        return launch.as_types([each for each in results if each is not None], piece.result_types)

    def _record(
        self, number: int, made: Any, containers: list[Any], lent: list[Any]
    ) -> tuple[Entry, Watch | None, bool]:
        """Also gives whether all that it did to the block's objects is allowed."""
        function, call, call_out = made[0], made[1:], self._trace.call_outs[number]
        known = call_out.outcome or Outcome(())
        entry = Entry(function, bool(call_out.cut and call_out.cut.is_native) and calling.has_only_tensors(call))
        owners = [self._tensors[operand] for operand in self._plan.pieces[number].given if operand[0] == "val"]
        entry.owners += owners
        sees_all = self._is_thorough or known.writes_elsewhere
        exposed = [each for operand, each in self._exposed.items() if sees_all or operand in self._tensors]
        older, objects = [*self._inputs_at_risk(number, made), *exposed], [*containers, *self._containers, *exposed]
        # A kernel is taken to keep to its arguments, once it has been seen to.
        if is_trusted := entry.is_kernel and not sees_all:
            storages = set(map(storage_id, outcomes.tensors_in(call).values()))
            older, objects = [each for each in older if storage_id(each) in storages], []
        watch = None if is_trusted and not older else Watch(self._trace, self._values)
        reach = calling.Reach(owners, older, objects, lent)
        with flags.entered(call_out.contexts):
            return entry, watch, calling.make(self._tape, entry, call, reach, known.writes, self._is_thorough)

    def _inputs_at_risk(self, number: int, made: Any) -> list[torch.Tensor]:
        """A new start reads again what was read before the call, and has to find it as it was."""
        plan, values, slots = self._plan, self._values, self._trace.input_slots
        if self._is_thorough or number not in plan.at_risk:
            # Copies of all the block's weights could take more memory than there is.
            safe = side_effects.weights_out_of_reach(values[0], made)
            found = [slot for slot in slots if slot < len(values) and values[slot].data_ptr() not in safe]
            read = {slots[at] for piece in plan.pieces[: number + 1] for kind, at in piece.inputs if kind == "in"}
            read |= {slots[at] for piece in plan.pieces[: number + 1] for kind, at in piece.given if kind == "in"}
            plan.at_risk[number] = [slot for slot in found if slot in read]
            if self._is_thorough:
                return [values[slot] for slot in found]
        return [values[slot] for slot in plan.at_risk[number]]

    def _has_changed_inputs(self, entry: Entry) -> bool:
        """Other than its arguments. A trace takes them to be constant, and so may another patch that it has traced."""
        if not self._is_thorough or not entry.outcome.writes_elsewhere or entry.was_taken_back:
            return False
        changed = {storage_id(memory) for memory, _ in entry.changes} - entry.touched
        return not changed.issubset(map(storage_id, self._exposed.values()))

    def _start_over(self, watch: Watch, entry: Entry, is_allowed: bool) -> NoReturn:
        trace, entry.was_taken_back = self._trace, True
        entry.redo, is_undone = watch.take_back()
        if is_undone and trace.patches and is_allowed:
            # A patch that was traced through may be what shares state with this one.
            self._tape.known.cuts |= trace.patches
            trace.is_superseded = True
            raise OtherOutcomeError
        text = f"{entry.function.__name__}, which cannot be traced, changes what the rest of the block reads"
        if not is_undone:
            text += ". Kiln noticed that in the middle of a call, whose result may differ from the host's"
            log.error("Kiln: %s", text)
        self._withdraw(text, entry.function)

    def _withdraw(self, text: str, culprit: Any = None) -> NoReturn:
        self._trace.withdrawn = Reason(Code.FOREIGN_CODE, text, pack_of(culprit))
        raise LeftToHost(self._trace.withdrawn)
