"""What a pass is."""

from ..ir.program import Program


class Pass:
    """Gives a program with the same inputs, and with outputs that are equal up to rounding.

    The server makes each pass for the cache's key, so a pass imports what is slow to import when it is called.
    """

    def __call__(self, program: Program) -> Program:
        raise NotImplementedError
