"""Turns a program back into an FX graph that writes into none of its inputs."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import sizes
from ..capture import fakes
from ..program import ATTENTION_BACKENDS, Operand, Program

# Takes an operator's arguments; returns its result computed another way, or None to leave it as it is.
Rewrite = Callable[..., torch.Tensor | None]


class Rebuilt:
    """The graph's inputs are the values of the program's symbols, then its tensors."""

    def __init__(self, program: Program, rewrites: Mapping[str, Rewrite]) -> None:
        self._program = program
        self._rewrites = rewrites
        self.mode = fakes.new_mode(symbolic=True)
        symbols = {name: fakes.new_symbol(self.mode, value) for name, value in program.symbols}
        self._names = {symbol.node.expr: name for name, symbol in symbols.items()}

        def sized(operands: tuple[Operand, ...]) -> list[Any]:
            return [_resolve(operand, symbols, [], []) for operand in operands]

        tensors = [
            fakes.fake(self.mode, sized(shape), sized(strides), *rest) for shape, strides, *rest in program.inputs
        ]
        self.inputs = [*symbols.values(), *tensors]
        with self.mode, fakes.computing(bool(symbols)):
            self.graph: torch.fx.GraphModule = make_fx(lambda *inputs: self._replay(inputs))(*self.inputs)

    def _replay(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        program = self._program
        symbols = dict(zip(self._names.values(), arguments, strict=False))
        inputs = list(arguments[len(symbols) :])
        for index in program.written:
            inputs[index] = _restrided(inputs[index], inputs[index])
        values: list[Any] = []
        for position, (name, args, kwargs) in enumerate(program.ops):
            keywords = {key: _resolve(operand, symbols, inputs, values) for key, operand in kwargs}
            operands = [_resolve(operand, symbols, inputs, values) for operand in args]
            result = self._apply(name, operands, keywords, _merges_heads(program, position, len(values)))
            values += [] if result is None else result if isinstance(result, list | tuple) else [result]
        outputs = [_resolve(operand, symbols, inputs, values) for operand in program.outputs]
        return outputs + [inputs[index] for index in program.written]

    def _apply(self, name: str, args: list[Any], kwargs: dict[str, Any], merges_heads: bool) -> Any:
        namespace, packet, overload = name.split(".")
        operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
        backends = [SDPBackend(int(value)) for value in kwargs.pop(ATTENTION_BACKENDS, ())]
        rewritten = self._rewrites[name](*args, **kwargs) if name in self._rewrites else None
        if backends:
            # A process's first attention call resets torch's priorities on some cards. This one is dead code.
            operator(*args, **kwargs)
        with sdpa_kernel(backends, set_priority=True) if backends else contextlib.nullcontext():
            result = operator(*args, **kwargs)
            if merges_heads and _order(result) == sorted(_order(result)):
                # Merging would copy. The result is laid out as the queries are, and those come from a fused kernel.
                queries = args[0].transpose(1, 2).contiguous().transpose(1, 2)
                return operator(queries, *args[1:], **kwargs) if rewritten is None else rewritten
        if rewritten is None:
            return result
        # Later views rely on the operator's own strides. The operator itself is then dead code.
        is_alike = fakes.hints(rewritten.stride()) == fakes.hints(result.stride())
        return rewritten if is_alike else _restrided(rewritten, result)

    def guards(self) -> list[sizes.Expr]:
        """All that has been assumed about the symbols so far, the compiler's own assumptions included."""
        import sympy

        env: Any = self.mode.shape_env
        facts = [guard.expr for guard in env.guards]
        facts += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
        facts += [sympy.Eq(symbol, value, evaluate=False) for symbol, value in env.replacements.items()]
        guards = [sizes.from_sympy(fact, self._names.__getitem__) for fact in facts]
        for symbol, name in self._names.items():
            bounds = env.var_to_range[symbol]
            guards.append(("GreaterThan", name, int(bounds.lower)))
            if isinstance(bounds.upper, sympy.Integer):
                guards.append(("LessThan", name, int(bounds.upper)))
        return list(dict.fromkeys(guards))


def _resolve(operand: Operand, symbols: Mapping[str, Any], inputs: list[Any], values: list[Any]) -> Any:
    if type(operand) is not tuple:
        return operand
    kind, *rest = operand
    if kind == "list":
        return [_resolve(item, symbols, inputs, values) for item in rest]
    return sizes.evaluate(rest[0], symbols) if kind == "sym" else (inputs if kind == "in" else values)[rest[0]]


def _merges_heads(program: Program, position: int, first_value: int) -> bool:
    """Whether this op is attention whose result serves only to have each token's heads put side by side."""
    if program.ops[position][0] != "aten.scaled_dot_product_attention.default":
        return False
    result, swapped = ("val", first_value), ("val", first_value + 1)
    match program.ops[position + 1 :]:
        case (("aten.transpose.int", swap, ()), ("aten.reshape.default", (source, shape), ()), *later):
            is_merge = swap == (result, 1, 2) and source == swapped and len(shape[1:]) == 3
            return is_merge and not any(_mentions((later, program.outputs), value) for value in (result, swapped))
    return False


def _mentions(operands: Any, value: Operand) -> bool:
    return type(operands) in (tuple, list) and (operands == value or any(_mentions(o, value) for o in operands))


def _order(tensor: torch.Tensor) -> list[int]:
    """The dimensions that have more than one entry, outermost first."""
    dims = [dim for dim in range(tensor.dim()) if fakes.hint(tensor.shape[dim]) != 1]
    return sorted(dims, key=lambda dim: -fakes.hint(tensor.stride(dim)))


def _restrided(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A copy with the dimensions in `like`'s order. Inductor fuses it away wherever no one can tell."""
    order = sorted(range(like.dim()), key=lambda dim: -fakes.hint(like.stride(dim)))
    back = [order.index(dim) for dim in range(like.dim())]
    return values.permute(order).clone(memory_format=torch.contiguous_format).permute(back)
