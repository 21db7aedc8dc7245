"""The last three steps of a call: prepare its inputs, execute, and deliver the results."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ..backends.executable import Executable, write_into
from ..backends.index_check import IndexCheck
from ..errors import Code, CompileError, KilnError, first_line, is_out_of_memory
from ..ir.execute import overlap, with_strides
from ..ir.program import InputType, Program
from ..private import DisableAutocast
from ..report.reasons import LeftToHost, Reason
from ..trace.signature import Trace
from .entries import Entry
from .run import Call

_SHARED = Reason(Code.UNTRACEABLE, "it writes into an argument that shares memory with another")
_ORDINARY = (torch.nn.Parameter, torch.Tensor)


class MismatchError(Exception):
    """The host's weights or a call-out's result have another form than they had for the trace."""


def prepare(entry: Entry, call: Call) -> AbstractContextManager[Sequence[Any]]:
    """The inputs, which are valid until the context ends. Pieces gather their own weights."""
    trace = entry.trace
    if trace.written:
        check_separate(trace, call.values)
    if trace.casts and (not trace.call_outs or entry.buffers is not None):
        return _with_weights(entry, call)
    return nullcontext(trace.pick_inputs([*call.values, *trace.rest] if trace.literals or trace.casts else call.values))


@contextmanager
def _with_weights(entry: Entry, call: Call) -> Iterator[Sequence[Any]]:
    trace, host = entry.trace, call.step.run.host
    casts = trace.casts_for(call.values)
    with host.gather(casts) if entry.buffers is None else host.gather_in_place(casts, entry.buffers) as gathered:
        weights = []
        for positions, guard, _ in trace.cast_groups:
            if gathered is None or (matched := guard.match(gathered[positions.start : positions.stop])) is None:
                raise MismatchError
            weights += matched
        yield trace.pick_inputs([*call.values, *weights, *trace.literals])


def execute(entry: Entry, call: Call) -> list[Any]:
    """Nothing that the caller can see has changed afterwards, or else the tape takes it back."""
    with entry.scope(), prepare(entry, call) as inputs:
        return entry.executable(inputs, call)


def deliver(trace: Trace, values: list[Any], outputs: list[Any]) -> Any:
    """Writes back what the block would have written, and returns what it would have returned."""
    if trace.returns_only_output:
        return outputs[0]
    slots = trace.guard.slots
    finish = trace.results.prepare(lambda index: values[slots[index]], outputs)
    for number, (slot, new) in enumerate(zip(trace.written, outputs[len(trace.output_types) :], strict=True)):
        try:
            write_into(values[slot], new)
        except Exception as error:
            if number:
                # The host cannot start over either.
                raise KilnError(f"Kiln could not write all of a block's results ({first_line(error)}).") from error
            raise
    return finish()


class Compiled:
    """The plain executable. `holder.kernel` is read at each call, since a graph that is dropped gets another."""

    def __init__(self, holder: Any, sizes: list[int], types: Sequence[InputType], autocasts: bool) -> None:
        self._holder, self._sizes, self._types, self._autocasts = holder, sizes, types, autocasts

    def __call__(self, inputs: Sequence[Any], call: Any) -> list[Any]:
        if self._autocasts:
            # The trace recorded autocast's conversions already.
            with DisableAutocast():
                return as_types(list(self._holder.kernel([*self._sizes, *inputs])), self._types)
        return as_types(list(self._holder.kernel([*self._sizes, *inputs])), self._types)


def with_index_check(inner: Executable, program: Program, constants: set[int]) -> Executable:
    """`inner` itself, if the program has nothing to check. `constants` are the inputs that never change."""
    try:
        check = IndexCheck(program, constants)
    except Exception as error:
        if is_out_of_memory(error):
            raise LeftToHost(None) from None
        raise CompileError(f"its indices cannot be checked ({first_line(error)})") from error

    def checked(inputs: Sequence[Any], call: Any) -> list[Any]:
        check(inputs)
        return inner(inputs, call)

    return checked if check else inner


def as_types(outputs: list[Any], types: Sequence[InputType]) -> list[Any]:
    for position, (shape, strides, dtype, _) in enumerate(types):
        output = outputs[position]
        if output.shape != shape or output.dtype != dtype:
            raise RuntimeError(f"expected a {dtype} result of shape {tuple(shape)}")
        if output.stride() != strides:
            outputs[position] = with_strides(output, strides)
    return outputs


def check_separate(trace: Trace, values: list[Any]) -> None:
    """A pure graph would not notice that an input which the block writes into overlaps another."""
    weights = trace.own_weights(values) if trace.written else ()
    for slot in trace.written:
        target: torch.Tensor = values[slot]
        for other in trace.pick_shareable(values):
            if other is not target and overlap(target, other):
                raise LeftToHost(_SHARED)
        # Weights are many, so their addresses are looked at first.
        start = (storage := target.untyped_storage()).data_ptr()
        end = start + storage.nbytes()
        for other in weights:
            if type(other) in _ORDINARY and start <= other.data_ptr() < end and overlap(target, other):
                raise LeftToHost(_SHARED)
