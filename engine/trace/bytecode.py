"""What each line of a function reads, writes to and compares, as far as its bytecode tells."""

import dis
import functools
import hashlib
import re
import types
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_LEAVES = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "RETURN", "RAISE", "RERAISE")
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
# The attribute in a format string's `{0.name}`.
_FORMATTED = re.compile(r"\{\w*\.(\w+)")
# How far down the stack each store finds the object that it writes to.
_STORES = {"STORE_ATTR": 1, "DELETE_ATTR": 1, "STORE_SUBSCR": 2, "DELETE_SUBSCR": 2, "STORE_SLICE": 3}
_CALLS = ("PRECALL",) if "PRECALL" in dis.opmap else ("CALL", "CALL_FUNCTION", "CALL_METHOD")
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
# Calls of these write to an argument, and no hook sees them.
_WRITERS = frozenset({
    "__setattr__", "__delattr__", "__setitem__", "__delitem__", "__iadd__", "__ior__", "setitem", "delitem", "iadd",
    "_count_elements",
})  # fmt: skip
# The methods that change a container.
_CHANGERS = frozenset({
    "append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove", "clear", "sort",
    "reverse", "rotate", "update", "setdefault", "move_to_end", "add", "discard", "difference_update",
    "intersection_update", "symmetric_difference_update", "__setitem__", "__delitem__", "__iadd__", "__ior__",
})  # fmt: skip
_REFLECTION = frozenset({"__globals__", "__closure__", "__subclasses__", "__builtins__", "cache_clear", "cache_info"})


class Operand(NamedTuple):
    """A variable and the attributes taken from it. If it is not exact, the value is some item or result of that."""

    scope: str = "unknown"
    name: str = ""
    attributes: tuple[str, ...] = ()
    is_exact: bool = False


_UNKNOWN, _CONSTANT = Operand(), Operand("constant", is_exact=True)


@dataclass
class Line:
    # Each is a global and the attributes taken from it.
    chains: list[list[str]] = field(default_factory=list)
    loaded: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    # Each with its leading dots.
    imports: list[str] = field(default_factory=list)
    # What it sets an attribute or an item of; the left sides of `+=` and its kin; the closure variables that it sets.
    targets: list[Operand] = field(default_factory=list)
    updated: list[Operand] = field(default_factory=list)
    nonlocals: list[str] = field(default_factory=list)
    # Each call of a function that writes to its object or to its first argument, with that argument.
    writers: list[tuple[Operand, Operand]] = field(default_factory=list)
    # What it takes such a method of without calling it there and then, so that native code may.
    lent: list[Operand] = field(default_factory=list)
    # What it takes `vars`, `dir` or `__dict__` of, and the two sides of each `is`.
    opened: list[Operand] = field(default_factory=list)
    compared: list[tuple[Operand, Operand]] = field(default_factory=list)
    # What it takes `__class__` of.
    classes: list[Operand] = field(default_factory=list)
    # How often it names each local variable, and how often as the right side of an `in`.
    named: Counter[str] = field(default_factory=Counter)
    searched: Counter[str] = field(default_factory=Counter)
    sets_global: str | None = None
    problem: str | None = None
    # Whether an exception may lead here, as to a `finally`.
    is_handler: bool = False


@functools.lru_cache(maxsize=2048)
def scan(code: types.CodeType) -> dict[int, Line]:
    return _Scanner(code).run()


