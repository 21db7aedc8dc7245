"""The pass that sends linear layers, attention and convolutions to the fastest kernel that this machine has."""

from ...ir.program import Program
from ...passes.base import Pass
from ..tuner import Tuner


class TunedKernels(Pass):
    def __init__(self, tuner: Tuner, autotune: bool) -> None:
        self._tuner, self._autotune = tuner, autotune

    def __call__(self, program: Program) -> Program:
        from .rules import Rules

        return Rules(self._tuner, self._autotune).apply(program)
