"""What a pass is."""

from ..ir.program import Program
from ..store.sources import source_hash


class Pass:
    """Gives a program with the same inputs, and with outputs that are equal up to rounding.

    The server makes each pass to ask for its fingerprint, so a pass imports what is slow to import when it is called.
    """

    @property
    def fingerprint(self) -> str:
        """Changes with whatever could change the result. A pass that has settings adds those."""
        return source_hash(type(self))

    def __call__(self, program: Program) -> Program:
        raise NotImplementedError
