"""Finds out whether a call-out has changed what the traced code reads, and takes that back for the host to start over.

The rest of a graph is right only while its guard holds. The host can take over only from the block's start, so it has
to find things as they were then, and see them change at the same call.
"""

import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..guard.libraries import is_foreign
from ..guard.reads import MISSING, READERS, own_code
from ..ir.fakes import holds_its_data
from .effects import place_of

_MAX_ITEMS = 64
Redo = Callable[[], None]


class Snapshot:
    """Of what a trace's guard has read, before the call. The journal looks after what tensors hold."""

    def __init__(self, trace: Any, values: list[Any]) -> None:
        self._trace, self._values = trace, values
        self._inputs = [(values[slot], values[slot].data) for slot in trace.input_slots if slot < len(values)]

    def current_values(self) -> list[Any] | None:
        """The guard's values, if all that the graph depends on is as it was."""
        if (values := self._trace.match(*self._values[:3])) is None:
            return None
        # The guard lets a label have any value, but the block may have copied the old one.
        pairs = zip(values, self._values, strict=False)
        if not all(_is_same(new, old) for new, old in pairs if type(new) in (int, str)):
            return None
        inputs = (values[slot] for slot in self._trace.input_slots if slot < len(values))
        addresses = zip(inputs, self._inputs, strict=True)
        return values if all(new.data_ptr() == data.data_ptr() for new, (_, data) in addresses) else None

    def take_back(self) -> tuple[list[Redo], bool]:
        """What makes the changes again, and whether all are taken back."""
        redo: list[Redo] = []
        for tensor, data in self._inputs:
            if place_of(tensor) != place_of(data):
                redo.append(functools.partial(_put, tensor, "attr", "data", tensor.data))
                tensor.data = data
        for slot, how, key, old in self._trace.state(self._values):
            holder = self._values[slot]
            if how in ("len", "keys", "whole"):
                redo += _restore_container(holder, how, old)
            elif _is_stored(holder, how, key, old) and not _is_same(new := READERS[how](holder, key), old):
                redo.append(functools.partial(_put, holder, how, key, new))
                _put(holder, how, key, old)
        return redo, self.current_values() is not None


def weights_out_of_reach(block: nn.Module, call: Any) -> set[int]:
    """The addresses of the block's weights, but for the layers that a function or its arguments lead to."""
    return _addresses([block]) - _addresses(_modules_in(call))


def _addresses(modules: Iterable[nn.Module]) -> set[int]:
    return {
        each.data_ptr()
        for module in modules
        for each in (*module.parameters(), *module.buffers())
        if holds_its_data(each)
    }


def _modules_in(value: Any, depth: int = 5) -> Iterator[nn.Module]:
    """Those that a function is given, closes over or names, or that a container or object of these holds."""
    held: Iterable[Any] = ()
    if isinstance(value, nn.Module):
        yield value
    elif isinstance(value, types.FunctionType):
        held = [READERS["content"](cell, "") for cell in value.__closure__ or ()]
        held = [*held, value.__defaults__, *map(value.__globals__.get, own_code(value.__code__).co_names)]
    elif isinstance(value, types.MethodType):
        held = value.__self__, value.__func__
    elif type(value) in (tuple, list, dict):
        held = itertools.islice(value.values() if type(value) is dict else value, _MAX_ITEMS)
    elif is_foreign(type(value).__module__) and not isinstance(value, torch.Tensor | type):
        held = list(getattr(value, "__dict__", {}).values())
    for each in held if depth else ():
        yield from _modules_in(each, depth - 1)


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and type(new) in (int, float, str, bool) and new == old)


def _is_stored(holder: Any, how: str, key: Any, old: Any) -> bool:
    """As against computed, like a property or a bound method."""
    if how == "attr":
        slot = getattr(type(holder), key, None)
        is_slot = type(slot) is types.MemberDescriptorType and not callable(holder)
        return is_slot or (
            key in getattr(holder, "__dict__", ()) and not isinstance(old, property | types.FunctionType)
        )
    return how in ("key", "own", "content") or (how == "item" and isinstance(holder, list) and key < len(holder))


def _put(holder: Any, how: str, key: Any, value: Any) -> None:
    if how == "content":
        how, key = "attr", "cell_contents"
    if how in ("attr", "own"):
        delattr(holder, key) if value is MISSING else setattr(holder, key, value)
    elif value is MISSING:
        holder.pop(key, None)
    else:
        holder[key] = value


def _restore_container(holder: Any, how: str, old: Any) -> list[Redo]:
    if not isinstance(holder, dict | list | set) or (holder if how == "whole" else READERS[how](holder, None)) == old:
        return []
    now = holder.copy()
    if how == "len":
        old = holder[:old] if isinstance(holder, list) else now
    elif how == "keys":
        old = {key: value for key, value in now.items() if key in old}  # type: ignore[union-attr]
    _fill(holder, old)
    return [functools.partial(_fill, holder, now)]


def _fill(holder: Any, content: Any) -> None:
    holder.clear()
    holder.extend(content) if isinstance(holder, list) else holder.update(content)
