"""Rebuilds what a block returns, and what it does to its arguments, from a graph's flat outputs."""

import dataclasses
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..callouts.outcomes import put
from ..errors import Code
from ..guard.plain import is_plain, unwrapped
from ..guard.reads import MISSING
from ..private import FakeTensor, OpOverload, make_subclass
from .proxy_factory import ProxyFactory

# Takes a function that gives the value of a read, and the graph's outputs by position. Views are added to those.
Builder = Callable[[Callable[[int], Any], dict[int, torch.Tensor]], Any]


@dataclasses.dataclass
class Results:
    """`changes` holds, for each dict or list argument that the block wrote to, its new entries or items."""

    returned: Builder
    changes: list[tuple[int, Builder]]
    # The reads whose values it hands on as they are.
    passed_on: set[int]
    # Whether there is nothing to do but return that.
    is_first_output: bool
    settings: list[Builder]

    def deliver(self, value_of: Callable[[int], Any], computed: Sequence[torch.Tensor]) -> Any:
        return self.prepare(value_of, computed)()

    def prepare(self, value_of: Callable[[int], Any], computed: Sequence[torch.Tensor]) -> Callable[[], Any]:
        """Builds all, and changes nothing. What it gives makes the changes, and returns the result."""
        outputs = dict(enumerate(computed))
        changes = [(value_of(index), build(value_of, outputs)) for index, build in self.changes]
        returned = self.returned(value_of, outputs)

        def finish() -> Any:
            _set(self.settings, value_of)
            for each in changes:
                _write(*each)
            return returned

        return finish


@dataclasses.dataclass
class Arguments:
    """Gives a call-out its function, arguments and keywords, with the block's writes so far made in them."""

    call: Builder
    changes: list[tuple[int, Builder]]
    passed_on: set[int]
    settings: list[Builder]

    @contextmanager
    def made(self, value_of: Callable[[int], Any], tensors: Sequence[torch.Tensor]) -> Iterator[tuple[Any, ...]]:
        """Also gives the containers that were made for this call, and the caller's that have the block's writes.

        Those are taken back afterwards.
        """
        outputs: dict[int, Any] = dict(enumerate(tensors))
        undo = []
        _set(self.settings, value_of)
        try:
            for index, build in self.changes:
                target, new = value_of(index), build(value_of, outputs)
                undo.append((target, target.copy()))
                _write(target, new)
            call = self.call(value_of, outputs)
            made = (vars(each) if dataclasses.is_dataclass(each) else each for each in outputs.values())
            containers = [each for each in made if type(each) in (dict, list) and each is not call[2]]
            yield call, containers, [target for target, _ in undo]
        finally:
            for target, old in undo:
                _write(target, old if isinstance(old, list) else [dict.fromkeys(target, MISSING) | old])
                if isinstance(old, dict) and list(map(id, target)) != list(map(id, old)):
                    _write(target, [dict.fromkeys(old, MISSING), old])


def _set(settings: list[Builder], value_of: Callable[[int], Any]) -> None:
    for build in settings:
        layer, name, value = build(value_of, {})
        # A write would cost the block its quick guard.
        if vars(layer).get(name, MISSING) is not value:
            setattr(layer, name, value)


def _write(target: Any, new: list[Any]) -> None:
    """A list gets these items, and a dict the entries of each in turn."""
    if isinstance(target, list):
        target[:] = new
        return
    for entries in new:
        for key, value in entries.items():
            put(target, key, value)


def describe(proxies: ProxyFactory, returned: Any) -> tuple[Results, list[FakeTensor]]:
    """The recipe, and the tensors that the graph has to return for it. The recipe holds no tensor."""
    describer = _Describer(proxies)
    proxies.check_copies()
    build = describer.builder(returned)
    changes, settings = describer.changes(), describer.settings()
    is_first_output = not (changes or settings) and bool(describer.outputs) and returned is describer.outputs[0]
    return Results(build, changes, describer.passed_on, is_first_output, settings), describer.outputs


def describe_arguments(proxies: ProxyFactory, call: Any) -> tuple[Arguments, list[FakeTensor]]:
    """As `describe`, for what a call-out gets."""
    describer = _ArgumentDescriber(proxies)
    proxies.layers.check_restored()
    proxies.check_copies()
    build = describer.builder(call)
    return Arguments(build, describer.changes(), describer.passed_on, describer.settings()), describer.outputs


def _with_class(kind: type, tensor: torch.Tensor, attributes: dict[str, Any]) -> Any:
    made = make_subclass(kind, tensor)
    vars(made).update(attributes)
    return made


