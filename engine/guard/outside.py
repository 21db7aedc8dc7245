"""Guards the values that traced code holds as they are: those of globals, closures, defaults and classes.

The kinds of value are a closed list, in `Outside._guard_parts`. Any other kind refuses the trace.
"""

import collections
import decimal
import functools
import logging
import operator
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NoReturn, Protocol

import torch

from ..errors import Code
from ..private import DecoratorContextManager, OperatorBase, OpOverloadPacket, VariableFunctions
from .libraries import Role, home_of, is_foreign, role_of
from .plain import is_plain, is_python_class, unwrapped
from .reads import Reads
from .stand_ins import Place

MAX_DEPTH = 16
MAX_ENTRIES = 1024
# Containers of more numbers or strings than this are compared in one go.
_FEW = 32
_NUMBERS_AND_TEXT = frozenset({bool, int, float, str, bytes, type(None)})
CONTAINERS = (dict, list, set, collections.deque)
_READING = frozenset({
    "get", "keys", "values", "items", "copy", "index", "count", "__getitem__", "__contains__", "__reversed__",
    "__len__", "__iter__", "isdisjoint", "issubset", "issuperset", "union", "intersection", "difference",
    "symmetric_difference",
})  # fmt: skip
_WRITING = ("setitem", "delitem", "iadd", "iconcat", "imul", "ior", "iand", "isub", "ixor")
LOCKS = (type(threading.Lock()), type(threading.RLock()))
# Nothing that a block can read of these ever changes.
_IMMUTABLE = (
    OperatorBase, OpOverloadPacket, torch.library.CustomOpDef, torch.finfo, torch.iinfo,
    torch.autocast, DecoratorContextManager,
    type(torch.backends.cuda.matmul), type(VariableFunctions), types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType, types.MemberDescriptorType, types.ClassMethodDescriptorType, types.GenericAlias,
    types.UnionType, types.NotImplementedType, type(collections.namedtuple("Pair", "first").first),  # type: ignore[attr-defined]
    re.Pattern, operator.itemgetter, type(sys.version_info), type(sys.float_info),
    decimal.Decimal, PurePath, *LOCKS,
)  # fmt: skip
_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords", "__dict__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    collections.defaultdict: ("default_factory",),
}
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, types.MappingProxyType)
_SEQUENCES = (tuple, list, collections.deque)
_SETS = (set, frozenset)
_BASES = (object, types.SimpleNamespace, threading.local, weakref.ref, *_FIELDS, *_DICTS, *_SEQUENCES, *_SETS)
# Libraries whose classes keep all their state where it can be read, and change it only where a trace sees that.
_OPEN = ("abc", "argparse", "collections", "collections.abc", "contextlib", "dataclasses", "functools", "typing")


class Holders(Protocol):
    def hold(self, holder: Any) -> None: ...
    def watch_cache(self, place: Place, name: str, function: Any) -> None: ...


