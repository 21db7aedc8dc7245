"""Options that only say which block is being called, such as its index.

A host's block copies them for its patches, and guarding their values would give each block a trace of its own. So the
code gets stand-ins that can only be passed along. If it could have learnt anything from one, the trace is thrown away.
"""

import operator
import types
from typing import Any, NoReturn

from ..guard.reads import Read, Reads
from .bytecode import Line
from .recorder import Recorder

_KINDS = (int, str, tuple)
_OBJECTS_OWN = {"__class__", "__doc__", "__new__", "__init__", "__init_subclass__", "__subclasshook__"}
_METHODS = {name for name in (*dir(int), *dir(str)) if name.startswith("__")} - _OBJECTS_OWN


class Labels:
    def __init__(self, names: frozenset[str], reads: Reads, recorder: Recorder) -> None:
        self._names, self._reads, self._recorder = names, reads, recorder
        # The reads that have given labels, or tuples of them.
        self.given: set[int] = set()
        self.is_touched = self.is_over = False
        # By frame: the empty tables that are hidden from its current line.
        self._hidden: dict[int, dict[str, dict[Any, Any]]] = {}

    def covers(self, read: Read, value: Any) -> bool:
        is_named = read.key in self._names if read.kind == "key" else read.kind == "item" and read.parent in self.given
        return is_named and type(value) in _KINDS and value != ()

    def may_be_known(self) -> bool:
        """Also in the ways that reach no method of a stand-in: `is`, native code's errors, and `"a".__eq__(label)`."""
        reads, watcher = self._reads, self._recorder.watcher
        return bool(self.given) and (
            self.is_touched
            or watcher.met_type_error
            or not watcher.compared.isdisjoint((int, object))
            or not _METHODS.isdisjoint(watcher.namespaces.names | watcher.reflection.fetched)
            or any(_tells(value) for read, value in zip(reads.steps, reads.values, strict=True) if read.kind != "fixed")
        )

    def touch(self, error: type[Exception] = TypeError) -> NoReturn:
        if self.is_over:
            raise error("this stood for a block's label while Kiln traced it")
        self.is_touched = True
        self._recorder.refuse("it asks which block it is")

    def hide_empty_tables(self, frame: types.FrameType, line: Line) -> None:
        """The host looks for its label in an empty dict when there is no patch. An empty tuple asks for no hash."""
        if self.given and line.searched:
            variables = frame.f_locals
            names = (name for name, count in line.searched.items() if line.named[name] == count)
            tables = {name: variables[name] for name in names if type(variables.get(name)) is dict}
            self._hidden[id(frame)] = hidden = {name: table for name, table in tables.items() if not table}
            variables.update(dict.fromkeys(hidden, ()))

    def show_tables(self, frame: types.FrameType) -> None:
        if hidden := self._hidden.pop(id(frame), None):
            frame.f_locals.update(hidden)
            # The line has filled one by another name.
            self.is_touched |= any(hidden.values())


def _tells(value: Any) -> bool:
    """Whether this is a native function that would answer otherwise for a stand-in, without asking it."""
    if type(value) in (types.MethodWrapperType, types.WrapperDescriptorType):
        return value.__objclass__ in _KINDS
    return value is type or value is operator.is_ or value is operator.is_not


def _labels(label: Any) -> Labels:
    return object.__getattribute__(label, "labels")  # type: ignore[no-any-return]


class Label:
    """After the trace it is harmless, for a log's records and walks over the collector's objects may still meet it."""

    __slots__ = ("labels",)

    def __init__(self, labels: Labels) -> None:
        object.__setattr__(self, "labels", labels)

    def __getattribute__(self, name: str) -> Any:
        _labels(self).touch(AttributeError)

    def __repr__(self) -> str:
        return "<a block's label>" if _labels(self).is_over else _labels(self).touch()

    __str__ = __repr__


for _name in _METHODS - vars(Label).keys():
    setattr(Label, _name, lambda label, *args, **kwargs: _labels(label).touch())
