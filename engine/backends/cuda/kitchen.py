"""Spells out comfy_kitchen's operators, which Inductor cannot see into, so that they fuse with their neighbours."""

import importlib
from typing import Any

import torch
from torch import Tensor

from ...ir import execute, operators
from ...ir.program import Program
from ...ir.values import Values
from ...passes.base import Pass
from ...passes.rewrite import replace_operators
from ...private import int_mm
from ..tuner import Tuner

_NORMS = ("adaln", "rms_adaln")
# Their forms that make a new tensor are opened by the tracer, and so are part of a graph's name.
_IN_PLACE = tuple(
    f"{stem}{split}{one}_" for stem in ("apply_rope", "rms_rope") for split in ("", "_split_half") for one in ("", "1")
)
# What `torch._int_mm` takes.
_LEAST_ROWS, _MULTIPLE = 17, 8
_TRITON_HAS_FP8 = (8, 9)
# The flag of a program whose int8 layers stay comfy_kitchen's.
OWN_KERNEL = "kitchen's int8 kernel"
_TIMED_ROWS = 4096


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
        int8 = {} if dict(program.flags).get(OWN_KERNEL) else {_name("int8_linear"): _int8_linear}
        return _replaced(program, {_name("quantize_fp8"): _quantised_to_fp8} | int8)


def may_be_faster(program: Program, tuner: Tuner) -> bool:
    """Whether comfy_kitchen's int8 layer beats what is left of `_int8_linear` when all else has fused away."""
    layers = [op for op in program.ops if op[0] == _name("int8_linear")]
    values = Values(program) if layers else None
    calls: list[Any] = [
        ([values.fakes.get(each, each) for each in args], dict(kwargs)) for _, args, kwargs in layers if values
    ]
    if not (taken := [args for args, kwargs in calls if _is_spelled_out(*args, **kwargs)]):
        return False
    x, weight, scale, _, code = max(taken, key=lambda args: args[0].numel() * len(args[1]))
    rows = min(x.numel() // x.size(-1), _TIMED_ROWS)
    key = OWN_KERNEL, x.dtype, rows.bit_length(), *weight.shape, operators.release_of("comfy_kitchen")
    if (chosen := tuner.recall(key)) is None:
        kinds = ((rows, x.size(-1)), x.dtype), ((rows, x.size(-1)), torch.int8), (weight.shape, torch.int8)
        floats, integers, matrix = (torch.ones(shape, dtype=dtype, device=x.device) for shape, dtype in kinds)
        steps, own = torch.ones(scale.shape, dtype=scale.dtype, device=x.device), execute.operator(_name("int8_linear"))
        candidates = {
            "fused": lambda: int_mm(integers, matrix.t()).to(x.dtype),
            "own": lambda: own(floats, matrix, steps, None, code),
        }
        chosen = tuner.choose(key, candidates, lambda *_: True)
    return chosen == "own"


def _quantised_to_fp8(x: Tensor, scale: Tensor, code: int, *later: Any, **named: Any) -> Tensor | None:
    if later or named or scale.numel() != 1 or scale.device != x.device:
        return None
    if not x.is_cuda or torch.cuda.get_device_capability(x.device) < _TRITON_HAS_FP8:
        return None
    dtype = _dtype(code)
    largest = torch.finfo(dtype).max
    return (x.float() * scale.float().reshape(()).reciprocal()).clamp(-largest, largest).to(dtype)


def _is_spelled_out(x: Tensor, weight: Tensor, scale: Tensor, bias: Any, code: int, *later: Any, **named: Any) -> bool:
    """The sums take twice the bytes of a result. For a layer that widens, that is more than fusing its input saves."""
    outputs, inputs = weight.shape
    if later or named or outputs > inputs or outputs % _MULTIPLE or inputs % _MULTIPLE:
        return False
    if any(each is not None and each.device != x.device for each in (weight, scale, bias)):
        return False
    return not x.numel() < _LEAST_ROWS * inputs


def _int8_linear(*args: Any, **kwargs: Any) -> Tensor | None:
    """The scaling and the bias go into the kernel that follows."""
    if not _is_spelled_out(*args, **kwargs):
        return None
    x, weight, weight_scale, bias, code = args
    outputs, inputs = weight.shape
    rows = x.reshape(-1, inputs).float()
    steps = (rows.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    integers = (rows / steps).round().clamp(-128, 127).to(torch.int8)
    sums = int_mm(integers.contiguous(), weight.contiguous().t())
    result = sums * (steps * weight_scale.float().reshape(-1))
    result = result if bias is None else result + bias.float().reshape(-1)
    return result.to(_dtype(code)).reshape(*x.shape[:-1], outputs)


def _dtype(code: int) -> torch.dtype:
    return importlib.import_module("comfy_kitchen.backends.eager.quantization").DTYPE_CODE_TO_DTYPE[code]  # type: ignore[no-any-return]
