"""Compares a graph with the host's own block, on copies of the call's arguments.

The tolerance is the block's own rounding noise: how far its result moves when the last bits of its inputs change. That
holds for half precision, TF32 and quantised activations alike, and needs no second copy of the weights.
"""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..backends.base import Backend
from ..backends.graph import Binding
from ..capture.host import Host
from ..capture.trace import ARGS, KWARGS, MODULE, Trace, lock, substituted
from ..diagnostics.stats import Stats
from ..errors import WrongResultError
from ..ir.distance import FLOAT32_NOISE, noise_floor, relative_error
from ..ir.program import Program, digest
from . import launch

_NOISE_MULTIPLE = 2.0
# A large residual hides faults in the branches added to it, so a new graph is also tried on a small one.
_PROBE_SCALE = 1 / 16
_SMALL_FAULT = 2e-4

Change = Callable[[torch.Tensor], torch.Tensor]
Outputs = list[torch.Tensor]


class HostError(Exception):
    """The host's own block raised, which is for the host to report. The cause is its error."""


def verify(
    host: Host, backend: Backend, stats: Stats, trace: Trace, binding: Binding, values: list[Any], weight_mode: str
) -> Outputs | None:
    """Raises WrongResultError if the graph is wrong. A pass is remembered in the cache, for this machine.

    Returns the graph's outputs for this very call if it still has them, so that they need not be computed again.
    """
    program, cache = trace.program, backend.cache
    graph_mark = digest("verified", binding.graph.checksum, backend.identity)
    size_mark = digest(graph_mark, program.key(), weight_mode)
    if size_mark in binding.graph.passed or cache.read(size_mark) is not None:
        return None
    stats.count("verifications")
    host.allow_repeats(trace.casts_for(values))
    check = _Check(host, backend, trace, binding, values)
    is_new = not binding.graph.passed and cache.read(graph_mark) is None
    residuals = {shape for shape, *_ in trace.output_types} | {program.inputs[i][0] for i in program.written}
    if is_new and any(tensor.shape in residuals and _hides_faults(tensor) for tensor in check.inputs.values()):
        check.compare(lambda tensor: _shrunk(tensor) if tensor.shape in residuals else tensor)
    outputs = check.compare(lambda tensor: tensor)
    if is_new:
        cache.write(graph_mark, b"")
    cache.write(size_mark, b"")
    binding.graph.passed.add(size_mark)
    return outputs


