"""A graph as it is stored, as it is loaded, and as it serves one trace."""

import hashlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..errors import CompileError
from ..ir import pieces, sizes
from ..ir.distance import Tolerance
from ..ir.program import Program

# Takes the values of the program's symbols and then its tensors, in a list that it may empty.
Kernel = Callable[[list[Any]], Any]
# The kind of artifact that holds a kind and a code for each piece of a program with call-outs.
PIECES = "pieces"
_WIDTHS = (2, 16)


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


@dataclass(frozen=True)
class Pieces:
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
    # How long it took to build. Earlier releases did not record that.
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
        # With a size of one, a reshape that crosses a cut may be a view where it was a copy.
        if self.kind == PIECES and 1 in values.values() and pieces.boundaries(pieces.cut(exact)) != self.code[1]:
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
    def deferring(self) -> Kernel:
        """As `kernel`, but for an input that the block writes into it may give an `Update`."""
        return getattr(self.kernel, "deferring", self.kernel)

    @property
    def needs_tuning(self) -> bool:
        """Whether its next launch times kernels, which takes memory and waits for the device."""
        return bool(getattr(self.kernel, "needs_tuning", False))


@dataclass(eq=False)
class Binding:
    graph: Graph
    sizes: list[int]
    block: str
    calls: int = 0
    verified: set[str] = field(default_factory=set)
    # For each result, how far rounding alone moved the host's at the last comparison that measured it.
    tolerances: list[Tolerance] = field(default_factory=list)

    @property
    def key(self) -> tuple[Any, ...]:
        """It outlasts the loaded graph."""
        return self.graph.name, *self.sizes
