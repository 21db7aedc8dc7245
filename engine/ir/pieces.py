"""Cuts a program at its call-outs into pieces, each of which is a program of its own.

Only tensors that own their memory cross a cut, and a later piece makes its views again. So a write on one side of a cut
shows in every view on the other.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from . import execute, fakes
from .program import CALL_OUT, InputType, Operand, Program, tensor_operands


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


def has_cuts(program: Program) -> bool:
    return any(name == CALL_OUT for name, *_ in program.ops)


def boundaries(pieces: list[Piece]) -> list[Any]:
    """Equal for the pieces of a shape-generic program and of an exact one that it serves."""
    return [(piece.inputs, piece.outputs) for piece in pieces]


def cut(program: Program) -> list[Piece]:
    return _Cutter(program).pieces()


class _Cutter:
    def __init__(self, program: Program) -> None:
        self._program = program
        # For each op: the number of its first result, and the owners that it writes into.
        self._starts = [0]
        self._writes: list[set[Operand]] = []
        self._makers: dict[Operand, int] = {}
        with torch.inference_mode(), torch._C._DisableAutocast():
            self._inputs = inputs = execute.FakeInputs(program)
            inputs.mode.cache_enabled = False
            self._fakes = {("in", number): tensor for number, tensor in enumerate(inputs.tensors)}
            self._owners = {fakes.storage_id(tensor): operand for operand, tensor in self._fakes.items()}
            with inputs.mode, fakes.computing(bool(program.symbols)):
                execute.walk(program, inputs.symbols, inputs.tensors, self._apply)

    def _apply(self, position: int, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        written = [] if name == CALL_OUT else execute.written_by(execute.operator(name), args, kwargs)
        self._writes.append({self._owners[fakes.storage_id(tensor)] for tensor in written})
        results = execute.as_values(result := execute.call(name, args, kwargs))
        for number, tensor in enumerate(results, self._starts[-1]):
            if tensor is not None:
                self._fakes["val", number], self._makers["val", number] = tensor, position
                self._owners.setdefault(fakes.storage_id(tensor), ("val", number))
        self._starts.append(self._starts[-1] + len(results))
        return result

    def _owner(self, operand: Operand) -> Operand:
        return self._owners[fakes.storage_id(self._fakes[operand])]

    def _operands(self, position: int) -> Iterator[Operand]:
        _, args, kwargs = self._program.ops[position]
        return tensor_operands(("list", *args, *dict(kwargs).values()))

    def pieces(self) -> list[Piece]:
        ops = self._program.ops
        ends = [*(position for position, (name, *_) in enumerate(ops) if name == CALL_OUT), len(ops)]
        needed = {*self._program.outputs, *(("in", number) for number in self._program.written)}
        pieces = []
        for start, end in reversed(list(zip([0, *(end + 1 for end in ends)], ends, strict=False))):
            given, written = (operands[1:] for operands in ops[end][1][:2]) if end < len(ops) else ((), ())
            results = tuple(("val", number) for number in range(*self._starts[end : end + 2])) if end < len(ops) else ()
            needed = needed.union(given).difference(results)
            piece = self._piece(start, end, needed)
            needed = needed.difference(piece.outputs).union(piece.inputs)
            types = tuple(map(self._type, results))
            pieces.append(piece._replace(given=given, written=written, results=results, result_types=types))
        return pieces[::-1]

    def _piece(self, start: int, end: int, needed: set[Operand]) -> Piece:
        made = sorted(operand for operand in needed if start <= self._makers.get(operand, -1) < end)
        changed = {
            owner for writes in self._writes[start:end] for owner in writes if self._makers.get(owner, -1) < start
        }
        if not made and not changed:
            return Piece(None, (), (), ())
        positions, pending, crossing = set(range(start, end)), list(range(start, end)), set()
        while pending:
            for operand in self._operands(pending.pop()):
                if (maker := self._makers.get(operand, -1)) >= start:
                    continue
                if self._owner(operand) == operand:
                    crossing.add(operand)
                elif maker not in positions:
                    positions.add(maker)
                    pending.append(maker)
        # A program tells its device by its inputs.
        inputs = sorted(crossing) or [("in", 0)]
        names = {operand: ("in", number) for number, operand in enumerate(inputs)}
        numbers = [number for position in sorted(positions) for number in range(*self._starts[position : position + 2])]
        names |= {("val", old): ("val", new) for new, old in enumerate(numbers) if ("val", old) not in names}
        ops = [self._program.ops[position] for position in sorted(positions)]
        weights = defaultdict(bool, {("in", number): True for number in self._program.weights})
        program = self._program._replace(
            inputs=tuple(map(self._type, inputs)),
            ops=tuple(
                (name, _renamed(("list", *args), names)[1:], _renamed(kwargs, names)) for name, args, kwargs in ops
            ),
            outputs=tuple(names[operand] for operand in made),
            written=tuple(number for number, operand in enumerate(inputs) if operand in changed),
            weights=tuple(number for number, operand in enumerate(inputs) if weights[operand]),
            assumptions=tuple(self._inputs.assumptions()) if self._program.symbols else (),
        )
        outputs = (*made, *(operand for operand in inputs if operand in changed))
        return Piece(program, tuple(inputs), outputs, tuple(map(self._type, outputs)))

    def _type(self, operand: Operand) -> InputType:
        tensor = self._fakes[operand]
        shape, strides = (tuple(map(self._inputs.operand, numbers)) for numbers in (tensor.shape, tensor.stride()))
        return shape, strides, tensor.dtype, tensor.device


def _renamed(operand: Any, names: dict[Operand, Operand]) -> Any:
    """Also for an op's keywords."""
    if type(operand) is not tuple or operand[:1] == ("sym",):
        return operand
    is_tensor = len(operand) == 2 and operand[0] in ("in", "val") and type(operand[1]) is int
    return names[operand] if is_tensor else tuple(_renamed(item, names) for item in operand)
