"""Compares a graph with the host's own block, on copies of the call's arguments.

The tolerance is the block's own rounding noise: how far its result moves when the last bits of its inputs change. That
holds for half precision, TF32 and quantised activations alike, and needs no second copy of the weights.
"""

import copy
import math
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..backends.base import Backend
from ..backends.graph import Binding
from ..capture.host import Host
from ..capture.signature import ARGS, KWARGS, MODULE, Trace, call_block
from ..capture.trace import lock, substituted
from ..diagnostics.reasons import LeftToHost
from ..errors import WrongResultError
from ..ir.distance import FLOAT32_NOISE, half_precisions, is_finite, noise_floor, relative_error
from ..ir.execute import copy_like
from . import launch, stages
from .tape import Change, Tape

_NOISE_MULTIPLE = 2.0
_SMALL_BYTES = 2**21

Outputs = list[torch.Tensor]


class HostError(Exception):
    """The host's own block raised, which is for the host to report. The cause is its error."""


class NothingToCompareError(LeftToHost):
    """The host's own result is not finite, whatever its arguments. Nothing is concluded from such a call."""

    def __init__(self) -> None:
        super().__init__(None)


def _as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class Comparison:
    def __init__(
        self, host: Host, backend: Backend, trace: Trace, binding: Binding, values: list[Any], tape: Tape
    ) -> None:
        self.backend, self.trace, self.binding = backend, trace, binding
        self._host, self._values, self._written = host, values, trace.written
        # The copies would hide it.
        launch.check_separate(trace, values)
        self._tape = tape
        self.inputs = {slot: values[slot] for slot in (trace.input_slots[index] for index in trace.activations)}
        # What the last call of each gave besides tensors.
        self._plain: dict[str, list[str]] = {}
        # What the graph and the host took.
        self.seconds = 0.0, 0.0

    def run(self, change: Change = _as_it_is, tolerances: Sequence[float] = ()) -> Outputs | None:
        """Raises WrongResultError. Gives the graph's outputs, unless their room was needed or the inputs changed.

        An error within `tolerances`, which an earlier comparison has measured, spares measuring them again.
        """
        self._host.allow_repeats(self.trace.casts_for(self._values))
        stamps: list[Any] = []
        expected = self._eager(change, stamps)
        if not all(map(is_finite, expected)):
            change, expected = self._without_nan(change, expected)
        outputs, actual = self._compiled(change, stamps)
        self.seconds = self._seconds(stamps)
        if [(t.shape, t.dtype) for t in actual] != [(t.shape, t.dtype) for t in expected]:
            raise WrongResultError("other tensors than the block's")
        if self._plain["graph"] != self._plain["host"]:
            raise WrongResultError("other numbers or texts than the block's")
        errors = list(map(relative_error, actual, expected))
        floors = [noise_floor(tensor.dtype) for tensor in expected]
        if all(map(operator.le, errors, tolerances if len(tolerances) == len(errors) else floors)):
            return outputs if change is _as_it_is else None
        del outputs, actual
        generator = torch.Generator().manual_seed(0)
        step = max([FLOAT32_NOISE, *(torch.finfo(kind).eps for kind in half_precisions(self.trace.program))])
        jittered = self._eager(lambda tensor: _jittered(change(tensor), step, generator), [])
        noises = (noise if math.isfinite(noise) else 0 for noise in map(relative_error, jittered, expected))
        allowed = [max(floor, _NOISE_MULTIPLE * noise) for floor, noise in zip(floors, noises, strict=True)]
        for error, limit, tensor in zip(errors, allowed, expected, strict=True):
            if math.isinf(error) and not is_finite(tensor):
                # An overflow of the host's, which a graph's wider sums need not share.
                raise NothingToCompareError
            if not error <= limit:
                raise WrongResultError(f"off by {error:.2g} where rounding explains {limit:.2g}")
        if change is _as_it_is:
            self.binding.tolerances = allowed
        return None

    def time_again(self) -> tuple[float, float]:
        stamps: list[Any] = []
        self._eager(_as_it_is, stamps)
        self._compiled(_as_it_is, stamps)
        return self._seconds(stamps)

    @property
    def is_small(self) -> bool:
        """Such a call sets no peak, and what the back end does to keep the peak down would show in its time."""
        return sum(tensor.numel() * tensor.element_size() for tensor in self.inputs.values()) < _SMALL_BYTES

    def time_host(self) -> tuple[float, float | None]:
        """Compares nothing. The graph is timed too if it has call-outs, which neither side makes again."""
        self._host.allow_repeats(self.trace.casts_for(self._values))
        stamps: list[Any] = []
        self._eager(_as_it_is, stamps, limits_peak=not self.is_small)
        if not self.trace.call_outs:
            return self.backend.elapsed(stamps)[1], None
        self._compiled(_as_it_is, stamps)
        graph, host = self._seconds(stamps)
        return host, graph

    def _seconds(self, stamps: list[Any]) -> tuple[float, float]:
        _, host, start, end = self.backend.elapsed(stamps)
        return end - start, host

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

    def _eager(self, change: Change, stamps: list[Any], limits_peak: bool = True) -> list[torch.Tensor]:
        values = self._copied(change)
        module = values[MODULE]
        substitutes = self._host.low_memory_substitutes()
        try:
            with (
                lock if substitutes else nullcontext(),
                substituted(substitutes),
                self.backend.reference_scope(self.trace.program) if limits_peak else nullcontext(),
                self._tape.comparing(change) as passed,
                self._tape.replaying(),
            ):
                stamps.append(self.backend.timestamp())
                returned = call_block(module, values[ARGS], values[KWARGS])
                stamps.append(self.backend.timestamp())
        except Exception as error:
            self._host.recover(module)
            raise HostError from error
        return [tensor.cpu() for tensor in self._effects("host", returned, values)] + passed

    def _compiled(self, change: Change, stamps: list[Any]) -> tuple[Outputs, list[torch.Tensor]]:
        values = self._copied(change)
        stamps.append(self.backend.timestamp())
        with self._tape.comparing(change) as passed:
            graph = self.binding.graph.deferring, self.binding.sizes
            outputs = stages.compute(self._host, self.backend, self.trace, values, *graph, self._tape)
        stamps.append(self.backend.timestamp())
        return outputs, self._effects("graph", launch.deliver(self.trace, values, outputs), values) + passed

    def _effects(self, side: str, returned: Any, values: list[Any]) -> list[torch.Tensor]:
        """Every tensor that the call returned, wrote into or stored in an argument."""
        stored = [values[self.trace.guard.slots[index]] for index, _ in self.trace.results.changes]
        leaves = tree_leaves([returned, stored])
        self._plain[side] = sorted(repr(leaf) for leaf in leaves if type(leaf) in (bool, int, float, str))
        found = tensors_in([returned, [values[slot] for slot in self._written], stored])
        written = {id(values[slot]) for slot in self._written}
        untouched = set(map(id, [*self._values, *values])) - written
        return list({id(tensor): tensor for tensor in found if id(tensor) not in untouched}.values())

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


def tensors_in(value: Any) -> list[torch.Tensor]:
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif hasattr(leaf, "__dataclass_fields__"):
            found += tensors_in([getattr(leaf, name) for name in leaf.__dataclass_fields__])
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


def _jittered(tensor: torch.Tensor, step: float, generator: torch.Generator) -> torch.Tensor:
    if tensor.dim() == 0 or tensor.element_size() < 2:
        return tensor
    signs = torch.randint(-1, 2, tensor.shape[-2:], generator=generator, device="cpu", dtype=torch.int8)
    return tensor * (1 + step * signs.to(tensor.device, tensor.dtype))
