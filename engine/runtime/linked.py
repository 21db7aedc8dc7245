"""The executable for a whole model call. It runs on the graphs that its blocks already have, so it needs no compile.

A graph stands in for a stretch of ops only if its own program is that very stretch. Torch runs the ops in between.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..backends.executable import Executable, write_into
from ..ir import execute
from ..ir.memory import peak_bytes
from ..ir.program import CALL_OUT, InputType, Operand, Program
from ..ir.sizes import span
from ..ir.values import operands_of
from ..private import DisableAutocast
from ..trace.signature import Trace
from .entries import Entry
from .execution import as_types
from .pieces import Pieces

# Only the type and the device of their second operand matter.
_CONVERSIONS = ("aten.to.other", "aten.type_as.default")
# They are kept outside the pool.
_MAX_CONSTANT_BYTES = 2**16


class LinkError(Exception):
    """The model's program and those of its blocks do not fit together."""


class Stage(NamedTuple):
    # Takes the tensors by operand, and the call. A link for `Segments` has None at each call-out, and before its block.
    run: Callable[[dict[Operand, Any], Any], None] | None
    uses: list[Operand]
    # The program of the graph that it launches.
    block: Program | None = None
    # Of the op that torch runs in it, or of the call-out.
    position: int | None = None


def dead_after(stages: Sequence[Stage], kept: Sequence[Operand]) -> list[list[Operand]]:
    """For each stage, the operands that no later one uses."""
    last = {operand: number for number, stage in enumerate(stages) for operand in stage.uses}
    dead: list[list[Operand]] = [[] for _ in stages]
    for operand in last.keys() - set(kept):
        dead[last[operand]].append(operand)
    return dead


def run_stages(stages: Sequence[Stage], dead: list[list[Operand]], tensors: dict[Operand, Any], call: Any) -> None:
    # The trace recorded autocast's conversions already.
    with DisableAutocast():
        for stage, operands in zip(stages, dead, strict=True):
            assert stage.run
            stage.run(tensors, call)
            for operand in operands:
                tensors.pop(operand, None)


