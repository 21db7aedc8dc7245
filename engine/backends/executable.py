"""What serves a call. A back end loads a plain kernel, and pieces, a linked step and a replay each wrap others."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

from ..ir.program import Program


class Caller(Protocol):
    """What an executable may ask about the call that it serves."""

    module: torch.nn.Module
    # Otherwise a replay uses only the captures that are there.
    may_capture: bool

    def outside_scopes(self) -> AbstractContextManager[bool]: ...


# Takes a program's inputs. Gives its outputs, and then the new value of each input that it writes into, or an `Update`.
Executable = Callable[[Any, Any], list[Any]]


class Update(NamedTuple):
    """In place of the new value of an input that a block writes into: `start + addend * factor`."""

    # None for the input as it is.
    start: torch.Tensor | None
    addend: torch.Tensor
    factor: torch.Tensor | None = None

    def write(self, target: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        start = target if self.start is None else self.start
        if self.factor is None:
            return torch.add(start, self.addend, out=out)
        return torch.addcmul(start, self.addend, self.factor, out=out)


def write_into(target: torch.Tensor, new: torch.Tensor | Update) -> None:
    new.write(target, target) if isinstance(new, Update) else target.copy_(new)


def as_tensors(outputs: list[Any], inputs: Any, program: Program) -> list[torch.Tensor]:
    """With each update made in new memory."""
    for place, number in enumerate(program.written, len(program.outputs)):
        if isinstance(outputs[place], Update):
            outputs[place] = outputs[place].write(inputs[number], torch.empty_like(inputs[number]))
    return outputs
