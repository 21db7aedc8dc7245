"""Finds out whether a call-out has changed what the traced code reads, and takes that back for the host to start over.

The rest of a graph is right only while its guard holds. The host can take over only from the block's start, so it has
to find things as they were then, and see them change at the same call.
"""

import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..capture import outcomes
from ..capture.libraries import is_foreign
from ..capture.outcomes import Path
from ..capture.packed import holds_its_data
from ..capture.reads import MISSING, READERS
from ..capture.redirect import own_code
from ..capture.signature import Trace

_MAX_ITEMS = 64
Step = Callable[[], None]


class Watch:
    """Made before the call. Only a thorough one keeps copies of tensors, and so sees writes into them."""

    def __init__(
        self, trace: Trace, values: list[Any], made: list[Any], arguments: dict[Path, torch.Tensor], reach: Any
    ) -> None:
        """A thorough one is given the tensors that the call may write into, and the function with its arguments."""
        self._trace, self._values = trace, values
        self._made = [(each, each.copy()) for each in made]
        self._inputs = [values[slot] for slot in trace.input_slots if slot < len(values)]
        self._addresses = list(map(torch.Tensor.data_ptr, self._inputs))
        self._arguments = {path: (each, each.clone()) for path, each in arguments.items()}
        skipped = set(self._addresses)
        if reach:
            # Copies of all the block's weights could take more memory than there is.
            skipped = _addresses([values[0]]) - _addresses(_modules_in(reach))
            skipped |= {each.data_ptr() for each in arguments.values()}
        self._others = [
            (each, each.data, None if each.data_ptr() in skipped else each.clone()) for each in self._inputs
        ]

    def writes(self) -> frozenset[Path]:
        return frozenset(path for path, pair in self._arguments.items() if not _same_bits(*pair))

    def has_reshaped(self) -> bool:
        return any(tensor.shape != before.shape for tensor, before in self._arguments.values())

    def undo_writes(self) -> None:
        """Those into the block's own arguments, which have to be as they were for the next try."""
        own = {each.untyped_storage().data_ptr() for each in self._values if type(each) is torch.Tensor}
        for tensor, before in self._arguments.values():
            if tensor.untyped_storage().data_ptr() in own and not _same_bits(tensor, before):
                tensor.copy_(before) if tensor.shape == before.shape else tensor.set_(before)

    def edits(self, call: Any) -> list[Callable[[Any], None]]:
        """Call it while the block's own writes are still in them."""
        changed = [(now, before) for now, before in self._made if _identities(now) != _identities(before)]
        paths = {id(value): path for path, value in outcomes.walk(call)} if changed else {}
        return [functools.partial(_edit, paths.get(id(now)), now.copy(), before) for now, before in changed]

    def current_values(self) -> list[Any] | None:
        """The guard's values, if all that the graph depends on is as it was."""
        values = self._trace.match(*self._values[:3])
        if values is None or not all(copy is None or _same_bits(each, copy) for each, _, copy in self._others):
            return None
        # The guard lets a label have any value, but the block may have copied the old one.
        pairs = zip(values, self._values, strict=False)
        if not all(_is_same(new, old) for new, old in pairs if type(new) in (int, str)):
            return None
        inputs = (values[slot] for slot in self._trace.input_slots if slot < len(values))
        return values if list(map(torch.Tensor.data_ptr, inputs)) == self._addresses else None

    def take_back(self) -> tuple[list[Step], bool]:
        """What makes the changes again, and whether all are taken back."""
        redo: list[Step] = []
        for tensor, data, content in self._others:
            if tensor.data_ptr() != data.data_ptr():
                redo.append(functools.partial(_put, tensor, "attr", "data", tensor.data))
                tensor.data = data
            if content is not None and not _same_bits(tensor, content):
                redo.append(functools.partial(_put, tensor, "item", ..., tensor.clone()))
                tensor.copy_(content)
        for slot, how, key, old in self._trace.state(self._values):
            holder = self._values[slot]
            if how in ("len", "keys", "whole"):
                redo += _restore_container(holder, how, old)
            elif _is_stored(holder, how, key, old) and not _is_same(new := READERS[how](holder, key), old):
                redo.append(functools.partial(_put, holder, how, key, new))
                _put(holder, how, key, old)
        return redo, self.current_values() is not None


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


def _identities(container: Any) -> list[Any]:
    return [*container, *map(id, container.values())] if isinstance(container, dict) else list(map(id, container))


def _same_bits(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    if (tensor.shape, tensor.dtype, tensor.device) != (other.shape, other.dtype, other.device):
        return False
    return torch.equal(
        *(each.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8) for each in (tensor, other))
    )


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


def _restore_container(holder: Any, how: str, old: Any) -> list[Step]:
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


def _edit(path: Path | None, now: Any, before: Any, call: Any) -> None:
    """Makes a change again in the host's own container."""
    if path is None:
        return
    target = outcomes.follow(call, path)
    if isinstance(target, list):
        target[:] = now
        return
    for key in (*now, *before):
        if operator.is_not(value := now.get(key, MISSING), before.get(key, MISSING)):
            _put(target, "key", key, value)
