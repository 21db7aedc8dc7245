"""Attention in eight bits, by a kernel of another package. Generated code calls `int8_attention` by its name."""

import functools
import importlib
import importlib.util
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir import operators
from ...ir.distance import between
from ...ir.program import Program
from ...ir.values import Values
from ...passes.base import Pass
from ...passes.heads import ATTENTION, merging_attention
from ...passes.rewrite import replace_operators
from ..tuner import Tuner
from .choices import leaves_attention_open
from .operators import operator

# Its value is the package.
FLAG = "int8 attention"
SAGE = "sageattention"
_PACKAGES = ("comfy_kitchen", SAGE)
_SCHEMA = "int8_attention(Tensor q, Tensor k, Tensor v, float? scale, str package) -> Tensor"
# With fewer keys, quantising takes longer than it saves.
_LEAST_KEYS = 1024
_TIMED_HEADS = 8
# A kernel that is further off on noise is broken, or takes its arguments another way.
_MOST_ERROR = 0.1
# SageAttention adds up the values of as many as 128 keys in float16, also for a model in bfloat16.
_LARGEST_VALUE = 256


def int8_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None, package: str) -> Tensor:
    module = importlib.import_module(package)
    if package != SAGE:
        return module.int8_attention(q, k, v, scale=scale).contiguous()
    if torch.cuda.current_stream(q.device) != torch.cuda.default_stream(q.device):
        # It launches on the default stream whichever is current, so it would race with this one, or escape its capture.
        return F.scaled_dot_product_attention(q, k, v, scale=scale).contiguous()
    # Its first release centres the keys in place.
    k = k.clone() if (operators.release_of(SAGE) or "1.").startswith("1.") else k
    return module.sageattn(q, k, v, tensor_layout="HND", sm_scale=scale).contiguous()


def _takes(
    q: Any, k: Any, v: Any, attn_mask: Any = None, dropout_p: float = 0, is_causal: bool = False, **_: Any
) -> bool:
    if attn_mask is not None or dropout_p or is_causal or not q.dim() == k.dim() == v.dim() == 4:
        return False
    is_ordinary = q.shape[:2] == k.shape[:2] and k.shape == v.shape and all(each.stride(3) == 1 for each in (q, k, v))
    return bool(is_ordinary and q.element_size() == 2 and k.size(2) >= _LEAST_KEYS)


class Int8Attention(Pass):
    def __call__(self, program: Program) -> Program:
        def attend(*args: Any, **kwargs: Any) -> Tensor | None:
            if not _takes(*args, **kwargs):
                return None
            kernel = operator(_SCHEMA, int8_attention, lambda q, *_: q.new_empty(q.shape))
            q, k, v = args[:3]
            if package != SAGE:
                return kernel(q, k, v, kwargs.get("scale"), package)
            # Attention is linear in each channel of the values, and a power of two changes no digit.
            steps = (v.abs().amax(2, keepdim=True).float() / _LARGEST_VALUE).clamp(min=1).log2().ceil().exp2()
            return kernel(q, k, v / steps.to(v.dtype), kwargs.get("scale"), package) * steps.to(v.dtype)

        if not (package := dict(program.flags).get(FLAG)):
            return program
        return replace_operators(program, {ATTENTION: attend}, any_layout=merging_attention(program))


def fastest(program: Program, tuner: Tuner) -> str | None:
    """The package whose kernel clearly beats torch's on the program's largest attention, if any does."""
    values = Values(program)

    def given(operand: Any) -> Any:
        return values.fakes.get(operand, operand) if type(operand) is tuple else operand

    calls = ([list(map(given, args)), dict(kwargs)] for name, args, kwargs in program.ops if name == ATTENTION)
    taken = [args[:3] for args, kwargs in calls if _takes(*args, **kwargs)]  # type: ignore[arg-type, index]
    packages = [name for name in _PACKAGES if importlib.util.find_spec(name)]
    if not (taken and packages and leaves_attention_open(program)):
        return None
    largest = max(taken, key=lambda tensors: tensors[0].numel() * tensors[1].size(2))
    q, k, _ = largest
    key = FLAG, q.dtype, q.size(3), q.size(2).bit_length(), k.size(2).bit_length(), *map(_release, packages)
    if (chosen := tuner.recall(key)) is None:
        generator = torch.Generator().manual_seed(0)
        shapes = ((1, min(each.size(1), _TIMED_HEADS), *each.shape[2:]) for each in largest)
        tensors = [torch.randn(shape, generator=generator, device="cpu").to(q.device, q.dtype) for shape in shapes]
        candidates = {"exact": functools.partial(F.scaled_dot_product_attention, *tensors)}
        candidates |= {name: functools.partial(int8_attention, *tensors, None, name) for name in packages}  # type: ignore[call-arg]
        chosen = tuner.choose(key, candidates, lambda result, exact: between(result, exact).whole < _MOST_ERROR)
    return chosen if chosen in packages else None


def _release(package: str) -> tuple[str, str | None]:
    return package, operators.release_of(package)
