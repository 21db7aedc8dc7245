"""The one way to compare an executable with the host's own block, on copies of the call's arguments.

The tolerance is the block's own rounding noise: how far its result moves when the last bits of its inputs change. That
holds for half precision, TF32 and quantised activations alike, and needs no second copy of the weights.
"""

import copy
import dataclasses
import math
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ..callouts.tape import Change, as_it_is
from ..errors import Code, WrongResultError
from ..guard.reads import MISSING, READERS, Read
from ..ir.distance import Distance, Tolerance, between, is_finite, jittered, last_bit, last_rounding, spread
from ..ir.execute import copy_like
from ..ir.fakes import storage_id
from ..private import tree_leaves
from ..report.reasons import LeftToHost, Reason, Withdrawn
from ..trace.signature import ARGS, KWARGS, MODULE, call_block
from ..trace.tracer import lock, substituted
from .entries import Entry
from .execution import check_separate, deliver, execute
from .run import Call

# The worst of many parts varies more than the whole does.
_NOISE_MULTIPLES = 2.0, 3.0
# A part that is off is looked at again this many times, each with the inputs moved by this many last bits.
_SECOND_LOOKS, _MOVE = 3, 8
_OTHER_CALLS = Reason(
    Code.FOREIGN_CODE,
    "it calls foreign code by a way that a trace does not see. That code was called once more than without Kiln",
)
_SMALL_BYTES = 2**21
# A large residual hides faults of this size in the branches added to it, so a new graph is also tried on a small one.
_SMALL_FAULT, _SMALL_RESIDUAL = 2e-4, 1 / 16

Outputs = list[torch.Tensor]


class HostError(Exception):
    """The host's own block raised, which is for the host to report. The cause is its error."""


class NothingToCompareError(LeftToHost):
    """The host's own result is not finite, whatever its arguments. Nothing is concluded from such a call."""

    def __init__(self) -> None:
        super().__init__(None)


def root_cause(error: Exception) -> Any:
    return error.__cause__ or error if isinstance(error, HostError) else error


