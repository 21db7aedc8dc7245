"""Finds the numbers in an operator's call that are to be inputs, so that another strength needs no new graph."""

from typing import Any, Protocol

import torch

aten = torch.ops.aten
Call = tuple[Any, tuple[Any, ...], dict[str, Any]]
# Each has an overload `Tensor`, which takes tensors in place of the numbers after the first argument.
_WITH_NUMBERS = frozenset(
    f"{name}{suffix}"
    for name in "add sub rsub mul div lerp gt ge lt le clamp clamp_min clamp_max masked_fill".split()
    for suffix in ("", "_")
)
# A number gives these no other type than the tensor's, and neither may the tensor in its place.
_OWN_TYPE = ("lerp", "masked_fill")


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
    if not (first.is_floating_point() and first.dim() > 0):
        return call
    if not any(isinstance(value, float | torch.SymFloat) for value in (*args, *kwargs.values())):
        return call
    dtype = first.dtype if name.startswith(_OWN_TYPE) else torch.promote_types(first.dtype, torch.float32)

    def lifted(value: Any) -> Any:
        return recorder.number(value, dtype, first.device) if isinstance(value, float | torch.SymFloat) else value

    if func is aten.mul.Tensor:
        return func, (first, lifted(args[1])), kwargs
    if not (func._overloadname in ("Tensor", "Scalar", "default") and recorder.is_in_patch()):
        return call
    if isinstance(alpha := kwargs.get("alpha"), float) and isinstance(args[1], torch.Tensor):
        return func, (first, recorder.record(aten.mul.Tensor, (args[1], alpha), {})), {}
    numbers = [float(value) if type(value) is int else value for value in args[1:]]
    return call if kwargs else (func.overloadpacket.Tensor, (first, *map(lifted, numbers)), kwargs)
