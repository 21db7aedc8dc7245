"""One block call that has matched a trace: gathers its inputs, runs the graph and hands over the results."""

from collections.abc import Sequence
from typing import Any

import torch

from ..backends.base import Backend
from ..backends.graph import Kernel, write_into
from ..backends.index_check import IndexCheck
from ..capture.host import Host
from ..capture.signature import Trace
from ..diagnostics.reasons import LeftToHost, Reason
from ..errors import Code, CompileError, KilnError, first_line, is_out_of_memory
from ..ir.execute import with_strides
from ..ir.program import InputType
from ..ir.sizes import span

_SHARED = Reason(Code.UNTRACEABLE, "it writes into an argument that shares memory with another")


class WeightsChangedError(Exception):
    """The host's cast gave weights of another form than it did for the trace."""


def add_index_check(trace: Trace) -> None:
    """Before a trace's first launch. It goes into `pick_inputs`, so that a block with no gather pays nothing."""
    pick = getattr(trace.pick_inputs, "unchecked", trace.pick_inputs)
    literals = {number for number, slot in enumerate(trace.input_slots) if slot in trace.literal_slots}
    try:
        check = IndexCheck(trace.program, literals)
    except Exception as error:
        if is_out_of_memory(error):
            raise LeftToHost(None) from None
        raise CompileError(f"its indices cannot be checked ({first_line(error)})") from error

    def pick_checked(values: Sequence[Any]) -> Any:
        check(inputs := pick(values))
        return inputs

    pick_checked.unchecked = pick  # type: ignore[attr-defined]
    trace.pick_inputs = pick_checked if check else pick


def compute(
    host: Host, backend: Backend, trace: Trace, values: list[Any], kernel: Kernel, sizes: list[int]
) -> list[torch.Tensor]:
    """The graph's outputs. Nothing that the caller can see has changed yet, so this may be retried."""
    if trace.written:
        check_separate(trace, values)
    with backend.launch_scope(trace.cast_dtypes):
        if not trace.casts:
            inputs = trace.pick_inputs([*values, None, *trace.literals] if trace.literals else values)
            return _launch(trace, inputs, kernel, sizes)
        with host.gather(trace.casts_for(values)) as gathered:
            weights = trace.cast_guard.match(gathered)
            if weights is None:
                raise WeightsChangedError
            return _launch(trace, trace.pick_inputs([*values, *weights, *trace.literals]), kernel, sizes)


def _launch(trace: Trace, inputs: Sequence[torch.Tensor], kernel: Kernel, sizes: list[int]) -> list[torch.Tensor]:
    return run_kernel(kernel, [*sizes, *inputs], trace.output_types, trace.autocasts)


def run_kernel(kernel: Kernel, arguments: list[Any], types: Sequence[InputType], autocasts: Any) -> list[torch.Tensor]:
    if autocasts:
        # The trace recorded autocast's conversions already.
        with torch._C._DisableAutocast():
            return as_types(list(kernel(arguments)), types)
    return as_types(list(kernel(arguments)), types)


def as_types(outputs: list[torch.Tensor], types: Sequence[InputType]) -> list[torch.Tensor]:
    for position, (shape, strides, dtype, _) in enumerate(types):
        output = outputs[position]
        if output.shape != shape or output.dtype != dtype:
            raise RuntimeError(f"expected a {dtype} result of shape {tuple(shape)}")
        if output.stride() != strides:
            outputs[position] = with_strides(output, strides)
    return outputs


def check_separate(trace: Trace, values: list[Any]) -> None:
    """A pure graph would not notice that an input which the block writes into overlaps another."""
    for slot in trace.written:
        target = values[slot]
        for other in trace.pick_shareable(values):
            if other is not target and overlap(target, other):
                raise LeftToHost(_SHARED)


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return False
    if not a.numel() or not b.numel():
        return False
    if a.dtype != b.dtype:
        return True
    # Two slices of one batch of sequences interleave, so their rows are compared when the whole ranges meet.
    for skip in (0, 1):
        if skip and not (a.dim() > 1 and b.dim() > 1 and a.stride(0) == b.stride(0)):
            break
        (a_start, a_end), (b_start, b_end) = _extent(a, skip), _extent(b, skip)
        within_a_row = not skip or max(a_end, b_end) - min(a_start, b_start) <= a.stride(0)
        if within_a_row and (a_end <= b_start or b_end <= a_start):
            return False
    return True


def _extent(tensor: torch.Tensor, skip: int) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    return start, start + span(tensor.shape[skip:], tensor.stride()[skip:])


def deliver(trace: Trace, values: list[Any], outputs: list[torch.Tensor]) -> Any:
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
