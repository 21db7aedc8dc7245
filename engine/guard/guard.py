"""The signature of a trace: repeats its reads on each call, and compares them with what it saw.

A block makes hundreds of reads, and on a GPU all its work takes about a millisecond. So they are written out as one
function with no loops. Its source holds no values but attribute names and keys, and equal blocks share it.
"""

import functools
import keyword
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import itemgetter
from types import CodeType
from typing import Any

from torch.nn import Parameter

from .. import settings
from ..private import TensorGuards
from .listing import Listing
from .reads import HEAP_TYPE, MISSING, READERS, Reads, layout, own_code
from .shared_reads import SharedReads
from .stable_reads import StableReads

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Two equal values of these types may still differ.
_LOOSE = frozenset({tuple, float, frozenset, range, slice})


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Like `itemgetter`, but the result is a tuple for any number of indices."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return lambda values: tuple([values[index] for index in indices])


class Guard:
    """`match(*roots)` gives the values that the call needs, or None if a read differs. It holds no module or tensor."""

    def __init__(
        self, reads: Reads, used: Iterable[int] = (), is_volatile: Callable[[Any], bool] = lambda _: True
    ) -> None:
        """The last two are for quick guards: the reads that a call uses, beside tensors, and what not to watch."""
        self.stable = stable = StableReads(reads, is_volatile)
        kept = {index for index, read in enumerate(reads.steps) if read.kind == "root"} | reads.wanted
        kept |= {*reads.tensors, *chain(*reads.same, *reads.distinct.values())}
        kept |= {read.parent for read in reads.steps if read.parent is not None}
        kept |= {*stable.objects, *stable.dicts, *stable.empties}
        # Where each of those reads has its value in the list that `match` returns. Parents come first.
        self.slots = {index: slot for slot, index in enumerate(sorted(kept))}
        self.reads = [reads.steps[i]._replace(parent=self.slots.get(reads.steps[i].parent)) for i in self.slots]  # type: ignore[arg-type]
        self.dtypes = {dtype for _, _, dtype, *_ in reads.tensors.values()}
        self.parameters = {slot for index, slot in self.slots.items() if reads.types[index] is Parameter}
        writer = _Writer(reads, self.slots, SharedReads(reads, stable, kept))
        self.match = _function(writer.source(), writer.constants)
        # Only for a dump, since it holds every read.
        self.listing = Listing(reads) if settings.dump_dir() else None
        writer = _RestWriter(reads, self.slots, stable, used)
        self._rest = sys.intern(writer.source()), writer.constants
        groups = stable.objects, stable.dicts, stable.empties
        self._watched = [[self.slots[index] for index in group] for group in groups]

    @functools.cached_property
    def match_rest(self) -> Callable[..., list[Any] | None]:
        """`match` without the reads that a quick guard vouches for. It takes that one's objects and dicts first."""
        return _function(*self._rest)

    def watched(self, values: list[Any]) -> tuple[list[Any], ...]:
        """The objects, dicts and empty containers that a quick guard has to watch."""
        return tuple([values[slot] for slot in group] for group in self._watched)


def _is_alike(value: Any, expected: Any) -> bool:
    """For values of one type, where `==` would let (1,) pass for (1.0,), or 0.0 for -0.0."""
    if type(value) in (range, slice):
        return _is_alike((value.start, value.stop, value.step), (expected.start, expected.stop, expected.step))
    if type(value) is frozenset:
        return _is_alike(tuple(value), tuple(expected))
    if type(value) is tuple:
        kinds = list(map(type, value))
        if kinds != list(map(type, expected)):
            return False
        if _LOOSE.isdisjoint(kinds):
            return bool(value == expected)
        return all(map(_is_alike, value, expected))
    return bool(value == expected) and (type(value) is not float or bool(value) or str(value) == str(expected))


