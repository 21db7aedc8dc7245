"""Arithmetic on sizes, kept as nested tuples so that it can be stored, sent to the worker and evaluated anywhere.

An expression is a number, a symbol's name, or `(function name, *operands)` with sympy's name for the function.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import torch

Expr = Any
# Around a fact that held while a graph was built, and that the graph does not rely on.
WAIVED = "Waived"


def _fold(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: reduce(function, operands)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _fold(operator.add),
    "Mul": _fold(operator.mul),
    "Max": _fold(torch.sym_max),
    "Min": _fold(torch.sym_min),
    "And": lambda *operands: all(operands),
    "Or": lambda *operands: any(operands),
    "Not": operator.not_,
    WAIVED: lambda fact: True,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloatPow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": lambda a, b: -(-a // b),
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "ModularIndexing": lambda a, divisor, modulus: a // divisor % modulus,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "Rational": Fraction,
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "floor": math.floor,
    "ceiling": math.ceil,
    "Abs": abs,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}


def from_sympy(expr: Any, name_of: Callable[[Any], str]) -> Expr:
    """Raises ValueError for arithmetic that `evaluate` could not repeat."""
    kind = type(expr).__name__
    if kind in ("BooleanTrue", "BooleanFalse"):
        return bool(expr)
    if expr.is_Symbol:
        return name_of(expr)
    if getattr(expr, "is_Integer", False):
        return int(expr)
    if getattr(expr, "is_Rational", False):
        return ("Rational", int(expr.p), int(expr.q))
    if getattr(expr, "is_Float", False):
        return float(expr)
    if kind not in _FUNCTIONS:
        raise ValueError(f"unsupported size arithmetic: {expr}")
    return (kind, *(from_sympy(operand, name_of) for operand in expr.args))


def evaluate(expr: Expr, sizes: Mapping[str, Any]) -> Any:
    """Works on plain and on symbolic integers."""
    if isinstance(expr, str):
        return sizes[expr]
    if isinstance(expr, tuple):
        return _FUNCTIONS[expr[0]](*(evaluate(operand, sizes) for operand in expr[1:]))
    return expr


def symbols_in(expr: Expr) -> set[str]:
    if isinstance(expr, tuple):
        return {name for operand in expr[1:] for name in symbols_in(operand)}
    return {expr} if isinstance(expr, str) else set()


def with_ones(expr: Expr, names: set[str]) -> Expr:
    if isinstance(expr, tuple):
        return (expr[0], *(with_ones(operand, names) for operand in expr[1:]))
    return 1 if expr in names else expr


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of memory lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