class Linked:
    """`types` and `starts` are those of the program's values, and each op's first result."""

    def __init__(
        self, trace: Trace, types: Sequence[InputType | None], starts: list[int], blocks: Sequence[Entry]
    ) -> None:
        self.program, self._starts, self._output_types = (program := trace.program), starts, trace.output_types
        self.types = {("in", number): kind for number, kind in enumerate(program.inputs)}
        self.types |= {("val", number): kind for number, kind in enumerate(types) if kind}
        # What is computed on another device from no input. No replay could repeat that, so it is done once, here.
        self._constants: dict[Operand, Any] = {}
        self._last_use = {operand: at for at, op in enumerate(program.ops) for operand in operands_of(op)}
        self._last_use |= dict.fromkeys(program.outputs, len(program.ops))
        self.stages = list(self._plan(blocks))
        self._require_device(program.outputs)
        self._constants = {key: each for key, each in self._constants.items() if not self._is_elsewhere(key)}
        if sum(each.nbytes for each in self._constants.values()) > _MAX_CONSTANT_BYTES:
            raise LinkError("it computes large tensors on another device")
        programs = {id(stage.block): stage.block for stage in self.stages if stage.block}
        self._peaks = {key: peak_bytes(each) for key, each in programs.items()}
        self._dead = dead_after(self.stages, program.outputs)
        self.peak_bytes, self.programs = self.peak_of(self.stages, self._dead), self.programs_of(self.stages)

    def __call__(self, inputs: Sequence[Any], call: Any) -> list[Any]:
        tensors = {("in", number): tensor for number, tensor in enumerate(inputs)}
        run_stages(self.stages, self._dead, tensors, call)
        return as_types([tensors[operand] for operand in self.program.outputs], self._output_types)

    def peak_of(self, stages: Sequence[Stage], dead_operands: list[list[Operand]]) -> int:
        """An estimate, in which a view counts as a copy of its elements."""
        alive, peak = dict[Operand, int](), 0
        for step, dead in zip(stages, dead_operands, strict=True):
            peak = max(peak, sum(alive.values()) + self._peaks.get(id(step.block), 0))
            for operand in step.uses:
                if operand[0] == "val" and operand in self.types:
                    shape, strides, dtype, _ = self.types[operand]
                    alive[operand] = min(math.prod(shape), span(shape, strides)) * dtype.itemsize
            peak = max(peak, sum(alive.values()))
            for operand in dead:
                alive.pop(operand, None)
        return peak

    def programs_of(self, stages: Sequence[Stage]) -> list[Program]:
        """All that these launch, for a replay to look through. The last has the ops between the graphs."""
        ops = tuple(self.program.ops[stage.position] for stage in stages if stage.run and stage.position is not None)
        blocks = {id(stage.block): stage.block for stage in stages if stage.block}
        return [*blocks.values(), self.program._replace(ops=ops)]

    def _plan(self, blocks: Sequence[Entry]) -> Iterator[Stage]:
        position, count = 0, len(self.program.ops)
        for entry in blocks:
            recorded = entry.trace.program
            places = ((at, self._match(recorded, at)) for at in range(position, count))
            start, given = next((place for place in places if place[1] is not None), (count, None))
            if given is None:
                raise LinkError(f"the ops of {entry.block} are not among its own")
            yield from map(self.operator_stage, range(position, start))
            position, first = start + len(recorded.ops), self._starts[start]
            self._require_device([*given, *(("val", number) for number in range(first, self._starts[position]))])
            results = [("val", first + number) for _, number in recorded.outputs]
            if isinstance(entry.plain, Pieces):
                yield from self._pieces(entry.plain, given, start)
            else:
                yield _graph_stage(entry.plain, recorded, given, results)
            yield from map(self.operator_stage, self._views(range(start, position), set(results)))
        yield from map(self.operator_stage, range(position, count))

    def _pieces(self, pieces: Pieces, given: list[Operand], start: int) -> Iterator[Stage]:
        def renamed(operands: Sequence[Operand]) -> list[Operand]:
            return [given[at] if kind == "in" else ("val", self._starts[start] + at) for kind, at in operands]

        calls = (at for at in range(start, len(self.program.ops)) if self.program.ops[at][0] == CALL_OUT)
        yield Stage(None, [], position=start)
        for number, (piece, executable) in enumerate(pieces.plain, 1):
            if piece.program and executable:
                results = renamed(piece.outputs[: len(piece.program.outputs)])
                yield _graph_stage(executable, piece.program, renamed(piece.inputs), results)
            if number < len(pieces.plain):
                yield Stage(None, renamed((*piece.given, *piece.results)), position=next(calls))

    def _is_elsewhere(self, operand: Operand) -> bool:
        return operand in self.types and self.types[operand][3] != self.program.device

    def _require_device(self, operands: Sequence[Operand]) -> None:
        if any(map(self._is_elsewhere, operands)):
            raise LinkError("part of it is computed on another device")

    def _match(self, block: Program, position: int) -> list[Operand] | None:
        """The operand for each of the block's inputs, if its ops stand here."""
        ops = self.program.ops[position : position + len(block.ops)]
        first, given = self._starts[position], dict[int, Operand]()

        def is_same(mine: Any, theirs: Any) -> bool:
            if type(mine) is not tuple or type(theirs) is not tuple:
                return repr(mine) == repr(theirs)
            if mine[:1] == ("val",):
                return theirs == ("val", first + mine[1])
            if mine[:1] == ("in",):
                is_outside = theirs[0] == "in" or (theirs[0] == "val" and theirs[1] < first)
                return is_outside and given.setdefault(mine[1], theirs) == theirs
            return len(mine) == len(theirs) and all(map(is_same, mine, theirs))

        if not is_same(block.ops, ops) or len(given) != len(block.inputs):
            return None
        operands = [given[number] for number in range(len(given))]
        return operands if [self.types[each] for each in operands] == list(block.inputs) else None

    def _views(self, positions: range, results: set[Operand]) -> list[int]:
        """The ops to make again, because a graph gives only the tensors that own their memory."""
        values = [("val", number) for number in range(self._starts[positions.start], self._starts[positions.stop])]
        needed = {each for each in values if self._last_use.get(each, 0) >= positions.stop} - results
        found = []
        for position in reversed(positions):
            if not needed.isdisjoint(self._results(position)):
                if not execute.operator(self.program.ops[position][0]).is_view:
                    raise LinkError("a block's graph does not give all that is used later")
                needed |= set(operands_of(self.program.ops[position])) - results
                found.append(position)
        return found[::-1]

    def maker(self, value: Operand) -> int:
        return bisect.bisect_right(self._starts, value[1]) - 1

    def _results(self, position: int) -> list[Operand]:
        return [("val", number) for number in range(*self._starts[position : position + 2])]

    def operator_stage(self, position: int) -> Stage:
        name, args, kwargs = op = self.program.ops[position]
        operands, results = list(operands_of(op)), self._results(position)

        def run(tensors: dict[Operand, Any], call: Any) -> None:
            keywords = {key: _resolved(operand, tensors) for key, operand in kwargs}
            result = execute.compute(
                self.program, position, [_resolved(operand, tensors) for operand in args], keywords
            )
            tensors.update(zip(results, execute.as_values(result), strict=True))

        def take_copies(tensors: dict[Operand, Any], call: Any) -> None:
            tensors.update((each, self._constants[each].clone()) for each in results if not self._is_elsewhere(each))

        if all(map(self._is_elsewhere, operands)) and any(map(self._is_elsewhere, (*operands, *results))):
            run(self._constants, None)
            return Stage(take_copies, results)
        if name in _CONVERSIONS and self._is_elsewhere(operands[0]) and not self._is_elsewhere(results[0]):
            *_, dtype, device = self.types[results[0]]
            self._constants[results[0]] = self._constants[operands[0]].to(device, dtype)
            return Stage(take_copies, results)
        self._require_device([*operands, *results])
        return Stage(run, [*operands, *results], position=position)


def _graph_stage(executable: Executable, program: Program, given: list[Operand], results: list[Operand]) -> Stage:
    return Stage(functools.partial(_launch, executable, program, given, results), [*given, *results], program)


def _launch(
    executable: Executable, block: Program, given: list[Operand], results: list[Operand], tensors: Any, call: Any
) -> None:
    inputs = [tensors[operand] for operand in given]
    outputs = executable(inputs, call)
    for number, new in zip(block.written, outputs[len(results) :], strict=True):
        write_into(inputs[number], new)
    tensors.update(zip(results, outputs, strict=False))


def _resolved(operand: Operand, tensors: dict[Operand, Any]) -> Any:
    if type(operand) is not tuple:
        return operand
    return [_resolved(item, tensors) for item in operand[1:]] if operand[0] == "list" else tensors[operand]
