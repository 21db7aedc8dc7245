"""Rebuilds what a block returns, and what it does to its arguments, from a graph's flat outputs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from .plain import is_plain
from .proxy_factory import ProxyFactory
from .reads import MISSING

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

    def deliver(self, value_of: Callable[[int], Any], computed: Sequence[torch.Tensor]) -> Any:
        outputs = dict(enumerate(computed))
        for index, build in self.changes:
            target, new = value_of(index), build(value_of, outputs)
            if isinstance(target, list):
                target[:] = new
                continue
            for key, value in new.items():
                if value is MISSING:
                    target.pop(key, None)
                else:
                    target[key] = value
        return self.returned(value_of, outputs)


def describe(proxies: ProxyFactory, returned: Any) -> tuple[Results, list[FakeTensor]]:
    """The recipe, and the tensors that the graph has to return for it. The recipe holds no tensor."""
    describer = _Describer(proxies)
    changed: dict[int, Any] = {index: tracked.changes for index, tracked in proxies.dicts.items() if tracked.changes}
    for index, (items, before) in proxies.lists.items():
        if list(map(id, items)) != list(map(id, before)):
            changed[index] = list(items)
    kept = [index for index, now, before in proxies.copies if _identities(now) != _identities(before)]
    for index in kept or [index for index in changed if not proxies.from_call(index)]:
        proxies.refuse(f"it keeps state between calls in {proxies.reads.path(index)}")
    build = describer.builder(returned)
    changes = [(index, describer.builder(new)) for index, new in changed.items()]
    is_first_output = not changes and bool(describer.outputs) and returned is describer.outputs[0]
    return Results(build, changes, describer.passed_on, is_first_output), describer.outputs


def _identities(container: Any) -> Any:
    return {key: id(value) for key, value in container.items()} if isinstance(container, dict) else container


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
        index = self._proxies.origin(value)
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
        # One that is both returned and stored, or stored twice, is one object.
        key, build = self._key(value), self._compound(value)

        def once(value_of: Callable[[int], Any], outputs: dict[int, Any]) -> Any:
            if key not in outputs:
                outputs[key] = build(value_of, outputs)
            return outputs[key]

        return once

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
        if kind is dict and is_plain(tuple(value)):
            entries = {key: self.builder(item) for key, item in value.items()}
            return lambda value_of, outputs: {key: build(value_of, outputs) for key, build in entries.items()}
        if kind in (list, tuple) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            items, make = list(map(self.builder, value)), getattr(kind, "_make", kind)
            return lambda value_of, outputs: make([build(value_of, outputs) for build in items])
        self._proxies.refuse(f"it returns a {kind.__name__}")

    def _tensor(self, tensor: FakeTensor) -> Builder:
        """Views are made again outside the graph, so that they share memory just as the host's do."""
        owner = self._recorder.owner(tensor)
        if owner is not tensor:
            if owner.dtype != tensor.dtype:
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
        if self._recorder.source(tensor):
            self._proxies.refuse("it returns one of its weights")
        known = [id(output) for output in self.outputs]
        position = known.index(id(tensor)) if id(tensor) in known else len(known)
        self.outputs[position : position + 1] = [tensor]
        return lambda value_of, outputs: outputs[position]