def _filled(kind: type, attributes: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    vars(made).update(attributes)
    return made


class _Describer:
    def __init__(self, proxies: ProxyFactory) -> None:
        self._proxies = proxies
        self._recorder = proxies.recorder
        self.outputs: list[FakeTensor] = []
        self.passed_on: set[int] = set()
        self._outside = proxies.recorder.watcher.namespaces.outside.objects
        self._shared: dict[int, tuple[int, Any]] = {}

    def builder(self, value: Any) -> Builder:
        index = self._origin(value)
        if index is None and not is_plain(value):
            index = self._outside.get(id(value))
        if index is not None:
            self._proxies.reads.wanted.add(index)
            self.passed_on.add(index)
            return lambda value_of, outputs: value_of(index)
        if is_plain(value) or isinstance(value, torch.SymInt | torch.SymFloat):
            return lambda value_of, outputs: value
        if type(value) is FakeTensor:
            return self._tensor(value)
        if (fake := self._recorder.packed.fake(value)) is not value:
            kind, data, attributes = type(value), self._tensor(fake), self.builder(dict(vars(value)))
            return lambda *given: _with_class(kind, data(*given), attributes(*given))
        # One that is both returned and stored, or stored twice, is one object.
        key, build = self._key(value), self._compound(value)

        def once(value_of: Callable[[int], Any], outputs: dict[int, Any]) -> Any:
            if key not in outputs:
                outputs[key] = build(value_of, outputs)
            return outputs[key]

        return once

    def changes(self) -> list[tuple[int, Builder]]:
        """Each gives what `_write` takes."""
        return [
            (index, self.builder(new if type(new) is list else [dict(self._proxies.dicts[index].removals), new]))
            for index, new in self._proxies.changes().items()
        ]

    def settings(self) -> list[Builder]:
        """Each gives a layer, a name and a value."""
        proxies = self._proxies
        return [
            self.builder((proxies.proxy(index), name, value))
            for (index, name), value in proxies.layers.settings.items()
        ]

    def _origin(self, value: Any) -> int | None:
        return self._proxies.origin(value)

    def _key(self, value: Any) -> int:
        """The value is kept, so that no other gets its id."""
        return self._shared.setdefault(id(value), (-1 - len(self._shared), value))[0]

    def _compound(self, value: Any) -> Builder:
        kind: Any = value.__class__
        if hasattr(kind, "__dataclass_fields__") and hasattr(value, "__dict__") and not isinstance(value, dict):
            # Its `__post_init__` has run in the trace.
            attributes = self.builder(dict(vars(value)))
            return lambda value_of, outputs: _filled(kind, attributes(value_of, outputs))
        if dataclasses.is_dataclass(type(value)):
            fields = self.builder({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
            return lambda value_of, outputs: kind(**fields(value_of, outputs))
        if kind is dict and all(map(self._proxies.is_key, value)):
            entries = [(self.builder(key), self.builder(item)) for key, item in value.items()]
            return lambda *given: {key(*given): build(*given) for key, build in entries}
        if kind in (list, tuple) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            items, make = list(map(self.builder, value)), getattr(kind, "_make", kind)
            return lambda value_of, outputs: make([build(value_of, outputs) for build in items])
        return self._other(value, kind)

    def _other(self, value: Any, kind: type) -> Builder:
        self._proxies.refuse(f"it returns a {kind.__name__}")

    def _tensor(self, tensor: FakeTensor) -> Builder:
        """Views are made again outside the graph, so that they share memory just as the host's do."""
        owner = self._recorder.owner(tensor)
        if owner is not tensor:
            if owner.dtype != tensor.dtype or tensor.is_conj() or tensor.is_neg():
                self._proxies.refuse("it returns a tensor viewed as another type")
            base = self.builder(owner)
            layout, offset = (tensor.shape, tensor.stride()), tensor.storage_offset() - owner.storage_offset()

            # A view that is both returned and stored is one tensor.
            key = self._key(tensor)

            def view(value_of: Callable[[int], Any], outputs: dict[int, torch.Tensor]) -> torch.Tensor:
                if key not in outputs:
                    real: torch.Tensor = base(value_of, outputs)
                    outputs[key] = real.as_strided(*layout, real.storage_offset() + offset)
                return outputs[key]

            return view
        return self._output(tensor)

    def _output(self, tensor: FakeTensor) -> Builder:
        if self._recorder.source(tensor):
            self._proxies.refuse("it returns one of its weights")
        return self._operand(tensor)

    def _operand(self, tensor: FakeTensor) -> Builder:
        known = [id(output) for output in self.outputs]
        position = known.index(id(tensor)) if id(tensor) in known else len(known)
        self.outputs[position : position + 1] = [tensor]
        return lambda value_of, outputs: outputs[position]


class _ArgumentDescriber(_Describer):
    def _origin(self, value: Any) -> int | None:
        """An argument that the block has written into has its new value in the graph, until the call has succeeded."""
        index, steps = super()._origin(value), self._proxies.reads.steps
        for position in self._recorder.written if index is not None else ():
            read: int | None = self._recorder.inputs[position].read
            while read is not None and read != index:
                read = steps[read].parent
            if read is not None and (type(value) is list or isinstance(value, tuple | torch.Tensor)):
                return None
            if read is not None:
                self._proxies.refuse(f"it writes into a part of {self._proxies.reads.path(read)}, and passes that on")
        return index

    def _is_made(self, value: Any) -> bool:
        return self._origin(value) is None and not is_plain(value) and id(value) not in self._outside

    def _output(self, tensor: FakeTensor) -> Builder:
        return self._operand(tensor)

    def _compound(self, value: Any) -> Builder:
        """Only those whose edits can be seen afterwards."""
        if dataclasses.is_dataclass(type(value)) and (isinstance(value, dict) or not hasattr(value, "__dict__")):
            return self._other(value, type(value))
        return super()._compound(value)

    def _other(self, value: Any, kind: type) -> Builder:
        if type(value) is types.MethodType and not self._is_made(value.__self__):
            function, owner = self.builder(value.__func__), self.builder(value.__self__)
            return lambda *given: types.MethodType(function(*given), owner(*given))
        if hasattr(type(value), "__tensor_flatten__"):
            names, context = value.__tensor_flatten__()
            parts, layout = self.builder({name: getattr(value, name) for name in names}), (value.shape, value.stride())
            return lambda *given: kind.__tensor_unflatten__(parts(*given), context, *layout)  # type: ignore[attr-defined]
        held = unwrapped(value)
        if id(held) in self._recorder.watcher.namespaces.held or isinstance(held, OpOverload):
            return lambda value_of, outputs: held
        self._proxies.refuse(f"it passes a {kind.__name__} of its own making to foreign code", Code.FOREIGN_CODE)