class Outside:
    def __init__(self, reads: Reads, refuse: Callable[..., NoReturn], holders: Holders) -> None:
        self._reads, self._refuse, self._holders = reads, refuse, holders
        # The read that first met each object, by the object's id.
        self.objects: dict[int, int] = {}
        # Each container, with its entries as they were.
        self.containers: list[tuple[Any, Any]] = []
        self.growing: list[dict[Any, Any]] = []
        # The thread's id, once the code can ask for it.
        self.thread: int | None = None
        # Whether the trace only looks ahead, so that even what the real call is going to do must not be done yet.
        self.is_ahead = False
        self._guarded: set[int] = set()

    def guard(self, index: int, depth: int = 0) -> None:
        if index in self._guarded:
            return
        self._guarded.add(index)
        reads = self._reads
        value = unwrapped(reads.values[index])
        if depth > MAX_DEPTH:
            self._refuse(f"it reads state that is nested more than {MAX_DEPTH} levels deep ({reads.path(index)})")
        if self.is_ahead and (
            isinstance(value, collections.defaultdict) or (type(value) is LOCKS[0] and value.locked())
        ):
            # A lookup would fill the one, and the real call may be holding the other.
            self._refuse(f"it is too early to use {reads.path(index)}")
        if changes_its_argument(value):
            # No hook sees the call if native code makes it, as a partial does.
            self._refuse(f"it changes global state, or may ({value.__name__})")
        if is_plain(value) or _is_immutable(value):
            self._check_name(value)
            reads.expect(index, value)
            self._holders.hold(value)
        elif isinstance(value, types.FunctionType) or _is_native_function(value):
            self._check_name(value)
            reads.expect(index, value)
            self.objects.setdefault(id(value), index)
            self._holders.hold(value)
            if value is threading.get_ident:
                self.thread = threading.get_ident()
                reads.expect(reads.read(reads.fixed(value), "call", ((), ())), self.thread)
        elif isinstance(value, functools._lru_cache_wrapper):
            self._guard_cache(index, value)
        elif value is not reads.values[index]:
            # A substitute runs in its place, and would be asked for its parts.
            reads.expect(index, value)
            reads.identical.add(index)
        elif type(value) in (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType):
            # Each lookup of a method may make a new one, so its identity tells nothing.
            self._check_name(value)
            if changes_its_owner(value):
                self._refuse(f"it changes global state ({reads.path(index)})")
            if type(value) is not types.MethodType:
                self.guard(reads.read(index, "attr", "__name__"))
            self._guard_parts(index, value, depth + 1)
        elif (first := self.objects.setdefault(id(value), index)) != index:
            reads.expect_same(first, index)
        else:
            self._guard_parts(index, value, depth + 1)

    def is_thread(self, key: Any) -> bool:
        """A dict's entry under it is this thread's alone, so a block may keep what it needs for its next call there."""
        return type(key) is int and key == self.thread

    def _check_name(self, value: Any) -> None:
        """Here and not at the call, which no hook sees if native code makes it, as `map` does."""
        if isinstance(value, types.BuiltinFunctionType | type) and not is_python_class(value):
            home = value.__module__ if isinstance(value, type) else home_of(value)
            if role_of(home, value.__name__) is Role.UNREPEATABLE:
                self._refuse(f"it uses {home}.{value.__name__}, which a graph cannot repeat")
        if value is getattr or value is hasattr or value is setattr or value is globals or value is vars:
            self._refuse(f"it uses {value.__name__} under another name")

    def _guard_cache(self, index: int, function: Any) -> None:
        parent, how, name = self._reads.steps[index]
        self._reads.expect(index, function)
        place = self._reads.values[parent] if parent is not None else None
        if not (isinstance(place, types.CellType) or (how == "key" and self._reads.steps[parent].kind == "fixed")):  # type: ignore[index]
            self._refuse(f"{function.__name__} caches its result")
        self._holders.watch_cache(place, name, function)  # type: ignore[arg-type]

    def _guard_parts(self, index: int, value: Any, depth: int) -> None:
        reads, kind = self._reads, type(value)
        if isinstance(value, torch.Tensor):
            # The recorder refuses it if an operator takes it, but its shape can be read.
            if value.layout is torch.strided and not value.is_nested:
                reads.expect_tensor(index)
            return self._guard_entries(reads.read(index, "attr", "__dict__"), vars(value), depth)
        if isinstance(value, torch.nn.Module):
            self._refuse("it calls foreign code (a module that is not part of the block)", Code.FOREIGN_CODE, value)
        if isinstance(value, logging.Logger):
            reads.expect(index, value)
            return self._hold_cached_methods(kind)
        if (kind.__module__, kind.__name__) == ("torch._dynamo.eval_frame", "DisableContext"):
            # On older torches, each function under `torch.compiler.disable` holds one, which never changes.
            return reads.expect(index, value)
        written = [base for base in kind.__mro__ if is_python_class(base)]
        native = kind.__mro__[len(written) :]
        is_open = all(is_foreign(base.__module__) or base.__module__ in _OPEN for base in written)
        if not is_open or not set(native) <= set(_BASES):
            self._refuse(f"it reads {reads.path(index)}, a {kind.__name__} whose changes cannot be seen")
        names = [name for base in native for name in _FIELDS.get(base, ())]
        names += [
            name for base in written for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType
        ]
        if kind is not types.MethodType and (kind.__dictoffset__ or isinstance(value, threading.local)):
            names.append("__dict__")
        for name in names:
            self.guard(reads.read(index, "attr", name), depth)
        if isinstance(value, collections.defaultdict):
            self.growing.append(value)
        if isinstance(value, weakref.ref):
            self.guard(reads.read(index, "call", ((), ())), depth)
        if isinstance(value, _DICTS + _SEQUENCES + _SETS):
            self._guard_entries(index, value, depth)
        if written:
            # Code may tell two equal objects apart, as a table that has them for keys does.
            reads.expect_distinct("outside", index)
            self._holders.hold(kind)

    def _hold_cached_methods(self, kind: type) -> None:
        # Libraries add such methods to loggers, as `warning_once`.
        for member in vars(kind).values():
            self._holders.hold(getattr(member, "__wrapped__", None))

    def _guard_entries(self, index: int, container: Any, depth: int) -> None:
        reads, is_dict = self._reads, isinstance(container, _DICTS)
        native = next(base for base in type(container).__mro__ if not is_python_class(base))
        if any(getattr(type(container), name) is not getattr(native, name) for name in ("__iter__", "__len__")):
            self._refuse(f"it reads {reads.path(index)}, a {type(container).__name__} whose changes cannot be seen")
        # In one step, since another thread may be writing.
        before = native.copy(container) if hasattr(native, "copy") else container  # type: ignore[attr-defined]
        self.containers.append((container, before))
        if isinstance(container, _SETS) and before:
            keys = reads.read(index, "keys")
            reads.expect(keys, reads.values[keys])
        items = before.values() if is_dict else before
        if type(container) in (dict, list, set) and len(before) > _FEW and {*map(type, items)} <= _NUMBERS_AND_TEXT:
            if native is not set:
                reads.expect(reads.read(index, "test", _order_and_types), _order_and_types(before))
            return reads.expect(index, before)
        if len(before) > MAX_ENTRIES:
            self._refuse(f"it reads {reads.path(index)}, which holds more than {MAX_ENTRIES} objects")
        if isinstance(container, _SEQUENCES):
            self.guard(reads.read(index, "len"))
            for position in range(len(before)):
                self.guard(reads.read(index, "item", position), depth)
            return None
        if is_dict:
            reads.expect(reads.read(index, "keys"), tuple(before))
        else:
            reads.expect(index if type(container) is native else reads.read(index, "test", native), before)
        for key in before:
            if type(key) not in _NUMBERS_AND_TEXT:
                self.guard(reads.fixed(key), depth)
            if is_dict:
                self.guard(reads.read(index, "key" if isinstance(container, dict) else "item", key), depth)