class Comparison:
    """`reference` takes the place of the host's block: another entry, or a function of a module and its arguments."""

    def __init__(self, entry: Entry, call: Call, reference: Entry | Callable[..., Any] | None = None) -> None:
        self.entry, self.call, self.trace, self._reference = entry, call, (trace := entry.trace), reference
        self.backend, self._host = call.step.run.backend_for(trace.device), call.step.run.host
        self._values, self._written, self._tape = (values := call.values), trace.written, call.own_tape()
        # The copies would hide it.
        check_separate(trace, values)
        self.inputs = {slot: values[slot] for slot in (trace.input_slots[index] for index in trace.activations)}
        # A quick guard gives only some of the values.
        every = (call.is_steady and trace.guard.match(*call.arguments)) or values
        self._holders = _holders_among(trace.guard.reads, every)
        # What the last call of each gave besides tensors.
        self._plain: dict[str, list[str]] = {}
        # For each of its tensors, the first that has the same memory.
        self._sharing: dict[str, list[int]] = {}
        # What the graph and the host took.
        self.seconds = 0.0, 0.0

    def run(self, change: Change = as_it_is, tolerances: Sequence[Tolerance] = ()) -> Outputs | None:
        """Raises WrongResultError. Gives the graph's outputs, unless their room was needed or the inputs changed.

        An error within `tolerances`, which an earlier comparison has measured, spares measuring them again.
        """
        stamps: list[Any] = []
        expected = self._eager(change, stamps)
        if not all(map(is_finite, expected)):
            change, expected = self._without_nan(change, expected)
        outputs, actual = self._compiled(change, stamps)
        _, host, start, end = self.backend.elapsed(stamps)
        self.seconds = end - start, host
        if [(t.shape, t.dtype) for t in actual] != [(t.shape, t.dtype) for t in expected]:
            raise WrongResultError("other tensors than the block's")
        if self._plain["graph"] != self._plain["host"]:
            raise WrongResultError("other numbers or texts than the block's")
        if self._sharing["graph"] != self._sharing["host"]:
            raise WrongResultError("tensors that share memory otherwise than the block's")
        errors = list(map(between, actual, expected))
        floors = [last_rounding(tensor.dtype) for tensor in expected]
        if all(map(Distance.is_within, errors, tolerances if len(tolerances) == len(errors) else floors)):
            return outputs if change is as_it_is else None
        del outputs, actual
        allowed = self._noise(change, expected, floors, seed=0)
        for error, limit, tensor in zip(errors, allowed, expected, strict=True):
            if math.isinf(error.whole) and not is_finite(tensor):
                # An overflow of the host's, which a graph's wider sums need not share.
                raise NothingToCompareError
            if not error.whole <= limit.whole:
                raise WrongResultError(f"off by {error.whole:.2g} where rounding explains {limit.whole:.2g}")
        del expected
        self._check_parts(change, errors, allowed)
        if change is as_it_is:
            self.entry.tolerances = allowed
        return None

    def _jitter(self, change: Change, bits: int, seed: int) -> Change:
        step = bits * last_bit(self.trace.program)
        # Equal tensors get equal signs on both sides, in whatever order they come.
        return lambda tensor: jittered(change(tensor), step, seed)

    def _noise(self, change: Change, expected: Outputs, floors: list[Tolerance], seed: int) -> list[Tolerance]:
        noises = map(between, self._eager(self._jitter(change, 1, seed), []), expected)
        found = ([multiple * noise for multiple, noise in zip(_NOISE_MULTIPLES, each, strict=False)] for each in noises)
        finite = (Tolerance(*(noise if math.isfinite(noise) else 0 for noise in each)) for each in found)
        return list(map(Tolerance.at_least, floors, finite))

    def _check_parts(self, change: Change, errors: list[Distance], allowed: list[Tolerance]) -> None:
        """Rounding may send one token past a threshold, or to another expert. Unlike a fault, that does not last."""

        def are_off(errors: list[Distance]) -> list[torch.Tensor]:
            return [error.parts > limit.part for error, limit in zip(errors, allowed, strict=True)]

        if not any(each.any() for each in are_off(errors)):
            return
        for seed in range(1, 1 + _SECOND_LOOKS):
            moved = self._jitter(change, _MOVE, seed)
            expected = self._eager(moved, [])
            again = list(map(between, self._compiled(moved, [])[1], expected))
            if any((first & second).any() for first, second in zip(are_off(errors), are_off(again), strict=True)):
                break
            if any(each.any() for each in are_off(again)):
                allowed = self._noise(moved, expected, allowed, seed=-seed)
            if not any(each.any() for each in are_off(again)):
                return
        worst, limit = max(zip(errors, allowed, strict=True), key=lambda pair: pair[0].worst - pair[1].part)
        raise WrongResultError(f"a part of it is off by {worst.worst:.2g} where rounding explains {limit.part:.2g}")

    def run_on_small_residual(self) -> None:
        """If the rounding of one that the call has is enough to cover a small fault in a branch of unit scale."""
        program = self.trace.program
        shapes = {shape for shape, *_ in (*self.trace.output_types, *map(program.inputs.__getitem__, program.written))}

        def shrunk(tensor: torch.Tensor) -> torch.Tensor:
            size = spread(tensor) if tensor.shape in shapes else 0
            return tensor * (_SMALL_RESIDUAL / size) if _SMALL_RESIDUAL < size < math.inf else tensor

        residuals = (each for each in self.inputs.values() if each.shape in shapes and each.is_floating_point())
        if any(spread(each) * last_rounding(each.dtype).whole > _SMALL_FAULT for each in residuals):
            self.run(shrunk)

    def error(self) -> float:
        """Beyond the last rounding, as a share of what the block adds to its input, because the residual hides it."""
        change, expected, errors = as_it_is, self._eager(as_it_is, []), [0.0]
        if not all(map(is_finite, expected)):
            change, expected = self._without_nan(change, expected)  # type: ignore[assignment]
        for actual, wanted in zip(self._compiled(change, [])[1], expected, strict=True):
            off = between(actual, wanted).whole
            floor = torch.finfo(wanted.dtype).eps / 2 if wanted.is_floating_point() else 0
            if off > floor:
                residuals = (each for each in self.inputs.values() if each.shape == wanted.shape)
                added = min([1, *(between(each, wanted).whole for each in residuals if each.is_floating_point())])
                errors.append(math.sqrt(off**2 - floor**2) / max(added, floor, 1e-12))
        return max(errors)

    def time_candidate(self) -> float:
        """With no effect."""
        self._compiled(as_it_is, stamps := list[Any]())
        return self.backend.elapsed(stamps)[1]

    def time_reference(self, limits_peak: bool = True) -> float:
        self._eager(as_it_is, stamps := list[Any](), limits_peak)
        return self.backend.elapsed(stamps)[1]

    @property
    def is_small(self) -> bool:
        """Such a call sets no peak, and what the back end does to keep the peak down would show in its time."""
        return sum(tensor.numel() * tensor.element_size() for tensor in self.inputs.values()) < _SMALL_BYTES

    def _without_nan(self, change: Change, expected: Outputs) -> tuple[Change, Outputs]:
        """A NaN spreads differently in different kernels, and hides any fault where it gets to."""
        # A mask's minus infinity stays if it can.
        for lowest in (-math.inf, 0) if not all(map(is_finite, self.inputs.values())) else ():

            def finite(tensor: torch.Tensor, lowest: float = lowest, change: Change = change) -> torch.Tensor:
                return change(tensor if is_finite(tensor) else tensor.nan_to_num(0, 0, lowest))

            if all(map(is_finite, expected := self._eager(finite, []))) or lowest == 0:
                change = finite
                break
        if any(tensor.isnan().any() and not tensor.isfinite().any() for tensor in expected if not is_finite(tensor)):
            raise NothingToCompareError
        return change, expected

    @contextmanager
    def _in_little_memory(self, limits_peak: bool) -> Iterator[None]:
        substitutes = self._host.low_memory_substitutes()
        with (
            lock if substitutes else nullcontext(),
            substituted(substitutes),
            self.backend.reference_scope(self.trace.program) if limits_peak else nullcontext(),
        ):
            yield

    def _eager(self, change: Change, stamps: list[Any], limits_peak: bool = True) -> list[torch.Tensor]:
        if isinstance(self._reference, Entry):
            return [tensor.cpu() for tensor in self._compiled(change, stamps, self._reference)[1]]
        self._host.allow_repeats(self.trace.casts_for(self._values))
        values = self._copied(change)
        module = values[MODULE]
        try:
            with (
                nullcontext() if self._reference else self._in_little_memory(limits_peak),
                self._tape.comparing(change) as passed,
                self._tape.replaying(),
                _restored_after_error(self._holders),
            ):
                stamps.append(self.backend.timestamp())
                returned = (self._reference or call_block)(module, values[ARGS], values[KWARGS])
                stamps.append(self.backend.timestamp())
        except Exception as error:
            self._host.recover(module)
            if not self._tape.is_incomplete:
                raise HostError from error
        if self._tape.is_incomplete:
            # The tape's results would go to the wrong calls.
            self._tape.forget()
            raise Withdrawn(_OTHER_CALLS)
        return [tensor.cpu() for tensor in self._effects("host", returned, values)] + passed

    def _compiled(
        self, change: Change, stamps: list[Any], other: Entry | None = None
    ) -> tuple[Outputs, list[torch.Tensor]]:
        values = self._copied(change)
        # A block's replay is compared as it serves. A link's launch also counts towards its capture.
        call = dataclasses.replace(self.call, values=values, may_capture=callable(self._reference))
        stamps.append(self.backend.timestamp())
        with self._tape.comparing(change) as passed:
            outputs = execute(other or self.entry, call)
            stamps.append(self.backend.timestamp())
            return outputs, self._effects(
                "host" if other else "graph", deliver(self.trace, values, outputs), values
            ) + passed

    def _effects(self, side: str, returned: Any, values: list[Any]) -> list[torch.Tensor]:
        """Every tensor that the call returned, wrote into or stored in an argument."""
        changed = [self.trace.guard.slots[index] for index, _ in self.trace.results.changes]
        stored, before = [values[slot] for slot in changed], tree_leaves([self._values[slot] for slot in changed])
        leaves = tree_leaves([returned, stored])
        self._plain[side] = sorted(repr(leaf) for leaf in leaves if type(leaf) in (bool, int, float, str))
        found = _tensors_in([returned, [values[slot] for slot in self._written], stored])
        written = {id(values[slot]) for slot in self._written}
        untouched = set(map(id, [*self._values, *values, *before])) - written
        found = list({id(tensor): tensor for tensor in found if id(tensor) not in untouched}.values())
        storages = [storage_id(each) for each in (*self.trace.pick_shareable(values), *found)]
        self._sharing[side] = [storages.index(each) for each in storages]
        return found

    def _copied(self, change: Change) -> list[Any]:
        """The guard's values, with copies of all that the call writes to, and of the containers above those."""
        trace, values = self.trace, list(self._values)
        copies: dict[int, Any] = {}
        for slot, tensor in self.inputs.items():
            changed = change(tensor) if tensor.is_floating_point() else tensor
            if changed is not tensor or slot in self._written:
                copies[id(tensor)] = copy_like(tensor, changed)
        for index, _ in trace.results.changes:
            container = values[trace.guard.slots[index]]
            copies[id(container)] = copy.copy(container)
        for slot in reversed(range(len(values))):
            parent, kind, key = trace.guard.reads[slot]
            if id(values[slot]) in copies and parent is not None:
                holder = values[parent]
                copies[id(holder)] = _replaced(copies.get(id(holder), holder), kind, key, copies[id(values[slot])])
        return [copies.get(id(value), value) for value in values]


