"""Runs a program operator by operator, on real tensors or on fakes."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..private import tree_leaves
from . import fakes, numbers, ones, sizes
from .program import ATTENTION_BACKENDS, CALL_OUT, Operand, Program, tensor_operands
from .sizes import span

# Takes an op's position, name, arguments and keywords.
Apply = Callable[[int, str, list[Any], dict[str, Any]], Any]


def operator(name: str) -> Any:
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def written_by(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors that a call of an operator writes into."""
    if not function._schema.is_mutable:
        return []
    declared = function._schema.arguments
    named = {**dict(zip((each.name for each in declared), args, strict=False)), **kwargs}
    written = [named.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    return [tensor for tensor in tree_leaves(written) if tensor is not None]


def call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if name == CALL_OUT:
        # Only ever on fakes: for real, such a program runs in pieces.
        return [torch.empty_strided(*layout, dtype=dtype, device=device) for *layout, dtype, device in args[2]]
    function, kwargs = operator(name), dict(kwargs)
    backends = [SDPBackend(int(value)) for value in kwargs.pop(ATTENTION_BACKENDS, ())]
    if backends and isinstance(args[0], fakes.FakeTensor):
        # A process's first attention call resets torch's priorities on some cards. This one is dead code.
        function(*args, **kwargs)
    with sdpa_kernel(backends, set_priority=True) if backends else contextlib.nullcontext():
        result = function(*args, **kwargs)
    if isinstance(result, fakes.FakeTensor):
        ones.pin(name, args, kwargs, result)
    return without_lengths(name, result)


def without_lengths(name: str, result: Any) -> Any:
    """Torch's attention kernels also give the numbers of queries and keys, which are no values of a program."""
    if not name.startswith("aten._scaled_dot_product") or not isinstance(result, tuple):
        return result
    return tuple(each if isinstance(each, torch.Tensor) else None for each in result)


def compute(program: Program, position: int, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """As `call`, for the op's values and not only its types."""
    result = numbers.as_eager(program, op := program.ops[position], args, kwargs)
    return call(op[0], args, kwargs) if result is None else result


def as_values(result: Any) -> list[Any]:
    """What an op adds to the program's values."""
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]


def walk(program: Program, symbols: Mapping[str, Any], inputs: list[Any], apply: Apply) -> list[Any]:
    """Returns the program's outputs. It holds no other value past its last use."""
    values: list[Any] = []
    given = [("list", *args, *(value for _, value in kwargs)) for _, args, kwargs in program.ops]
    uses = [list(tensor_operands(each)) for each in (*given, ("list", *program.outputs))]
    last_use = {operand: position for position, operands in enumerate(uses) for operand in operands}
    for position, (name, args, kwargs) in enumerate(program.ops):
        operands = [resolve(operand, symbols, inputs, values) for operand in args]
        keywords = {key: resolve(operand, symbols, inputs, values) for key, operand in kwargs}
        values += as_values(apply(position, name, operands, keywords))
        for kind, number in uses[position]:
            if kind == "val" and last_use[kind, number] == position:
                values[number] = None
    return [resolve(operand, symbols, inputs, values) for operand in program.outputs]


def run(program: Program, arguments: Sequence[Any]) -> list[torch.Tensor]:
    """As a graph: takes the symbols' values and then the tensors, and returns what it would have written too."""
    symbols = dict(zip((name for name, _ in program.symbols), arguments, strict=False))
    inputs = list(arguments[len(symbols) :])
    for index in program.written:
        inputs[index] = restrided(inputs[index], inputs[index])
    outputs = walk(program, symbols, inputs, lambda position, _, *given: compute(program, position, *given))
    return outputs + [inputs[index] for index in program.written]


def resolve(
    operand: Operand, symbols: Mapping[str, Any], inputs: Sequence[Any] = (), values: Sequence[Any] = ()
) -> Any:
    if type(operand) is not tuple:
        return operand
    kind, *rest = operand
    if kind == "list":
        return [resolve(item, symbols, inputs, values) for item in rest]
    return sizes.evaluate(rest[0], symbols) if kind == "sym" else (inputs if kind == "in" else values)[rest[0]]


def restrided(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A copy with the dimensions in `like`'s order. Inductor fuses it away wherever no one can tell."""
    order = sorted(range(like.dim()), key=lambda dim: -fakes.hint(like.stride(dim)))
    back = [order.index(dim) for dim in range(like.dim())]
    return values.permute(order).clone(memory_format=torch.contiguous_format).permute(back)


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if tensor.stride() == strides:
        return tensor
    if all(size == 1 or old == new for size, old, new in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def copy_into(target: torch.Tensor, content: torch.Tensor) -> torch.Tensor:
    """As `copy_`, also for a target that is broadcast."""
    if 0 not in target.stride():
        return target.copy_(content)
    first = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())
    target[first] = content[first]
    return target


def copy_like(tensor: torch.Tensor, content: torch.Tensor) -> torch.Tensor:
    """A new tensor with `tensor`'s strides, broadcast ones included."""
    return copy_into(tensor.new_empty_strided(tensor.shape, tensor.stride()), content)


class FakeInputs:
    """A program's symbols and tensors as fakes, and what comes to be assumed about those symbols."""

    def __init__(self, program: Program) -> None:
        self.mode = fakes.new_mode(symbolic=True, env=ones.DownToOne() if program.symbols else None)
        # Its entries bring conditions of their own, and hardly ever match.
        self.mode.cache_enabled &= not program.symbols
        self.symbols = {name: fakes.new_symbol(self.mode, value) for name, value in program.symbols}
        self._names = {symbol.node.expr: name for name, symbol in self.symbols.items()}
        self.tensors = [
            fakes.fake(self.mode, *(resolve(("list", *each), self.symbols) for each in (shape, strides)), *rest)
            for shape, strides, *rest in program.inputs
        ]

    def expression(self, value: Any) -> sizes.Expr:
        return sizes.from_sympy(value, self._names.__getitem__)

    def operand(self, number: Any) -> Operand:
        if not isinstance(number, torch.SymInt | torch.SymFloat):
            return number
        expr = self.expression(number.node.expr)
        return expr if isinstance(expr, int | float) else ("sym", expr)

    def assumptions(self) -> list[sizes.Expr]:
        import sympy

        env: Any = self.mode.shape_env
        facts = [guard.expr for guard in env.guards]
        facts += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
        facts += [sympy.Eq(symbol, value, evaluate=False) for symbol, value in env.replacements.items()]
        found = list(map(self.expression, facts))
        found += [(sizes.WAIVED, self.expression(fact)) for fact in getattr(env, "waived", ())]
        for symbol, name in self._names.items():
            bounds = env.var_to_range[symbol]
            found.append(("GreaterThan", name, int(bounds.lower)))
            if isinstance(bounds.upper, sympy.Integer):
                found.append(("LessThan", name, int(bounds.upper)))
        return found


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