class _Layouts:
    """Whether tensors have the layouts that the trace saw."""

    def __init__(self, expected: tuple[Any, ...]) -> None:
        self._expected = expected
        # Torch's own check is many times faster. It also compares what does not matter here, so only its yes counts.
        self.like_the_last: Callable[..., bool] = lambda *tensors: False

    def compare(self, *tensors: Any) -> bool:
        if tuple(map(layout, tensors)) != self._expected:
            return False
        self.like_the_last = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return True


# Shared, because a step's time goes into fetching such things from memory.
_layouts = functools.lru_cache(64)(_Layouts)


class _Writer:
    _parameters = "constants"

    def __init__(self, reads: Reads, slots: dict[int, int], shared: SharedReads | None = None) -> None:
        self._reads, self._slots, self._shared = reads, slots, shared
        self._constant_names: dict[int, str] = {}
        self.constants: list[Any] = []

    def source(self) -> str:
        reads, shared = self._reads, self._shared.indices if self._shared else []
        lines = [line for index in sorted({*range(len(reads.steps))} - {*shared}) for line in self._read(index)]
        if shared:
            watch = self._constant(self._shared)
            section = [line for index in shared for line in self._read(index)]
            section = [f"before = {watch}.before()", *section, f"{watch}.passed(before)"]
            lines += [f"if not {watch}.stand():", *(f"  {line}" for line in section)]
        same = (pair for pair in reads.same if not all(map(self._is_proven, pair)))
        differences = [f"{self._name(index)} is not {self._name(other)}" for index, other in same]
        for group in reads.distinct.values():
            if len(group) > 1 and not all(map(self._is_proven, group)):
                ids = ", ".join(f"id({self._name(index)})" for index in group)
                differences.append(f"len({{{ids}}}) != {len(group)}")
        if reads.tensors:
            layouts, tensors = self._constant(_layouts(tuple(reads.tensors.values()))), self._names(reads.tensors)
            # Torch's check ends the process if it is given a nested tensor.
            differences += [f"{self._name(index)}.is_nested" for index in reads.tensors if not self._is_proven(index)]
            differences.append(f"not ({layouts}.like_the_last({tensors}) or {layouts}.compare({tensors}))")
        lines += [f"if {difference}: return" for difference in differences]
        roots = self._names(index for index, read in enumerate(reads.steps) if read.kind == "root")
        returned = ", ".join(map(self._returned, self._slots))
        return "\n".join(
            [
                f"def match({self._parameters}, {roots}):",
                f"  [{', '.join(self._constant_names.values())}] = constants",
                "  try:",
                *(f"    {line}" for line in lines),
                # The reads of one call, applied to the differently built arguments of another.
                "  except Exception: return",
                f"  return [{returned}]",
            ]
        )

    def _is_proven(self, index: int) -> bool:
        return False

    def _returned(self, index: int) -> str:
        return self._name(index)

    def _read(self, index: int) -> list[str]:
        """Types go first, so that `==` never meets a tensor and 1 never passes for 1.0 or True."""
        reads, name = self._reads, self._name(index)
        kind, how = reads.types[index], reads.steps[index].kind
        lines = [] if how in ("root", "fixed") else [f"{name} = {self._fetch(index)}"]
        if kind in (type(None), type(MISSING)):
            return [*lines, f"if {name} is not {'None' if kind is type(None) else 'MISSING'}: return"]
        differs = f"type({name}) is not {self._constant(kind)}"
        if index not in reads.equal:
            # The class of a fixed object can change only if it was written in Python.
            return lines if how == "fixed" and not kind.__flags__ & HEAP_TYPE else [*lines, f"if {differs}: return"]
        expected = reads.equal[index]
        if kind in (dict, OrderedDict, list, set) and not expected:
            return [*lines, f"if {differs} or {name}: return"]
        constant = self._constant(expected)
        if kind is CodeType:
            return [
                *lines,
                f"if {name} is not {constant} and {self._constant(own_code)}({name}) is not {constant}: return",
            ]
        if index in reads.identical:
            return [*lines, f"if {name} is not {constant}: return"]
        is_exact = kind not in _LOOSE or (kind is float and expected != 0)
        equal = f"{name} == {constant}" if is_exact else f"{self._constant(_is_alike)}({name}, {constant})"
        return [*lines, f"if {name} is not {constant} and ({differs} or not {equal}): return"]

    def _fetch(self, index: int) -> str:
        """As in `READERS`. Where the trace found a value, a lookup that raises without one is enough, and faster."""
        parent, kind, key = self._reads.steps[index]
        assert parent is not None
        holder, found = self._name(parent), self._reads.types[index] is not type(MISSING)
        is_name = type(key) is str and _NAME.fullmatch(key) and not keyword.iskeyword(key)
        if kind == "attr" and found and is_name:
            return f"{holder}.{key}"
        if kind == "content" and found:
            return f"{holder}.cell_contents"
        if kind in ("len", "keys"):
            return f"{'len' if kind == 'len' else 'tuple'}({holder})"
        key = repr(key) if is_name else self._constant(key)
        if kind == "attr" and not found:
            return f"getattr({holder}, {key}, MISSING)"
        if kind == "key" and self._reads.types[parent] is dict:
            return f"{holder}[{key}]" if found else f"{holder}.get({key}, MISSING)"
        return f"{holder}[{key}]" if kind == "item" else f"{self._constant(READERS[kind])}({holder}, {key})"

    def _name(self, index: int) -> str:
        if (read := self._reads.steps[index]).kind == "fixed":
            return self._constant(read.key)
        return f"v{self._slots[index]}" if index in self._slots else "leaf"

    def _names(self, indices: Any) -> str:
        return ", ".join(map(self._name, indices))

    def _constant(self, value: Any) -> str:
        # Two numbers that happen to be one object would give each size a source of its own to compile.
        key = -len(self.constants) if type(value) in (int, tuple) else id(value)
        if key not in self._constant_names:
            self._constant_names[key] = f"c{len(self.constants)}"
            self.constants.append(value)
        return self._constant_names[key]


