"""Values that are guarded by equality."""

import enum
import sys
import types
from typing import Any

import torch

from .. import ranks
from ..private import OpOverload, OpOverloadPacket
from .reads import HEAP_TYPE, MISSING
from .stand_ins import StandIn

_SCALARS = (
    bool | int | float | complex | str | bytes | range | enum.Enum | type | types.ModuleType
    | types.NoneType | types.EllipsisType | torch.dtype | torch.device | torch.layout | torch.memory_format
)  # fmt: skip
_IMMUTABLE_TYPE = 1 << 8
_STATELESS_CALLABLES = OpOverload | OpOverloadPacket | types.MethodDescriptorType


def is_plain(value: Any) -> bool:
    """Immutable all the way down, so that the trace may use the value itself."""
    # A bare object is a marker, which code tests for by identity.
    if value is MISSING or type(value) is object or isinstance(value, _SCALARS):
        return True
    if type(value) in (tuple, torch.Size, frozenset):
        return all(map(is_plain, value))
    return is_plain((value.start, value.stop, value.step)) if type(value) is slice else ranks.is_layout(value)


def is_leaf(value: Any) -> bool:
    """For torch's walks over arguments, which must not open a proxy."""
    return type(value) not in (tuple, list, dict)


def is_python_class(kind: Any) -> bool:
    """Written in Python, so that it adds no state to its objects but their attributes."""
    if not isinstance(kind, type) or kind.__flags__ & (HEAP_TYPE | _IMMUTABLE_TYPE) != HEAP_TYPE:
        return False
    return not isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def is_stateless_function(value: Any, depth: int = 0) -> bool:
    """A function that closes over no object, so a guard can name it without keeping a model alive."""
    if isinstance(value, types.BuiltinFunctionType):
        return is_plain(value.__self__) or type(value.__self__).__name__ == "PyCapsule"
    if not isinstance(value, types.FunctionType):
        return isinstance(value, _STATELESS_CALLABLES)
    try:
        held = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:
        return False
    held = [item for item in held if item is not value]
    return depth < 4 and all(is_plain(item) or is_stateless_function(unwrapped(item), depth + 1) for item in held)


def is_named_function(value: Any) -> bool:
    """A stateless function at the top of its module, and so the same object from call to call."""
    if not isinstance(value, types.FunctionType):
        return False
    home = getattr(sys.modules.get(value.__module__), "__dict__", {})
    return home.get(value.__qualname__) is value and is_stateless_function(value)


def unwrapped(value: Any) -> Any:
    """The host's own function, where substitutes stand in its place: a dry run's, and a trace's inside that."""
    while type(value) in (types.FunctionType, StandIn) and hasattr(value, "kiln_original"):
        value = value.kiln_original
    return value
