"""What a program's values are, where they are used, and which share memory."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ..private import DisableAutocast
from . import execute, fakes
from .program import CALL_OUT, Op, Operand, Program, tensor_operands


def operands_of(op: Op) -> Iterator[Operand]:
    _, args, kwargs = op
    return tensor_operands(("list", *args, *(value for _, value in kwargs)))


class Values:
    """From one run on fakes. The program's outputs count as used at the position after its last op."""

    def __init__(self, program: Program) -> None:
        self._ops = program.ops
        # For each op: the number of its first result, and the owners of the memory that it writes into.
        self.starts = [0]
        self.writes: list[set[Operand]] = []
        self.makers: dict[Operand, int] = {}
        self.users: dict[Operand, list[int]] = defaultdict(list)
        for position, operands in enumerate((*map(operands_of, program.ops), program.outputs)):
            for operand in operands:
                self.users[operand].append(position)
        with torch.inference_mode(), DisableAutocast():
            self.inputs = inputs = execute.FakeInputs(program)
            inputs.mode.cache_enabled = False
            self.fakes = {("in", number): tensor for number, tensor in enumerate(inputs.tensors)}
            self._owners = {fakes.storage_id(tensor): operand for operand, tensor in self.fakes.items()}
            with inputs.mode, fakes.computing(bool(program.symbols)):
                execute.walk(program, inputs.symbols, inputs.tensors, self._apply)

    def _apply(self, position: int, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        written = [] if name == CALL_OUT else execute.written_by(execute.operator(name), args, kwargs)
        self.writes.append({self._owners[fakes.storage_id(tensor)] for tensor in written})
        results = execute.as_values(result := execute.call(name, args, kwargs))
        for number, tensor in enumerate(results, self.starts[-1]):
            if tensor is not None:
                self.fakes["val", number], self.makers["val", number] = tensor, position
                self._owners.setdefault(fakes.storage_id(tensor), ("val", number))
        self.starts.append(self.starts[-1] + len(results))
        return result

    def owner(self, operand: Operand) -> Operand:
        """The first value that had this one's memory."""
        return self._owners[fakes.storage_id(self.fakes[operand])]

    def only_user(self, number: int, name: str) -> int | None:
        """The position of the op that alone uses a result, if it has this name and takes the result first."""
        match self.users["val", number]:
            case [position] if position < len(self._ops):
                user, args, _ = self._ops[position]
                return position if (user, args[0]) == (name, ("val", number)) else None
        return None


def hoisted(program: Program, values: Values, positions: list[int]) -> Program | None:
    """With these ops side by side, after all that they need. None if a write or one of them is in the way."""
    between = range(positions[0], positions[-1] + 1)
    needed = set(positions)
    for position in reversed(between):
        makers = {values.makers.get(each) for each in operands_of(program.ops[position])} if position in needed else ()
        if values.writes[position] or any(each in positions for each in makers):
            return None
        needed |= {each for each in makers if each is not None}
    moved = sorted(between, key=lambda position: (position not in needed, position in positions))
    order = [*range(between.start), *moved, *range(between.stop, len(program.ops))]
    numbers = (number for position in order for number in range(*values.starts[position : position + 2]))
    names = {("val", old): ("val", new) for new, old in enumerate(numbers)}
    names |= {("in", number): ("in", number) for number in range(len(program.inputs))}
    ops = tuple(renamed(program.ops[position], names) for position in order)
    return program._replace(ops=ops, outputs=renamed(program.outputs, names))


def renamed(operand: Any, names: dict[Operand, Operand]) -> Any:
    """Also for an op's keywords."""
    if type(operand) is not tuple or operand[:1] == ("sym",):
        return operand
    is_tensor = len(operand) == 2 and operand[0] in ("in", "val") and type(operand[1]) is int
    return names[operand] if is_tensor else tuple(renamed(item, names) for item in operand)
