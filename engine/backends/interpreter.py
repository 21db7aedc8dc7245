"""Runs a program as it was recorded, operator by operator. It gains nothing: the others are tested against it."""

import functools
from typing import Any

from ..ir import execute
from ..ir.program import Program
from ..ir.sizes import Expr
from ..passes import int8
from ..passes.base import Pass
from .base import Backend, Flags
from .graph import Artifact, Kernel


class Interpreter(Backend):
    kind = "interpreter"
    builds_in_worker = aims_at_speed = False

    def __init__(self, compiling: Backend) -> None:
        """It serves the blocks that this device's own back end would."""
        super().__init__(compiling.device)
        self.serves_single_layers = compiling.serves_single_layers
        self._compiling = compiling

    def unsupported(self) -> str | None:
        return self._compiling.unsupported()

    def variant(self, program: Program, wants_int8: bool) -> Flags | str:
        return self._compiling.variant(program, wants_int8)

    def approximations(self, product: int8.Product = int8.float_product) -> list[Pass]:
        return self._compiling.approximations(product)

    def device_facts(self) -> dict[str, str]:
        return {"device": f"{self.device.type} interpreted"}

    def build(self, program: Program, autotune: bool) -> tuple[str, Any, list[Expr]]:
        return "program", tuple(program), []

    def load(self, artifact: Artifact) -> Kernel:
        return functools.partial(execute.run, Program(*artifact.code))
