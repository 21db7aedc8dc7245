"""Checks a call's indices and divisors before its graph runs, which might abort on a bad one or wrap it around.

It works from the recorded program, so it covers graphs from any release. What computes an index is run a second time.
On a GPU the verdict stays there as an assertion, which is what torch's own kernels do, and nothing waits for it.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import is_out_of_memory
from ..ir import execute
from ..ir.program import Op, Operand, Program
from ..passes import indices
from ..passes.hazards import Hazard, Survey, operand_of
from ..private import DisableAutocast, assert_async
from ..report.reasons import LeftToHost


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    args: Operand
    kwargs: tuple[tuple[str, Operand], ...] = ()
    # The number of its first result, if later steps may use them.
    start: int | None = None


class IndexCheck:
    """False if the program has nothing to check. What depends on no inputs but `constants` has to pass only once."""

    def __init__(self, program: Program, constants: Container[int]) -> None:
        survey = Survey(program)
        once: list[tuple[int, _Instruction]] = []
        always: list[tuple[int, _Instruction]] = []
        for hazard in survey.hazards:
            if step := _test(survey, hazard):
                inputs = survey.needed_for([(hazard.position, _operands(step))])[1]
                (once if all(number in constants for number in inputs) else always).append((hazard.position, step))
        self._plan, self._later_plan = _plan(survey, once + always), _plan(survey, always)

    def __bool__(self) -> bool:
        return bool(self._plan[0])

    def __call__(self, inputs: Sequence[torch.Tensor]) -> None:
        """Raises LeftToHost, since the host then raises its own error."""
        (steps, written), inputs = self._plan, list(inputs)
        values: Any = {}
        try:
            with DisableAutocast():
                for number in written:
                    inputs[number] = execute.restrided(inputs[number], inputs[number])
                for function, args, kwargs, start in steps:
                    keywords = {key: execute.resolve(operand, {}, inputs, values) for key, operand in kwargs}
                    result = function(execute.resolve(args, {}, inputs, values), keywords)
                    if start is not None:
                        values.update(enumerate(execute.as_values(result), start))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise LeftToHost(None) from None
        self._plan = self._later_plan


def _test(survey: Survey, hazard: Hazard) -> _Instruction | None:
    position, limit = hazard
    name, args, kwargs = survey.program.ops[position]
    if limit is None:
        # The operator itself decides, and its other operands need not be computed for that.
        is_data = [type(a) is tuple and a[0] == "val" and not indices.is_integer(survey.fake(a)) for a in args]
        return _as_step((name, tuple(survey.blank(a) if d else a for a, d in zip(args, is_data, strict=True)), kwargs))
    operand = operand_of(survey.program, position, limit)
    # On a GPU no division fails, and where an index may be negative the graph's own assertion is torch's.
    if not survey.fake(operand).is_cpu and (limit.low != 0 or indices.family(name) == "take_along_dim"):
        return None
    return _Instruction(_require, ("list", operand, limit.low, limit.high))


def _require(args: list[Any], kwargs: dict[str, Any]) -> None:
    tensor, low, high = args
    if 0 in tensor.stride():
        tensor = tensor[tuple(slice(None) if stride else 0 for stride in tensor.stride())]
    if not tensor.is_cpu:
        assert_async((tensor.clamp(low, high) == tensor).all(), "index out of range")
    elif low is None:
        if not tensor.all():
            raise ZeroDivisionError
    else:
        least, most = map(int, tensor.aminmax())
        if least < low or most > high:
            raise IndexError


def _as_step(op: Op, start: int | None = None) -> _Instruction:
    return _Instruction(functools.partial(execute.call, op[0]), ("list", *op[1]), op[2], start)


def _operands(step: _Instruction) -> Operand:
    return (*step.args, *dict(step.kwargs).values())


def _plan(survey: Survey, tests: list[tuple[int, _Instruction]]) -> tuple[list[_Instruction], list[int]]:
    """The steps in the program's order, and the inputs to copy because those may write into them."""
    ops, inputs = survey.needed_for((position, _operands(step)) for position, step in tests)
    steps = [*tests, *((position, _as_step(op, survey.starts[position])) for position, op in ops.items())]
    ordered = [step for _, step in sorted(steps, key=lambda pair: pair[0])]
    return ordered, sorted(inputs.intersection(survey.program.written))
