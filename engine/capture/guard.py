"""The signature of a trace: every read that it made, replayed on each call and compared with what it saw."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, repeat
from operator import attrgetter, getitem, is_, itemgetter
from typing import Any, NamedTuple

import torch


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"


MISSING = _Missing()


def subclass_parts(tensor: Any) -> tuple[Any, ...]:
    """A wrapper tensor, such as a quantised weight, as `((names, context), *inner tensors)`."""
    names, context = tensor.__tensor_flatten__()
    return ((names, context), *(getattr(tensor, name) for name in names))


# Each reads one thing from many objects in a single C loop, which is what keeps a guard cheap.
Reader = Callable[[Iterable[Any], Iterable[Any]], Iterable[Any]]
_READERS: dict[str, Reader] = {
    "attr": lambda holders, keys: map(getattr, holders, keys, repeat(MISSING)),
    "key": lambda holders, keys: map(dict.get, holders, keys, repeat(MISSING)),
    "item": lambda holders, keys: map(getitem, holders, keys),
    "len": lambda holders, _: map(len, holders),
    "keys": lambda holders, _: map(tuple, holders),
    "test": lambda holders, tests: (test(holder) for holder, test in zip(holders, tests, strict=True)),
    "parts": lambda holders, _: map(subclass_parts, holders),
}

_describe = attrgetter("shape", "dtype", "device")
_strides = torch.Tensor.stride


class Read(NamedTuple):
    """How to get one value from an earlier one. Roots have no parent."""

    parent: int | None
    kind: str
    key: Any
    depth: int


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Like `itemgetter`, but the result is a tuple for any number of indices."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return lambda values: tuple([values[index] for index in indices])


class Reads:
    """Collects reads while a trace runs. A read is named by its index."""

    def __init__(self, *roots: Any) -> None:
        self.reads = [Read(None, "root", None, 0) for _ in roots]
        self.values = list(roots)
        self._types = list(map(type, roots))
        self._known: dict[tuple[Any, ...], int] = {}
        self._equal: dict[int, Any] = {}
        self._tensors: dict[int, tuple[Any, ...]] = {}
        self._same: list[tuple[int, int]] = []
        self._distinct: list[int] = []
        self._probed: frozenset[str] = frozenset()
        self._lacks_probed: dict[int, bool] = {}

    def fixed(self, holder: Any) -> int:
        """A root that is the same object on every call: a class, a module's globals, a closure's cell."""
        return self._add(("fixed", id(holder)), Read(None, "fixed", holder, 0), lambda: holder)

    def read(self, parent: int, kind: str, key: Any = None) -> int:
        """The value's type is always guarded. What else is, depends on what is expected of it afterwards."""
        read = Read(parent, kind, key, self.reads[parent].depth + 1)
        return self._add((parent, kind, key), read, lambda: next(iter(_READERS[kind]([self.values[parent]], [key]))))

    def _add(self, name: tuple[Any, ...], read: Read, fetch: Callable[[], Any]) -> int:
        if name not in self._known:
            value = fetch()
            self._known[name] = len(self.reads)
            self.reads.append(read)
            self.values.append(value)
            self._types.append(type(value))
        return self._known[name]

    def expect(self, index: int, value: Any) -> None:
        self._types[index] = type(value)
        if value is not None and value is not MISSING:
            self._equal.setdefault(index, value)

    def expect_tensor(self, index: int) -> None:
        tensor = self.values[index]
        self._tensors[index] = (_describe(tensor), _strides(tensor))

    def expect_attributes(self, tensors: Iterable[int], names: frozenset[str]) -> None:
        """Whether each of these tensors carries an attribute with one of the names."""
        self._probed = names
        self._lacks_probed = {index: names.isdisjoint(vars(self.values[index])) for index in tensors}

    def expect_same(self, index: int, other: int) -> None:
        self._same.append((index, other))

    def expect_distinct(self, index: int) -> None:
        self._distinct.append(index)

    def path(self, index: int) -> str:
        """For messages: `attn1.to_q.weight`, or `patches.attn1_patch.0`."""
        parent, kind, key, _ = self.reads[index]
        if parent is None:
            return ""
        hidden = kind not in ("attr", "key", "item") or key in ("_modules", "_parameters", "_buffers", "__dict__")
        positional = self.reads[parent].parent is None and kind == "item"
        name = "" if hidden else f"argument {key}" if positional else str(key)
        return ".".join(filter(None, (self.path(parent), name)))


class Guard:
    """Replays the reads level by level. It holds no module and no tensor."""

    def __init__(self, book: Reads) -> None:
        reads = book.reads

        def level(index: int) -> tuple[int, bool, str]:
            return reads[index].depth, reads[index].kind != "root", reads[index].kind

        order = sorted(range(len(reads)), key=level)
        # Where each read's value stands in the list that `match` returns.
        self.slots = {index: slot for slot, index in enumerate(order)}
        self.reads = [reads[i]._replace(parent=self.slots.get(reads[i].parent)) for i in order]  # type: ignore[arg-type]
        self._fixed = [read.key for read in self.reads if read.kind == "fixed"]
        self._levels = []
        for (depth, kind), members in groupby(self.reads, key=lambda read: (read.depth, read.kind)):
            if depth:
                parents, _, keys, _ = zip(*members, strict=True)
                self._levels.append((_READERS[kind], picker(parents), keys))
        self._types = [book._types[index] for index in order]
        self._pick_plain = self.picker(book._equal)
        self._plain = tuple(book._equal.values())
        self._pick_tensors = self.picker(book._tensors)
        self._descriptions = [description for description, _ in book._tensors.values()]
        self._strides = [strides for _, strides in book._tensors.values()]
        self._pick_same = [self.picker(side) for side in zip(*book._same, strict=True)]
        self._pick_distinct = self.picker(book._distinct)
        self._distinct = len(book._distinct)
        self._pick_probed = self.picker(book._lacks_probed)
        self._lacks, self._lacks_probed = book._probed.isdisjoint, list(book._lacks_probed.values())

    def picker(self, indices: Iterable[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
        return picker([self.slots[index] for index in indices])

    def values(self, *roots: Any) -> list[Any]:
        values = [*roots, *self._fixed]
        for reader, parents, keys in self._levels:
            values += reader(parents(values), keys)
        return values

    def match(self, *roots: Any) -> list[Any] | None:
        """Every value read, or None if any differs from the trace's."""
        try:
            values = self.values(*roots)
            # Types go first, so that `==` never meets a tensor and 1 never passes for 1.0 or True.
            if list(map(type, values)) != self._types or self._pick_plain(values) != self._plain:
                return None
            tensors = self._pick_tensors(values)
            if list(map(_describe, tensors)) != self._descriptions or list(map(_strides, tensors)) != self._strides:
                return None
            if list(map(self._lacks, map(vars, self._pick_probed(values)))) != self._lacks_probed:
                return None
        except Exception:
            # The reads of one call, applied to the differently built arguments of another.
            return None
        if self._pick_same and not all(map(is_, self._pick_same[0](values), self._pick_same[1](values))):
            return None
        return values if len(set(map(id, self._pick_distinct(values)))) == self._distinct else None
