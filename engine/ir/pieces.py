"""Cuts a program at its call-outs into pieces, each of which is a program of its own.

Only tensors that own their memory cross a cut, and a later piece makes its views again. So a write on one side of a cut
shows in every view on the other.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from .program import CALL_OUT, InputType, Operand, Program
from .values import Values, operands_of, renamed


class Piece(NamedTuple):
    """The operands are those of the whole program."""

    # None if there is nothing to compute.
    program: Program | None
    inputs: tuple[Operand, ...]
    # What it gives, which ends with the new values of the inputs that it writes into, and their types.
    outputs: tuple[Operand, ...]
    types: tuple[InputType, ...]
    # For the call-out that follows, if any: what it takes, writes into and gives.
    given: tuple[Operand, ...] = ()
    written: tuple[Operand, ...] = ()
    results: tuple[Operand, ...] = ()
    result_types: tuple[InputType, ...] = ()


def has_call_outs(program: Program) -> bool:
    return any(name == CALL_OUT for name, *_ in program.ops)


def boundaries(pieces: list[Piece]) -> list[Any]:
    """Equal for the pieces of a shape-generic program and of an exact one that it serves."""
    return [(piece.inputs, piece.outputs) for piece in pieces]


def split(program: Program) -> list[Piece]:
    return _Splitter(program).pieces()


class _Splitter:
    def __init__(self, program: Program) -> None:
        self._program, self._values = program, Values(program)

    def pieces(self) -> list[Piece]:
        ops = self._program.ops
        ends = [*(position for position, (name, *_) in enumerate(ops) if name == CALL_OUT), len(ops)]
        needed = {*self._program.outputs, *(("in", number) for number in self._program.written)}
        pieces = []
        for start, end in reversed(list(zip([0, *(end + 1 for end in ends)], ends, strict=False))):
            given, written = (operands[1:] for operands in ops[end][1][:2]) if end < len(ops) else ((), ())
            results = (
                tuple(("val", number) for number in range(*self._values.starts[end : end + 2]))
                if end < len(ops)
                else ()
            )
            needed = needed.union(given).difference(results)
            piece = self._piece(start, end, needed)
            needed = needed.difference(piece.outputs).union(piece.inputs)
            types = tuple(map(self._type, results))
            pieces.append(piece._replace(given=given, written=written, results=results, result_types=types))
        return pieces[::-1]

    def _piece(self, start: int, end: int, needed: set[Operand]) -> Piece:
        made = sorted(operand for operand in needed if start <= self._values.makers.get(operand, -1) < end)
        changed = {
            owner
            for writes in self._values.writes[start:end]
            for owner in writes
            if self._values.makers.get(owner, -1) < start
        }
        if not made and not changed:
            return Piece(None, (), (), ())
        positions, pending, crossing = set(range(start, end)), list(range(start, end)), set()
        while pending:
            for operand in operands_of(self._program.ops[pending.pop()]):
                if (maker := self._values.makers.get(operand, -1)) >= start:
                    continue
                if self._values.owner(operand) == operand:
                    crossing.add(operand)
                elif maker not in positions:
                    positions.add(maker)
                    pending.append(maker)
        # A program tells its device by its inputs.
        inputs = sorted(crossing) or [("in", 0)]
        names = {operand: ("in", number) for number, operand in enumerate(inputs)}
        numbers = [
            number for position in sorted(positions) for number in range(*self._values.starts[position : position + 2])
        ]
        names |= {("val", old): ("val", new) for new, old in enumerate(numbers) if ("val", old) not in names}
        ops = [self._program.ops[position] for position in sorted(positions)]
        weights = defaultdict(bool, {("in", number): True for number in self._program.weights})
        program = self._program._replace(
            inputs=tuple(map(self._type, inputs)),
            ops=tuple(
                (name, renamed(("list", *args), names)[1:], renamed(kwargs, names)) for name, args, kwargs in ops
            ),
            outputs=tuple(names[operand] for operand in made),
            written=tuple(number for number, operand in enumerate(inputs) if operand in changed),
            weights=tuple(number for number, operand in enumerate(inputs) if weights[operand]),
            assumptions=tuple(self._values.inputs.assumptions()) if self._program.symbols else (),
        )
        outputs = (*made, *(operand for operand in inputs if operand in changed))
        return Piece(program, tuple(inputs), outputs, tuple(map(self._type, outputs)))

    def _type(self, operand: Operand) -> InputType:
        tensor = self._values.fakes[operand]
        shape, strides = (
            tuple(map(self._values.inputs.operand, numbers)) for numbers in (tensor.shape, tensor.stride())
        )
        return shape, strides, tensor.dtype, tensor.device
