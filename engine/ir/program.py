"""A block's tensor operations, as plain data with no weights in it.

Programs hold only tuples, numbers, strings and torch's own enums. That makes them hashable by content and lets the
worker unpickle them whatever name the package was imported under. An operand is a literal, or one of:

    ("in", i)  input i      ("val", i)  the i-th tensor that any op made
    ("sym", expression)     ("list", *operands)
"""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from .sizes import evaluate

Operand = Any
Op = tuple[str, tuple[Operand, ...], tuple[tuple[str, Operand], ...]]
# Shape, strides, dtype and device.
InputType = tuple[tuple[Operand, ...], tuple[Operand, ...], Any, Any]

# A keyword that only Kiln adds to an op: the attention back ends that were allowed when it ran, best first.
ATTENTION_BACKENDS = "kiln_backends"
# An op that stands for a call of foreign code. It takes three lists: the tensors that the code gets, those of them that
# it writes into, and the shape, strides, dtype and device of each tensor that it gives.
CALL_OUT = "kiln.call_out.default"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


class Program(NamedTuple):
    inputs: tuple[InputType, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Operand, ...]
    # Inputs that the block writes into. The graph leaves them alone and returns their new values after `outputs`.
    written: tuple[int, ...]
    # Inputs whose shape belongs to the model and not to the call.
    weights: tuple[int, ...]
    # Precision settings in force while tracing.
    flags: tuple[tuple[str, Any], ...]
    # The symbols of a shape-generic program, with the values that they had while tracing.
    symbols: tuple[tuple[str, int], ...] = ()
    # Conditions on those symbols that passes have relied on.
    assumptions: tuple[Any, ...] = ()

    @property
    def device(self) -> Any:
        devices = [device for *_, device in self.inputs]
        return next((device for device in devices if device.type != "cpu"), devices[0])

    def is_on_one_device(self) -> bool:
        """With no input that is empty."""
        return all(kind[3] == self.device and 0 not in kind[0] for kind in self.inputs)

    def key(self) -> str:
        return digest(self.inputs, self.ops, self.outputs, self.written, self.flags)

    def outline(self) -> str:
        """Equal for programs that differ in sizes and numbers alone."""
        inputs = [
            kind if index in self.weights else (len(kind[0]), *kind[2:]) for index, kind in enumerate(self.inputs)
        ]
        ops = [(name, [*map(_blank, args)], [(k, _blank(v)) for k, v in kwargs]) for name, args, kwargs in self.ops]
        return digest(inputs, ops, self.outputs, self.written, self.flags)

    def sizes_for(self, exact: "Program") -> dict[str, int] | None:
        """The symbol values that turn this generic program into `exact`, if there are any.

        This is why a generic graph needs no guards from its own trace: it serves a size only if it is, operand for
        operand, the program that an ordinary trace at that size gives.
        """
        if self.outline() != exact.outline():
            return None
        pairs = list(zip(self._numbers(), exact._numbers(), strict=True))
        idle = [(mine, theirs.stride) for mine, theirs in pairs if type(theirs) is _Idle]
        pairs = [pair for pair in pairs if type(pair[1]) is not _Idle]
        sizes = {mine[1]: theirs for mine, theirs in (*idle, *pairs) if _is_sym(mine) and isinstance(mine[1], str)}
        if any(type(sizes.get(name)) is not int for name, _ in self.symbols):
            return None
        for mine, theirs in pairs:
            try:
                value = evaluate(mine[1], sizes) if _is_sym(mine) else mine
            except ArithmeticError:
                return None
            if repr(value) != repr(theirs):
                return None
        return sizes

    def _numbers(self) -> Iterator[Operand]:
        for shape, strides, *_ in self.inputs:
            yield from _layout_numbers(shape, strides)
        for name, args, kwargs in self.ops:
            if name == CALL_OUT:
                for _, shape, strides, *_ in args[2][1:]:
                    yield from _layout_numbers(shape[1:], strides[1:])
            else:
                yield from _numbers_in((*args, *(value for _, value in kwargs)))


def tensor_operands(operand: Operand) -> Iterator[Operand]:
    if _is_list(operand):
        for item in operand[1:]:
            yield from tensor_operands(item)
    elif type(operand) is tuple and not _is_sym(operand):
        yield operand


class _Idle(NamedTuple):
    """The stride of a dimension of size one, which means nothing."""

    stride: Operand


def _layout_numbers(shape: tuple[Operand, ...], strides: tuple[Operand, ...]) -> Iterator[Operand]:
    yield from shape
    yield from (_Idle(stride) if size == 1 else stride for size, stride in zip(shape, strides, strict=True))


def _is_sym(operand: Operand) -> bool:
    return type(operand) is tuple and operand[0] == "sym"


def _is_number(operand: Operand) -> bool:
    return type(operand) in (int, float) or _is_sym(operand)


def _is_list(operand: Operand) -> bool:
    return type(operand) is tuple and operand[0] == "list"


def _blank(operand: Operand) -> Operand:
    if _is_number(operand):
        return ...
    return tuple(map(_blank, operand)) if _is_list(operand) else operand


def _numbers_in(operands: tuple[Operand, ...]) -> Iterator[Operand]:
    for operand in operands:
        if _is_number(operand):
            yield operand
        elif _is_list(operand):
            yield from _numbers_in(operand[1:])
