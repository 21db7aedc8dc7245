"""What a call-out gave, without the data: all that the code after it may depend on."""

import functools
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch

from ..guard.plain import is_plain
from ..guard.reads import MISSING

# The way from a call's `(args, kwargs)` to one of the objects in them.
Path = tuple[Any, ...]
# In a path: the attributes of a dataclass.
FIELDS = "<fields>"
# How far to look into the caller's containers. The block's own are gone through to the end.
_DEPTH = 4


class Outcome(NamedTuple):
    """A form is one of:

    ("plain", type, value)    ("given", path)    ("tensor", number)    ("raises", type, args)  ("other", value)
    ("items", type, *forms)   ("entries", keys, *forms)
    """

    form: tuple[Any, ...]
    # Of the new tensors: shape, strides, dtype and device.
    types: tuple[Any, ...] = ()
    # The arguments that it has written into, and whether it has written into anything else that the block uses.
    writes: frozenset[Path] = frozenset()
    writes_elsewhere: bool = False
    # Whether it may have kept a list or a dict that the block has made.
    keeps: bool = False
    # The entries that it has set or deleted in the dicts among them: a path, a key and a form.
    edits: tuple[tuple[Path, Any, Any], ...] = ()

    def covers(self, other: "Outcome") -> bool:
        """Whether code that was traced for this outcome is right for the other too."""
        is_alike = (self.form, self.types, self.edits) == (other.form, other.types, other.edits)
        does_no_more = self.writes_elsewhere >= other.writes_elsewhere and self.keeps >= other.keeps
        return is_alike and does_no_more and self.writes >= other.writes

    @property
    def is_complete(self) -> bool:
        """Whether `repeat` can give all of it."""
        return all(map(_is_complete, (self.form, *(form for *_, form in self.edits))))

    @property
    def returns_given(self) -> bool:
        return _has_given(self.form)

    def result(self, tensors: list[Any], call: Any) -> Any:
        return _rebuilt(self.form, tensors, call)

    def repeat(self, tensors: list[Any], call: Any) -> Any:
        """Makes the edits in this call's arguments, and gives the result around these tensors or raises the error."""
        result = None if self.form[0] == "raises" else self.result(tensors, call)
        for each in [(follow(call, path), key, _rebuilt(form, tensors, call)) for path, key, form in self.edits]:
            put(*each)
        if self.form[0] == "raises":
            raise self.form[1].__new__(self.form[1], *self.form[2])
        return result


def put(target: dict[Any, Any], key: Any, value: Any) -> None:
    if value is MISSING:
        target.pop(key, None)
    else:
        target[key] = value


def walk(value: Any, made: Container[int] = (), path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """For `(args, kwargs)`: each object in them that is not a plain value. `made` has the ids of the block's own."""
    if is_plain(value):
        return
    yield path, value
    if hasattr(type(value), "__dataclass_fields__") and id(getattr(value, "__dict__", None)) in made:
        yield from walk(vars(value), made, (*path, FIELDS))
    elif len(path) < _DEPTH or id(value) in made or isinstance(value, tuple):
        if type(value) is dict:
            for key, item in list(value.items()):
                yield from walk(item, made, (*path, key))
        elif isinstance(value, tuple) or type(value) is list:
            for position, item in enumerate(value):
                yield from walk(item, made, (*path, position))


def follow(call: Any, path: Path) -> Any:
    for key in path:
        call = vars(call) if key is FIELDS else call[key]
    return call


def tensors_in(call: Any, made: Container[int] = ()) -> dict[Path, torch.Tensor]:
    return {path: value for path, value in walk(call, made) if type(value) is torch.Tensor}


def objects_in(call: Any, made: Container[int]) -> dict[int, tuple[Path, Any]]:
    """By their id, with the first way to each."""
    return {id(value): (path, value) for path, value in reversed(list(walk(call, made))) if len(path) > 1}


def outcome_of(
    result: Any, error: Exception | None, edits: list[tuple[Path, Any, Any]], given: dict[int, tuple[Path, Any]]
) -> tuple[Outcome, list[torch.Tensor]]:
    """With the new tensors. `given` are the objects that were in the arguments before the call."""
    made: list[torch.Tensor] = []

    form = functools.partial(_form, given, made)
    shape = form(result)
    if error:
        shape = ("raises", type(error), error.args) if is_plain(error.args) and not vars(error) else ("other", None)
    changes = tuple((path, key, form(value)) for path, key, value in edits)
    types = tuple((tuple(each.shape), each.stride(), each.dtype, each.device) for each in made)
    return Outcome(shape, types, edits=changes), made


def _form(given: dict[int, tuple[Path, Any]], made: list[torch.Tensor], value: Any) -> tuple[Any, ...]:
    kind, form = type(value), functools.partial(_form, given, made)
    if is_plain(value):
        # Equality alone would let (1,) pass for (1.0,), and 0.0 for -0.0.
        return "plain", repr(value) if kind in (tuple, float) else kind, value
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
    return "other", _Other(value)


class _Other:
    """Equal to any other of its kind. Only the host ever gets the value."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Other) and type(other.value) is type(self.value)


def _is_dense(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided and not value.is_nested


def _rebuilt(form: tuple[Any, ...], tensors: list[Any], call: Any) -> Any:
    match form:
        case "plain", _, value:
            return value
        case "other", other:
            return other.value
        case "given", path:
            return follow(call, path)
        case "tensor", number:
            return tensors[number]
        case "items", kind, *forms:
            return getattr(kind, "_make", kind)([_rebuilt(each, tensors, call) for each in forms])
        case "entries", keys, *forms:
            return {key: _rebuilt(each, tensors, call) for key, each in zip(keys, forms, strict=True)}
    raise ValueError(form)


def _has_given(form: tuple[Any, ...]) -> bool:
    return any(map(_has_given, form[2:])) if form[0] in ("items", "entries") else form[0] == "given"


def _is_complete(form: tuple[Any, ...]) -> bool:
    return all(map(_is_complete, form[2:])) if form[0] in ("items", "entries") else form[0] != "other"
