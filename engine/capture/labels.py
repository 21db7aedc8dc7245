"""Options that only say which block is being called, such as its index.

A host's block copies them for its patches, and guarding their values would give each block a trace of its own. So the
code gets stand-ins that can only be passed along. If it could have learnt anything from one, the trace is thrown away.
"""

import sys
import types
from typing import Any, NoReturn

from .bytecode import searched_variable
from .reads import Read
from .recorder import Recorder

_OBJECTS_OWN = {"__class__", "__doc__", "__new__", "__init__", "__init_subclass__", "__subclasshook__"}
_METHODS = {name for name in (*dir(int), *dir(str)) if name.startswith("__")} - _OBJECTS_OWN


class Labels:
    def __init__(self, names: frozenset[str], recorder: Recorder) -> None:
        self._names, self._recorder = names, recorder
        # The reads that have given labels, or tuples of them.
        self.given: set[int] = set()
        self.is_touched = False

    def covers(self, read: Read, value: Any) -> bool:
        is_named = read.key in self._names if read.kind == "key" else read.kind == "item" and read.parent in self.given
        return is_named and (type(value) in (int, str) or (type(value) is tuple and bool(value)))

    @property
    def may_be_known(self) -> bool:
        """Also in the ways that reach no method of a stand-in: `is`, native code's errors, and `"a".__eq__(label)`."""
        watcher = self._recorder.watcher
        by_identity = not watcher.compared.isdisjoint((int, object))
        by_name = not _METHODS.isdisjoint(watcher.namespaces.names)
        return bool(self.given) and (self.is_touched or by_identity or by_name or watcher.met_type_error)

    def end_trace(self) -> NoReturn:
        self.is_touched = True
        self._recorder.refuse("it asks which block it is")

    def is_searched_for_in_vain(self, frame: types.FrameType) -> bool:
        """Whether the frame is at `key in table` with an empty table, as the host's is with no patch to look up."""
        name = self._recorder.unwatched(searched_variable, frame.f_code, frame.f_lasti)
        table = frame.f_locals.get(name) if name else None
        return type(table) is dict and not table


class _Opaque:
    __slots__ = ("labels",)


def _labels(label: Any) -> Labels:
    return object.__getattribute__(label, "labels")  # type: ignore[no-any-return]


for _name in _METHODS:
    setattr(_Opaque, _name, lambda label, *args, **kwargs: _labels(label).end_trace())


class Label(_Opaque):
    __slots__ = ()

    def __init__(self, labels: Labels) -> None:
        object.__setattr__(self, "labels", labels)

    def __getattribute__(self, name: str) -> Any:
        if name != "__class__":
            _labels(self).end_trace()
        # No error, since code that walks the collector's objects may ask this after the trace.
        _labels(self).is_touched = True
        return Label

    def __hash__(self) -> int:
        return 0 if _labels(self).is_searched_for_in_vain(sys._getframe(1)) else _labels(self).end_trace()
