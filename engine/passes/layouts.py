"""A block's program with its images in channels-last order at both ends, so that the order can last to the next."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import make_channels_last_2d_strides_for, make_contiguous_strides_for
from torch.utils._pytree import tree_map_only

from ..ir.program import InputType, Program
from .rewrite import Rewriter


def _rearranged(kind: InputType) -> InputType:
    shape, strides, dtype, device = kind
    if len(shape) != 4 or 1 in shape[1:] or strides != make_contiguous_strides_for(shape):
        return kind
    return shape, tuple(make_channels_last_2d_strides_for(shape)), dtype, device


def channels_last(program: Program, types: Sequence[InputType]) -> tuple[Program, list[InputType]] | None:
    """For an exact program and its outputs' types. None if it has no convolution, or nothing would change."""
    inputs = tuple(kind if at in program.weights else _rearranged(kind) for at, kind in enumerate(program.inputs))
    outputs = list(map(_rearranged, types))
    has_convolution = any(name.startswith(("aten.conv2d.", "aten.convolution.")) for name, *_ in program.ops)
    if program.written or not has_convolution or (inputs == program.inputs and outputs == list(types)):
        return None
    changed = {("in", at) for at, kind in enumerate(inputs) if kind != program.inputs[at]}

    def as_before(tensor: torch.Tensor) -> torch.Tensor:
        # Views may rely on the old strides. Inductor fuses this away.
        return tensor.contiguous() if rewriter.operand(tensor) in changed else tensor

    def rule(name: str, *arguments: Any) -> Any:
        result = rewriter.emit(name, *tree_map_only(torch.Tensor, as_before, arguments))
        return () if result is None else result

    def at_the_end(results: list[torch.Tensor]) -> list[torch.Tensor]:
        pairs = zip(results, types, outputs, strict=True)
        return [each if old == new else each.contiguous(memory_format=torch.channels_last) for each, old, new in pairs]

    rewriter = Rewriter(program._replace(inputs=inputs))
    return rewriter.run(rule, at_the_end), outputs
