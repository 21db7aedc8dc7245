"""Makes a linear layer and its GELU one call, for which `choices.py` has two candidates."""

import functools
from typing import Any

import torch

from ...ir.program import Program
from ...ir.values import Values
from ...passes.base import Pass
from ...passes.joins import GELU, LINEAR
from ...passes.rewrite import Rewriter
from .choices import gelu_afterwards


@functools.cache
def _operator() -> tuple[Any, Any]:
    """It carries the call through Inductor, for as long as its library lives. A loaded graph does without it."""
    library = torch.library.Library("kiln", "FRAGMENT")
    if not hasattr(torch.ops.kiln, "linear_gelu"):
        schema = "linear_gelu(Tensor x, Tensor weight, Tensor bias) -> Tensor"
        library.define(schema, tags=torch.Tag.needs_fixed_stride_order)
        library.impl("linear_gelu", gelu_afterwards, "CompositeExplicitAutograd")
    return torch.ops.kiln.linear_gelu, library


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
            return _operator()[0](x.reshape(-1, x.size(-1)), weight, bias).reshape(*x.shape[:-1], weight.size(0))

        if not any(name == GELU for name, *_ in program.ops):
            return program
        rewriter, values = Rewriter(program), Values(program)
        return rewriter.run(rule)
