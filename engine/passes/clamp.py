"""Keeps a graph from aborting on an index that it has rounded otherwise than the check before its launch did."""

from typing import Any

from ..ir.program import Program
from . import indices
from .base import Pass
from .hazards import Survey, operand_of
from .rewrite import Rewriter


class ClampedIndices(Pass):
    """Only for a back end whose `IndexCheck` gives bad calls to the host."""

    def __call__(self, program: Program) -> Program:
        def rule(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
            if rewriter.place[0] not in positions:
                return None
            for limit in indices.limits(name, args) or ():
                given = limit.of(args)
                safe = given.masked_fill(given == 0, 1) if limit.low is None else given.clamp(limit.low, limit.high)
                holder, place = (args, limit.argument) if limit.item is None else (args[limit.argument], limit.item)
                holder[place] = safe
            return rewriter.emit(name, args, kwargs)

        survey, positions = Survey(program), set()
        for position, limit in survey.hazards:
            if limit and (operand := operand_of(program, position, limit))[0] == "val":
                inputs = survey.needed_for([(position, operand)])[1]
                if any(program.inputs[number][2].is_floating_point for number in inputs):
                    positions.add(position)
        rewriter = Rewriter(program)
        return rewriter.run(rule) if positions else program
