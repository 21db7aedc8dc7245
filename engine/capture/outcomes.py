"""What a call-out gave, without the data: all that the code after it may depend on."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .plain import is_plain

# The way from a call's `(args, kwargs)` to one of the objects in them.
Path = tuple[Any, ...]
_DEPTH = 4


class Outcome(NamedTuple):
    """A form is one of:

    ("plain", type, value)    ("given", path)    ("tensor", number)    ("raises", type, text)  ("other", type name)
    ("items", type, *forms)   ("entries", keys, *forms)
    """

    form: tuple[Any, ...]
    # Of the new tensors: shape, strides, dtype and device.
    types: tuple[Any, ...] = ()
    # Whether any of those shares memory with another, or with an argument.
    shares_memory: bool = False
    # The arguments that it has written into.
    writes: frozenset[Path] = frozenset()

    def covers(self, other: "Outcome") -> bool:
        """Whether code that was traced for this outcome is right for the other too."""
        return self[:2] == other[:2] and self.shares_memory >= other.shares_memory and self.writes >= other.writes


def walk(value: Any, path: Path = (), into_dicts: bool = True) -> Iterator[tuple[Path, Any]]:
    """For `(args, kwargs)`: each object in them that is not a plain value."""
    if is_plain(value):
        return
    yield path, value
    if len(path) < _DEPTH:
        if type(value) is dict and (into_dicts or path == (1,)):
            for key, item in list(value.items()):
                yield from walk(item, (*path, key), into_dicts)
        elif isinstance(value, tuple) or type(value) is list:
            for position, item in enumerate(value):
                yield from walk(item, (*path, position), into_dicts)


def follow(call: Any, path: Path) -> Any:
    for key in path:
        call = call[key]
    return call


def tensors_in(call: Any, into_dicts: bool) -> dict[Path, torch.Tensor]:
    return {path: value for path, value in walk(call, (), into_dicts) if type(value) is torch.Tensor}


def outcome_of(result: Any, call: Any) -> tuple[Outcome, list[torch.Tensor]]:
    """With the new tensors in the result."""
    given = {id(value): (path, value) for path, value in reversed(list(walk(call))) if len(path) > 1}
    made: list[torch.Tensor] = []

    def form(value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if is_plain(value):
            return "plain", kind, value
        # A dict that it was given may hold other entries now, which the guard and the caller see to.
        if id(value) in given:
            return "given", given[id(value)][0]
        if kind in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided and not value.is_nested:
            if not any(value is each for each in made):
                made.append(value)
            return "tensor", next(number for number, each in enumerate(made) if each is value)
        if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            return "items", kind, *map(form, value)
        if kind is dict and is_plain(tuple(value)):
            return "entries", tuple(value), *map(form, value.values())
        return "other", kind.__name__

    shape = form(result)
    storages = [tensor.untyped_storage().data_ptr() for tensor in made if tensor.numel()]
    arguments = {value.untyped_storage().data_ptr() for _, value in given.values() if _is_dense(value)}
    shares = len(set(storages) - arguments) < len(storages)
    return Outcome(shape, tuple((tuple(t.shape), t.stride(), t.dtype, t.device) for t in made), shares), made


def _is_dense(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided


def rebuilt(form: tuple[Any, ...], tensors: list[Any], call: Any, other: Callable[[str], Any]) -> Any:
    """The result, around these tensors and this call's arguments."""
    match form:
        case "plain", _, value:
            return value
        case "given", path:
            return follow(call, path)
        case "tensor", number:
            return tensors[number]
        case "items", kind, *forms:
            return getattr(kind, "_make", kind)([rebuilt(each, tensors, call, other) for each in forms])
        case "entries", keys, *forms:
            return {key: rebuilt(each, tensors, call, other) for key, each in zip(keys, forms, strict=True)}
    return other(form[1])


def is_complete(form: tuple[Any, ...]) -> bool:
    """Whether `rebuilt` can give all of it."""
    return all(map(is_complete, form[2:])) if form[0] in ("items", "entries") else form[0] != "other"
