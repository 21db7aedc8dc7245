"""Gives the trace a proxy for each real value, on demand, and notes what it reads of them.

The real module and arguments are never touched, so another thread can go on using them.
"""

import functools
import types
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn

import torch

from ..callouts.candidates import package_of
from ..callouts.outcomes import put
from ..errors import Code
from ..guard.outside import changes_its_argument
from ..guard.plain import is_named_function, is_plain, is_python_class, is_stateless_function
from ..guard.reads import MISSING, Reads, class_member, own_code
from ..ir.fakes import holds_its_data
from .functions import Functions
from .labels import Label, Labels
from .layers import HOOKS, ORDINARY, Layers
from .packed import raw_data
from .proxies import Foreign, ForeignCallable, FunctionProxy, ReorderedSet, TrackedDict, object_proxy
from .recorder import Integers, Recorder
from .renaming import Names

_LOOKUPS = ("__getitem__", "__contains__", "__iter__", "__len__", "__bool__", "get", "keys", "values", "items", "copy")
# Native code tells two of these apart, or a write to one from a write to both, without asking a proxy.
_KEPT_APART = (torch.Tensor, list, dict, set, types.SimpleNamespace, functools.partial)


class _Unbound(NamedTuple):
    member: Any


class ProxyFactory:
    def __init__(
        self, reads: Reads, recorder: Recorder, call_roots: tuple[int, ...] = (), labels: frozenset[str] = frozenset()
    ) -> None:
        self.reads = reads
        self.recorder = recorder
        self.dicts: dict[int, TrackedDict] = {}
        self.lists: dict[int, tuple[list[Any], list[Any]]] = {}
        # Containers that the trace gets a copy of and must leave as they are: each read, its copy, and a copy of that.
        self.copies: list[tuple[int, Any, Any]] = []
        self.record_cast: Callable[[Any, dict[str, Any]], tuple[Any, ...]] | None = None
        # Takes a layer's read and its `forward`, and gives what to call in its place.
        self.around_layer: Callable[[Any, Any], Any] | None = None
        self.layers, self.functions, self.labels = Layers(self), Functions(self), Labels(labels, reads, recorder)
        self.names = Names(recorder.host, reads)
        # Whether the host's whole factors are given as floats, and whether the trace differs so from a released one.
        self.widens, self.is_newer = True, False
        self._call_roots = call_roots
        # The reads that gave callables. What those hold is their own, even if they came with the call.
        self._callables: set[int] = set()
        self._candidates = recorder.watcher.candidates
        self._made: dict[int, Any] = {}
        self._first_read: dict[int, int] = {}
        self._origins: dict[int, int] = {}
        self._namespaces = recorder.watcher.namespaces

    def refuse(self, text: str, code: Code = Code.UNTRACEABLE, culprit: Any = None) -> NoReturn:
        self.recorder.refuse(text, code, culprit)

    def origin(self, proxy: Any) -> int | None:
        """The read that a proxy came from."""
        return self._origins.get(id(proxy))

    def note_comparison(self) -> None:
        self.recorder.watcher.compared.add(object)

    def from_call(self, index: int) -> bool:
        """Whether a value came with the arguments or from an earlier call, as against belonging to the module."""
        while (parent := self.reads.steps[index].parent) is not None:
            if parent in self._callables:
                return False
            if self.reads.steps[index].kind == "key" and self._is_threads(parent, self.reads.steps[index].key):
                return True
            index = parent
        return index in self._call_roots

    def _is_threads(self, index: int | None, key: Any) -> bool:
        """Whether a dict's entry is this thread's own. A check runs the block on copies of all that leads to the dict.

        Closures and methods cannot be copied, so a patch that keeps such state is called out to.
        """
        if not self._namespaces.outside.is_thread(key):
            return False
        while index is not None:
            if index in self._callables and not isinstance(self.reads.values[index], torch.nn.Module):
                return False
            index = self.reads.steps[index].parent
        return True

    def kept_state(self) -> int | None:
        """The read of something that outlives the call, and whose copy the trace has changed."""
        changed = [index for index, now, before in self.copies if _identities(now) != _identities(before)]
        changed += self.functions.changed_cells()
        shared = (
            index
            for index, new in self.changes().items()
            if type(new) is list or not all(self._is_threads(index, key) for key in new)
        )
        return next(iter([*changed, *(index for index in shared if not self.from_call(index))]), None)

    def check_copies(self) -> None:
        if (index := self.kept_state()) is not None:
            self.refuse(f"it keeps state between calls in {self.reads.path(index)}")

    def changes(self) -> dict[int, Any]:
        """For each dict and list that the trace has written to, its new entries or its items."""
        changed: dict[int, Any] = {index: dict(each.changes) for index, each in self.dicts.items() if each.changes}
        for index, (items, before) in self.lists.items():
            if list(map(id, items)) != list(map(id, before)):
                changed[index] = list(items)
        return changed

    def proxy(self, index: int) -> Any:
        if index not in self._made:
            self._made[index] = self.recorder.unwatched(self._make, index, self.reads.values[index])
        return self._made[index]

    def _make(self, index: int, value: Any) -> Any:
        from_call = self.from_call(index)
        if from_call and self.labels.covers(self.reads.steps[index], value) and self._is_option(index):
            self.labels.given.add(index)
            return self._standing_for(index, tuple(self._items(index)) if type(value) is tuple else Label(self.labels))
        if is_plain(value) or self._is_own_function(index, value, from_call):
            self.reads.expect(index, value)
            self._namespaces.hold(value)
            if isinstance(value, types.FunctionType):
                self._candidates.give(own_code(value.__code__), is_patch=self._is_in_patch(index))
            if type(value) is int and self.widens and self._is_factor(index):
                self.is_newer = True
                return float(value)
            return self._varied(index, value, from_call) if self.recorder.generic else value
        first = self._first_read.setdefault(id(value), index)
        if first != index:
            self.reads.expect_same(first, index)
            return self.proxy(first)
        if from_call and isinstance(value, _KEPT_APART):
            self.reads.expect_distinct("arguments", index)
        return self._standing_for(index, self._make_compound(index, value, from_call))

    def _varied(self, index: int, value: Any, from_call: bool) -> Any:
        if from_call and not self._is_option(index):
            return self.recorder.vary(value, Integers.ARGUMENTS)
        while (read := self.reads.steps[index]).parent is not None:
            is_label = read.kind == "key" and read.key in self.recorder.host.labels
            if is_label or isinstance(self.reads.values[read.parent], torch.nn.Module):
                return value
            index = read.parent
        return self.recorder.vary(value, Integers.ALL) if index in self._call_roots else value

    def _is_factor(self, index: int) -> bool:
        parent, kind, key = self.reads.steps[index]
        if parent is None or kind not in ("attr", "item"):
            return False
        return (
            self._is_factor(parent) if kind == "item" else self.recorder.host.is_factor(self.reads.values[parent], key)
        )

    def _standing_for(self, index: int, proxy: Any) -> Any:
        self._origins[id(proxy)] = index
        self.reads.wanted.add(index)
        return proxy

    def _is_own_function(self, index: int, value: Any, from_call: bool) -> bool:
        """Text encoders hand each layer its attention function. What comes in an options dict is a patch."""
        if changes_its_argument(value):
            return False
        if from_call:
            return is_named_function(value) and not self._is_option(index)
        # A patch is a new function each time that its node runs.
        is_patch = isinstance(value, types.FunctionType) and self._is_in_patch(index)
        return is_stateless_function(value) and (not is_patch or is_named_function(value))

    def _make_compound(self, index: int, value: Any, from_call: bool) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(index, value, from_call)
        if isinstance(value, dict):
            if any(isinstance(getattr(kind, name, None), types.FunctionType) for name in _LOOKUPS):
                return self._foreign(index)
            self.dicts[index] = TrackedDict(self, index, kind)
            return self.dicts[index]
        if kind is list:
            items = self._items(index)
            self.lists[index] = (items, list(items))
            return items
        if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_fields")):
            self._namespaces.hold(kind)
            return tuple.__new__(kind, self._items(index))
        if kind in (set, frozenset) and all(map(is_plain, value)):
            self.reads.expect(index, kind(value))
            if value and self.plain(self.reads.read(index, "keys")) != tuple(kind(value)):
                made = ReorderedSet(value)
                made.source = self
                return self._copy(index, made)
            return self._copy(index, kind(value))
        if callable(value):
            self._callables.add(index)
        if kind is types.FunctionType:
            return FunctionProxy(self, index)
        if kind is types.MethodType:
            return types.MethodType(self._field(index, "__func__"), self._field(index, "__self__"))
        if kind is functools.partial:
            function, args, keywords = (self._field(index, name) for name in ("func", "args", "keywords"))
            partial = functools.partial(function, *args, **keywords)
            self._copy(index, partial.keywords)
            vars(partial).update(self._field(index, "__dict__"))
            self._copy(index, vars(partial))
            return partial
        if kind is types.SimpleNamespace:
            namespace = types.SimpleNamespace(**self._field(index, "__dict__"))
            self._copy(index, vars(namespace))
            return namespace
        if all(map(is_python_class, kind.__mro__[:-1])):
            try:
                proxy = object_proxy(self, value, self.recorder.paused)
            except TypeError:
                return self._foreign(index)
            self._namespaces.add_class(kind)
            is_module = isinstance(value, torch.nn.Module)
            method = class_member(kind, "forward" if is_module else "__call__")
            if isinstance(method, types.FunctionType) and (from_call or not is_module):
                self._candidates.give(own_code(method.__code__), is_patch=self._is_in_patch(index))
            return proxy
        return self._foreign(index)

    def _is_in_patch(self, index: int) -> bool:
        """Whether a value is a hook, an option of the call or part of a closure, or is held by such a value."""
        steps, root = self.reads.steps, index
        while (parent := steps[root].parent) is not None:
            if steps[root].key in HOOKS or steps[root].kind == "content":
                return True
            root = parent
        return root in self._call_roots and self._is_option(index)

    def _copy(self, index: int, container: Any) -> Any:
        self.copies.append((index, container, container.copy()))
        return container

    def _is_option(self, index: int) -> bool:
        """Whether a value lies in a dict other than the call's keywords."""
        while (read := self.reads.steps[index]).parent is not None:
            if read.kind == "key" and read.parent not in self._call_roots:
                return True
            index = read.parent
        return False

    def _field(self, index: int, name: str) -> Any:
        return self.proxy(self.reads.read(index, "attr", name))

    def _items(self, index: int) -> list[Any]:
        # C code reads lists and tuples without a trace, so all their items count as read.
        length = self.plain(self.reads.read(index, "len"))
        return [self.proxy(self.reads.read(index, "item", position)) for position in range(length)]

    def plain(self, index: int) -> Any:
        self.reads.expect(index, self.reads.values[index])
        return self.reads.values[index]

    def _foreign(self, index: int) -> Foreign:
        value = self.reads.values[index]

        def refuse() -> NoReturn:
            what = "calls foreign code" if callable(value) else f"uses a {type(value).__name__}"
            code = Code.FOREIGN_CODE if callable(value) else Code.UNTRACEABLE
            self.refuse(f"it {what} ({self.reads.path(index)})", code, value)

        return (ForeignCallable if callable(value) else Foreign)(type(value), refuse)

    def _tensor(self, index: int, value: Any, from_call: bool) -> Any:
        if type(value) in (torch.Tensor, torch.nn.Parameter) or self.recorder.is_from_dry_run(value):
            return self.recorder.placeholder(self.reads, index, is_weight=not from_call)
        if holds_its_data(value):
            return self._packed(index, value, from_call)
        if not hasattr(value, "__tensor_flatten__"):
            text = f"{self.reads.path(index)} is a {type(value).__name__}, which only its owner can run"
            self.refuse(text, Code.FOREIGN_WEIGHTS, value)
        self.reads.expect_tensor(index)
        self._namespaces.hold(type(value))
        parts = self.reads.read(index, "parts")
        names, context = self.plain(self.reads.read(parts, "item", 0))
        inner = {name: self.proxy(self.reads.read(parts, "item", 1 + i)) for i, name in enumerate(names)}
        with self.recorder.paused():
            return type(value).__tensor_unflatten__(inner, context, value.shape, value.stride())

    def _packed(self, index: int, value: Any, from_call: bool) -> Any:
        self._namespaces.hold(type(value))
        self._candidates.weight_packages.add(package_of(type(value).__module__))
        with self.recorder.paused():
            data = self.reads.read(index, "test", raw_data)
            fake = self.recorder.placeholder(self.reads, data, is_weight=not from_call)
            proxy = self._made[index] = self.recorder.packed.stand_in(fake, type(value))
        vars(proxy).update(self._field(index, "__dict__"))
        self._copy(index, vars(proxy))
        return proxy

    def guard_tensor_attributes(self) -> None:
        """Packs hang attributes on tensors. A fake has none, so code that asks for one has taken the wrong path."""
        names = self._namespaces.names
        patched = {name for name in names & vars(torch.nn.Parameter).keys() if not name.startswith("__")}
        for read in self._first_read.values():
            real = self.reads.values[read]
            if type(real) in (torch.Tensor, torch.nn.Parameter):
                shadows = {name for name in names & vars(real).keys() if hasattr(torch.Tensor, name)}
                for name in shadows | patched if type(real) is torch.nn.Parameter else shadows:
                    self.refuse(f"it reads {name}, an attribute that was added to {self.reads.path(read)}")
        for tensor, name in self.recorder.watcher.reflection.missed:
            index = self.origin(tensor)
            # In a dry run the real values are fakes too, with attributes of torch's own.
            if index is not None and not self.recorder.is_from_dry_run(self.reads.values[index]):
                if self.reads.values[self.reads.read(index, "attr", name)] is not MISSING:
                    self.refuse(f"it reads {name}, an attribute that was added to {self.reads.path(index)}")

    def guard_copied_arguments(self) -> None:
        """A write that is taken back leaves no mark in a copy, but would have shown under the object's other names."""
        for kind in (list, set, types.SimpleNamespace):
            given = [i for i in self._first_read.values() if type(self.reads.values[i]) is kind and self.from_call(i)]
            if given:
                self.guard_identities(kind, *given)

    def guard_identities(self, kind: type, *subjects: int) -> None:
        """For code that asks whether two objects of a kind are one, or writes to `subjects`, which are of that kind."""
        values, outside = self.reads.values, self._namespaces.outside.objects
        found = {
            key: index for key, index in (outside | self._first_read).items() if issubclass(type(values[index]), kind)
        }
        if subjects:
            # Arguments are kept apart anyway.
            alike = (index for index in found.values() if type(values[index]) is kind and not self.from_call(index))
            found = {id(values[index]): index for index in (*subjects, *alike)}
        for key in found.keys() & self._first_read.keys() & outside.keys():
            if not subjects or found[key] in subjects:
                self.reads.expect_same(self._first_read[key], outside[key])
                self.refuse(f"it compares or changes {self.reads.path(self._first_read[key])}, which is also a global")
        if (group := f"{kind} {subjects}") not in self.reads.distinct:
            for index in found.values():
                self.reads.expect_distinct(group, index)

    def entry(self, index: int, key: Any) -> Any:
        read = self._entry_read(index, key)
        layer, _, name = self.reads.steps[index]
        if type(self.reads.values[read]) is float and self.record_cast and layer is not None:
            if self.recorder.host.holds_strengths(self.reads.values[layer], name):
                return self.record_cast(self.proxy(layer), {"key": key, "device": self.recorder.device()})[0]
        return self.proxy(read)

    def has_entry(self, index: int, key: Any) -> bool:
        return self.reads.values[self._entry_read(index, key)] is not MISSING

    def _entry_read(self, index: int, key: Any) -> int:
        if not self.is_key(key):
            self.refuse(f"it looks up an object in {self.reads.path(index)}")
        return self.reads.read(index, "key", key if is_plain(key) else self.layers.key(key))

    def is_key(self, value: Any) -> bool:
        return is_plain(value) or self.layers.key(value) is not None

    def all_entries(self, table: TrackedDict) -> list[tuple[Any, Any]]:
        """For a dry run. The keys that the real dict has are given as they are, whatever their kind."""
        reads, index = self.reads, table._index
        entries = {key: self.proxy(reads.read(index, "key", key)) for key in list(reads.values[index])}
        for key, value in (*table.removals.items(), *table.changes.items()):
            put(entries, key if (read := self.origin(key)) is None else reads.values[read], value)
        return [(key, value) for key, value in entries.items() if value is not MISSING]

    def keys(self, index: int) -> tuple[Any, ...]:
        keys = self.reads.read(index, "keys")
        if not is_plain(self.reads.values[keys]):
            self.refuse(f"{self.reads.path(index)} has objects for keys")
        return tuple(self.plain(keys))

    def takes_setting(self, proxy: Any, name: str, value: Any) -> bool:
        index = self.origin(proxy)
        return (
            index is not None
            and isinstance(self.reads.values[index], torch.nn.Module)
            and self.layers.takes_setting(index, name, value)
        )

    def attribute(self, proxy: Any, name: str) -> Any:
        value = self.recorder.unwatched(self._noted_attribute, proxy, name)
        # Its code is the block's.
        value = value.member.__get__(proxy) if type(value) is _Unbound else value
        return self.around_layer(self.origin(proxy), value) if name == "forward" and self.around_layer else value

    def _noted_attribute(self, proxy: Any, name: str) -> Any:
        value = self._attribute(proxy, name)
        if type(value) is not _Unbound:
            read = self.origin(value)
            self.names.note(self._origins[id(proxy)], value if read is None else self.reads.values[read])
        return value

    def _attribute(self, proxy: Any, name: str) -> Any:
        index = self.origin(proxy)
        if index is None:
            self.refuse("it reads an attribute of a copied dictionary")
        real = self.reads.values[index]
        own = getattr(real, "__dict__", {})
        if isinstance(real, torch.nn.Module) and (value := self.layers.attribute(index, name)) is not ORDINARY:
            return value
        if (table := self.dicts.get(self._first_read.get(id(own), -1))) is not None and name in table.changes:
            self.refuse(f"it reads {type(real).__name__}.{name} from a dictionary that it has changed")
        member = class_member(type(real), name)
        if isinstance(member, property) or (isinstance(member, types.FunctionType) and name not in own):
            self.class_member(type(real), name)
            if hasattr(real, "__dict__"):
                self.reads.read(self.reads.read(index, "attr", "__dict__"), "key", name)
            return _Unbound(member)
        if self._may_compute_too_early(type(real), member, name):
            if hasattr(real, "__dict__"):
                self.reads.read(self.reads.read(index, "attr", "__dict__"), "key", name)
            if name not in own:
                self.refuse(f"it computes {type(real).__name__}.{name} from settings that it has changed")
        # The real object may compute the value and keep it, as a cached property does, so it must see no fakes.
        with nullcontext() if name in own else self.recorder.paused():
            read = self.reads.read(index, "attr", name)
        value = self.proxy(read)
        if value is MISSING:
            raise AttributeError(f"{type(real).__name__!r} object has no attribute {name!r}")
        return value

    def _may_compute_too_early(self, kind: type, member: Any, name: str) -> bool:
        """A descriptor or a `__getattr__` runs on the real objects, which lack what the traced code has set.

        The guard also runs it before the block's call-outs, and a descriptor may keep what it then finds.
        """
        pending = self.layers.pending_names()
        if member is MISSING:
            if class_member(kind, "__getattr__") in (MISSING, torch.nn.Module.__getattr__):
                return False
            return name in pending or (not issubclass(kind, torch.nn.Module) and self._has_changed_containers())
        if not (is_python_class(type(member)) and hasattr(type(member), "__get__")):
            return False
        is_early = self._namespaces.outside.is_ahead or self.recorder.has_called_out()
        return is_early or bool(pending or self.recorder.written) or self._has_changed_containers()

    def _has_changed_containers(self) -> bool:
        return bool(self.changes()) or self.kept_state() is not None

    def class_member(self, kind: type, name: str) -> Any:
        """A method or property. It is the class's own code, so what it closes over is guarded and not refused."""
        member = self.plain(self.reads.read(self.reads.fixed(kind), "attr", name))
        self._namespaces.hold(member.fget if isinstance(member, property) else member)
        return member


def _identities(container: Any) -> Any:
    return {key: id(value) for key, value in container.items()} if isinstance(container, dict) else container
