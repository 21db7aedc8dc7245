"""The functions that a block calls out to, and what is known of each call."""

import types
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..private import FakeTensor
from .outcomes import Outcome


class Callee(NamedTuple):
    code: types.CodeType
    # Those with this code that the trace holds as they are. It runs copies of any others.
    functions: tuple[types.FunctionType, ...]
    # Whether it is called out to for launching a kernel.
    is_native: bool


@dataclass
class Known:
    """What earlier tries at one block call have found: what to call out to, and what each call there has given."""

    callees: dict[int, Callee] = field(default_factory=dict)
    outcomes: list[tuple[types.CodeType, Outcome]] = field(default_factory=list)
    # For a trace that only looks ahead: call-outs of other blocks, from which those of the same code are guessed.
    examples: Sequence["CallOut"] = ()
    # The host's labels, until the block turns out to look at one.
    labels: frozenset[str] = frozenset()
    # Off for the programs of earlier graph files, in which a whole factor is a constant.
    widens: bool = True
    # Whether the real call has yet to get here, or is in the middle of this very code.
    is_ahead: bool = False

    def guess(self, code: types.CodeType, first: Any) -> Outcome | None:
        """Attention kernels give one tensor, shaped like their first argument."""
        for _, callee, outcome, shape, _ in self.examples if type(first) is FakeTensor else ():
            if (
                callee
                and callee.code is code
                and outcome
                and outcome.form == ("tensor", 0)
                and outcome.types[0][0] == shape
                and first.dim() == len(shape)
            ):
                _, strides, dtype, device = outcome.types[0]
                order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
                strides = torch.empty_permuted(first.shape, order, device="meta").stride()
                return outcome._replace(types=((tuple(first.shape), strides, dtype, device),))
        return None


class CallOut(NamedTuple):
    # The tracer's recipe for them.
    arguments: Any
    # None for an operator.
    callee: Callee | None
    # None if the function has yet to be called.
    outcome: Outcome | None
    # Of its first argument, if that is a tensor.
    shape: tuple[int, ...] = ()
    # Those that the block's code has entered around it, if any.
    contexts: tuple[Any, ...] | None = None
