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
from ..capture.call_outs import CallOut
from ..capture.host import Host
from ..capture.outcomes import Path
from ..capture.reads import layout
from ..capture.signature import Trace
from ..diagnostics.reasons import LeftToHost, Reason, pack_of
from ..diagnostics.stats import log
from ..errors import Code, CompileError
from ..ir import execute, fakes, flags, pieces
from ..ir.program import Operand
from . import launch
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
        # For the calls that were replayed on copies: the tensors that they have really had.
        self._originals: dict[Operand, torch.Tensor] = {}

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
                    self._call(plan.pieces[number], trace.call_outs[number])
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
        if check := self._plan.checks[number]:
            check(inputs)
        with self._backend.launch_scope(frozenset()):
            outputs = launch.run_kernel(kernel, [*sizes, *inputs], piece.types, self._trace.autocasts)
        for operand, output in zip(piece.outputs, outputs, strict=True):
            if operand in tensors and operand in self._plan.shared:
                self._tape.overwrite(tensors[operand], output)
            else:
                tensors[operand] = output

    def _call(self, piece: pieces.Piece, call_out: CallOut) -> None:
        tensors, slots = self._tensors, self._trace.guard.slots
        for operand in piece.written:
            if operand[0] == "in":
                tensors[operand] = execute.copy_like(tensors[operand], tensors[operand])
            elif operand in self._plan.shared:
                self._tape.preserve()
        given = [tensors[operand] for operand in piece.given]
        if not call_out.cut:
            with call_out.arguments.made(lambda index: self._values[slots[index]], given) as ((operator, *call), _):
                tensors.update(zip(piece.results, self._call_operator(operator, call, piece), strict=True))
            return
        entry, results = self._call_function(call_out, piece, given)
        tensors.update(zip(piece.results, results, strict=True))
        if results is not entry.made:
            computed = [operand for operand in piece.given if operand[0] == "val"]
            self._originals |= zip(computed, entry.given, strict=False)
            self._originals |= zip(piece.results, entry.made, strict=True)
        if self._originals and self._tape.is_at_end:
            # The rest of the block goes on with those, for foreign code may have kept them.
            self._tape.restore()
            for operand, original in self._originals.items():
                if operand in tensors and layout(tensors[operand]) == layout(original):
                    tensors[operand] = original
            self._originals = {}

    def _call_operator(self, operator: Any, call: Any, piece: pieces.Piece) -> list[torch.Tensor]:
        try:
            with torch._C._DisableAutocast():
                results = execute.as_values(operator(*call[0], **call[1]))
        except Exception:
            # The host will meet the same error, and report it.
            raise LeftToHost(None) from None
        return launch.as_types([each for each in results if each is not None], piece.result_types)

    def _call_function(self, call_out: CallOut, piece: pieces.Piece, given: list[Any]) -> tuple[Entry, list[Any]]:
        tape, trace, values, expected = self._tape, self._trace, self._values, call_out.outcome
        with call_out.arguments.made(lambda index: values[trace.guard.slots[index]], given) as (made, containers):
            function, call = made[0], made[1:]
            if entry := tape.next_entry(function):
                watch = Watch(trace, values, [], {}, None) if entry.redo else None
                results = tape.replay(entry, call)[1]
            else:
                computed = [each for operand, each in zip(piece.given, given, strict=True) if operand[0] == "val"]
                entry, watch = self._record(call_out, made, containers, computed)
                results = entry.made
        if watch:
            self._values = (not entry.list_edits and watch.current_values()) or self._start_over(watch, entry)
        if expected is None or not expected.covers(entry.outcome):
            raise OtherOutcomeError
        return entry, results

    def _record(
        self, call_out: CallOut, made: Any, containers: list[Any], computed: list[torch.Tensor]
    ) -> tuple[Entry, Watch | None]:
        function, call, tape = made[0], made[1:], self._tape
        is_kernel = bool(call_out.cut and call_out.cut.is_native) and _has_only_tensors(call)
        declared = call_out.outcome.writes if call_out.outcome else frozenset()
        watch, own, dicts = None, {}, []
        if self._is_thorough or declared or not is_kernel:
            passed, own = outcomes.objects_in(call), _own_tensors(call, containers)
            dicts = [each for each in containers if type(each) is dict and id(each) in passed]
            others = [each for each in containers if not any(each is one for one in dicts)]
            thorough = (own, made) if self._is_thorough else ({}, None)
            watch = Watch(self._trace, self._values, others, *thorough)
        with flags.entered(call_out.contexts):
            entry = tape.record(function, call, dicts, is_kernel)
        if watch:
            entry.list_edits, writes = watch.edits(call), declared | watch.writes()
            if not (is_kernel or self._is_thorough):
                # It may have begun to write at this step, which only matters if the block has to start over.
                storages = set(map(fakes.storage_id, computed))
                entry.written = {
                    path: each
                    for path, each in own.items()
                    if fakes.storage_id(each) in storages and 0 not in each.stride()
                }
            entry.given = [] if is_kernel else computed
            entry.written |= {path: own[path] for path in writes}
            outcome = entry.outcome._replace(writes=writes)
            tape.note_outcome(entry, outcome._replace(form=("other", "reshaped")) if watch.has_reshaped() else outcome)
        if watch and self._is_thorough:
            tape.preserve()
            watch.undo_writes()
        return entry, watch

    def _start_over(self, watch: Watch, entry: Entry) -> NoReturn:
        trace = self._trace
        entry.redo, is_undone = watch.take_back()
        if is_undone and trace.patches and not entry.list_edits:
            # A patch that was traced through may be what shares state with this one.
            self._tape.known.cuts |= trace.patches
            trace.is_superseded = True
            raise OtherOutcomeError
        text = f"{entry.function.__name__}, which cannot be traced, changes what the rest of the block reads"
        if not is_undone:
            text += ". Kiln noticed that in the middle of a call, whose result may differ from the host's"
            log.error("Kiln: %s", text)
        trace.withdrawn = Reason(Code.FOREIGN_CODE, text, pack_of(entry.function))
        raise LeftToHost(trace.withdrawn)


def _own_tensors(call: Any, containers: list[Any]) -> dict[Path, torch.Tensor]:
    """The arguments, and what the containers hold that were made for the call. Others hold the caller's tensors."""
    made = {id(call[1]), *map(id, containers)}

    def is_own(path: Path) -> bool:
        holders = (outcomes.follow(call, path[:end]) for end in range(1, len(path)))
        return all(not isinstance(holder, dict) or id(holder) in made for holder in holders)

    return {path: tensor for path, tensor in outcomes.tensors_in(call).items() if is_own(path)}


def _has_only_tensors(call: Any) -> bool:
    return all(type(value) in (torch.Tensor, tuple) or path == (1,) for path, value in outcomes.walk(call))
