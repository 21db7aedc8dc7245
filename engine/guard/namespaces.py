"""Guards what traced code takes from modules, classes and functions, whose lookups no proxy sees."""

import enum
import functools
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch

from .libraries import Role, is_foreign, role_of
from .outside import Outside
from .plain import is_plain, unwrapped
from .reads import HEAP_TYPE, Reads, class_member, own_code
from .stand_ins import Place, StandIns

Namespace = types.ModuleType | type | types.FunctionType
# Python asks a class for these by itself, and does without them.
_OPTIONAL = ("__bool__", "__len__", "__call__", "__eq__", "__init__", "__getattr__", "__getattribute__")


class Namespaces:
    """Code that holds one may take any attribute of it that a line has named, so all of those are guarded."""

    def __init__(
        self,
        reads: Reads,
        refuse: Callable[..., NoReturn],
        stand_ins: StandIns,
        paused: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._reads, self._refuse, self._stand_ins, self._paused = reads, refuse, stand_ins, paused
        self.outside = Outside(reads, refuse, self)
        self.held: dict[int, Any] = {}
        self._classes: dict[int, type] = {}
        self.names: set[str] = set()
        self._super_names: set[str] = set()
        # By the id of their code: what has run, and the functions and members that are guarded once theirs does.
        self._ran: set[int] = set()
        self._functions: dict[int, list[types.FunctionType]] = defaultdict(list)
        self._members: dict[int, list[tuple[type, type, str]]] = defaultdict(list)

    def hold(self, value: Any) -> None:
        """For any value that the code gets as it is."""
        if type(value) in (tuple, frozenset):
            for item in value:
                self.hold(item)
        elif id(value) in self.held:
            return
        elif isinstance(value, Namespace):
            self.held[id(value)] = value
            if isinstance(value, type):
                self.add_class(value)
                # Libraries read these for the code.
                self._take(value, set(getattr(value, "__dataclass_fields__", ())))
                self.hold(tuple(value.__members__.values()) if isinstance(value, enum.EnumMeta) else ())
            elif isinstance(value, types.FunctionType):
                self._functions[code := id(own_code(value.__code__))].append(value)
                if code in self._ran:
                    self._guard_function(value)
            self._take(value, self.names)
        elif isinstance(value, enum.Enum | int | float | str) and is_foreign(type(value).__module__):
            # These are compared by their value, and may carry more.
            self.held[id(value)] = value
            self.hold(type(value))
            self._take(value, self.names)
            if isinstance(value, enum.Enum) and not is_plain(value._value_):
                self.guard(value, "_value_")

    def add_class(self, kind: type) -> None:
        """For a class whose methods may run: through an operator, a call of its object, or `super()`."""
        if id(kind) in self._classes or not kind.__flags__ & HEAP_TYPE:
            return
        self._classes[id(kind)] = kind
        for base in kind.__mro__:
            for name, member in list(vars(base).items()) if base.__flags__ & HEAP_TYPE else ():
                # Torch has `__call__` under a second name, which nothing looks up.
                if (code := _code_of(member)) is not None and name != "_wrapped_call_impl":
                    self._members[id(code)].append((kind, base, name))
                    if id(code) in self._ran:
                        self._guard_member(kind, base, name)
        if is_foreign(kind.__module__) and not issubclass(kind, torch.nn.Module):
            for name in _OPTIONAL:
                self.look_up(kind, name)
        if is_foreign(type(kind).__module__):
            self.hold(type(kind))
        self._take_from_bases(kind, self._super_names)
        if "__class__" in self.names:
            self.hold(kind)

    def add_names(self, names: set[str], through_super: bool) -> None:
        if through_super and (new := names - self._super_names):
            self._super_names |= new
            for kind in list(self._classes.values()):
                self._take_from_bases(kind, new)
        if new := names - self.names:
            self.names |= new
            for holder in list(self.held.values()):
                self._take(holder, new)
            for kind in list(self._classes.values()) if "__class__" in new else ():
                self.hold(kind)

    def enter(self, code: types.CodeType) -> bool:
        """Code is about to run for the first time. Returns whether a guarded way leads to it."""
        self.guard_ways_to(code)
        self._ran.add(id(code))
        for function in list(self._functions.get(id(code), ())):
            self._guard_function(function)
        return id(code) in self._functions

    def guard_ways_to(self, code: types.CodeType) -> None:
        for member in list(self._members.get(id(code), ())):
            self._guard_member(*member)

    def functions_with(self, code: types.CodeType) -> tuple[types.FunctionType, ...]:
        return tuple(self._functions.get(id(code), ()))

    def has_function(self, code: types.CodeType) -> bool:
        return id(code) in self._functions

    def look_up(self, holder: Any, name: str) -> int:
        """The read of one attribute, present or not. The caller guards the value."""
        reads = self._reads
        if isinstance(holder, type):
            return self._look_up_in_class(holder, name)
        if name not in vars(holder):
            # A module may compute it, and perhaps keep it.
            with self._paused():
                if hasattr(holder, name) and name not in vars(holder):
                    self.hold(vars(holder).get("__getattr__"))
                    self.add_class(type(holder))
                    return reads.read(reads.fixed(holder), "attr", name)
        return reads.read(reads.fixed(vars(holder)), "key", name)

    def guard(self, holder: Any, name: str) -> None:
        self.outside.guard(self.look_up(holder, name))

    def guard_all(self, holder: Any) -> None:
        """For `vars` and `dir`."""
        for owner in holder.__mro__[:-1] if isinstance(holder, type) else (holder,):
            self.outside.guard(self._reads.read(self._reads.fixed(vars(owner)), "keys"))
            for name in list(vars(owner)):
                if not name.startswith("__") and name != "_abc_impl":
                    self.guard(owner, name)

    def _look_up_in_class(self, kind: type, name: str) -> int:
        member = class_member(kind, name)
        if type(member) in (types.FunctionType, property) or not hasattr(member, "__get__"):
            with self._paused():
                return self._reads.read(self._reads.fixed(kind), "attr", name)
        return self._look_past(kind, next(base for base in kind.__mro__ if name in vars(base)), name)

    def _look_past(self, kind: type, owner: type, name: str) -> int:
        """The member itself, unbound, after what the classes before its owner have under its name."""
        reads, bases = self._reads, kind.__mro__
        reads.expect(reads.read(reads.fixed(kind), "attr", "__mro__"), bases)
        for base in bases[: bases.index(owner)]:
            if base.__flags__ & HEAP_TYPE:
                index = reads.read(reads.fixed(base), "own", name)
                reads.expect(index, unwrapped(reads.values[index]))
        return reads.read(reads.fixed(owner), "own", name)

    def _guard_member(self, kind: type, owner: type, name: str) -> None:
        is_first = class_member(kind, name) is vars(owner).get(name)
        self.outside.guard(self.look_up(kind, name) if is_first else self._look_past(kind, owner, name))

    def _take(self, holder: Any, names: set[str]) -> None:
        for name in sorted({name for _, name in _attributes(holder, names)}):
            self.guard(holder, name)
        if "__name__" in names and isinstance(holder, type | types.FunctionType) and is_foreign(holder.__module__):
            self.outside.guard(self._reads.read(self._reads.fixed(holder), "attr", "__name__"))

    def _take_from_bases(self, kind: type, names: set[str]) -> None:
        for owner, name in _attributes(kind, names):
            # Methods are guarded when they run.
            if owner is not kind and _code_of(vars(owner)[name]) is None:
                self.outside.guard(self._look_past(kind, owner, name))

    def _guard_function(self, function: types.FunctionType) -> None:
        role, reads = role_of(function.__globals__.get("__name__")), self._reads
        if role is Role.ENGINE:
            return
        for name, cell in zip(own_code(function.__code__).co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self.outside.guard(reads.read(reads.fixed(cell), "content", name))
        if role is Role.FOREIGN:
            reads.expect_identical(reads.read(reads.fixed(function), "attr", "__code__"))
            if defaults := function.__defaults__:
                # In one read, and then only those that can change inside.
                reads.expect_identical(reads.read(reads.fixed(function), "attr", "__defaults__"))
                for value in defaults:
                    if is_plain(value):
                        self.hold(value)
                    else:
                        self.outside.guard(reads.fixed(value))
            if function.__kwdefaults__:
                self.outside.guard(reads.read(reads.fixed(function), "attr", "__kwdefaults__"))

    def watch_cache(self, place: Place, name: str, function: Any) -> None:
        """A cached function's code does not run, so the guard calls it as the block does."""
        reads = self._reads

        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = args, tuple(kwargs.items())
            if not is_plain(arguments):
                self._refuse(f"{function.__name__} caches its result")
            if function.cache_info().maxsize == 0:
                self._refuse(f"{function.__name__} has a cache that keeps nothing, so the guard would run it again")
            with self._paused():
                if self.outside.is_ahead and not _is_cached(function, args, kwargs):
                    self._refuse(f"it is too early to call {function.__name__}")
                if not reads.has_read(cache := reads.fixed(function), "call", arguments):
                    # Once it has been cleared, the guard would fill it before the block's call-outs have run.
                    function(*args, **kwargs)
                    has_kept = functools.partial(_has_kept, function.cache_info().currsize)
                    reads.expect(reads.read(cache, "test", has_kept), True)
                self.outside.guard(index := reads.read(cache, "call", arguments))
            return reads.values[index]

        self._stand_ins.put(place, name, function, call)


def _has_kept(count: int, function: Any) -> bool:
    return bool(function.cache_info().currsize >= count)


def _is_cached(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A cache cannot be asked, so it is called, and stopped before the function's first line."""

    def stop(frame: types.FrameType, *_: Any) -> None:
        if frame.f_code.co_name not in ("__hash__", "__eq__"):
            raise LookupError

    tracer = sys.gettrace()
    try:
        sys.settrace(stop)
        function(*args, **kwargs)
    except LookupError:
        return False
    finally:
        sys.settrace(tracer)
    return True


def _attributes(holder: Any, names: Iterable[str]) -> Iterator[tuple[Any, str]]:
    """Those that it has of these, with the class that has each. A library's methods are guarded when they run."""
    for owner in holder.__mro__ if isinstance(holder, type) else (holder,):
        own = getattr(owner, "__dict__", {})
        skips_methods = isinstance(owner, type) and not is_foreign(owner.__module__)
        for name in sorted(filter(own.__contains__, names)):
            if not (skips_methods and hasattr(own.get(name), "__get__")):
                yield owner, name


def _code_of(member: Any) -> types.CodeType | None:
    kind = type(member)
    if kind in (staticmethod, classmethod):
        member = member.__func__
    elif kind in (functools.partialmethod, functools.cached_property):
        member = member.func
    elif issubclass(kind, property):
        member = member.fget
    return own_code(member.__code__) if type(member) is types.FunctionType else None
