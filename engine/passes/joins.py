"""Spares the copies that joining and splitting tensors around attention would take."""

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir import execute, fakes
from ..ir.program import Program
from ..ir.values import Values
from .base import Pass
from .heads import merging_attention
from .rewrite import Rewriter

CAT, LINEAR, GELU = "aten.cat.default", "aten.linear.default", "aten.gelu.default"
_SPLIT = "aten.split_with_sizes.default"
_CONVERSIONS = ("aten.to.dtype", "aten.type_as.default")
_RESHAPES = ("aten.reshape.default", "aten.view.default")
# Of queries and keys.
_TOKENS = 2
# In elements. A matmul's fast kernels need each slice of the weight to start at such a multiple.
_ALIGNMENT = 8


class _Parts(NamedTuple):
    whole: Tensor
    parts: list[Tensor]
    is_computed: bool


class JoinedLast(Pass):
    """Queries and keys of two streams are joined after their rotation, which can then fuse with each one's norm.

    Each op on joined tokens is also made on the parts. Attention takes those, which leaves the others dead.
    """

    def __call__(self, program: Program) -> Program:
        known: dict[int, _Parts] = {}

        def rule(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
            if rewriter.place in merging:
                return rewriter.emit(name, [_joined(each, known.get(id(each))) for each in args], kwargs)
            result = rewriter.emit(name, args, kwargs)
            parts = _on_parts(name, args, kwargs, result, known) if rewriter.place < max(merging) else None
            written = set(map(fakes.storage_id, execute.written_by(execute.operator(name), args, kwargs)))
            for key in [key for key, each in known.items() if fakes.storage_id(each.whole) in written]:
                del known[key]
            if parts:
                known[id(result)] = _Parts(result, parts, is_computed=name != CAT)
            return () if result is None else result

        rewriter, merging = Rewriter(program), merging_attention(program)
        last = max(merging, default=(0, 0))[0]
        return rewriter.run(rule) if any(name == CAT for name, *_ in program.ops[:last]) else program


def _joined(whole: Any, known: _Parts | None) -> Any:
    if known is None or not known.is_computed or whole.dim() != 4:
        return whole
    return torch.cat([part.transpose(1, _TOKENS) for part in known.parts], 1).transpose(1, _TOKENS)


def _on_parts(
    name: str, args: list[Any], kwargs: dict[str, Any], result: Any, known: dict[int, _Parts]
) -> list[Tensor] | None:
    """None of them shares memory with a tensor of the given program, or is written to."""
    if name == CAT:
        is_plain = result.dim() == 4 and all(each.dim() == 4 and each.dtype == result.dtype for each in args[0])
        return [each.clone() for each in args[0]] if is_plain and args[1:] in ([_TOKENS], [_TOKENS - 4]) else None
    joined = [known[id(each)] for each in args if id(each) in known]
    if not joined or not isinstance(result, Tensor) or any(isinstance(each, Tensor) for each in kwargs.values()):
        return None
    whole, parts, _ = joined[0]
    if name in _CONVERSIONS:
        return [part.to(result.dtype) for part in parts] if whole is args[0] else None
    if name in _RESHAPES and result.shape[: _TOKENS + 1] == whole.shape[: _TOKENS + 1]:
        return [part.reshape(*part.shape[: _TOKENS + 1], *result.shape[_TOKENS + 1 :]) for part in parts]
    if name == "aten.select.int" and args[1] % whole.dim() > _TOKENS:
        return [part.select(*args[1:]) for part in parts]
    operator, lengths = execute.operator(name), [part.size(_TOKENS) for part in parts]
    if torch.Tag.pointwise not in operator.tags or result.size(_TOKENS) != whole.size(_TOKENS):
        return None
    if any(each.whole.dim() != result.dim() or [p.size(_TOKENS) for p in each.parts] != lengths for each in joined):
        return None

    def split(value: Any) -> list[Any]:
        if id(value) in known:
            return known[id(value)].parts
        dim = value.dim() - result.dim() + _TOKENS if isinstance(value, Tensor) else -1
        return [value] * len(parts) if dim < 0 or value.size(dim) == 1 else list(value.split(lengths, dim))

    if not operator._schema.is_mutable:
        return [operator(*each, **kwargs) for each in zip(*map(split, args), strict=True)]
    # The op has been made on the whole already, which must not show in what the parts read.
    others = [each for each in args[1:] if isinstance(each, Tensor)]
    if whole is not args[0] or fakes.storage_id(whole) in map(fakes.storage_id, others):
        return None
    return [operator(first.clone(), *rest, **kwargs) for first, *rest in zip(*map(split, args), strict=True)]


class SeparateLinears(Pass):
    """A block that runs attention beside its feed-forward does both through two wide layers. This takes them apart.

    Then nothing is joined for the second, and the activation can be the first one's epilogue.
    """

    def __call__(self, program: Program) -> Program:
        put_off: dict[int, list[Any]] = {}

        def is_due(name: str, args: list[Any]) -> bool:
            position, value = rewriter.place
            following = {CAT: LINEAR, LINEAR: _SPLIT}.get(name)
            if not following or values.only_user(value, following) != position + 1 or program.ops[position + 1][2]:
                return False
            if name == CAT:
                return _can_be_added(*args)
            _, (_, (_, *widths), *dim), _ = program.ops[position + 1]
            has_gelu = any(values.only_user(part, GELU) for part in range(*values.starts[position + 1 : position + 3]))
            return has_gelu and dim in ([-1], [args[0].dim() - 1]) and args[1].dim() == 2 and _are_aligned(widths)

        def rule(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
            if earlier := put_off.pop(rewriter.place[0] - 1, None):
                return _sum_of_products(earlier[0], *args[1:]) if name == LINEAR else _products(args[1], *earlier)
            if kwargs or not is_due(name, args):
                return None
            put_off[rewriter.place[0]] = args
            return rewriter.predict(name, args, kwargs)

        names = [name for name, *_ in program.ops]
        if GELU not in names or {(CAT, LINEAR), (LINEAR, _SPLIT)}.isdisjoint(itertools.pairwise(names)):
            return program
        rewriter, values = Rewriter(program), Values(program)
        return rewriter.run(rule)


def _are_aligned(widths: list[Any]) -> bool:
    return all(type(width) is int and width and not width % _ALIGNMENT for width in widths)


def _can_be_added(parts: list[Tensor], dim: int = 0) -> bool:
    """In float16 a partial sum could overflow where the whole does not."""
    if len(parts) != 2 or {part.dtype for part in parts} not in ({torch.bfloat16}, {torch.float32}):
        return False
    is_last = all(part.dim() > 1 and dim % part.dim() == part.dim() - 1 for part in parts)
    return is_last and _are_aligned([fakes.hint(part.size(-1)) for part in parts])


def _sum_of_products(parts: list[Tensor], weight: Tensor, bias: Tensor | None = None) -> Tensor:
    first, second = weight.split([part.size(-1) for part in parts], -1)
    return F.linear(parts[0], first, bias) + F.linear(parts[1], second)


def _products(widths: list[int], x: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    biases = [None] * len(widths) if bias is None else bias.expand(weight.size(0)).split(widths)
    return [F.linear(x, *each) for each in zip(weight.split(widths), biases, strict=True)]
