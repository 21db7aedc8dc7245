"""Makes a linear layer and its GELU one call, for which `choices.py` has two candidates."""

from typing import Any

from ...ir.program import Program
from ...ir.values import Values
from ...passes.base import Pass
from ...passes.joins import GELU, LINEAR
from ...passes.rewrite import Rewriter
from .choices import gelu_afterwards
from .operators import operator

_SCHEMA = "linear_gelu(Tensor x, Tensor weight, Tensor bias) -> Tensor"


class GeluEpilogue(Pass):
    """Only between two linear layers, where the GELU has no kernel to fuse with."""

    def __call__(self, program: Program) -> Program:
        done: set[int] = set()

        def rule(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
            position, value = rewriter.place
            if position in done:
                return args[0]
            if name != LINEAR or len(args) != 3 or (gelu := values.only_user(value, GELU)) is None:
                return None
            x, weight, bias = args
            if x.element_size() != 2 or weight.dim() != 2 or bias is None or bias.shape != weight.shape[:1]:
                return None
            if program.ops[gelu][2] != (("approximate", "tanh"),) or not values.only_user(values.starts[gelu], LINEAR):
                return None
            done.add(gelu)
            rows = operator(_SCHEMA, gelu_afterwards)(x.reshape(-1, x.size(-1)), weight, bias)
            return rows.reshape(*x.shape[:-1], weight.size(0))

        if not any(name == GELU for name, *_ in program.ops):
            return program
        rewriter, values = Rewriter(program), Values(program)
        return rewriter.run(rule)