def changes_its_owner(method: Any) -> bool:
    is_native = type(method) in (types.BuiltinFunctionType, types.MethodWrapperType)
    return is_native and issubclass(type(method.__self__), CONTAINERS) and method.__name__ not in _READING


def changes_its_argument(function: Any) -> bool:
    """As `list.append` and `operator.setitem` do."""
    if type(function) is types.MethodDescriptorType:
        return issubclass(function.__objclass__, CONTAINERS) and function.__name__ not in _READING
    if type(function) is types.WrapperDescriptorType:
        return issubclass(function.__objclass__, CONTAINERS) and function.__name__.strip("_") in _WRITING
    is_operator = type(function) is types.BuiltinFunctionType and function.__module__ == "_operator"
    return is_operator and function.__name__ in _WRITING


def _order_and_types(container: Any) -> tuple[Any, ...]:
    """What equality leaves out."""
    kinds = tuple(map(type, container))
    return (*kinds, *container, *map(type, container.values())) if isinstance(container, dict) else kinds


def _is_immutable(value: Any) -> bool:
    home = type(value).__module__
    # Of NumPy's values that leaves scalars, types and functions. Arrays cannot be hashed.
    is_numpys = home in ("numpy", "numpy.dtypes") and type(value).__hash__ is not None
    is_native_enum = type(type(value)).__name__ == "pybind11_type" and hasattr(type(value), "__members__")
    return (
        is_numpys
        or is_native_enum
        or home in ("typing", "typing_extensions", "fractions")
        or isinstance(value, _IMMUTABLE)
    )


def _is_native_function(value: Any) -> bool:
    owner = getattr(value, "__self__", None) if isinstance(value, types.BuiltinFunctionType) else ...
    is_of_a_module = owner is None or isinstance(owner, types.ModuleType | type)
    return is_of_a_module or type(owner).__name__.startswith(("PyCapsule", "pybind11"))
