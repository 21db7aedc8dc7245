"""Has the linear layers of two streams write into one tensor, so that joining their values for attention is a view."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...ir.program import Program
from ...ir.values import Values, hoisted, operands_of
from ...passes.base import Pass
from ...passes.heads import ATTENTION
from ...passes.joins import CAT, LINEAR
from ...passes.rewrite import Rewriter
from ...private import tree_map_only
from .operators import operator
from .products import joined_linear

# In elements. Attention's fast kernels need each row to start at such a multiple.
_ALIGNMENT = 8
_SCHEMA = "joined_linear(Tensor[] inputs, Tensor[] weights, Tensor[] biases) -> Tensor"


def _result(inputs: list[Tensor], weights: list[Tensor], biases: list[Tensor]) -> Tensor:
    return inputs[0].new_empty(inputs[0].size(0), sum(each.size(1) for each in inputs), weights[0].size(0))


class JoinedLinears(Pass):
    def __call__(self, program: Program) -> Program:
        if not {CAT, LINEAR, ATTENTION} <= {name for name, *_ in program.ops}:
            return program
        for _, layers in _joins(program, values := Values(program)):
            if (side_by_side := hoisted(program, values, sorted(layers))) is not None:
                try:
                    joined = _rewritten(side_by_side)
                except (RuntimeError, ValueError):
                    # A later view relies on the strides that a layer's result had.
                    return program
                return joined if _is_only_read(joined) else program
        return program


def _is_only_read(program: Program) -> bool:
    """Whether the joined tensor stays inside the graph as it was made, so that no view can be told from a copy."""
    values, at = Values(program), [name for name, *_ in program.ops].index("kiln.joined_linear.default")
    return ("val", values.starts[at]) not in set(map(values.owner, program.outputs)).union(*values.writes)


def _joins(program: Program, values: Values) -> Iterator[tuple[int, list[int]]]:
    """Each join of attention's values that only puts the same columns of some layers' results end to end."""
    for name, args, _ in program.ops:
        if name != ATTENTION or (at := values.makers.get(values.owner(args[2]))) is None:
            continue
        if program.ops[at][0] != CAT or len(program.ops[at][1]) != 2:
            continue
        (_, *parts), dim = program.ops[at][1]
        owners = list(map(values.owner, parts))
        layers = [values.makers.get(owner, at) for owner in owners]
        if len(set(layers)) < len(parts) or any(program.ops[each][::2] != (LINEAR, ()) for each in layers):
            continue
        kinds = {
            _columns(
                values.fakes[part], dim, *(values.fakes[each] for each in (owner, *operands_of(program.ops[layer])))
            )
            for part, owner, layer in zip(parts, owners, layers, strict=True)
        }
        if len(kinds) == 1 and None not in kinds:
            yield at, layers


def _columns(part: Tensor, dim: int, whole: Tensor, x: Tensor, weight: Tensor, *bias: Tensor) -> str | None:
    """Which of the columns of `whole` a view has, if it has all of the batch first and all the tokens along `dim`."""
    dim %= part.dim()
    if whole.dim() != 3 or weight.dim() != 2 or not dim or part.dtype != whole.dtype or x.dtype != whole.dtype:
        return None
    width, others = whole.size(2), [each for each in range(1, part.dim()) if each != dim]
    last = part.storage_offset() + sum((part.size(each) - 1) * part.stride(each) for each in others)
    facts = [last < width, width % _ALIGNMENT == 0, whole.stride(1) == width, *(each.dim() == 1 for each in bias)]
    for mine, theirs in ((0, 0), (dim, 1)):
        facts.append(part.size(mine) == whole.size(theirs))
        facts.append(statically_known_true(part.size(mine) == 1) or part.stride(mine) == whole.stride(theirs))
    layout = [(part.size(each), part.stride(each)) for each in others], part.storage_offset(), width, len(bias)
    return repr((layout, whole.dtype)) if all(map(statically_known_true, facts)) else None


def _rewritten(program: Program) -> Program:
    at, layers = next(each for each in _joins(program, Values(program)) if max(each[1]) - min(each[1]) < len(each[1]))
    given: dict[int, list[Any]] = {}
    results: dict[int, Tensor] = {}
    # By the id of what a layer has been said to give: its rows of the one tensor.
    rows: dict[int, Tensor] = {}

    def rule(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        position = rewriter.place[0]
        if position in layers:
            given[position], results[position] = [*args, None][:3], rewriter.predict(name, args, kwargs)
            if position == max(layers):
                inputs, weights, biases = map(list, zip(*map(given.get, layers), strict=True))
                product = operator(_SCHEMA, joined_linear, _result)
                results[at] = product(inputs, weights, [each for each in biases if each is not None])
                parts = results[at].split([each.size(1) for each in inputs], 1)
                rows.update((id(results[layer]), part) for layer, part in zip(layers, parts, strict=True))
            return results[position]
        args, kwargs = tree_map_only(Tensor, lambda each: rows.get(id(each), each), (args, kwargs))
        if position != at:
            result = rewriter.emit(name, args, kwargs)
            return () if result is None else result
        (first, *_), dim = args
        strides = [results[at].stride(0), *first.stride()[1:]]
        strides[dim] = results[at].stride(1)
        return results[at].as_strided(rewriter.predict(name, args, kwargs).shape, strides, first.storage_offset())

    rewriter = Rewriter(program)
    return rewriter.run(rule)
