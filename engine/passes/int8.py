"""Linear layers in eight bits, for a program that has the flag.

For an orthogonal H, `x Wᵀ = (x H)(W H)ᵀ`. A Hadamard matrix spreads each outlier over its group of channels, so one
scale for each row is enough on both sides. The weight is quantised at each call, after the host has patched it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ir import execute
from ..ir.program import Program
from ..ir.values import Values, operands_of
from ..private import disable_current_modes, int_mm
from .base import Pass
from .joins import LINEAR
from .rewrite import replace_operators

FLAG = "int8 products"
# Cards that have fp8 arithmetic multiply integers at least as fast.
_IN_FP8 = "aten._scaled_mm_v2.default"
# On trained weights larger groups are no more exact, and take much longer to compile.
GROUP = 16
# With fewer rows or channels, quantising takes longer than the product saves on any card.
_LEAST_ROWS = _LEAST_CHANNELS = 128
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_LEAST, _MOST = 1e-30, 1e37

# Of two int8 matrices.
Product = Callable[[Tensor, Tensor], Tensor]


def float_product(left: Tensor, right: Tensor) -> Tensor:
    """The same sums without integer kernels, which some processors only emulate."""
    return left.float() @ right.float()


def is_approximate(program: Program) -> bool:
    """Whether it is to be computed with fewer bits than it was recorded with."""
    return any(name.startswith("int8 ") for name, _ in program.flags)


class Int8Products(Pass):
    def __init__(self, product: Product = int_mm) -> None:
        self._product = product

    def __call__(self, program: Program) -> Program:
        if not dict(program.flags).get(FLAG):
            return program
        # By id, with the tensor, so that layers which share an input share its integers.
        known: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        values = Values(program)
        written = set().union(*values.writes)
        is_pure = not any(values.owner(args[0]) in written for name, args, _ in program.ops if name == LINEAR)

        def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
            if not takes(x, weight, bias):
                return None
            if id(x) not in known or not is_pure:
                known[id(x)] = x, *quantised(x.reshape(-1, x.size(-1)))
            (_, integers, steps), (weights, weight_steps) = known[id(x)], quantised(weight)
            result = self._product(integers, weights.t()) * steps * (weight_steps.t() / GROUP)
            result = result if bias is None else result + bias.float()
            return result.to(x.dtype).reshape(*x.shape[:-1], weight.size(0))

        def in_fp8(left: Tensor, right: Tensor, *rest: Any, **named: Any) -> Tensor | None:
            if not (found := _fp8_layer(left, right, *rest, **named)):
                return None
            (x, weight, bias), (left_scale, right_scale) = found
            result = linear(
                left.float() * left_scale, right.t().float() * right_scale, bias if bias is None else bias.float()
            )
            return None if result is None else result.to(x.dtype)

        return replace_operators(program, {LINEAR: linear, _IN_FP8: in_fp8})


def _fp8_layer(left: Tensor, right: Tensor, *rest: Any, **named: Any) -> tuple[list[Any], list[Tensor]] | None:
    """For a product with one scale a side: blank operands of the same linear layer, and those scales."""
    given = (
        dict(zip((each.name for each in execute.operator(_IN_FP8)._schema.arguments[2:]), rest, strict=False)) | named
    )
    scales, dtype, bias = [*given["scale_a"], *given["scale_b"]], given["out_dtype"], given["bias"]
    if [each.numel() for each in scales] != [1, 1] or given.get("contraction_dim") or dtype not in _FLOATS:
        return None
    with disable_current_modes():
        x, weight = (torch.empty(shape, dtype=dtype, device="meta") for shape in (left.shape, right.shape[::-1]))
    return ([x, weight, bias], scales) if takes(x, weight, bias) else None


def takes(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if (
        weight.dim() != 2
        or x.dtype not in _FLOATS
        or any(each is not None and each.dtype != x.dtype for each in (weight, bias))
    ):
        return False
    outputs, inputs = weight.shape
    is_large = min(outputs, inputs) >= _LEAST_CHANNELS and math.prod(x.shape[:-1]) >= _LEAST_ROWS
    return bool(is_large and inputs % GROUP == 0 and outputs % 8 == 0 and (bias is None or bias.shape == (outputs,)))


def bare_products(sizes: list[int], dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """To time. Where integers lose even without their quantising, no graph needs building."""
    rows, outputs, inputs = sizes
    floats, integers = (
        [torch.ones(count, inputs, dtype=kind, device=device) for count in (rows, outputs)]
        for kind in (dtype, torch.int8)
    )
    return {"exact": lambda: torch.mm(floats[0], floats[1].t()), "int8": lambda: int_mm(integers[0], integers[1].t())}


def products_in(program: Program) -> list[list[Any]]:
    """The fake operands of each layer that the pass would take."""
    values = Values(program)
    layers = [[values.fakes[each] for each in operands_of(op)] for op in program.ops if op[0] == LINEAR]
    fakes = [{number: each for (of, number), each in values.fakes.items() if of == kind} for kind in ("in", "val")]
    for _, args, kwargs in (op for op in program.ops if op[0] == _IN_FP8):
        given = execute.resolve(("list", *args, ("list", *(value for _, value in kwargs))), {}, *fakes)  # type: ignore[arg-type]
        if found := _fp8_layer(*given[:-1], **dict(zip(dict(kwargs), given[-1], strict=True))):
            layers.append(found[0])
    return [operands for operands in layers if takes(*operands)]


def quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The integers, and each row's step. A row that is not finite has a step that is not, and an infinity its sign."""
    stretches = _rotated(rows)
    largest = functools.reduce(torch.maximum, map(torch.abs, stretches)).amax(1, keepdim=True)
    factor = 127 / largest.clamp(_LEAST, _MOST)
    integers = [(each.clamp(-_MOST, _MOST) * factor).round().to(torch.int8) for each in stretches]
    return torch.cat(integers, 1), largest / 127


def _rotated(rows: Tensor) -> list[Tensor]:
    """Each row is cut into `GROUP` stretches, which Sylvester's matrix of ones and minus ones mixes.

    As separate tensors, so that one thread has a whole group, and the compiler makes one kernel with the producer.
    """
    stretches = [each.float() for each in rows.chunk(GROUP, 1)]
    for _ in range(GROUP.bit_length() - 1):
        pairs = list(zip(stretches[::2], stretches[1::2], strict=True))
        stretches = [first + second for first, second in pairs] + [first - second for first, second in pairs]
    return stretches