class _Check:
    def __init__(self, host: Host, backend: Backend, trace: Trace, binding: Binding, values: list[Any]) -> None:
        self._host, self._trace, self._binding, self._values = host, trace, binding, values
        self.inputs = {slot: values[slot] for slot in (trace.input_slots[index] for index in trace.activations)}
        self._backend, self._written = backend, trace.written

    def compare(self, change: Change) -> Outputs | None:
        """The outputs are let go if the block has to run once more, which needs their room."""
        expected = [tensor.cpu() for tensor in self._eager(change)]
        outputs, actual = self._compiled(change)
        if [(t.shape, t.dtype) for t in actual] != [(t.shape, t.dtype) for t in expected]:
            raise WrongResultError("its graph gave a wrong result (other tensors than the block's) and was dropped.")
        errors = list(map(relative_error, actual, expected))
        floors = [noise_floor(tensor.dtype) for tensor in expected]
        if all(error <= floor for error, floor in zip(errors, floors, strict=True)):
            return outputs
        del outputs, actual
        generator = torch.Generator().manual_seed(0)
        step = max([FLOAT32_NOISE, *(torch.finfo(kind).eps for kind in _half_precisions(self._trace.program))])
        noises = map(relative_error, self._eager(lambda tensor: _jittered(change(tensor), step, generator)), expected)
        for error, floor, noise in zip(errors, floors, noises, strict=True):
            allowed = max(floor, _NOISE_MULTIPLE * noise if math.isfinite(noise) else 0)
            if not error <= allowed:
                raise WrongResultError(
                    f"its graph gave a wrong result (off by {error:.2g} where rounding explains {allowed:.2g}) "
                    "and was dropped. Please report this, with the model and the device."
                )
        return None

    def _eager(self, change: Change) -> list[torch.Tensor]:
        values = self._copied(change)
        module = values[MODULE]
        substitutes = self._host.low_memory_substitutes()
        try:
            with (
                lock if substitutes else nullcontext(),
                substituted(substitutes),
                self._backend.reference_scope(self._trace.program),
            ):
                returned = type(module).forward(module, *values[ARGS], **values[KWARGS])
        except Exception as error:
            self._host.recover(module)
            raise HostError from error
        return self._effects(returned, values)

    def _compiled(self, change: Change) -> tuple[Outputs, list[torch.Tensor]]:
        values = self._copied(change)
        outputs = launch.compute(
            self._host, self._backend, self._trace, values, self._binding.graph.kernel, self._binding.sizes
        )
        return outputs, self._effects(launch.deliver(self._trace, values, outputs), values)

    def _effects(self, returned: Any, values: list[Any]) -> list[torch.Tensor]:
        """Every tensor that the call returned, wrote into or stored in an argument."""
        stored = [values[self._trace.guard.slots[index]] for index, _ in self._trace.results.changes]
        found = _tensors([returned, [values[slot] for slot in self._written], stored])
        written = {id(values[slot]) for slot in self._written}
        untouched = set(map(id, [*self._values, *values])) - written
        return list({id(tensor): tensor for tensor in found if id(tensor) not in untouched}.values())

    def _copied(self, change: Change) -> list[Any]:
        """The guard's values, with copies of all that the call writes to, and of the containers above those."""
        trace, values = self._trace, list(self._values)
        copies: dict[int, Any] = {}
        for slot, tensor in self.inputs.items():
            changed = change(tensor) if tensor.is_floating_point() else tensor
            if changed is not tensor or slot in self._written:
                copies[id(tensor)] = _like(tensor, changed)
        for index, _ in trace.results.changes:
            container = values[trace.guard.slots[index]]
            copies[id(container)] = copy.copy(container)
        for slot in reversed(range(len(values))):
            parent, kind, key = trace.guard.reads[slot]
            if id(values[slot]) in copies and parent is not None:
                holder = values[parent]
                copies[id(holder)] = _replaced(copies.get(id(holder), holder), kind, key, copies[id(values[slot])])
        return [copies.get(id(value), value) for value in values]


def _tensors(value: Any) -> list[torch.Tensor]:
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif hasattr(leaf, "__dataclass_fields__"):
            found += _tensors([getattr(leaf, name) for name in leaf.__dataclass_fields__])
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


def _like(tensor: torch.Tensor, content: torch.Tensor) -> torch.Tensor:
    """A new tensor with `tensor`'s strides, broadcast ones included."""
    result = tensor.new_empty_strided(tensor.shape, tensor.stride())
    first = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())
    result[first] = content[first]
    return result


def _spread(tensor: torch.Tensor) -> float:
    size = torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
    return float(size) / math.sqrt(max(tensor.numel(), 1))


def _hides_faults(residual: torch.Tensor) -> bool:
    """Whether its rounding is enough to cover a small fault in a branch of unit scale."""
    return residual.is_floating_point() and _spread(residual) * noise_floor(residual.dtype) > _SMALL_FAULT


def _shrunk(tensor: torch.Tensor) -> torch.Tensor:
    spread = _spread(tensor)
    return tensor * (_PROBE_SCALE / spread) if _PROBE_SCALE < spread < math.inf else tensor


def _half_precisions(program: Program) -> set[torch.dtype]:
    """A block with float32 inputs may still compute in half precision, as under autocast."""
    operands = [operand for _, args, kwargs in program.ops for operand in (*args, *dict(kwargs).values())]
    kinds = {operand for operand in operands if isinstance(operand, torch.dtype)} | {kind[2] for kind in program.inputs}
    return kinds & {torch.float16, torch.bfloat16}


def _jittered(tensor: torch.Tensor, step: float, generator: torch.Generator) -> torch.Tensor:
    if tensor.dim() == 0 or tensor.element_size() < 2:
        return tensor
    signs = torch.randint(-1, 2, tensor.shape[-2:], generator=generator, device="cpu", dtype=torch.int8)
    return tensor * (1 + step * signs.to(tensor.device, tensor.dtype))
