"""What a function's bytecode mentions, whether or not a given call gets there."""

import dis
import functools
import types
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")


class Mentions(NamedTuple):
    # Each is a global and the attributes taken from it.
    chains: tuple[tuple[str, ...], ...]
    loaded: frozenset[str]
    stored: frozenset[str]
    # Names that may be asked for with `getattr` or `hasattr`, where a missing attribute goes unnoticed.
    probed: frozenset[str]
    # Imports inside the function, each with its leading dots.
    imports: tuple[str, ...]
    problem: str | None


@functools.lru_cache(maxsize=2048)
def scan(code: types.CodeType) -> Mentions:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    chains: list[list[str]] = []
    in_chain = False
    for instruction in instructions:
        if in_chain and instruction.opname in _ATTRIBUTE_LOADS:
            chains[-1].append(instruction.argval)
        elif in_chain := instruction.opname == "LOAD_GLOBAL":
            chains.append([instruction.argval])

    def names(*operations: str) -> frozenset[str]:
        return frozenset(each.argval for each in instructions if each.opname in operations)

    def strings_for(*builtins: str) -> frozenset[str]:
        constants = () if names("LOAD_GLOBAL").isdisjoint(builtins) else code.co_consts
        return frozenset(text for text in constants if isinstance(text, str) and text.isidentifier())

    problem = None
    if written := names("STORE_GLOBAL", "DELETE_GLOBAL"):
        problem = f"{code.co_name} sets the global {min(written)}"
    elif _tests_exact_type(instructions):
        # Proxies are subclasses, so such a test would go the other way while tracing.
        problem = f"{code.co_name} tests an exact type"
    elif code.co_name == "<module>":
        problem = "it imports a module for the first time"
    return Mentions(
        chains=tuple(dict.fromkeys(map(tuple, chains))),
        loaded=names(*_ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR", "IMPORT_FROM"),
        stored=names("STORE_ATTR", "DELETE_ATTR") | strings_for("setattr", "delattr"),
        probed=strings_for("getattr", "hasattr"),
        imports=tuple(
            "." * _import_level(instructions[position - 2]) + each.argval
            for position, each in enumerate(instructions)
            if each.opname == "IMPORT_NAME"
        ),
        problem=problem,
    )


def _import_level(instruction: dis.Instruction) -> int:
    return instruction.argval if type(instruction.argval) is int else 0


def _tests_exact_type(instructions: list[dis.Instruction]) -> bool:
    """Whether a line compares the result of `type(...)`, taken there or kept in a local variable."""
    holders: set[str] = set()
    has_type = False
    instructions = _without_members_of_types(instructions)
    for previous, instruction in zip([None, *instructions], instructions, strict=False):
        operation = instruction.opname
        has_type &= not instruction.starts_line
        if operation == "LOAD_GLOBAL" and instruction.argval == "type":
            has_type = True
        elif operation.startswith("LOAD_FAST"):
            several = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            has_type |= not holders.isdisjoint(several)
        elif operation in _ATTRIBUTE_LOADS and previous and previous.argval in holders:
            # A proxy's class has the real one's members.
            has_type = False
        elif has_type and operation == "STORE_FAST" and previous and previous.opname.startswith("CALL"):
            holders.add(instruction.argval)
        elif has_type and operation in _COMPARISONS:
            return True
    return False


def _without_members_of_types(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    """Hides the `type` in `type(name).member`, since a proxy's class has the real one's members."""
    kept = [each for each in instructions if each.opname not in ("PRECALL", "PUSH_NULL") or each.starts_line]
    for position, (first, name, call, member) in enumerate(zip(kept, kept[1:], kept[2:], kept[3:], strict=False)):
        takes_type = first.argval == "type" and name.opname.startswith("LOAD_FAST") and call.opname.startswith("CALL")
        if takes_type and member.opname in _ATTRIBUTE_LOADS and not member.argval.startswith("_"):
            kept[position] = first._replace(argval=None)
    return kept
