"""Finds the reads of a trace that cannot change unless a dict is written to, a container filled or a class swapped.

Most of a block's reads are of this kind: its layers, their settings and hooks, and the classes and globals that its
code names. `quick_guard.py` watches for those few events, in place of repeating the reads.
"""

import operator
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from .reads import HEAP_TYPE, MISSING, Read, Reads, class_member
from .versions import class_dicts, dict_version

_MODULE = 0
_CONTAINERS = (dict, OrderedDict, list, set)
# How a class takes part in the lookup of a name.
_ABSENT, _VALUE, _FUNCTION, _BINDS, _COMPUTES = range(5)


def _role(kind: type, name: str) -> int:
    member = class_member(kind, name)
    if hasattr(type(member), "__set__") or hasattr(type(member), "__delete__"):
        return _COMPUTES
    if hasattr(type(member), "__get__"):
        return _FUNCTION if type(member) is types.FunctionType else _BINDS
    return _ABSENT if member is MISSING else _VALUE


class StableReads:
    """Reads are named by their index in the reads. This holds no module or tensor.

    A read is in `proven` if its value is still the one that a full match saw, provided that:

    - each of `objects` has the same class, and its `__dict__` has not been written to;
    - none of `dicts`, and no namespace of `classes`, has been written to;
    - each of `empties` is still empty;
    - each of `pinned` is the same dict. They hang on the block itself, whose `__dict__` Kiln writes to at every step.
    """

    def __init__(self, reads: Reads, is_volatile: Callable[[Any], bool]) -> None:
        self._reads, self._is_volatile = reads, is_volatile
        self.proven: set[int] = set()
        self.pinned: set[int] = set()
        self.objects: dict[int, None] = {}
        self.dicts: dict[int, None] = {}
        self.empties: dict[int, None] = {}
        self._own_names: dict[int, set[str]] = {}
        self._roles: dict[tuple[type, str], int] = {}
        for index, read in enumerate(reads.steps):
            if read.parent == _MODULE and read.key != "__dict__" and type(reads.values[index]) is dict:
                self.pinned.add(index)
                self.dicts[index] = None
            elif self._lookup_stands(index, read) and self._value_stands(index):
                self.proven.add(index)
        del self._reads, self._is_volatile
        self.classes = list({kind for kind, _ in self._roles})
        self._own = [self._own_names.get(index, set()) for index in self.objects]
        self._agreed_at: list[int] | None = None

    def namespaces(self) -> list[dict[str, Any]]:
        return class_dicts(self.classes)

    def holds_for(self, objects: list[Any]) -> bool:
        """Whether lookups take the way that they took in the trace, which may have been of another block.

        A class may have gained a property since, or a name may come from `__getattr__` here.
        """
        versions = list(map(dict_version, self.namespaces()))
        if versions != self._agreed_at:
            if any(_role(kind, name) != role for (kind, name), role in self._roles.items()):
                return False
            self._agreed_at = versions
        dicts: list[Any] = list(map(vars, objects))
        return all(dicts) and all(map(operator.le, self._own, map(operator.methodcaller("keys"), dicts)))

    def _lookup_stands(self, index: int, read: Read) -> bool:
        parent, how, key = read
        if parent is None:
            return how == "fixed"
        if parent not in self.proven and parent not in self.pinned:
            return False
        holder = self._reads.values[parent]
        kind = type(holder)
        if how == "own" or (how == "attr" and key == "__mro__" and isinstance(holder, type)):
            # This has the class's bases and their namespaces watched.
            self._note_role(holder, key)
            return self._reads.steps[parent].kind == "fixed"
        if how == "attr":
            return self._class_attribute(parent, key) if isinstance(holder, type) else self._attribute(index, parent)
        if kind is tuple:
            return how in ("len", "item")
        if how in ("len", "keys") and kind in _CONTAINERS and not holder:
            self.empties[parent] = None
        elif (how in ("len", "keys") and kind is dict) or (how == "key" and kind in (dict, OrderedDict)):
            above = self._reads.steps[parent]
            if (above.kind, above.key) != ("attr", "__dict__"):
                self.dicts[parent] = None
        else:
            return False
        return True

    def _attribute(self, index: int, parent: int) -> bool:
        holder, name = self._reads.values[parent], self._reads.steps[index].key
        if parent not in self.objects:
            return False
        if name == "__dict__":
            return True
        role = self._note_role(type(holder), name)
        if role == _COMPUTES:
            return False
        if role == _VALUE or (role == _ABSENT and self._note_role(type(holder), "__getattr__") == _ABSENT):
            return True
        if name in vars(holder):
            self._own_names.setdefault(parent, set()).add(name)
        return name in vars(holder)

    def _class_attribute(self, parent: int, name: str) -> bool:
        kind = self._reads.values[parent]
        # Otherwise the guard would let another class pass in its place.
        is_certain = parent in self._reads.equal or self._reads.steps[parent].kind == "fixed"
        if not is_certain or not self._is_ordinary(type(kind)) or self._note_role(type(kind), name) == _COMPUTES:
            return False
        role = self._note_role(kind, name)
        if role == _ABSENT:
            return self._note_role(type(kind), name) == self._note_role(type(kind), "__getattr__") == _ABSENT
        return role in (_VALUE, _FUNCTION) or type(class_member(kind, name)) is property

    def _value_stands(self, index: int) -> bool:
        reads, value = self._reads, self._reads.values[index]
        kind = type(value)
        if index in reads.equal:
            if kind in _CONTAINERS and not reads.equal[index]:
                self.empties[index] = None
                return True
            # Anything else that is compared by equality is immutable.
            return not isinstance(value, _CONTAINERS)
        if value is MISSING or not kind.__flags__ & HEAP_TYPE or isinstance(value, type | torch.Tensor):
            return True
        can_watch = kind.__weakrefoffset__ and kind.__dictoffset__ and self._is_ordinary(kind) and vars(value)
        if can_watch and not self._is_volatile(value):
            self.objects[index] = None
        return index in self.objects

    def _is_ordinary(self, kind: type) -> bool:
        """Whether its instances look their attributes up in Python's own way."""
        self._note_role(kind, "__getattribute__")
        lookup = class_member(kind, "__getattribute__")
        ordinary = lookup is object.__getattribute__ or lookup is type.__getattribute__
        return ordinary and type(class_member(kind, "__dict__")) is types.GetSetDescriptorType

    def _note_role(self, kind: type, name: str) -> int:
        if (kind, name) not in self._roles:
            self._roles[kind, name] = _role(kind, name)
        return self._roles[kind, name]
