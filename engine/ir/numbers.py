"""Computes with a number beside half precision as eager does, also where it has become a tensor with no dimensions.

Eager multiplies by a number in float32 and rounds once, but compares with it rounded. Inductor, and eager itself for
such a tensor, would do some of that otherwise.
"""

import math
from array import array
from typing import Any

import torch
from torch import Tensor

from . import flags
from .fakes import FakeTensor
from .program import Op, Program

_HALVES = (torch.float16, torch.bfloat16)
_FACTORS, _TERMS = ("mul", "div", "lerp"), ("add", "sub", "rsub")
_BOUNDS = ("gt", "ge", "lt", "le", "eq", "ne", "clamp", "clamp_min", "clamp_max")


def stays_wide(operator: str, device: torch.device) -> bool:
    """Whether eager leaves the number in float32."""
    return operator.rstrip("_") in (_FACTORS if flags.has_cpus_scalars(device) else _FACTORS + _TERMS)


def needs_rounding(value: Any) -> bool:
    """Whether it is a number that a half precision may not hold."""
    if type(value) not in (int, float):
        return isinstance(value, torch.SymInt | torch.SymFloat)
    return bool(value) and not (math.frexp(value)[0] * 2**8 % 1 == 0 and 2**-14 <= abs(value) < 2**16)


def as_eager(program: Program, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The op's result, or None if there is nothing to mind."""
    name, operands, _ = op
    if not (len(args) > 1 and isinstance(first := args[0], Tensor) and first.dtype in _HALVES) or kwargs:
        return None
    namespace, operator, overload = name.split(".")
    kind, last = operator.rstrip("_"), args[-1]
    if namespace != "aten" or overload not in ("Tensor", "Scalar") or kind not in (*_FACTORS, *_TERMS, *_BOUNDS):
        return None
    function = getattr(torch.ops.aten, operator)
    if not stays_wide(kind, first.device):
        if type(first) is FakeTensor and (rounded := _with_rounded_numbers(args)):
            return function(*rounded)  # type: ignore[no-any-return]
        if not (first.dim() and any(map(_is_lifted, args))):
            return None
        rounded = [each.to(first.dtype) if _is_lifted(each) else each for each in args]
        is_half = all(each.dtype == first.dtype for each in rounded if isinstance(each, Tensor))
        return function(*rounded) if is_half else None  # type: ignore[no-any-return]
    is_input = type(operands[-1]) is tuple and operands[-1][0] == "in" and operands[-1][1] in program.weights
    if (
        _is_lifted(last)
        and first.dim()
        and (flags.has_cpus_scalars(last.device) or is_input)
        and last.device == first.device
    ):
        number = last
    elif needs_rounding(last) and type(first) is FakeTensor and len(args) == 2 + (kind == "lerp"):
        number = first.new_full((), last, dtype=torch.float32)
    else:
        return None
    if kind == "lerp":
        result = torch.lerp(first.float(), args[1].float(), number)
        return result.to(first.dtype) if operator == kind else first.copy_(result)
    # With a dimension it takes part in promotion.
    return function(first, number.reshape(1) if first.dim() else number).to(first.dtype)  # type: ignore[no-any-return]


def _with_rounded_numbers(args: list[Any]) -> list[Any] | None:
    """For a tensor and constants alone. Older torches would compile those unrounded."""
    numbers = [each for each in args[1:] if each is not None]
    kind = torch.finfo(args[0].dtype)
    if not all(type(each) in (int, float) and abs(each) <= kind.max for each in numbers):
        return None

    def rounded(number: float) -> float:
        last_place = max(2.0 ** (math.frexp(number)[1] - 1), kind.tiny) * kind.eps
        return round(array("f", [number])[0] / last_place) * last_place

    found = [args[0], *(each and rounded(each) for each in args[1:])]
    return found if found[1:] != args[1:] else None


def _is_lifted(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32 and not value.dim()
