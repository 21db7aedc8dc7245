"""Speeds up the host's conversions of fp8 weights, with the same bits. widen.cpp arrives with the first graph."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from ...private import DispatchKey, DispatchKeySet, TorchDispatchMode

DTYPES = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})
_PLAIN = (Tensor, torch.nn.Parameter)
_WIDER = (torch.float32, torch.bfloat16, torch.float16)
# Which of these arrives depends on whether inference mode is on.
_CONVERSIONS = (torch.ops.aten._to_copy.default, torch.ops.aten.to.dtype)

_library: ctypes.CDLL | None = None


def exists() -> bool:
    return _library is not None


def adopt(library: ctypes.CDLL) -> None:
    global _library
    library.kiln_widen.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 2
    library.kiln_widen.restype = None
    _library = library


@functools.cache
def _table(narrow: torch.dtype, wide: torch.dtype) -> Tensor:
    return torch.arange(256, device="cpu").to(torch.uint8).view(narrow).to(wide)


def _is_narrow(value: Any) -> bool:
    return type(value) in _PLAIN and value.dtype in DTYPES and value.is_cpu


class ByTable(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports Dynamo for this class, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _library and args and _is_narrow(args[0]):
            source, asked = args[0], [*args[1:], *kwargs.values()]
            if func in _CONVERSIONS and len(asked) == 1 and asked[0] in _WIDER and source.is_contiguous():
                result, table = source.new_empty(source.shape, dtype=asked[0]), _table(source.dtype, asked[0])
                addresses = source.data_ptr(), table.data_ptr(), result.data_ptr()
                _library.kiln_widen(*addresses, source.numel(), result.element_size())
                return result
            if func.namespace != "aten" and all(type(v) in _PLAIN for v in asked if isinstance(v, Tensor)):
                # A custom operator that dequantises makes the conversion inside.
                with self:
                    return func.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
        return func(*args, **kwargs)
