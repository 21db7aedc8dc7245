"""What a call-out gave, without the data: all that the code after it may depend on."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .plain import is_plain
from .reads import MISSING

# The way from a call's `(args, kwargs)` to one of the objects in them.
Path = tuple[Any, ...]
_DEPTH = 4


class Outcome(NamedTuple):
    """A form is one of:

    ("plain", type, value)    ("given", path)    ("tensor", number)    ("raises", type, args)  ("other", type name)
    ("items", type, *forms)   ("entries", keys, *forms)
    """

    form: tuple[Any, ...]
    # Of the new tensors: shape, strides, dtype and device.
    types: tuple[Any, ...] = ()
    # Whether any of those shares memory with another, or with an argument.
    shares_memory: bool = False
    # The arguments that it has written into.
    writes: frozenset[Path] = frozenset()
    # The entries that it has set or deleted in the dicts among them: a path, a key and a form.
    edits: tuple[tuple[Path, Any, Any], ...] = ()

    def covers(self, other: "Outcome") -> bool:
        """Whether code that was traced for this outcome is right for the other too."""
        is_alike = (self.form, self.types, self.edits) == (other.form, other.types, other.edits)
        return is_alike and self.shares_memory >= other.shares_memory and self.writes >= other.writes

    @property
    def is_complete(self) -> bool:
        """Whether `repeat` can give all of it."""
        return all(map(_is_complete, (self.form, *(form for *_, form in self.edits))))

    def repeat(self, tensors: list[Any], call: Any) -> Any:
        """Makes the edits in this call's arguments, and gives the result around these tensors or raises the error."""
        result = None if self.form[0] == "raises" else _rebuilt(self.form, tensors, call)
        edit(call, [(path, key, _rebuilt(form, tensors, call)) for path, key, form in self.edits])
        if self.form[0] == "raises":
            raise self.form[1].__new__(self.form[1], *self.form[2])
        return result


def edit(call: Any, edits: list[tuple[Path, Any, Any]]) -> None:
    for target, key, value in [(follow(call, path), key, value) for path, key, value in edits]:
        if value is MISSING:
            target.pop(key, None)
        else:
            target[key] = value


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """For `(args, kwargs)`: each object in them that is not a plain value."""
    if is_plain(value):
        return
    yield path, value
    if len(path) < _DEPTH:
        if type(value) is dict:
            for key, item in list(value.items()):
                yield from walk(item, (*path, key))
        elif isinstance(value, tuple) or type(value) is list:
            for position, item in enumerate(value):
                yield from walk(item, (*path, position))


def follow(call: Any, path: Path) -> Any:
    for key in path:
        call = call[key]
    return call


def tensors_in(call: Any) -> dict[Path, torch.Tensor]:
    return {path: value for path, value in walk(call) if type(value) is torch.Tensor}


def objects_in(call: Any) -> dict[int, tuple[Path, Any]]:
    """By their id, with the first way to each."""
    return {id(value): (path, value) for path, value in reversed(list(walk(call))) if len(path) > 1}


def outcome_of(
    result: Any, error: Exception | None, edits: list[tuple[Path, Any, Any]], given: dict[int, tuple[Path, Any]]
) -> tuple[Outcome, list[torch.Tensor]]:
    """With the new tensors. `given` are the objects that were in the arguments before the call."""
    made: list[torch.Tensor] = []

    form = functools.partial(_form, given, made)
    shape = form(result)
    if error:
        shape = ("raises", type(error), error.args) if is_plain(error.args) and not vars(error) else ("other", "error")
    changes = tuple((path, key, form(value)) for path, key, value in edits)
    storages = [tensor.untyped_storage().data_ptr() for tensor in made if tensor.numel()]
    arguments = {value.untyped_storage().data_ptr() for _, value in given.values() if _is_dense(value)}
    shares = len(set(storages) - arguments) < len(storages)
    types = tuple((tuple(each.shape), each.stride(), each.dtype, each.device) for each in made)
    return Outcome(shape, types, shares, edits=changes), made


def _form(given: dict[int, tuple[Path, Any]], made: list[torch.Tensor], value: Any) -> tuple[Any, ...]:
    kind, form = type(value), functools.partial(_form, given, made)
    if is_plain(value):
        return "plain", kind, value
    if id(value) in given:
        return "given", given[id(value)][0]
    if _is_dense(value) and not vars(value):
        if not any(value is each for each in made):
            made.append(value)
        return "tensor", next(number for number, each in enumerate(made) if each is value)
    if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return "items", kind, *map(form, value)
    if kind is dict and is_plain(tuple(value)):
        return "entries", tuple(value), *map(form, value.values())
    return "other", kind.__name__


def _is_dense(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided and not value.is_nested


def _rebuilt(form: tuple[Any, ...], tensors: list[Any], call: Any) -> Any:
    match form:
        case "plain", _, value:
            return value
        case "given", path:
            return follow(call, path)
        case "tensor", number:
            return tensors[number]
        case "items", kind, *forms:
            return getattr(kind, "_make", kind)([_rebuilt(each, tensors, call) for each in forms])
        case "entries", keys, *forms:
            return {key: _rebuilt(each, tensors, call) for key, each in zip(keys, forms, strict=True)}
    raise ValueError(form)


def _is_complete(form: tuple[Any, ...]) -> bool:
    return all(map(_is_complete, form[2:])) if form[0] in ("items", "entries") else form[0] != "other"
