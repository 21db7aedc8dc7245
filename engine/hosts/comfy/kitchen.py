"""Traces comfy_kitchen's registered operators in place of the functions that launch the same kernels directly."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import comfy.model_management
import torch

from ...guard.plain import unwrapped
from ...trace.host import Substitute

_PACKAGE = "comfy_kitchen"
_TWO_STAGES = "prequantize_int8_attention", "int8_attention_from_prequantized"


class _Attention(NamedTuple):
    """Stands for the quantised queries, keys and values."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def substitutes() -> list[Substitute]:
    kitchen, found = sys.modules.get(_PACKAGE), []
    if _is_own(kitchen, "int8_linear") and hasattr(torch.ops.comfy_kitchen, "int8_linear"):
        found.append(Substitute(kitchen, "int8_linear", _int8_linear(unwrapped(kitchen.int8_linear)), is_newer=True))  # type: ignore[union-attr]
    if all(_is_own(kitchen, name) for name in (*_TWO_STAGES, "int8_attention")):
        attend = kitchen.int8_attention  # type: ignore[union-attr]
        stages = lambda *args, **kwargs: _Attention(args, kwargs), lambda held: attend(*held.args, **held.kwargs)
        found += [Substitute(kitchen, name, stage) for name, stage in zip(_TWO_STAGES, stages, strict=True)]
    return found


def _is_own(kitchen: Any, name: str) -> bool:
    """A pack may have put a kernel of its own there."""
    home = getattr(unwrapped(getattr(kitchen, name, None)), "__globals__", {}).get("__name__", "")
    return bool(home.partition(".")[0] == _PACKAGE)


def _int8_linear(own: Callable[..., Any]) -> Callable[..., Any]:
    def linear(*args: Any, **kwargs: Any) -> Any:
        operator = torch.ops.comfy_kitchen.int8_linear.default
        given = inspect.signature(own).bind(*args, **kwargs).arguments
        codes = sys.modules[f"{_PACKAGE}.backends.eager.quantization"].DTYPE_TO_CODE
        given["output_dtype_code"] = codes[given.pop("out_dtype", None) or torch.bfloat16]
        # On a CPU the function is plain torch, which fuses.
        if comfy.model_management.is_device_cpu(given["x"].device) or not given.keys() <= {
            each.name for each in operator._schema.arguments
        }:
            return own(*args, **kwargs)
        return operator(**{"bias": None, **given})

    return linear
