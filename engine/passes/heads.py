"""Lays attention out so that putting each token's heads side by side afterwards copies nothing."""

from typing import Any

from ..ir import fakes
from ..ir.program import Operand, Program
from .base import Pass
from .rewrite import Rewriter

ATTENTION = "aten.scaled_dot_product_attention.default"


class MergedHeads(Pass):
    def __call__(self, program: Program) -> Program:
        def rule(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
            if rewriter.place not in merging:
                return None
            result = rewriter.predict(name, args, kwargs)
            strides = [
                fakes.hint(result.stride(dim)) for dim in range(result.dim()) if fakes.hint(result.size(dim)) != 1
            ]
            if strides != sorted(strides, reverse=True):
                return None
            # The result is laid out as the queries are, and those come from a fused kernel.
            return rewriter.emit(name, [args[0].transpose(1, 2).contiguous().transpose(1, 2), *args[1:]], kwargs)

        rewriter, merging = Rewriter(program), merging_attention(program)
        return rewriter.run(rule) if merging else program


def merging_attention(program: Program) -> set[tuple[int, int]]:
    """Each `Rewriter.place` at which attention serves only to have its heads merged, so that any layout will do."""
    found = set()
    for position, (name, *_) in enumerate(program.ops):
        match program.ops[position + 1 :] if name == ATTENTION else ():
            case (
                ("aten.transpose.int", (("val", result), 1, 2), ()),
                ("aten.reshape.default", (("val", swapped), shape), ()),
                *later,
            ) if swapped == result + 1 and len(shape[1:]) == 3:
                if not any(_mentions((later, program.outputs), ("val", value)) for value in (result, swapped)):
                    found.add((position, result))
    return found


def _mentions(operands: Any, value: Operand) -> bool:
    return type(operands) in (tuple, list) and (operands == value or any(_mentions(o, value) for o in operands))
