"""Spells out comfy_kitchen's operators, which Inductor cannot see into, so that they fuse with their neighbours."""

import importlib
from typing import Any

import torch
from torch import Tensor

from ...ir import execute
from ...ir.program import Program
from ...passes.base import Pass
from ...passes.rewrite import replace_operators
from ...private import int_mm

_NORMS = ("adaln", "rms_adaln")
# Their forms that make a new tensor are opened by the tracer, and so are part of a graph's name.
_IN_PLACE = tuple(
    f"{stem}{split}{one}_" for stem in ("apply_rope", "rms_rope") for split in ("", "_split_half") for one in ("", "1")
)
# What `torch._int_mm` takes.
_LEAST_ROWS, _MULTIPLE = 17, 8
_TRITON_HAS_FP8 = (8, 9)


def _name(operator: str) -> str:
    return f"comfy_kitchen.{operator}.default"


def _replaced(program: Program, rules: dict[str, Any]) -> Program:
    return replace_operators(program, rules) if any(name in rules for name, *_ in program.ops) else program


class KitchenElementwise(Pass):
    """With comfy_kitchen's own code in plain torch."""

    def __call__(self, program: Program) -> Program:
        return _replaced(program, {_name(operator): _opened(operator) for operator in (*_NORMS, *_IN_PLACE)})


def _opened(operator: str) -> Any:
    def rule(*args: Any, **kwargs: Any) -> Any:
        plain = getattr(importlib.import_module("comfy_kitchen.backends.eager"), operator.rstrip("_"))
        results = execute.as_values(plain(*args, **kwargs))
        if operator in _NORMS:
            return results[0].to(args[0].dtype)
        for target, result in zip(args, results, strict=False):
            target.copy_(result)
        return ()

    return rule


class QuantisedLayers(Pass):
    """An activation is then quantised by the kernel that makes it."""

    def __call__(self, program: Program) -> Program:
        return _replaced(program, {_name("quantize_fp8"): _quantised_to_fp8, _name("int8_linear"): _int8_linear})


def _quantised_to_fp8(x: Tensor, scale: Tensor, code: int, *later: Any, **named: Any) -> Tensor | None:
    if later or named or scale.numel() != 1 or scale.device != x.device:
        return None
    if not x.is_cuda or torch.cuda.get_device_capability(x.device) < _TRITON_HAS_FP8:
        return None
    dtype = _dtype(code)
    largest = torch.finfo(dtype).max
    return (x.float() * scale.float().reshape(()).reciprocal()).clamp(-largest, largest).to(dtype)


def _int8_linear(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, code: int, *later: Any, **named: Any
) -> Tensor | None:
    """The scaling and the bias go into the kernel that follows.

    The sums take twice the bytes of a result. For a layer that widens, that is more than fusing its input saves.
    """
    outputs, inputs = weight.shape
    if later or named or outputs > inputs or outputs % _MULTIPLE or inputs % _MULTIPLE:
        return None
    if any(each is not None and each.device != x.device for each in (weight, weight_scale, bias)):
        return None
    if x.numel() < _LEAST_ROWS * inputs:
        return None
    rows = x.reshape(-1, inputs).float()
    steps = (rows.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    integers = (rows / steps).round().clamp(-128, 127).to(torch.int8)
    sums = int_mm(integers.contiguous(), weight.contiguous().t())
    result = sums * (steps * weight_scale.float().reshape(-1))
    result = result if bias is None else result + bias.float().reshape(-1)
    return result.to(_dtype(code)).reshape(*x.shape[:-1], outputs)


def _dtype(code: int) -> torch.dtype:
    return importlib.import_module("comfy_kitchen.backends.eager.quantization").DTYPE_CODE_TO_DTYPE[code]  # type: ignore[no-any-return]
