"""A block's tensor operations, as plain data with no weights in it.

Programs hold only tuples, numbers, strings and torch's own enums. That makes them hashable by content and lets the
worker unpickle them whatever name the package was imported under. An operand is a literal, or one of:

    ("in", i)  input i      ("val", i)  the i-th tensor that any op made
    ("sym", expression)     ("list", *operands)
"""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from .sizes import evaluate, symbols_in, with_ones

Operand = Any
Op = tuple[str, tuple[Operand, ...], tuple[tuple[str, Operand], ...]]
# Shape, strides, dtype and device.
InputType = tuple[tuple[Operand, ...], tuple[Operand, ...], Any, Any]

# A keyword that only Kiln adds to an op: the attention back ends that were allowed when it ran, best first.
ATTENTION_BACKENDS = "kiln_backends"
# An op that stands for a call of foreign code. It takes three lists: the tensors that the code gets, those of them that
# it writes into, and the shape, strides, dtype and device of each tensor that it gives.
CALL_OUT = "kiln.call_out.default"
# For each op that cuts a tensor, whether its dimension comes before its bounds.
_CUTS = {"aten.slice.Tensor": True, "aten.narrow.default": True} | dict.fromkeys(
    ("aten.split.Tensor", "aten.split.sizes", "aten.split_with_sizes.default", "aten.tensor_split.indices"), False
)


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

    def outline(self, any_tables: bool = True) -> str:
        """Equal for programs that differ in sizes and numbers alone."""
        inputs: list[Any] = [
            kind if index in self.weights else (len(kind[0]), *kind[2:]) for index, kind in enumerate(self.inputs)
        ]
        for index in self.tables() if any_tables else ():
            inputs[index] = (inputs[index][0][1:], *inputs[index][1:])
        ops = [(name, [*map(_blank, args)], [(k, _blank(v)) for k, v in kwargs]) for name, args, kwargs in self.ops]
        return digest(inputs, ops, self.outputs, self.written, self.flags)

    def tables(self) -> list[int]:
        """The weights whose rows are only looked up. Their length is a size: a new token makes it grow."""
        found = {args[0] for name, args, _ in self.ops if _looks_up(name, args)}
        for name, args, kwargs in self.ops if found else ():
            others = ("list", *args[_looks_up(name, args) :], *(value for _, value in kwargs))
            found.difference_update(tensor_operands(others))
        return [index for index in self.weights if ("in", index) in found]

    def with_any_tables(self) -> "Program":
        inputs, symbols = list(self.inputs), list(self.symbols)
        for index in self.tables():
            (length, *rest), *layout = inputs[index]
            if length > 1:
                symbols.append((name := f"n{len(symbols)}", length))
                inputs[index] = ((("sym", name), *rest), *layout)  # type: ignore[assignment]
        return self._replace(inputs=tuple(inputs), symbols=tuple(symbols))

    def with_ones_of(self, exact: "Program") -> "Program":
        """With a number in place of each symbol that is one there."""
        ones = {name for name, size in (self.sizes_for(exact) or {}).items() if size == 1}

        def fixed(operand: Any) -> Any:
            if type(operand) is not tuple:
                return operand
            if operand[:1] != ("sym",):
                return tuple(map(fixed, operand))
            expr = with_ones(operand[1], ones)
            return ("sym", expr) if symbols_in(expr) else evaluate(expr, {})

        symbols = tuple(each for each in self.symbols if each[0] not in ones)
        return self._replace(inputs=fixed(self.inputs), ops=fixed(self.ops), symbols=symbols) if symbols else self

    def bounds(self) -> tuple[Operand, ...]:
        """The numbers at which it cuts tensors."""
        cuts = (args[2:4] if _CUTS[name] else args[1:2] for name, args, _ in self.ops if name in _CUTS)
        return tuple(number for each in cuts for number in _numbers_in(each))

    def sizes_for(self, exact: "Program") -> dict[str, int] | None:
        """The symbol values that turn this generic program into `exact`, if there are any.

        This is why a generic graph needs no guards from its own trace: it serves a size only if it is, operand for
        operand, the program that an ordinary trace at that size gives.
        """
        if self.outline() != exact.outline():
            return None
        pairs = list(zip(self._numbers(), exact._numbers(), strict=True))
        idle = [
            (mine.stride if type(mine) is _Idle else mine, theirs.stride)
            for mine, theirs in pairs
            if type(theirs) is _Idle
        ]
        pairs = [pair for pair in pairs if type(pair[1]) is not _Idle]
        sizes = {mine[1]: theirs for mine, theirs in (*idle, *pairs) if _is_sym(mine) and isinstance(mine[1], str)}
        if len(sizes) < len(traced := dict(self.symbols)):
            _solve(sizes, traced, pairs)
        if any(type(sizes.get(name)) is not int for name, _ in self.symbols):
            return None
        for mine, theirs in pairs:
            try:
                value = evaluate(mine[1], sizes) if _is_sym(mine) else mine
                # `x[:1 - n]` counts from the end unless n is one, which the compiler's conditions do not tell apart.
                if value == 0 and _is_sym(mine) and evaluate(mine[1], traced) < 0:
                    return None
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


def _solve(sizes: dict[str, Any], traced: dict[str, int], pairs: list[tuple[Operand, Operand]]) -> None:
    """Guesses the symbols that never stand alone, as in `x[-n:]`, taking each expression to be linear in one."""
    equations = [(mine[1], theirs) for mine, theirs in pairs if _is_sym(mine) and type(theirs) is int]
    while open_ones := [(names, *each) for each in equations if (names := symbols_in(each[0]) - sizes.keys())]:
        names, expr, wanted = min(open_ones, key=lambda each: len(each[0]))
        # Of several that come only together, as in `end - start` or `rows * columns`, one can stand for all.
        guesses = (
            _solved_for(name, expr, wanted, sizes | dict.fromkeys(names, others) | {name: traced[name]})
            for others in (2, 1)
            for name in sorted(names)
        )
        sizes |= next(filter(None, guesses), {name: traced[name] for name in names})


def _solved_for(name: str, expr: Any, wanted: int, sizes: dict[str, Any]) -> dict[str, Any] | None:
    try:
        here, further = (evaluate(expr, sizes | {name: sizes[name] + step}) for step in (0, 1))
        sizes[name] += (wanted - here) // (further - here)
        # No graph takes a size below one.
        return sizes if sizes[name] >= 1 and evaluate(expr, sizes) == wanted else None
    except ArithmeticError:
        return None


def _looks_up(name: str, args: tuple[Operand, ...]) -> bool:
    if name == "aten.index.Tensor":
        return len(args[1]) == 2
    return name == "aten.embedding.default" or (name == "aten.index_select.default" and args[1] == 0)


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
