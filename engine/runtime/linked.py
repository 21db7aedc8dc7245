"""Runs the program of a whole model call on the graphs that its blocks already have, so that it needs no compile.

A graph stands in for a stretch of ops only if its own program is that very stretch. Torch runs the ops in between.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..backends.graph import Binding, write_into
from ..ir import execute
from ..ir.distance import Tolerance, between, last_rounding
from ..ir.program import InputType, Operand, Program
from ..ir.values import operands_of
from . import launch

# Beside pointwise operators, these give the same values whatever their operands' strides.
_ANY_LAYOUT = ("aten.cat.", "aten.upsample_")
# Only the type and the device of their second operand matter.
_CONVERSIONS = ("aten.to.other", "aten.type_as.default")
# They are kept outside the pool.
_MAX_CONSTANT_BYTES = 2**16


class LinkError(Exception):
    """The model's program and those of its blocks do not fit together."""


class Member(NamedTuple):
    """One block call, as it is served."""

    program: Program
    output_types: Sequence[InputType]
    binding: Binding
    # For a graph with other layouts than the block has: the member that it stands for.
    original: "Member | None" = None


class _Step(NamedTuple):
    # Takes the tensors by operand, and whether to check.
    run: Callable[[dict[Operand, Any], bool], None]
    uses: list[Operand]


