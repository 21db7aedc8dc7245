"""A graph as it is stored, and as it is loaded."""

import hashlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import CompileError
from ..ir import pieces, sizes
from ..ir.program import Program
from ..store.cache import Cache

# Takes the values of the program's symbols and then its tensors, in a list that it may empty.
Kernel = Callable[[list[Any]], Any]
# The kind of artifact that holds a kind and a code for each piece of a program with call-outs.
PIECES = "pieces"
_WIDTHS = (2, 16)


@dataclass(frozen=True)
class PieceKernels:
    """In place of the kernel of a program with call-outs."""

    kernels: list[Kernel | None]
    boundaries: list[Any]

    @property
    def needs_tuning(self) -> bool:
        return any(getattr(kernel, "needs_tuning", False) for kernel in self.kernels)

    def __call__(self, inputs: list[Any]) -> Any:
        raise CompileError("its graph has call-outs, and runs in pieces")


class Artifact(NamedTuple):
    """What the cache and graph files hold, pickled as a tuple. Its layout is part of the graph file's format."""

    kind: str
    code: Any
    # For a shape-generic graph: its program, and the conditions on its symbols under which the code is right.
    program: tuple[Any, ...] | None
    guards: list[sizes.Expr]
    # How long it took to build. Not all files have that.
    seconds: float | None = None

    @classmethod
    def unpack(cls, payload: bytes) -> "Artifact":
        """The payload's signature must have been checked."""
        return cls(*pickle.loads(payload))

    def sizes_for(self, exact: Program) -> list[int] | None:
        """The values to pass for the symbols, or None if this graph does not serve that program."""
        generic = Program(*self.program) if self.program else None
        if generic is None:
            return []
        values = generic.sizes_for(exact)
        try:
            if values is None or not all(sizes.evaluate(guard, values) for guard in self.guards):
                return None
        except ArithmeticError:
            return None
        # With a size of one, a reshape that crosses a call-out may be a view where it was a copy.
        if self.kind == PIECES and 1 in values.values() and pieces.boundaries(pieces.split(exact)) != self.code[1]:
            return None
        return [values[name] for name, _ in generic.symbols]

    def traits(self, given: list[int]) -> list[Any]:
        """What can send a generic graph's code down another path at these sizes.

        That is each size's power of four, a rest beyond whole vectors or pairs, and which waived facts no longer hold.
        A size with no rest runs only code that one with a rest runs too.
        """
        assert self.program
        values = {name: size for (name, _), size in zip(Program(*self.program).symbols, given, strict=True)}
        waived = (guard[1] for guard in self.guards if type(guard) is tuple and guard[0] == sizes.WAIVED)
        return [
            *((name, "from", 4 ** ((size.bit_length() - 1) // 2)) for name, size in values.items()),
            *((name, "rest", width) for name, size in values.items() for width in _WIDTHS if size % width),
            [bool(sizes.evaluate(fact, values)) for fact in waived] + [size == 1 for size in given],
        ]


class Graph:
    def __init__(self, name: str, payload: bytes, artifact: Artifact, kernel: Kernel) -> None:
        self.name = name
        self.payload = payload
        self.artifact = artifact._replace(code=(None, artifact.code[1]) if artifact.kind == PIECES else None)
        self.kernel = kernel
        self.checksum = hashlib.sha256(payload).hexdigest()
        self.failure: CompileError | None = None
        # The kinds of size and the weight modes at which it has been verified.
        self.passed: set[str] = set()

    @property
    def is_generic(self) -> bool:
        return self.artifact.program is not None

    def has_passed(self, mark: str, cache: Cache) -> bool:
        return mark in self.passed or cache.read(mark) is not None

    @property
    def needs_tuning(self) -> bool:
        """Whether its next launch times kernels, which takes memory and waits for the device."""
        return bool(getattr(self.kernel, "needs_tuning", False))
