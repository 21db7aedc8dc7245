"""comfy_kitchen's int8 linear layer, spelled out so that its arithmetic fuses.

On a GPU that operator is one kernel. On a CPU it transposes the weight at each call and makes a dozen passes over the
activations, which takes longer than the product does.
"""

import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...ir.program import Program, digest

OPERATOR = "comfy_kitchen.int8_linear.default"

_SOURCE = "comfy_kitchen"
# The operator's fifth argument names the result's type.
_FLOAT32_CODE, _HALF_CODES = 0, ((1,), (2,))
_PARAMETERS = "x weight weight_scale bias output_dtype_code convrot convrot_groupsize input_act".split()

# Float32 rows times a layer's weight, by the fastest kernel.
Product = Callable[[Tensor, Tensor], Tensor]


def marked(program: Program) -> Program:
    """A graph stands in for one release of the operator, so after an update it is built and verified anew."""
    is_replaced = any(name == OPERATOR and args[4:5] not in _HALF_CODES for name, args, _ in program.ops)
    if not is_replaced:
        return program
    return program._replace(flags=(*program.flags, (_SOURCE, _source_digest())))


@functools.cache
def _source_digest() -> str:
    import psutil

    files = sorted(file for folder in sys.modules[_SOURCE].__path__ for file in Path(folder).rglob("*.py"))
    # After an update under a running server the files are not what it runs, so its graphs serve no later one.
    started = psutil.Process().create_time()
    is_loaded = not any(started < file.stat().st_mtime < time.time() for file in files)
    return digest(is_loaded or started, *(file.read_bytes() for file in files))


def linear(float_product: Product, integer_product: Product, *args: Any, **kwargs: Any) -> Tensor | None:
    """A call that uses a parameter from a later release keeps the operator."""
    parameters = torch.ops.comfy_kitchen.int8_linear.default._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    for parameter in parameters:
        if parameter.name not in _PARAMETERS:
            value = given.pop(parameter.name, parameter.default_value)
            if not parameter.has_default_value() or isinstance(value, Tensor) or value != parameter.default_value:
                return None
    return _linear(float_product, integer_product, **given)


def _linear(
    float_product: Product,
    integer_product: Product,
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    output_dtype_code: int,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
) -> Tensor | None:
    # In half precision the operator's own roundings decide which integers are multiplied.
    is_float32 = x.dtype == torch.float32 and output_dtype_code == _FLOAT32_CODE
    if not is_float32 or input_act or 0 in (*x.shape, *weight.shape):
        return None
    rows = x.reshape(-1, weight.shape[1])
    if convrot:
        rows = float_product(rows.reshape(-1, convrot_groupsize), _hadamard(convrot_groupsize)).reshape(rows.shape)
    steps = (rows.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    sums = integer_product((rows / steps).round().clamp(-128, 127), weight)
    result = sums * (steps * weight_scale.float().reshape(1, -1))
    result = result if bias is None else result + bias.float().reshape(1, -1)
    return result.reshape(*x.shape[:-1], weight.shape[0])


def _hadamard(size: int) -> Tensor:
    """The regular, orthogonal one. The sign flips for each place where the indices' base-4 digits sum to 3."""
    indices = torch.arange(size, dtype=torch.int32)
    differing = indices[:, None] ^ indices
    matrix = torch.full((size, size), size**-0.5, dtype=torch.float32)
    for shift in range(0, size.bit_length() - 1, 2):
        matrix = torch.where(differing & (3 << shift) == 3 << shift, -matrix, matrix)
    return matrix
