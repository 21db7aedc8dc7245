"""comfy_kitchen's int8 linear layer, spelled out so that its arithmetic fuses.

On a GPU that operator is one kernel. On a CPU it transposes the weight at each call and makes a dozen passes over the
activations, which takes longer than the product does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

OPERATOR = "comfy_kitchen.int8_linear.default"

_RESULT_TYPES = {0: torch.float32, 1: torch.float16, 2: torch.bfloat16}
_PARAMETERS = "x weight weight_scale bias output_dtype_code convrot convrot_groupsize input_act".split()


def linear(multiply: Callable[[Tensor, Tensor], Tensor], *args: Any, **kwargs: Any) -> Tensor | None:
    """`multiply` is the tuned linear layer. A release whose operator has other parameters keeps its own code."""
    known = [parameter.name for parameter in torch.ops.comfy_kitchen.int8_linear.default._schema.arguments]
    return _linear(multiply, *args, **kwargs) if known == _PARAMETERS[: len(known)] else None


def _linear(
    multiply: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    output_dtype_code: int,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
) -> Tensor | None:
    if output_dtype_code not in _RESULT_TYPES or input_act or 0 in (*x.shape, *weight.shape):
        return None
    rows = x.float().reshape(-1, weight.shape[1])
    if convrot:
        rows = multiply(rows.reshape(-1, convrot_groupsize), _hadamard(convrot_groupsize)).reshape(rows.shape)
    steps = (rows.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    sums = torch._int_mm((rows / steps).round().clamp(-128, 127).to(torch.int8), weight.contiguous().t())
    result = sums.float() * (steps * weight_scale.float().reshape(1, -1))
    result = result if bias is None else result + bias.float().reshape(1, -1)
    return result.to(_RESULT_TYPES[output_dtype_code]).reshape(*x.shape[:-1], weight.shape[0])


def _hadamard(size: int) -> Tensor:
    """The regular, orthogonal one. The sign flips for each place where the indices' base-4 digits sum to 3."""
    indices = torch.arange(size, dtype=torch.int32)
    differing = indices[:, None] ^ indices
    matrix = torch.full((size, size), size**-0.5, dtype=torch.float32)
    for shift in range(0, size.bit_length() - 1, 2):
        matrix = torch.where(differing & (3 << shift) == 3 << shift, -matrix, matrix)
    return matrix
