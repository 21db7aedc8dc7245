"""The constants, conversions and elementwise arithmetic of Triton's IR."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

DTYPES = {
    "i1": torch.bool, "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64,
    "bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "f64": torch.float64,
    "f8E4M3FN": torch.float8_e4m3fn, "f8E5M2": torch.float8_e5m2,
}  # fmt: skip


def _unsigned(value: Tensor) -> Tensor:
    return value.long() if value.itemsize == 8 else value.long() & (256**value.itemsize - 1)


def _on_unsigned(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: function(_unsigned(a), _unsigned(b)).to(a.dtype)


def _truncating(a: Tensor, b: Tensor) -> Tensor:
    # A lane that is masked off may divide by zero.
    return torch.div(a, b.where(b != 0, 1), rounding_mode="trunc")


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    return torch.fmod(a, b.where(b != 0, 1))


# By the last part of an operation's or a libdevice function's name. The others are called as in torch.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "addf": torch.add, "addi": torch.add, "subf": torch.sub, "subi": torch.sub, "mulf": torch.mul, "muli": torch.mul,
    "divf": torch.div, "precise_divf": torch.div, "precise_sqrt": torch.sqrt, "remf": torch.fmod, "negf": torch.neg,
    "divsi": _truncating, "divui": _on_unsigned(_truncating), "remsi": _remainder, "remui": _on_unsigned(_remainder),
    "andi": torch.bitwise_and, "ori": torch.bitwise_or, "xori": torch.bitwise_xor, "shli": torch.bitwise_left_shift,
    "shrsi": torch.bitwise_right_shift, "shrui": _on_unsigned(torch.bitwise_right_shift),
    "maxsi": torch.maximum, "minsi": torch.minimum, "maximumf": torch.maximum, "minimumf": torch.minimum,
    "maxnumf": torch.fmax, "minnumf": torch.fmin, "clampf": torch.clamp, "select": torch.where,
    "absf": torch.abs, "absi": torch.abs, "fabs": torch.abs, "nearbyint": torch.round, "rint": torch.round,
    "fma": lambda a, b, c: (a.double() * b.double() + c.double()).to(c.dtype),
    "powi": torch.pow, "finite": torch.isfinite,
}  # fmt: skip
_CONVERSIONS = ("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi", "fptoui", "fp_to_fp")


def _constant(text: str, kind: Any) -> Tensor:
    literal = re.findall(r"^ (?:dense<)?([^ >]+)", text)[0]
    if literal in ("true", "false"):
        value = torch.tensor(literal == "true")
    elif literal.startswith("0x"):
        value = torch.tensor(list(int(literal, 16).to_bytes(kind.dtype.itemsize, "little")), dtype=torch.uint8)
        value = value.view(kind.dtype)
    else:
        value = torch.tensor(float(literal) if kind.dtype.is_floating_point else int(literal), dtype=kind.dtype)
    return value.reshape(1, *[1] * len(kind.shape if kind else ()))


def _compare(name: str, relation: str, a: Tensor, b: Tensor) -> Tensor:
    if relation in ("ord", "uno"):
        return (a.isnan() | b.isnan()) == (relation == "uno")
    if name == "cmpi" and relation[0] == "u":
        a, b = _unsigned(a), _unsigned(b)
    result: Tensor = getattr(torch, relation[-2:])(a, b)
    if name == "cmpf":
        unordered = a.isnan() | b.isnan()
        return result | unordered if relation[0] == "u" else result & ~unordered
    return result


def elementwise(operation: str, text: str, kind: Any, operands: tuple[Tensor, ...]) -> Tensor:
    """`kind` is the last type in the operation's text, which for a conversion is the result's."""
    name = operation.rpartition(".")[2]
    if name == "constant":
        return _constant(text, kind)
    if name in ("cmpi", "cmpf"):
        return _compare(name, text.split()[0].rstrip(","), *operands)
    if name in _CONVERSIONS:
        (value,) = operands
        if name == "fp_to_fp" and kind.dtype.itemsize == 1:
            value = value.float().clamp(torch.finfo(kind.dtype).min, torch.finfo(kind.dtype).max)
        if name == "trunci" and kind.dtype is torch.bool:
            value = value & 1
        return -value.to(kind.dtype) if name == "extsi" and value.dtype is torch.bool else value.to(kind.dtype)
    if name in ("extui", "uitofp"):
        return _unsigned(operands[0]).to(kind.dtype)
    if name in ("bitcast", "ptr_to_int", "int_to_ptr"):
        return operands[0] if kind.is_pointer else operands[0].view(kind.dtype)
    if name == "extern_elementwise":
        symbol = re.findall(r'symbol = "__nv_(?:fast_)?(\w+)"', text)[0]
        # The last letter may name the precision, as in erff and isinfd.
        is_whole = operands[0].dtype is torch.float64 and _function(symbol)
        if function := _function(symbol if is_whole else symbol[:-1]):
            return function(*operands).to(kind.dtype)
    elif function := _function(name):
        return function(*operands)
    raise NotImplementedError(f"the mock card cannot run {operation}{text}")


def _function(name: str) -> Callable[..., Tensor] | None:
    return _FUNCTIONS.get(name) or getattr(torch, name, None)
