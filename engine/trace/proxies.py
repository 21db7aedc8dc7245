"""The objects that a traced block sees in place of the real ones. Each reports its reads to a `ProxyFactory`."""

import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Protocol

from torch import nn

from ..guard.reads import MISSING
from .refusal import Uncapturable

_WRITERS = ("__setitem__", "__delitem__", "__ior__", "pop", "setdefault", "update")


class Source(Protocol):
    def attribute(self, proxy: Any, name: str) -> Any: ...
    def entry(self, index: int, key: Any) -> Any: ...
    def has_entry(self, index: int, key: Any) -> bool: ...
    def keys(self, index: int) -> tuple[Any, ...]: ...
    def takes_setting(self, proxy: Any, name: str, value: Any) -> bool: ...
    def is_key(self, value: Any) -> bool: ...
    def note_comparison(self) -> None: ...
    def refuse(self, text: str) -> NoReturn: ...


class TrackedDict(MutableMapping[Any, Any]):
    """Guards only the keys that are asked for. Writes land in `changes`, never in the real dict.

    It is a dict to `isinstance` alone. Native code would read a true one's own entries, and find none.
    """

    _source: Source
    _index: int
    _kind: type
    changes: dict[Any, Any]
    # To be applied before `changes`, so that a key that was taken out and put back goes to the end.
    removals: dict[Any, Any]

    def __init__(self, source: Source, index: int, kind: type) -> None:
        own = object.__getattribute__(self, "__dict__")
        own.update(_source=source, _index=index, _kind=kind, changes={}, removals={})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __getitem__(self, key: Any) -> Any:
        value = self.changes[key] if key in self.changes else self._source.entry(self._index, key)
        if value is MISSING:
            if hasattr(self._kind, "__missing__"):
                self._source.refuse("it fills a dictionary's missing keys")
            raise KeyError(key)
        return value

    def __getattr__(self, name: str) -> Any:
        # Configuration dicts offer their keys as attributes too.
        if name.startswith("__"):
            raise AttributeError(name)
        return self._source.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._source.refuse(f"it keeps state between calls in {self._kind.__name__}.{name}")

    def __contains__(self, key: Any) -> bool:
        if key in self.changes:
            return self.changes[key] is not MISSING
        return self._source.has_entry(self._index, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if any(isinstance(getattr(self._kind, name, None), types.FunctionType) for name in _WRITERS):
            self._source.refuse(f"it writes to a {self._kind.__name__}, which has its own way to store things")
        if self.changes.get(key) is MISSING:
            self.removals[key] = self.changes.pop(key)
        self.changes[key] = value

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self[key] = MISSING

    def __iter__(self) -> Iterator[Any]:
        keys = {key: None for key in self._source.keys(self._index) if key not in self.removals} | self.changes
        return (key for key, value in keys.items() if value is not MISSING)

    def __reversed__(self) -> Iterator[Any]:  # type: ignore[override]
        return reversed(list(iter(self)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __eq__(self, other: object) -> bool:
        if isinstance(self, OrderedDict) and isinstance(other, OrderedDict) and list(self) != list(other):
            return False
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __or__(self, other: Any) -> Any:
        return self._joined(self, other)

    def __ror__(self, other: Any) -> Any:
        return self._joined(other, self)

    def _joined(self, left: Any, right: Any) -> dict[Any, Any]:
        for kind in (left.__class__, right.__class__):
            if any(getattr(kind, name, None) is not getattr(dict, name) for name in ("__or__", "__ror__")):
                self._source.refuse(f"it joins a dictionary and a {kind.__name__}")
        return {**left, **right}

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr({**self})

    def copy(self) -> "TrackedDict":
        made = TrackedDict(self._source, self._index, self._kind)
        made.changes.update(self.changes)
        made.removals.update(self.removals)
        return made

    __copy__ = copy

    def popitem(self) -> NoReturn:
        self._source.refuse("it takes the last entry out of a dictionary")


class ReorderedSet(set[Any]):
    """For a set whose copy has come out in another order."""

    source: Source

    def __iter__(self) -> NoReturn:
        self.source.refuse("it goes through a set whose order a copy does not keep")

    pop = __iter__


class Foreign:
    """Something that a block may pass along or test for, but that ends the trace when it is used."""

    def __init__(self, kind: type, refuse: Callable[[], NoReturn]) -> None:
        object.__setattr__(self, "_state", (kind, refuse))

    def __getattribute__(self, name: str) -> Any:
        kind, refuse = object.__getattribute__(self, "_state")
        return kind if name == "__class__" else refuse()

    def __bool__(self) -> bool:
        kind, refuse = object.__getattribute__(self, "_state")
        return refuse() if hasattr(kind, "__bool__") or hasattr(kind, "__len__") else True

    def _use(self, *args: Any, **kwargs: Any) -> Any:
        object.__getattribute__(self, "_state")[1]()

    __setattr__ = __eq__ = __hash__ = __iter__ = __len__ = __getitem__ = __contains__ = _use
    __str__ = __repr__ = __format__ = __float__ = __index__ = __setitem__ = __neg__ = _use
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _use
    __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = __next__ = _use


class ForeignCallable(Foreign):
    __call__ = Foreign._use


class FunctionProxy:
    """For a function that closes over objects."""

    def __init__(self, source: Source, index: int) -> None:
        object.__setattr__(self, "_state", (source, index))

    def __getattribute__(self, name: str) -> Any:
        source, index = object.__getattribute__(self, "_state")
        return types.FunctionType if name == "__class__" else source.functions.attribute(index, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        source, index = object.__getattribute__(self, "_state")
        return source.functions.call(index, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__getattribute__(self, "_state")[0].refuse(f"it keeps state between calls in a function's {name}")

    def __eq__(self, other: object) -> Any:
        object.__getattribute__(self, "_state")[0].note_comparison()
        return NotImplemented

    def __hash__(self) -> int:
        object.__getattribute__(self, "_state")[0].refuse("it looks up a function in a table of its own")
        raise AssertionError


class _Unannounced:
    """Comes first among a proxy's bases, since the real class's `__init_subclass__` may keep a registry."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


# Weak values, because a subclass keeps its base alive and some hosts define layer classes for each model.
_proxy_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def object_proxy(source: Source, real: Any, paused: Callable[[], AbstractContextManager[None]]) -> Any:
    """An instance of a subclass of the object's class that has no state: every attribute comes from `source`."""
    kind: type = type(real)
    proxy_class = _proxy_classes.get(id(kind))
    if proxy_class is None:
        members = {
            "__getattribute__": _get_attribute,
            "__getattr__": _missing_attribute,
            "__setattr__": _set_attribute,
            "__delattr__": _set_attribute,
            "__del__": lambda self: None,
            "__module__": kind.__module__,
        }
        members["__hash__"] = _hash if kind.__hash__ is object.__hash__ else kind.__hash__
        if kind.__eq__ is object.__eq__:
            members["__eq__"] = _equals
        # This runs the metaclass, which is not the block's own code.
        with paused():
            proxy_class = _proxy_classes[id(kind)] = type(kind)(kind.__name__, (_Unannounced, kind), members)
        # A metaclass may have wrapped or added members, and the real class's are wanted.
        for name in vars(proxy_class).keys() - members.keys():
            if not name.startswith("_"):
                type.__delattr__(proxy_class, name)
    proxy: Any = object.__new__(proxy_class)
    object.__setattr__(proxy, "kiln_source", source)
    object.__setattr__(proxy, "kiln_hash", object.__hash__(real))
    return proxy


def _get_attribute(proxy: Any, name: str) -> Any:
    if name == "__class__":
        return type(proxy).__bases__[1]
    return _source_of(proxy).attribute(proxy, name)


def _hash(proxy: Any) -> int:
    """The real object's. Only a layer may be a key, since a global table that has a layer in it ends the trace."""
    if not _is_torchs(sys._getframe(1)) and not _source_of(proxy).is_key(proxy):
        _refuse(proxy, f"it looks up a {type(proxy).__name__} in a table of its own")
    return object.__getattribute__(proxy, "__dict__").get("kiln_hash", 0)  # type: ignore[no-any-return]


def _equals(proxy: Any, other: Any) -> Any:
    _source_of(proxy).note_comparison()
    is_real = issubclass(type(other), nn.Module) and object.__hash__(other) == object.__getattribute__(
        proxy, "kiln_hash"
    )
    if is_real and not _is_torchs(sys._getframe(1)):
        _refuse(proxy, f"it looks up a {type(proxy).__name__} in a table of its own")
    return NotImplemented


def _is_torchs(frame: types.FrameType) -> bool:
    """Torch walks a module's children with a set."""
    return str(frame.f_globals.get("__name__")).startswith("torch.")


def _missing_attribute(proxy: Any, name: str) -> Any:
    raise AttributeError(f"{type(proxy).__name__!r} object has no attribute {name!r}")


def _set_attribute(proxy: Any, name: str, *value: Any) -> None:
    source = object.__getattribute__(proxy, "__dict__").get("kiln_source")
    if value and source and source.takes_setting(proxy, name, *value):
        return
    _refuse(proxy, f"it keeps state between calls in {type(proxy).__name__}.{name}")


def _refuse(proxy: Any, reason: str) -> NoReturn:
    """Through the source, which remembers the refusal even if the model's code swallows the exception."""
    _source_of(proxy).refuse(reason)


def _source_of(proxy: Any) -> Source:
    try:
        return object.__getattribute__(proxy, "kiln_source")  # type: ignore[no-any-return]
    except AttributeError:
        raise Uncapturable("it makes a new object of a class that it was given") from None
