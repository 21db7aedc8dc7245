"""The reads that a trace makes, and what it expects of each. `guard.py` repeats them on later calls."""

import types
import weakref
from collections import defaultdict
from collections.abc import Callable
from operator import getitem
from typing import Any, NamedTuple

import torch

from .. import ranks


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"


MISSING = _Missing()
# In `type.__flags__`: the class was made at run time, as those written in Python are.
HEAP_TYPE = 1 << 9
# The file name of the code that stands in for a function's own while its calls are redirected.
REDIRECTED = "<kiln redirect>"
_NAMED = ("attr", "key", "item", "own", "content")


class LayerKey(weakref.ref[Any]):
    """Finds a layer's entry in a dict, and does not keep the layer alive."""

    __hash__ = weakref.ref.__hash__

    def __eq__(self, other: object) -> bool:
        return other is self or self.stands_for(other)

    def __repr__(self) -> str:
        return "a layer's entry"

    def stands_for(self, layer: Any) -> bool:
        return layer is not None and layer is self()


def own_code(code: types.CodeType) -> types.CodeType:
    """The function's own, for what its `__code__` holds at the moment."""
    if code.co_filename != REDIRECTED:
        return code
    return next(each.code for each in code.co_consts if hasattr(each, "handlers"))  # type: ignore[no-any-return]


def subclass_parts(tensor: Any) -> tuple[Any, ...]:
    """A wrapper tensor, such as a quantised weight, as `((names, context), *inner tensors)`."""
    names, context = tensor.__tensor_flatten__()
    return ((names, context), *(getattr(tensor, name) for name in names))


def class_member(kind: type, name: str) -> Any:
    """As the class or one of its bases holds it, and not bound to anything."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


def _content(cell: types.CellType, _: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


READERS: dict[str, Callable[[Any, Any], Any]] = {
    "attr": lambda holder, name: getattr(holder, name, MISSING),
    "key": lambda holder, key: dict.get(holder, key, MISSING),
    "own": lambda kind, name: kind.__dict__.get(name, MISSING),
    "content": _content,
    "call": lambda function, arguments: function(*arguments[0], **dict(arguments[1])),
    "item": getitem,
    "len": lambda holder, _: len(holder),
    "keys": lambda holder, _: tuple(holder),
    "test": lambda holder, test: test(holder),
    "parts": lambda holder, _: subclass_parts(holder),
}


def layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that decides how a kernel has to read a tensor's memory."""
    signs = tensor.is_conj(), tensor.is_neg()
    return tensor.layout, tensor.shape, tensor.dtype, tensor.device, torch.Tensor.stride(tensor), signs


class Read(NamedTuple):
    """How to get one value from an earlier one. Roots have no parent."""

    parent: int | None
    kind: str
    key: Any


class Reads:
    """Collects reads while a trace runs. A read is named by its index."""

    def __init__(self, *roots: Any) -> None:
        self.steps = [Read(None, "root", None) for _ in roots]
        self.values = list(roots)
        self.types = list(map(type, roots))
        self._known: dict[tuple[Any, ...], int] = {}
        self.equal: dict[int, Any] = {}
        # Those of `equal` that have to be the very object.
        self.identical: set[int] = set()
        self.tensors: dict[int, tuple[Any, ...]] = {}
        self.same: list[tuple[int, int]] = []
        # Groups of reads, in each of which no two give the same object.
        self.distinct: dict[str, list[int]] = defaultdict(list)
        # The reads whose values a call needs afterwards: its inputs, and what it may return or write to.
        self.wanted: set[int] = set()

    def fixed(self, holder: Any) -> int:
        """A root that is the same object on every call: a class, a module's globals, a closure's cell."""
        return self._add(("fixed", id(holder)), Read(None, "fixed", holder), lambda: holder)

    def read(self, parent: int, kind: str, key: Any = None) -> int:
        """The value's type is always guarded. What else is, depends on what is expected of it afterwards."""
        read = Read(parent, kind, key)
        return self._add(read, read, lambda: READERS[kind](self.values[parent], key))

    def has_read(self, parent: int, kind: str, key: Any) -> bool:
        return (parent, kind, key) in self._known

    def _add(self, name: tuple[Any, ...], read: Read, fetch: Callable[[], Any]) -> int:
        if name not in self._known:
            value = fetch()
            self._known[name] = len(self.steps)
            self.steps.append(read)
            self.values.append(value)
            self.types.append(type(value))
        return self._known[name]

    def expect(self, index: int, value: Any) -> None:
        self.types[index] = type(value)
        if value is not None and value is not MISSING:
            self.equal.setdefault(index, value)
            if (isinstance(value, int | float | str) and getattr(value, "__dict__", None)) or ranks.is_group(value):
                # An equal one may carry other attributes, or have other connections.
                self.identical.add(index)

    def expect_identical(self, index: int) -> None:
        value = self.values[index]
        self.expect(index, own_code(value) if isinstance(value, types.CodeType) else value)
        self.identical.add(index)

    def expect_tensor(self, index: int) -> None:
        self.tensors[index] = layout(self.values[index])

    def expect_same(self, index: int, other: int) -> None:
        self.same.append((index, other))

    def expect_distinct(self, group: str, index: int) -> None:
        self.distinct[group].append(index)

    def path(self, index: int) -> str:
        """For messages: `attn1.to_q.weight`, or `patches.attn1_patch.0`."""
        parent, kind, key = self.steps[index]
        if parent is None:
            return key.__qualname__ if isinstance(key, type | types.FunctionType) else ""
        hidden = kind not in _NAMED or key in ("_modules", "_parameters", "_buffers", "__dict__")
        positional = self.steps[parent].parent is None and kind == "item"
        name = "" if hidden else f"argument {key}" if positional else str(key)
        return ".".join(filter(None, (self.path(parent), name)))
