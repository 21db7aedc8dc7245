"""The executable for a trace that has call-outs: a piece of its graph, then a call, and so on."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from ..backends.base import Backend
from ..backends.executable import Executable, as_tensors
from ..backends.graph import Graph, PieceKernels
from ..callouts import calling, outcomes, side_effects, stand_in
from ..callouts.callees import CallOut
from ..callouts.outcomes import Outcome
from ..callouts.side_effects import Snapshot
from ..callouts.tape import Record
from ..errors import Code, CompileError
from ..guard.reads import layout
from ..ir import execute, flags, pieces
from ..ir.fakes import storage_id
from ..ir.program import Operand
from ..private import DisableAutocast
from ..report.reasons import LeftToHost, Reason, Withdrawn, pack_of
from ..report.stats import log
from ..trace.signature import Trace
from .entries import Entry
from .execution import Compiled, MismatchError, as_types, prepare, with_index_check
from .run import Call


class SupersededError(Exception):
    """More of the block's patches have to become call-outs."""


class _Schedule:
    """When each weight is gathered, and each value let go."""

    def __init__(self, trace: Trace) -> None:
        self.pieces = pieces.split(trace.program)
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
        # A replay need not copy out what only later pieces see, or a kernel that just reads it.
        for piece, call_out in zip(self.pieces, trace.call_outs, strict=False):
            if not _only_reads(call_out):
                kept.update(piece.given)
        self.passing = {each for piece in self.pieces for each in piece.outputs if each[0] == "val"} - kept
        # For each call-out: the guard's slots of the inputs that are read before it, and that it might write into.
        self.at_risk: dict[int, list[int]] = {}
        # Weights are held no longer than needed: a call-out may cast others, into the same buffers.
        self.gathers: dict[int, tuple[int, list[int]]] = {}
        for number, (_, _, slots) in enumerate(trace.cast_groups):
            if uses := [last_use.get(("in", at), 0) for at, slot in enumerate(trace.input_slots) if slot in slots]:
                start = next((start for start, (end, _) in self.gathers.items() if end >= 2 * number), 2 * number)
                end, groups = self.gathers.get(start, (0, []))
                self.gathers[start] = max(end, *uses), [*groups, number]


def _only_reads(call_out: CallOut) -> bool:
    outcome = call_out.outcome
    is_kernel = call_out.callee and call_out.callee.is_native
    return bool(is_kernel and outcome and not (outcome.keeps or outcome.writes or outcome.returns_given))


class _Piece(Compiled):
    # For its replay.
    lent: frozenset[int]


