"""What a call-out did to the objects that the block had made, and doing the same to those of a second run."""

import gc
import sys
import types
from collections import Counter, deque
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..guard.reads import MISSING
from ..ir.execute import copy_into
from ..ir.fakes import storage_id
from . import outcomes
from .outcomes import Path


class Edit(NamedTuple):
    """Of a dict's entry. With `ALL` for a key it is of a list's items, or of a tensor's memory and attributes."""

    target: Any
    key: Any
    old: Any
    new: Any


ALL = object()


def _state(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value.copy()
    return value.data if type(value) is Tensor else None, type(value), dict(vars(value))


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _identities(value: Any) -> list[Any]:
    return [*value, *map(id, value.values())] if isinstance(value, dict) else list(map(id, value))


def _in_place(old: dict[Any, Any], now: dict[Any, Any]) -> dict[Any, Any]:
    """The old entries whose keys need not have been taken out to give the new order."""
    places, last, staying = {key: place for place, key in enumerate(old)}, -1, {}
    for key in now:
        if places.get(key, -1) <= last:
            break
        last, staying[key] = places[key], old[key]
    return staying


class Objects:
    """Tensors, lists and dicts as they are before a call."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._states = [(each, _state(each)) for each in {id(each): each for each in objects}.values()]

    def count_holders(self, but: Counter[int]) -> list[int]:
        """For each list and dict, less those that are counted by its id."""
        return [sys.getrefcount(each) - but[id(each)] for each, _ in self._states if not isinstance(each, Tensor)]

    def edits(self) -> list[Edit]:
        found = []
        for now, old in self._states:
            if isinstance(now, dict):
                staying = _in_place(old, now)
                found += [Edit(now, key, value, MISSING) for key, value in old.items() if key not in staying]
                entries = ((key, staying.get(key, MISSING), value) for key, value in now.items())
                found += [Edit(now, *entry) for entry in entries if entry[1] is not entry[2]]
            elif isinstance(now, list):
                found += [Edit(now, ALL, old, now.copy())] * (_identities(now) != _identities(old))
            elif (
                type(now) is not old[1]
                or _identities(vars(now)) != _identities(old[2])
                or (old[0] is not None and place_of(now) != place_of(old[0]))
            ):
                found.append(Edit(now, ALL, old, _state(now)))
        return found


def held_by(result: list[Any], given: Container[int]) -> Counter[int]:
    """How often a result, which is this list's one item, holds each object. Nothing counts if it is kept itself."""
    counts = Counter[int]()
    # The first is held by nothing else, and shows what this count itself adds.
    parts: list[Any] = [[], *_parts_in(result, given, counts)]
    return counts if len({sys.getrefcount(each) - counts[id(each)] for each in parts}) == 1 else Counter()


def _parts_in(holder: Any, given: Container[int], counts: Counter[int]) -> list[Any]:
    """The new containers inside it that are lists or dicts, or hold one."""
    items = list(holder.values() if type(holder) is dict else holder)
    new = {id(each): each for each in items if type(each) in (dict, list, tuple) and id(each) not in counts}
    counts.update(map(id, items))
    found = [part for key, each in new.items() if key not in given for part in (each, *_parts_in(each, given, counts))]
    return [part for part in found if any(type(each) in (dict, list) for _, each in outcomes.walk(part))]


def put(target: Any, key: Any, value: Any) -> None:
    """Makes an edit, or takes it back."""
    if isinstance(target, Tensor):
        memory, target.__class__, attributes = value
        if memory is not None:
            target.data = memory
        vars(target).clear()
        vars(target).update(attributes)
    elif key is ALL:
        target[:] = value
    else:
        outcomes.put(target, key, value)


class Twins:
    """For one run of the block after the first: which of its objects stands for each that a call-out has had."""

    def __init__(self) -> None:
        self._objects: dict[int, tuple[Any, Any]] = {}
        # The memory that the call-out had, and this run's.
        self._memories: list[tuple[Tensor, Tensor]] = []

    def meet(self, given: dict[Path, tuple[Any, Tensor | None]], call: Any) -> None:
        for path, (old, memory) in given.items():
            self._objects[id(old)] = old, (new := outcomes.follow(call, path))
            if memory is not None and storage_id(new) != storage_id(memory) and new.shape == memory.shape:
                self._memories.append((memory, new.data))

    def follow_writes(self, storages: set[int]) -> None:
        for old, new in self._memories:
            if storage_id(old) in storages:
                copy_into(new, old)

    def repeat(self, edits: list[Edit]) -> None:
        for target, key, _, new in edits:
            if isinstance(target, Tensor):
                new = None if new[0] is None else self._moved(new[0]), *new[1:]
            else:
                new = list(map(self._twin, new)) if key is ALL else self._twin(new)
            for each in {id(each): each for each in (target, self._twin(target))}.values():
                put(each, key, new)

    def replace_kept(self) -> None:
        """Whatever holds a list or a dict of the first run gets this run's, and so sees what the block does to it."""
        twins = {id(old): (old, new) for old, new in self._objects.values() if type(old) in (list, dict)}
        for holder in gc.get_referrers(*(old for old, new in twins.values() if old is not new)):
            if isinstance(holder, types.CellType):
                holder.cell_contents = self._twin(holder.cell_contents)
                continue
            table: Any = holder if isinstance(holder, list | dict | deque) else getattr(holder, "__dict__", None)
            if isinstance(table, list | dict | deque):
                for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
                    if id(value) in twins:
                        table[key] = self._twin(value)

    def share_memory(self, tensors: Iterable[Tensor]) -> None:
        """Foreign code may have kept these, or returned them as views of its arguments."""
        for tensor in tensors:
            if (moved := self._moved(tensor)) is not tensor:
                tensor.data = moved

    def finish(self) -> None:
        """For views that foreign code has kept, which then show what the block wrote later."""
        for old, new in self._memories:
            copy_into(old, new)

    def _twin(self, value: Any) -> Any:
        return self._objects.get(id(value), (None, value))[1]

    def _moved(self, tensor: Tensor) -> Tensor:
        """The same view of this run's memory."""
        for old, new in self._memories:
            if storage_id(old) == storage_id(tensor):
                start = tensor.storage_offset() + (_start(new) - _start(old)) // tensor.element_size()
                moved = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                return moved.set_(new.untyped_storage(), start, tensor.shape, tensor.stride())
        return tensor


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()
