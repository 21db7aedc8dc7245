"""Finds the numbers in an operator's call that are to be inputs, so that another strength needs no new graph."""

from typing import Any, Protocol

import torch

from ..ir import numbers

aten = torch.ops.aten
Call = tuple[Any, tuple[Any, ...], dict[str, Any]]
# Each has an overload `Tensor`, which takes tensors in place of the numbers after the first argument.
_WITH_NUMBERS = frozenset(
    f"{name}{suffix}"
    for name in "add sub rsub mul div lerp gt ge lt le clamp clamp_min clamp_max masked_fill".split()
    for suffix in ("", "_")
)
# With a float, these make floats of a mask or of integers.
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div")


class Recording(Protocol):
    def number(self, value: Any, dtype: torch.dtype, device: torch.device) -> Any: ...
    def record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...
    def is_in_patch(self) -> bool: ...


def as_inputs(call: Call, recorder: Recording) -> Call:
    """Outside patches only factors are inputs: any more would rename the graphs in saved files."""
    func, args, kwargs = call
    name = func.overloadpacket.__name__
    if name not in _WITH_NUMBERS or func.namespace != "aten" or not isinstance(first := args[0], torch.Tensor):
        return call
    is_float = first.is_floating_point()
    kinds = (float, torch.SymFloat, int) if is_float else (float, torch.SymFloat)
    if not any(type(value) in kinds for value in (*args, *kwargs.values())):
        return call
    if is_float and (name.startswith("masked_fill") or not first.dim()):
        dtype = first.dtype
    else:
        dtype = torch.promote_types(first.dtype, torch.float32) if is_float else torch.get_default_dtype()

    if dtype.itemsize == 2 and numbers.stays_wide(name, first.device) and any(map(numbers.needs_rounding, args)):
        # A tensor with no dimensions has to keep its type, in which this number would be rounded.
        return call

    def lifted(value: Any) -> Any:
        return recorder.number(value, dtype, first.device) if type(value) in kinds else value

    if func is aten.mul.Tensor and is_float and first.dim() and type(args[1]) is not int:
        return func, (first, lifted(args[1])), kwargs
    if func._overloadname not in ("Tensor", "Scalar", "default") or not (is_float or name in _ARITHMETIC):
        return call
    if not recorder.is_in_patch():
        return call
    if name != "rsub" and "alpha" in kwargs and isinstance(args[1], torch.Tensor) and args[1].is_floating_point():
        return func, (first, recorder.record(aten.mul.Tensor, (args[1], kwargs["alpha"]), {})), {}
    return call if kwargs else (func.overloadpacket.Tensor, (first, *map(lifted, args[1:])), kwargs)
