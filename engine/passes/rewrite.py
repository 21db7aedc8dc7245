"""For passes that are easiest to write in torch: runs a program on fakes, and writes down what a rule does instead."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from ..ir import execute, fakes
from ..ir.program import Op, Operand, Program
from ..private import TorchDispatchMode, disable_current_modes


class Rewriter(TorchDispatchMode):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program
        # The position of the op at hand in the given program, and the number of its first result there.
        self.place = (0, 0)
        self._ops: list[Op] = []
        self._operands: dict[int, Operand] = {}
        # Held, so that no two have the same id.
        self._values: list[Any] = []

    def run(
        self, rule: Callable[[str, list[Any], dict[str, Any]], Any], finish: Callable[[list[Any]], list[Any]] = list
    ) -> Program:
        """`rule` gets each op's name and arguments. It returns the result computed its own way, or else None.

        `finish` gets the outputs, and gives the new ones.
        """

        def apply(position: int, *op: Any) -> Any:
            with self:
                result = rule(*op)
            result = self.emit(*op) if result is None else result
            self.place = position + 1, self.place[1] + len(execute.as_values(result))
            return result

        program = self._program
        # In inference mode torch hands over whole operators, as it does to the tracer.
        with torch.inference_mode():
            self._inputs = inputs = execute.FakeInputs(program)
            self._operands = {id(tensor): ("in", index) for index, tensor in enumerate(inputs.tensors)}
            with inputs.mode:
                outputs = execute.walk(program, inputs.symbols, inputs.tensors, apply)
                with self:
                    outputs = finish(outputs)
        assumptions = tuple(dict.fromkeys((*program.assumptions, *inputs.assumptions())))
        return program._replace(ops=tuple(self._ops), outputs=self.operand(outputs)[1:], assumptions=assumptions)

    def predict(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """An op's result, which the new program cannot use."""
        with disable_current_modes(), self._inputs.mode, fakes.computing(bool(self._inputs.symbols)):
            return execute.call(name, args, kwargs)

    def emit(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Adds an op to the new program."""
        keywords = tuple((key, self.operand(value)) for key, value in kwargs.items())
        self._ops.append((name, self.operand(args)[1:], keywords))
        result = self.predict(name, args, kwargs)
        for value in execute.as_values(result):
            if value is not None:
                self._operands.setdefault(id(value), ("val", len(self._values)))
            self._values.append(value)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fakes.reads_metadata(func):
            return func(*args, **kwargs or {})
        return self.emit(f"{func.namespace}.{func.__name__}", args, kwargs or {})

    def operand(self, value: Any) -> Operand:
        if isinstance(value, torch.Tensor):
            return self._operands[id(value)]
        if isinstance(value, list | tuple):
            return ("list", *map(self.operand, value))
        return self._inputs.operand(value)


def replace_operators(
    program: Program,
    rules: Mapping[str, Callable[..., Any]],
    any_layout: Container[tuple[int, int]] = (),
) -> Program:
    """Later views rely on an operator's own strides, so a rule's result gets those, except at `any_layout`.

    For an operator that has no result, a rule gives an empty tuple.
    """

    def rule(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = rules[name](*args, **kwargs) if name in rules else None
        if not isinstance(result, torch.Tensor) or rewriter.place in any_layout:
            return result
        # What torch would assume in choosing its own kernel does not bind another.
        with result.fake_mode.shape_env.suppress_guards():  # type: ignore[attr-defined]
            own = rewriter.predict(name, args, kwargs)
        return result if fakes.hints(result.stride()) == fakes.hints(own.stride()) else execute.restrided(result, own)

    rewriter = Rewriter(program)
    return rewriter.run(rule)
