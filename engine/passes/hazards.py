"""Finds the operators of a program that may get an integer which they reject, and what computes that integer."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..ir import execute, fakes
from ..ir.program import Op, Operand, Program, tensor_operands
from ..private import DisableAutocast, tree_leaves
from . import indices
from .indices import Limit

# The last result of each is a position along its `dim`.
_POSITIONS = ("argmax", "argmin", "argsort", "sort", "topk", "max", "min", "kthvalue")
# All numbers in their results are in their first argument.
_MOVES = """alias chunk clone contiguous detach expand expand_as flatten flip gather index index_select narrow permute
repeat reshape select slice split split_with_sizes squeeze t to transpose unbind unflatten unsqueeze view""".split()


class Hazard(NamedTuple):
    position: int
    # None if only running the operator can tell.
    limit: Limit | None


class Survey:
    """Runs a program on fakes. `hazards` leaves out what is sure to be in range, such as an expert from `topk`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.hazards: list[Hazard] = []
        # The number of each op's first result.
        self.starts = [0]
        self._values: list[Any] = []
        self._writes: list[set[int]] = []
        # By storage, since a write through one view changes them all.
        self._ranges: dict[int, tuple[int, int]] = {}
        last = max((at for at, (name, *_) in enumerate(program.ops) if indices.may_reject(name)), default=None)
        if last is None:
            return
        with torch.inference_mode(), DisableAutocast():
            self._inputs = inputs = execute.FakeInputs(program)
            inputs.mode.cache_enabled = False
            with inputs.mode, fakes.computing(bool(program.symbols)):
                start = program._replace(ops=program.ops[: last + 1], outputs=())
                execute.walk(start, inputs.symbols, inputs.tensors, self._apply)

    def fake(self, operand: Operand) -> Any:
        return execute.resolve(operand, self._inputs.symbols, self._inputs.tensors, self._values)

    def needed_for(self, wanted: Iterable[tuple[int, Operand]]) -> tuple[dict[int, Op], set[int]]:
        """The ops and the inputs that give each operand its value as the op at that position sees it."""
        wanted, ops = list(wanted), {}
        needed: set[Operand] = set()
        for position in reversed(range(len(self._writes))):
            results = {("val", number) for number in range(*self.starts[position : position + 2])}
            writes = self._writes[position]
            if needed & results or (writes and writes & {fakes.storage_id(self.fake(each)) for each in needed}):
                _, args, kwargs = ops[position] = self._without_templates(self.program.ops[position])
                needed.update(tensor_operands(("list", *args, *dict(kwargs).values())))
            needed.update(each for at, operand in wanted if at == position for each in tensor_operands(operand))
        return ops, {number for kind, number in needed if kind == "in"}

    def blank(self, operand: Operand) -> torch.Tensor:
        """A real tensor that stands for one whose values do not matter. It takes no memory."""
        like = self.fake(operand)
        return torch.zeros((), dtype=like.dtype, device=like.device).expand(fakes.hints(like.shape))

    def _without_templates(self, op: Op) -> Op:
        """In `index.expand_as(x)`, nothing has to compute x."""
        name, args, kwargs = op
        kind = indices.family(name)
        template = 1 if kind.endswith("_as") or name == "aten.to.other" else None
        template = 0 if kind.startswith("new_") or kind.endswith("_like") else template
        return name, tuple(self.blank(arg) if at == template else arg for at, arg in enumerate(args)), kwargs

    def _apply(self, position: int, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if indices.may_reject(name):
            limits = indices.limits(name, args)
            if limits is None and any(map(indices.is_integer, tree_leaves([args, kwargs]))):
                self.hazards.append(Hazard(position, None))
            self.hazards += [Hazard(position, limit) for limit in limits or () if not self._is_kept(limit, args)]
        declared = execute.operator(name)._schema.arguments
        named = {each.name: each.default_value for each in declared} | kwargs
        named |= {each.name: value for each, value in zip(declared, args, strict=False)}
        written = execute.written_by(execute.operator(name), args, kwargs)
        self._writes.append(set(map(fakes.storage_id, written)))
        result = execute.call(name, args, kwargs)
        results = execute.as_values(result)
        known = None if written or not results else self._range_of(indices.family(name), named, results[-1])
        for storage in self._writes[-1]:
            self._ranges.pop(storage, None)
        if known:
            self._ranges[fakes.storage_id(results[-1])] = known
        self._values += results
        self.starts.append(len(self._values))
        return result

    def _range_of(self, kind: str, named: dict[str, Any], result: Any) -> tuple[int, int] | None:
        source = named.get("self")
        if not isinstance(source, torch.Tensor) or getattr(result, "dtype", None) != torch.int64:
            return None
        if kind in _POSITIONS and "dim" in named:
            return 0, fakes.hint(indices.size_along(source, named["dim"])) - 1
        if kind == "remainder" and type(divisor := fakes.hint(named["other"])) is int and divisor > 0:
            return 0, divisor - 1
        if kind in ("clamp", "clip"):
            low, high = fakes.hints([named["min"], named["max"]])
            return (min(low, high), high) if type(low) is type(high) is int else None
        return self._known(source) if kind in _MOVES else None

    def _known(self, tensor: torch.Tensor) -> tuple[int, int] | None:
        return self._ranges.get(fakes.storage_id(tensor)) if tensor.dtype == torch.int64 else None

    def _is_kept(self, limit: Limit, args: list[Any]) -> bool:
        if 0 in fakes.hints(limit.of(args).shape):
            return True
        if not (known := self._known(limit.of(args))):
            return False
        low, high = known
        return low > 0 if limit.low is None else fakes.hint(limit.low) <= low and high <= fakes.hint(limit.high)


def operand_of(program: Program, position: int, limit: Limit) -> Operand:
    operand = program.ops[position][1][limit.argument]
    return operand if limit.item is None else operand[1 + limit.item]