class Pieces:
    """Without a graph it can only fill a tape. A retry takes the results of the call-outs so far from the tape.

    With `replayed_as`, a name for messages, each piece is replayed by itself and the call-outs are made in between.
    """

    def __init__(
        self,
        trace: Trace,
        backend: Backend,
        graph: Graph | None = None,
        sizes: Sequence[int] = (),
        replayed_as: str | None = None,
    ) -> None:
        self._trace, self._backend, self._schedule = trace, backend, _Schedule(trace)
        parts = self._schedule.pieces
        interpreters = [each.program and functools.partial(execute.run, each.program) for each in parts]
        self._interpreted = self._executables(interpreters, [])
        if graph:
            if not isinstance(graph.kernel, PieceKernels) or graph.kernel.boundaries != pieces.boundaries(parts):
                raise CompileError("its graph has other pieces than its trace")
            # For a link: each piece with its executable, which checks no index and is not replayed.
            self.plain = [
                (piece, self._plain(piece, kernel, list(sizes)) if piece.program else None)
                for piece, kernel in zip(parts, graph.kernel.kernels, strict=True)
            ]
            self._compiled = self._executables(graph.kernel.kernels, list(sizes), replayed_as)

    def _plain(self, piece: pieces.Piece, kernel: Any, sizes: list[int]) -> _Piece:
        types = piece.types[: len(piece.program.outputs)]  # type: ignore[union-attr]
        return _Piece(SimpleNamespace(kernel=kernel), sizes, types, self._trace.autocasts)

    def _executables(
        self, kernels: Sequence[Any], sizes: list[int], name: str | None = None
    ) -> list[Executable | None]:
        def executable(piece: pieces.Piece, kernel: Any) -> Executable | None:
            if not (program := piece.program):
                return None
            plain = self._plain(piece, kernel, sizes)
            plain.lent = frozenset(at for at, each in enumerate(piece.outputs) if each in self._schedule.passing)
            return with_index_check(self._backend.replayed(plain, program, name) if name else plain, program, set())

        return [executable(*pair) for pair in zip(self._schedule.pieces, kernels, strict=True)]

    def __call__(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        return _Execution(self._backend, self._trace, self._schedule, call, False).run(self._compiled, inputs)

    def fill_tape(self, entry: Entry, call: Call) -> None:
        """Makes the calls that are still due, with arguments from torch's own operators and not from a graph."""
        tape, call_outs = call.tape, self._trace.call_outs
        is_full = len(tape.records) == sum(each.callee is not None for each in call_outs)
        if not is_full or not tape.fits(call_outs) or any(record.redo for record in tape.records):
            with prepare(entry, call) as inputs:
                _Execution(self._backend, self._trace, self._schedule, call, True).run(self._interpreted, inputs)


class _Execution:
    def __init__(self, backend: Backend, trace: Trace, schedule: _Schedule, call: Call, is_thorough: bool) -> None:
        self._host, self._backend, self._trace, self._tape = call.step.run.host, backend, trace, call.tape
        self._values, self._is_thorough, self._schedule, self._block_call = call.values, is_thorough, schedule, call
        self._tensors: dict[Operand, Any] = {}
        # What foreign code has had so far: the graph's tensors, and the lists and dicts that were made for it or by it.
        self._exposed: dict[Operand, torch.Tensor] = {}
        self._containers: list[Any] = []

    def run(self, executables: list[Executable | None], inputs: Sequence[Any]) -> list[torch.Tensor]:
        trace, schedule, tensors = self._trace, self._schedule, self._tensors
        self._tape.rewind()
        tensors.update((("in", number), each) for number, each in enumerate(inputs) if each is not None)
        release_after = -1
        with ExitStack() as gathered:
            for step in range(2 * len(schedule.pieces) - 1):
                number, is_call = divmod(step, 2)
                if step in schedule.gathers:
                    release_after, groups = schedule.gathers[step]
                    self._gather(gathered, groups)
                if is_call:
                    self._call(number)
                    if self._is_thorough and not any(each.callee for each in trace.call_outs[number + 1 :]):
                        return []
                elif executable := executables[number]:
                    self._launch(number, executable)
                for operand in schedule.dead[step]:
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
        with self._backend.launch_scope(self._trace.cast_dtypes)():
            gathered = list(held.enter_context(self._host.gather([casts[at] for group in groups for at in group[0]])))
        for positions, guard, slots in groups:
            weights, gathered = guard.match(gathered[: len(positions)]), gathered[len(positions) :]
            if weights is None:
                raise MismatchError
            self._take(slots, weights)

    def _launch(self, number: int, executable: Executable) -> None:
        piece, tensors = self._schedule.pieces[number], self._tensors
        inputs = [tensors[operand] for operand in piece.inputs]
        written = [inputs[at] for at in piece.program.written] if piece.program else []
        if any(execute.overlap(target, each) for target in written for each in inputs if each is not target) or any(
            sum(each is target for each in inputs) > 1 for target in written
        ):
            self._withdraw("it writes into memory that foreign code has returned a view of")
        assert piece.program
        with self._backend.launch_scope(frozenset())():
            outputs = as_types(as_tensors(executable(inputs, self._block_call), inputs, piece.program), piece.types)
        # Foreign code may get at the block's inputs too. After the last call-out they can wait for the call's success.
        is_last = number == len(self._trace.call_outs)
        for operand, output in zip(piece.outputs, outputs, strict=True):
            if operand in tensors and (operand in self._schedule.shared or (operand[0] == "in" and not is_last)):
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
        piece, call_out = self._schedule.pieces[number], self._trace.call_outs[number]
        computed = [operand for operand in piece.given if operand[0] == "val"]
        record = tape.next_record(call_out.callee.code) if call_out.callee else None
        if record and not tape.is_comparing:
            # The rest of the block goes on with the very tensors that the call had, for it may have kept them.
            for operand, original in zip(computed, record.owners, strict=False):
                if original is not None and operand not in self._exposed:
                    tensors[operand] = original if layout(original) == layout(tensors[operand]) else tensors[operand]
        given = [tensors[operand] for operand in piece.given]
        with call_out.arguments.made(lambda index: self._values[slots[index]], given) as (made, containers, edited):
            if not call_out.callee:
                for operand in piece.written:
                    self._before_write(operand)
                tensors.update(zip(piece.results, self._call_operator(made[0], made[1:], piece), strict=True))
                return
            if record:
                snapshot, is_allowed = Snapshot(self._trace, self._values) if record.redo else None, True
                results = tape.replay(record, made[1:])
            else:
                record, snapshot, is_allowed = self._record(number, made, containers, edited)
                results = record.made
        if snapshot:
            values = snapshot.current_values() if is_allowed and not self._has_changed_inputs(record) else None
            self._values = values or self._start_over(snapshot, record, is_allowed)
        is_expected, dead = bool(call_out.outcome and call_out.outcome.covers(record.outcome)), self._schedule.dead
        if record.is_kernel and (is_expected or self._is_thorough) and not tape.is_comparing:
            computed = [operand for operand in computed if operand not in dead[2 * number + 1]]
            calling.let_go(record, (each for operand, each in tensors.items() if operand not in dead[2 * number + 1]))
        if not is_expected:
            raise MismatchError
        tensors.update(zip(piece.results, results, strict=True))
        if tape.is_comparing:
            return
        self._exposed |= {operand: tensors[operand] for operand in (*computed, *piece.results)}
        self._containers += [*containers, *record.containers()]

    def _call_operator(self, operator: Any, call: Any, piece: pieces.Piece) -> list[torch.Tensor]:
        try:
            with DisableAutocast():
                results = execute.as_values(operator(*call[0], **call[1]))
        except Exception:
            # The host will meet the same error, and report it.
            raise LeftToHost(None) from None
        return as_types([each for each in results if each is not None], piece.result_types)

    def _record(
        self, number: int, made: Any, containers: list[Any], edited: list[Any]
    ) -> tuple[Record, Snapshot | None, bool]:
        """Also gives whether all that it did to the block's objects is allowed."""
        function, call, call_out = made[0], made[1:], self._trace.call_outs[number]
        known = call_out.outcome or Outcome(())
        record = Record(
            function, bool(call_out.callee and call_out.callee.is_native) and calling.has_only_tensors(call)
        )
        owners = [self._tensors[operand] for operand in self._schedule.pieces[number].given if operand[0] == "val"]
        record.owners += owners
        if self._block_call.step.has_stand_ins and call_out.outcome:
            record.stand_in = functools.partial(stand_in.result, call_out.outcome)
        sees_all = self._is_thorough or known.writes_elsewhere
        exposed = [each for operand, each in self._exposed.items() if sees_all or operand in self._tensors]
        older, objects = [*self._inputs_at_risk(number, made), *exposed], [*containers, *self._containers, *exposed]
        # A kernel is taken to keep to its arguments, once it has been seen to.
        if is_trusted := record.is_kernel and not sees_all:
            storages = set(map(storage_id, outcomes.tensors_in(call).values()))
            older, objects = [each for each in older if storage_id(each) in storages], []
        snapshot = None if is_trusted and not older else Snapshot(self._trace, self._values)
        reach = calling.Reach(owners, older, objects, edited)
        with flags.entered(call_out.contexts):
            return record, snapshot, calling.make(self._tape, record, call, reach, known.writes, self._is_thorough)

    def _inputs_at_risk(self, number: int, made: Any) -> list[torch.Tensor]:
        """A new start reads again what was read before the call, and has to find it as it was."""
        schedule, values, slots = self._schedule, self._values, self._trace.input_slots
        if self._is_thorough or number not in schedule.at_risk:
            # Copies of all the block's weights could take more memory than there is.
            safe = side_effects.weights_out_of_reach(values[0], made)
            found = [slot for slot in slots if slot < len(values) and values[slot].data_ptr() not in safe]
            read = {slots[at] for piece in schedule.pieces[: number + 1] for kind, at in piece.inputs if kind == "in"}
            read |= {slots[at] for piece in schedule.pieces[: number + 1] for kind, at in piece.given if kind == "in"}
            schedule.at_risk[number] = [slot for slot in found if slot in read]
            if self._is_thorough:
                return [values[slot] for slot in found]
        return [values[slot] for slot in schedule.at_risk[number]]

    def _has_changed_inputs(self, record: Record) -> bool:
        """Other than its arguments. A trace takes them to be constant, and so may another patch that it has traced."""
        if not self._is_thorough or not record.outcome.writes_elsewhere or record.was_taken_back:
            return False
        changed = {storage_id(memory) for memory, _ in record.changes} - record.touched
        return not changed.issubset(map(storage_id, self._exposed.values()))

    def _start_over(self, snapshot: Snapshot, record: Record, is_allowed: bool) -> NoReturn:
        trace, record.was_taken_back = self._trace, True
        record.redo, is_undone = snapshot.take_back()
        if is_undone and trace.patches and is_allowed:
            # A patch that was traced through may be what shares state with this one.
            self._tape.known.callees |= trace.patches
            raise SupersededError
        text = f"{record.function.__name__}, which cannot be traced, changes what the rest of the block reads"
        if not is_undone:
            text += ". Kiln noticed that in the middle of a call, whose result may differ from the host's"
            log.error("Kiln: %s", text)
        self._withdraw(text, record.function)

    def _withdraw(self, text: str, culprit: Any = None) -> NoReturn:
        raise Withdrawn(Reason(Code.FOREIGN_CODE, text, pack_of(culprit)))
