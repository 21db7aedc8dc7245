"""The builtins that take a name or look at a type, as traced code gets them."""

from collections.abc import Callable
from typing import Any

import torch

from ..guard.namespaces import Namespace, Namespaces
from ..guard.reads import MISSING, Reads
from ..guard.stand_ins import StandIns
from ..private import FakeTensor
from .writes import Writes

_NAMES = frozenset({"getattr", "hasattr", "setattr", "delattr", "type", "globals"})


class Reflection:
    def __init__(
        self, reads: Reads, namespaces: Namespaces, writes: Writes, stand_ins: StandIns, type_of: Callable[[Any], type]
    ) -> None:
        self._reads, self._namespaces, self._writes = reads, namespaces, writes
        self._stand_ins, self._type_of = stand_ins, type_of
        self.names = set(_NAMES)
        # The attributes that were set on anything, those that `getattr` was asked for, and those that tensors lack.
        self.stored: set[str] = set()
        self.fetched: set[str] = set()
        self.missed: list[tuple[torch.Tensor, str]] = []

    def install(self, namespace: dict[str, Any], name: str, builtin: Any) -> None:
        if name == "globals":
            self._stand_ins.put(namespace, name, lambda: namespace, lambda: _Globals(self._global, namespace))
        elif name == "type":
            # Here the name means the stand-in, as in `type(kind) is type`.
            def kind_of(*args: Any, **kwargs: Any) -> Any:
                return namespace[name] if (kind := self._type(*args, **kwargs)) is type else kind

            self._stand_ins.put(namespace, name, builtin, kind_of)
        else:
            self._stand_ins.put(namespace, name, builtin, getattr(self, f"_{name}"))

    def note_missing(self, holder: Any, name: str) -> None:
        if issubclass(type(holder), torch.Tensor):
            self.missed.append((holder, name))
        else:
            self._note(holder, name)

    def _note(self, holder: Any, name: str) -> None:
        if id(holder) in self._namespaces.held:
            self._namespaces.guard(holder, name)
        elif not issubclass(type(holder), Namespace) and id(type(holder)) in self._namespaces.held:
            self._namespaces.guard(type(holder), name)

    def _getattr(self, holder: Any, name: str, *default: Any) -> Any:
        self.fetched.add(name)
        if name in ("__dict__", "__class__"):
            self._namespaces.add_names({name}, through_super=False)
        self._note(holder, name)
        try:
            return getattr(holder, name)
        except AttributeError:
            self.note_missing(holder, name)
            if not default:
                raise
            return default[0]

    def _hasattr(self, holder: Any, name: str) -> bool:
        return self._getattr(holder, name, MISSING) is not MISSING

    def _setattr(self, holder: Any, name: str, value: Any) -> None:
        self._writes.check(holder)
        self.stored.add(name)
        setattr(holder, name, value)

    def _delattr(self, holder: Any, name: str) -> None:
        self._writes.check(holder)
        delattr(holder, name)

    def _len(self, value: Any) -> Any:
        """For a generic trace. Python's own would tie the size to its present value."""
        return value.size(0) if type(value) is FakeTensor and value.dim() else len(value)

    def _type(self, *args: Any, **kwargs: Any) -> Any:
        kind = self._type_of(args[0]) if len(args) == 1 else type(*args, **kwargs)
        self._namespaces.hold(kind)
        return kind

    def _global(self, namespace: dict[str, Any], name: str) -> Any:
        self._namespaces.outside.guard(self._reads.read(self._reads.fixed(namespace), "key", name))
        return namespace.get(name, MISSING)


class _Globals:
    """Any other use of `globals()` is an error, which refuses the trace."""

    def __init__(self, read: Callable[[dict[str, Any], str], Any], namespace: dict[str, Any]) -> None:
        self._read, self._namespace = read, namespace

    def get(self, name: str, default: Any = None) -> Any:
        return default if (value := self._read(self._namespace, name)) is MISSING else value

    def __contains__(self, name: str) -> bool:
        return self.get(name, MISSING) is not MISSING

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self.get(name)
