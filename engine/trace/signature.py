"""What tracing a block call gives: a trace or a refusal, each with the guard under which it holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import torch

from ..callouts.callees import Callee, CallOut
from ..errors import Code
from ..guard.guard import Guard, picker
from ..ir import flags
from ..ir.program import InputType, Program
from ..report.reasons import Reason
from .host import Cast
from .renaming import Template
from .results import Results

MODULE, ARGS, KWARGS = range(3)


class Replacement(NamedTuple):
    """Leads a call's arguments where a patch has replaced the block's `forward`."""

    forward: Any


def call_block(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], forward: Any = None) -> Any:
    """As the host would. The instance's own `forward` is Kiln's at this point."""
    if args and type(args[0]) is Replacement:
        return args[0].forward(*args[1:], **kwargs)
    return (forward or type(module).forward)(module, *args, **kwargs)


class CastGroup(NamedTuple):
    """Which of the casts, a guard for what they return, and where its values stand."""

    positions: range
    guard: Guard
    slots: range


@dataclass(eq=False)
class Signature:
    guard: Guard
    flags: tuple[Any, ...]

    def match(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        return self.guard.match(module, args, kwargs) if flags.current() == self.flags else None


@dataclass(eq=False)
class Refusal(Signature):
    """Calls that match are left to the host."""

    reason: Reason

    @property
    def is_passing(self) -> bool:
        """Whether the cause lay outside the block, so that the next call may fare better."""
        return self.reason.code in (Code.OUT_OF_MEMORY, Code.HOST_FAILED)


@dataclass(eq=False)
class Trace(Signature):
    """It never changes."""

    program: Program
    results: Results
    # The slot of each layer that casts its weights, with the arguments; and those of each piece of the program.
    casts: list[tuple[int, dict[str, Any]]]
    cast_groups: list[CastGroup]
    literals: list[torch.Tensor]
    # Where each input stands in the guard's values, those of the casts' guards and the literals, laid end to end.
    input_slots: list[int]
    output_types: list[InputType]
    # Of the Python code that gave the program.
    code_hash: str
    call_outs: list[CallOut]
    # The patches that it has gone through, in case they have to become call-outs too.
    patches: dict[int, Callee]
    # With call-outs: each read whose value they might change, as a slot, a way and a key, with the slot or the value.
    watched: list[tuple[int, str, Any, int | None, Any]]
    # Whether its program differs from the one that earlier graph files have for this call.
    is_newer: bool = False
    # Of the tensors that it makes.
    largest_bytes: int = 0
    # If it can serve under other names of its LoRAs.
    template: Template | None = None

    def __post_init__(self) -> None:
        self.literal_slots = range(end := self.cast_groups[-1].slots.stop, end + len(self.literals))
        # What follows the guard's values where no weights have been gathered.
        self.rest = [*[None] * (end - len(self.guard.reads)), *self.literals]
        self.literal_inputs = {number for number, slot in enumerate(self.input_slots) if slot in self.literal_slots}
        self.is_unfinished = any(each.callee and not each.outcome for each in self.call_outs)
        self.pick_inputs = picker(self.input_slots)
        self.device: torch.device = self.program.device
        self.autocasts = flags.autocasting()
        self.activations = sorted(set(range(len(self.input_slots))) - set(self.program.weights))
        # All but the block's parameters: a buffer or a patch's tensor may be a view of an argument too.
        held = (slot for slot in self.input_slots if slot < len(self.guard.reads))
        self.pick_shareable = picker([slot for slot in held if slot not in self.guard.parameters])
        self.written = [self.input_slots[index] for index in self.program.written]
        self._pick_parameters = picker(sorted(self.guard.parameters.intersection(self.input_slots) - {*self.written}))
        self.returns_only_output = self.results.is_first_output and not self.written
        self.cast_dtypes = (
            self.guard.dtypes.union(*(each.guard.dtypes for each in self.cast_groups)) if self.casts else set()
        )
        self._pick_layers = picker([slot for slot, _ in self.casts])
        self._cast_arguments = [arguments for _, arguments in self.casts]

    def casts_for(self, values: Sequence[Any]) -> list[Cast]:
        return list(map(tuple.__new__, repeat(Cast), zip(self._pick_layers(values), self._cast_arguments)))  # noqa: B905

    def own_weights(self, values: Sequence[Any]) -> list[Any]:
        """The parameters that it only reads, and all that its casts start from. Some may be None."""
        weights = list(self._pick_parameters(values))
        for layer in self._pick_layers(values):
            weights += layer._parameters.values()
            weights += layer._buffers.values()
        return weights

    def state(self, values: Sequence[Any]) -> Iterator[tuple[int, str, Any, Any]]:
        """What each of `watched` gave when the guard matched."""
        return (
            (parent, how, key, old if slot is None else values[slot]) for parent, how, key, slot, old in self.watched
        )