class _Scanner:
    """Goes through the instructions with operands in place of the values on the stack."""

    def __init__(self, code: types.CodeType) -> None:
        self._code = code
        self._stack: list[Operand] = []
        # What the current line has assigned, since a line's variables are looked at before it runs.
        self._assigned: dict[str, Operand] = {}

    def run(self) -> dict[int, Line]:
        lines: dict[int, Line] = defaultdict(Line)
        starts = {offset: number for offset, number in dis.findlinestarts(self._code) if number is not None}
        instructions = list(dis.get_instructions(self._code))
        ordinary = _reached_without_exceptions(instructions)
        at_jumps: dict[int, list[Operand]] = {}
        number, falls_through, chain = self._code.co_firstlineno, True, None
        earlier: list[dis.Instruction] = []
        for instruction in instructions:
            if starts.get(instruction.offset, number) != number:
                number, self._assigned = starts[instruction.offset], {}
            if (other := at_jumps.get(instruction.offset)) is not None:
                self._stack = list(map(_merged, self._stack[::-1], other[::-1]))[::-1] if falls_through else other
            operation, line = instruction.opname, lines[number]
            falls_through = not operation.startswith(_LEAVES)
            if operation in ("EXTENDED_ARG", "NOP", "NOT_TAKEN"):
                continue
            if chain and operation in _ATTRIBUTE_LOADS:
                chain.append(instruction.argval)
            elif chain := [instruction.argval] if operation in ("LOAD_GLOBAL", "LOAD_NAME") else None:
                line.chains.append(chain)
            elif operation == "IMPORT_NAME":
                line.imports.append("." * (earlier[-2].argval or 0) + instruction.argval)
            elif operation == "MATCH_CLASS":
                line.loaded |= {"__match_args__", *earlier[-1].argval}
            elif operation == "LOAD_CONST" and isinstance(instruction.argval, str):
                line.loaded.update(_FORMATTED.findall(instruction.argval))
            elif "_FAST" in operation:
                line.named.update(_variables(instruction))
            elif operation == "CONTAINS_OP" and "LOAD_FAST" in earlier[-1].opname and not instruction.is_jump_target:
                line.searched[_variables(earlier[-1])[-1]] += 1
            line.is_handler |= instruction.offset not in ordinary
            earlier.append(instruction)
            # Handlers start with values that no instruction has pushed.
            self._stack[:0] = [_UNKNOWN] * (4 - len(self._stack))
            self._note(instruction, line)
            if instruction.opcode in _JUMPS:
                at_jumps[instruction.argval] = _resized(self._stack, _effect(instruction, jump=True))
            self._step(instruction)
        return dict(lines)

    def _note(self, instruction: dis.Instruction, line: Line) -> None:
        operation, name, stack = instruction.opname, instruction.argval, self._stack
        if operation in (*_ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            line.loaded.add(name)
            if name == "__dict__":
                line.opened.append(stack[-1])
            elif name == "__class__":
                line.classes.append(stack[-1])
            elif name in _CHANGERS and operation == "LOAD_ATTR" and not _effect(instruction, jump=False):
                line.lent.append(stack[-1])
            elif name in _REFLECTION:
                line.problem = f"{self._code.co_name} reads {name}"
        elif operation in _STORES:
            line.targets.append(stack[-_STORES[operation]])
            line.stored.update([name] if operation.endswith("ATTR") else [])
        elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            line.sets_global = name
        elif operation in ("STORE_DEREF", "DELETE_DEREF") and name in self._code.co_freevars:
            line.nonlocals.append(name)
        elif operation.startswith("INPLACE_") or (operation == "BINARY_OP" and instruction.argrepr.endswith("=")):
            (line.updated if stack[-2].is_exact else line.targets).append(stack[-2])
        elif operation == "IS_OP" and _CONSTANT not in stack[-2:]:
            line.compared.append((stack[-2], stack[-1]))
        elif operation in _CALLS and 0 < name < len(stack):
            function, first = stack[-name - 1], stack[-name]
            if function.is_exact and function[:2] in (("global", "vars"), ("global", "dir")):
                line.opened.append(first)
            elif function.is_exact and (function.name, *function.attributes)[-1] in _WRITERS:
                line.writers.append((function, first))
                if (holder := function._replace(attributes=function.attributes[:-1])) in line.lent:
                    line.lent.remove(holder)

    def _step(self, instruction: dis.Instruction) -> None:
        operation, argument, stack = instruction.opname, instruction.argval, self._stack
        effect = _effect(instruction, jump=False)
        if "_FAST" in operation or operation in ("LOAD_DEREF", "STORE_DEREF"):
            verbs = [word for word in operation.split("_") if word in ("LOAD", "STORE")]
            for verb, name in zip(verbs, _variables(instruction), strict=False):
                if verb == "STORE":
                    self._assigned[name] = stack.pop()
                else:
                    stack.append(self._assigned.get(name, Operand("local", name, is_exact=True)))
        elif operation == "LOAD_GLOBAL":
            stack += [Operand("global", argument, is_exact=True)] * effect
        elif operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
            # Unlike None, a number or a text may be what an `is` compares a stand-in with.
            stack.append(_UNKNOWN if type(argument) in (int, str) else _CONSTANT)
        elif operation in _ATTRIBUTE_LOADS:
            top = stack.pop()
            stack += [top._replace(attributes=(*top.attributes, argument)) if top.is_exact else top] * (effect + 1)
        elif operation in ("DUP_TOP", "DUP_TOP_TWO"):
            stack += stack[-effect:]
        elif operation in _ROTATIONS:
            stack.insert(1 - _ROTATIONS[operation], stack.pop())
        elif operation == "COPY" and argument <= len(stack):
            stack.append(stack[-argument])
        elif operation == "SWAP" and argument <= len(stack):
            stack[-1], stack[-argument] = stack[-argument], stack[-1]
        elif operation in ("FOR_ITER", "UNPACK_SEQUENCE"):
            top = stack.pop()._replace(is_exact=False)
            stack += [top] * (effect + 1)
        else:
            self._stack = stack = _resized(stack, effect)
            if effect <= 0 and stack and not operation.startswith(("POP_", "STORE_", "JUMP_")):
                stack[-1] = stack[-1]._replace(is_exact=False)


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """Since Python 3.13 one instruction may name two."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _reached_without_exceptions(instructions: list[dis.Instruction]) -> set[int]:
    places = {instruction.offset: place for place, instruction in enumerate(instructions)}
    reached, pending = set(), [0]
    while pending:
        for instruction in instructions[pending.pop() :]:
            if instruction.offset in reached:
                break
            reached.add(instruction.offset)
            if instruction.opcode in _JUMPS and not instruction.opname.startswith("SETUP_"):
                pending.append(places[instruction.argval])
            if instruction.opname.startswith(_LEAVES):
                break
    return reached


def _effect(instruction: dis.Instruction, jump: bool) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _resized(stack: list[Operand], change: int) -> list[Operand]:
    return stack[:change] if change < 0 else stack + [_UNKNOWN] * change


def _merged(one: Operand, other: Operand) -> Operand:
    """Of two ways to one place, a global's counts, since writing to that is never allowed."""
    return one if one == other else (other if other.scope == "global" else one)._replace(is_exact=False)


@functools.lru_cache(maxsize=2048)
def fingerprint(code: types.CodeType) -> bytes:
    """The same in every process, wherever the code lies."""

    def constant(value: object) -> object:
        if isinstance(value, types.CodeType):
            return fingerprint(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    return hashlib.sha256(repr((code.co_code, code.co_names, *map(constant, code.co_consts))).encode()).digest()
