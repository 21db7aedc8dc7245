"""Leaves a block's last `x += y * gate` out of its graph. Delivering makes it in place, where it would have copied.

Until then the argument is untouched, and that one operator takes no memory, so a failed call can still be retried.
"""

from collections.abc import Sequence
from typing import Any

from ...ir.program import Operand, Program
from ...ir.values import Values
from ..executable import Update

# How many outputs the block has. Then for each input that it writes into: its number, and where among the graph's
# results its new value stands, or else its value so far, the addend and perhaps a factor.
Recipe = tuple[int, list[tuple[int, int | None, tuple[int, ...]]]]


def deferred(program: Program) -> tuple[Program, Recipe | None]:
    if not program.written:
        return program, None
    values, ops, outputs = Values(program), list(program.ops), list(program.outputs)
    terms: dict[int, tuple[int, ...]] = {}
    written = []
    for number in program.written:
        target = "in", number
        writes = [position for position, owners in enumerate(values.writes) if target in owners]
        if found := writes and _terms(program, values, target, writes[-1]):
            # Later ops keep their results' numbers.
            ops[writes.pop()] = "aten.alias.default", (target,), ()
            terms[number] = tuple(range(len(outputs), len(outputs) + len(found)))
            outputs += found
        if writes or not found:
            written.append(number)
    places = {number: place for place, number in enumerate(written, len(outputs))}
    recipe = len(program.outputs), [(number, places.get(number), terms.get(number, ())) for number in program.written]
    return program._replace(ops=tuple(ops), outputs=tuple(outputs), written=tuple(written)), recipe if terms else None


def _terms(program: Program, values: Values, target: Operand, position: int) -> list[Operand]:
    match program.ops[position]:
        case ("aten.add_.Tensor", (first, ("val", _) as addend), ()) if first == target:
            pass
        case _:
            return []
    uses = (users[-1] for operand, users in values.users.items() if users and values.owner(operand) == target)
    if max(uses) > position:
        return []

    def stay(terms: list[Operand], since: int) -> bool:
        """An input's memory may be a weight's, which is given back before the results are delivered."""
        owners, like = set(map(values.owner, terms)), values.fakes[target]
        is_alike = all(
            (values.fakes[term].dtype, values.fakes[term].device) == (like.dtype, like.device) for term in terms
        )
        return (
            is_alike
            and all(kind == "val" for kind, _ in owners)
            and not any(map(owners.intersection, values.writes[since:]))
        )

    match program.ops[made := values.makers[addend]]:
        case ("aten.mul.Tensor", (("val", _) as left, ("val", _) as right), ()) if stay([left, right, addend], made):
            return [left, right]
    return [addend] if stay([addend], position) else []


def with_updates(results: Sequence[Any], recipe: Recipe) -> list[Any]:
    count, written = recipe
    starts = [None if place is None else results[place] for _, place, _ in written]
    terms = [[results[place] for place in places] for *_, places in written]
    return [
        *results[:count],
        *(Update(start, *rest) if rest else start for start, rest in zip(starts, terms, strict=True)),
    ]