def _holders_among(reads: list[Read], values: list[Any]) -> list[Any]:
    """What a block may change and put back with no mark in its trace. It may change nothing that a global leads to."""
    is_global: list[bool] = []
    for parent, kind, _ in reads:
        is_global.append(kind == "fixed" if parent is None else is_global[parent])
    own = (value for value, is_shared in zip(values, is_global, strict=False) if not is_shared)
    kinds = (list, set, types.CellType, types.SimpleNamespace)
    return [vars(each) if type(each) is types.SimpleNamespace else each for each in own if type(each) in kinds]


@contextmanager
def _restored_after_error(holders: list[Any]) -> Iterator[None]:
    """Kiln goes on after a check that runs out of memory, perhaps between a block's push and its pop."""
    saved = [READERS["content"](each, "") if type(each) is types.CellType else each.copy() for each in holders]
    try:
        yield
    except Exception:
        for holder, old in zip(holders, saved, strict=True):
            if type(holder) is types.CellType:
                if old is not MISSING:
                    holder.cell_contents = old
            elif type(holder) is list:
                holder[:] = old
            else:
                holder.clear()
                holder.update(old)
        raise


def _tensors_in(value: Any) -> list[torch.Tensor]:
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif hasattr(leaf, "__dataclass_fields__"):
            found += _tensors_in([getattr(leaf, name) for name in leaf.__dataclass_fields__])
    return found


def _replaced(holder: Any, kind: str, key: Any, value: Any) -> Any:
    if isinstance(holder, tuple):
        return tuple.__new__(type(holder), (*holder[:key], value, *holder[key + 1 :]))
    holder = copy.copy(holder)
    if kind == "attr":
        object.__setattr__(holder, key, value)
    else:
        holder[key] = value
    return holder
