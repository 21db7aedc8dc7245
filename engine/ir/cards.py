"""A program on another card. Equal cards share a graph, because it is named as if it were for the first."""

from typing import Any

import torch

from .program import Program


def as_first(program: Program) -> Program:
    """One that spans several cards keeps their indices."""
    own = program.device
    is_movable = own.index and _cards((program.inputs, program.ops)) == {own}
    return placed(program, torch.device(own.type, 0)) if is_movable else program


def placed(program: Program, card: torch.device) -> Program:
    own = program.device

    def moved(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(moved, value))
        return card if type(value) is torch.device and value == own else value

    return program if own == card else program._replace(inputs=moved(program.inputs), ops=moved(program.ops))


def _cards(value: Any) -> set[torch.device]:
    if type(value) is tuple:
        return set().union(*map(_cards, value))
    return {value} if type(value) is torch.device and value.type != "cpu" and value.index is not None else set()