class _RestWriter(_Writer):
    """Proven values are not compared, and are fetched only if the call or another read needs them."""

    _parameters = "constants, objects, dicts"

    def __init__(self, reads: Reads, slots: dict[int, int], stable: StableReads, used: Iterable[int]) -> None:
        super().__init__(reads, slots)
        self._stable = stable
        self._held = {index: f"objects[{place}]" for place, index in enumerate(stable.objects)}
        self._held |= {index: f"dicts[{place}]" for place, index in enumerate(stable.dicts)}
        self._used = {*used, *reads.tensors}
        groups = (*reads.same, *reads.distinct.values())
        self._fetched = self._used.union(*(group for group in groups if not stable.proven.issuperset(group)))
        for index in reversed(range(len(reads.steps))):
            parent = reads.steps[index].parent
            from_parent = not self._is_proven(index) or (index in self._fetched and index not in self._held)
            if parent is not None and from_parent:
                self._fetched.add(parent)

    def _is_proven(self, index: int) -> bool:
        return index in self._stable.proven

    def _returned(self, index: int) -> str:
        return self._name(index) if index in self._used or not self._is_proven(index) else "None"

    def _read(self, index: int) -> list[str]:
        name = self._name(index)
        if index in self._stable.pinned:
            return [*super()._read(index), f"if {name} is not {self._held[index]}: return"]
        if not self._is_proven(index):
            return super()._read(index)
        if index not in self._fetched:
            return []
        if self._reads.steps[index].kind == "fixed":
            return []
        # A tensor's class can be swapped in place, and no dict is written to.
        return [f"{name} = {self._held[index]}"] if index in self._held else super()._read(index)


def _function(source: str, constants: list[Any]) -> Callable[..., list[Any] | None]:
    return functools.partial(_compiled(source), constants)


@functools.lru_cache(128)
def _compiled(source: str) -> Callable[..., list[Any] | None]:
    namespace: dict[str, Any] = {"MISSING": MISSING}
    exec(compile(source, "<kiln guard>", "exec"), namespace)
    return namespace.pop("match")  # type: ignore[no-any-return]