class Linked:
    """A kernel. `types` and `starts` are those of the program's values, and each op's first result.

    Without `takes_all` it takes as many of the first members as it has the ops of, and `members` says how many.
    """

    def __init__(
        self,
        program: Program,
        types: Sequence[InputType | None],
        starts: list[int],
        members: Sequence[Member],
        takes_all: bool = True,
    ) -> None:
        self._program, self._starts = program, starts
        self._types = {("in", number): kind for number, kind in enumerate(program.inputs)}
        self._types |= {("val", number): kind for number, kind in enumerate(types) if kind}
        # What is computed on another device from no input. No replay could repeat that, so it is done once, here.
        self._constants: dict[Operand, Any] = {}
        self._has_other_layouts = any(member.original for member in members)
        self._last_use = {operand: at for at, op in enumerate(program.ops) for operand in operands_of(op)}
        self._last_use |= dict.fromkeys(program.outputs, len(program.ops))
        self.members = 0
        self._steps = list(self._plan(members))
        if takes_all and self.members < len(members):
            raise LinkError(f"the ops of {members[self.members].binding.block} are not among its own")
        self._require_device(program.outputs)
        self._constants = {key: each for key, each in self._constants.items() if not self._is_elsewhere(key)}
        if sum(each.nbytes for each in self._constants.values()) > _MAX_CONSTANT_BYTES:
            raise LinkError("it computes large tensors on another device")
        last_step = {operand: number for number, step in enumerate(self._steps) for operand in step.uses}
        self._dead: list[list[Operand]] = [[] for _ in self._steps]
        for operand in last_step.keys() - set(program.outputs):
            self._dead[last_step[operand]].append(operand)

    def __call__(self, inputs: list[Any], checks: bool = False) -> list[torch.Tensor]:
        """With `checks`, each graph with other layouts is compared with the one that it stands for."""
        tensors = {("in", number): tensor for number, tensor in enumerate(inputs)}
        for step, dead in zip(self._steps, self._dead, strict=True):
            step.run(tensors, checks)
            for operand in dead:
                tensors.pop(operand, None)
        return self._as_recorded(tensors, self._program.outputs)

    def _plan(self, members: Sequence[Member]) -> Iterator[_Step]:
        position, count = 0, len(self._program.ops)
        for member in members:
            recorded = (member.original or member).program
            places = ((at, self._match(recorded, at)) for at in range(position, count))
            start, given = next((place for place in places if place[1] is not None), (count, None))
            if given is None:
                break
            yield from map(self._operator_step, range(position, start))
            position, self.members = start, self.members + 1
            end, first = position + len(recorded.ops), self._starts[position]
            self._require_device([*given, *(("val", number) for number in range(first, self._starts[end]))])
            results = [("val", first + number) for _, number in recorded.outputs]
            yield _Step(functools.partial(self._launch, member, given, results), [*given, *results])
            yield from map(self._operator_step, self._views(range(position, end), set(results)))
            position = end
        yield from map(self._operator_step, range(position, count))

    def _is_elsewhere(self, operand: Operand) -> bool:
        return operand in self._types and self._types[operand][3] != self._program.device

    def _require_device(self, operands: Sequence[Operand]) -> None:
        if any(map(self._is_elsewhere, operands)):
            raise LinkError("part of it is computed on another device")

    def _match(self, block: Program, position: int) -> list[Operand] | None:
        """The operand for each of the block's inputs, if its ops stand here."""
        ops = self._program.ops[position : position + len(block.ops)]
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
        return operands if [self._types[each] for each in operands] == list(block.inputs) else None

    def _views(self, positions: range, results: set[Operand]) -> list[int]:
        """The ops to make again, because a graph gives only the tensors that own their memory."""
        values = [("val", number) for number in range(self._starts[positions.start], self._starts[positions.stop])]
        needed = {each for each in values if self._last_use.get(each, 0) >= positions.stop} - results
        found = []
        for position in reversed(positions):
            if not needed.isdisjoint(self._results(position)):
                if not execute.operator(self._program.ops[position][0]).is_view:
                    raise LinkError("a block's graph does not give all that is used later")
                needed |= set(operands_of(self._program.ops[position])) - results
                found.append(position)
        return found[::-1]

    def _results(self, position: int) -> list[Operand]:
        return [("val", number) for number in range(*self._starts[position : position + 2])]

    def _operator_step(self, position: int) -> _Step:
        name, args, kwargs = op = self._program.ops[position]
        operands, results, operator = list(operands_of(op)), self._results(position), execute.operator(name)
        is_pointwise = torch.Tag.pointwise in operator.tags and not operator._schema.is_mutable
        needs_layouts = not (is_pointwise or name.startswith(_ANY_LAYOUT))

        def run(tensors: dict[Operand, Any], checks: bool) -> None:
            if needs_layouts:
                self._as_recorded(tensors, operands)
            keywords = {key: _resolved(operand, tensors) for key, operand in kwargs}
            result = execute.compute(
                self._program, position, [_resolved(operand, tensors) for operand in args], keywords
            )
            tensors.update(zip(results, execute.as_values(result), strict=True))

        def take_copies(tensors: dict[Operand, Any], checks: bool) -> None:
            tensors.update((each, self._constants[each].clone()) for each in results if not self._is_elsewhere(each))

        if all(map(self._is_elsewhere, operands)) and any(map(self._is_elsewhere, (*operands, *results))):
            run(self._constants, False)
            return _Step(take_copies, results)
        if name in _CONVERSIONS and self._is_elsewhere(operands[0]) and not self._is_elsewhere(results[0]):
            *_, dtype, device = self._types[results[0]]
            self._constants[results[0]] = self._constants[operands[0]].to(device, dtype)
            return _Step(take_copies, results)
        self._require_device([*operands, *results])
        return _Step(run, [*operands, *results])

    def _as_recorded(self, tensors: dict[Operand, Any], operands: Sequence[Operand]) -> list[Any]:
        """A tensor with other strides has no views yet, so a copy can take its place."""
        for operand in operands if self._has_other_layouts else ():
            tensors[operand] = execute.with_strides(tensors[operand], self._types[operand][1])
        return [tensors[operand] for operand in operands]

    def _launch(
        self, member: Member, given: list[Operand], results: list[Operand], tensors: dict[Operand, Any], checks: bool
    ) -> None:
        if member.original is None:
            inputs = self._as_recorded(tensors, given)
            outputs = _outputs(member, inputs)
        else:
            outputs = _outputs(member, inputs := _laid_out(member, [tensors[operand] for operand in given]))
            if checks:
                _check(outputs, member.original, inputs)
        for number, new in zip(member.program.written, outputs[len(results) :], strict=True):
            write_into(inputs[number], new)
        tensors.update(zip(results, outputs, strict=False))


def _resolved(operand: Operand, tensors: dict[Operand, Any]) -> Any:
    if type(operand) is not tuple:
        return operand
    return [_resolved(item, tensors) for item in operand[1:]] if operand[0] == "list" else tensors[operand]


def _laid_out(member: Member, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [execute.with_strides(each, kind[1]) for each, kind in zip(inputs, member.program.inputs, strict=True)]


def _outputs(member: Member, inputs: list[torch.Tensor]) -> list[Any]:
    binding = member.binding
    return launch.as_types(list(binding.graph.deferring([*binding.sizes, *inputs])), member.output_types)


def _check(outputs: list[torch.Tensor], original: Member, inputs: list[torch.Tensor]) -> None:
    for output, expected in zip(outputs, _outputs(original, _laid_out(original, inputs)), strict=True):
        allowed = functools.reduce(Tolerance.at_least, original.binding.tolerances, last_rounding(expected.dtype))
        # Each of the two has its own rounding.
        if not between(output, expected).is_within(allowed.times(2)):
            raise LinkError(f"{original.binding.block} gives another result in another layout")
