"""Watches the code that a trace runs, for what it reads besides the module and its arguments.

Other packs swap the host's functions and flip its globals while a server runs. Every global and closure variable that
the traced code names is therefore guarded, and code that reads the clock, chance or free memory is refused.
"""

import functools
import importlib.util
import logging
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch

from ..errors import Code
from .bytecode import Mentions, scan
from .plain import is_plain, unwrapped
from .reads import MISSING, Reads
from .undo import Undo

_ENGINE = __name__.rsplit(".", 2)[0] + "."
_LIBRARIES = frozenset({"torch", "einops", "sympy", "numpy", "typing_extensions", *sys.stdlib_module_names})
_UNREPEATABLE = (
    "random.", "_random.", "secrets.", "time.", "datetime.", "os.", "posix.", "nt.", "psutil.", "triton.",
    "numpy.random.", "torch.cuda.memory.", "torch.cuda.streams.", "torch.xpu.memory.", "torch._dynamo.eval_frame.",
    "_contextvars.",
)  # fmt: skip
_MAX_STATE_DEPTH = 4


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES or module.startswith(_ENGINE)


def _module_of(frame: types.FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else "builtins"


def _caller(frame: types.FrameType) -> str:
    """`os.environ.get` gets to `os` through a mixin."""
    caller = frame.f_back
    while caller and _module_of(caller) in ("collections.abc", "_collections_abc"):
        caller = caller.f_back
    return _module_of(caller)


class Watcher:
    """A profile function: see `sys.setprofile`."""

    def __init__(self, reads: Reads, refuse: Callable[..., NoReturn], forbidden: Iterable[types.CodeType]) -> None:
        self._reads = reads
        self._refuse = refuse
        self._forbidden = set(forbidden)
        self._seen: set[types.CodeType] = set()
        self._memoised: set[types.CodeType] = set()
        self._visited: set[int] = set()
        self._functions: dict[types.CodeType, list[types.FunctionType]] = {}
        self._undo = Undo()
        # Classes and modules that the code holds as values, and may take any attribute of that it names.
        self._namespaces: dict[int, Any] = {}
        self._imports: set[str] = set()
        self._loaded: set[str] = set()
        self._stored: set[str] = set()
        self.probed: set[str] = set()

    def __call__(self, frame: types.FrameType, event: str, arg: Any) -> None:
        if event == "call":
            if frame.f_code not in self._seen:
                self._enter(frame)
        elif event == "c_call":
            if not _is_library(_module_of(frame)):
                self._check_native(arg)
        elif event == "return" and frame.f_code in self._memoised and not is_plain(arg):
            # Raising here keeps the proxy out of the function's cache.
            self._refuse(f"{frame.f_code.co_name} caches its result")

    def _enter(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, _module_of(frame)
        if (module + ".").startswith(_UNREPEATABLE):
            if not _is_library(_caller(frame)):
                self._refuse(f"it calls {module}.{code.co_name}, which a graph cannot repeat")
            return
        if code in self._forbidden:
            self._refuse(f"it calls {module}.{code.co_name} directly", Code.UNTRACEABLE_CALL, _caller(frame))
        self._seen.add(code)
        library = _is_library(module)
        if library and not module.startswith("torch.nn.modules."):
            return
        mentions = scan(code)
        if not library:
            self._note_mentions(mentions, frame.f_globals.get("__package__"))
        for chain in mentions.chains:
            self._follow(frame.f_globals, chain)
        for function in self._functions.pop(code, ()):
            self._guard_function(function)

    def _note_mentions(self, mentions: Mentions, package: str | None) -> None:
        if mentions.problem:
            self._refuse(mentions.problem)
        self._loaded |= mentions.loaded
        self._stored |= mentions.stored
        self.probed |= mentions.probed
        for name in mentions.imports:
            if package or not name.startswith("."):
                name = importlib.util.resolve_name(name, package)
                self._imports.add(name)
                self.note(sys.modules.get(name))

    def _check_native(self, function: Any) -> None:
        module = function.__module__ or type(function.__self__).__module__
        if (module + ".").startswith(_UNREPEATABLE):
            self._refuse(f"it calls {module}.{function.__name__}, which a graph cannot repeat")
        if function is id:
            self._refuse("it takes the id of an object, which a proxy does not share")
        if function.__module__ and not _is_library(module):
            text = f"it calls {module}.{function.__name__}, native code that is not a torch operator"
            self._refuse(text, Code.NATIVE_CODE, module)

    def _follow(self, namespace: dict[str, Any], chain: tuple[str, ...]) -> None:
        value = namespace.get(chain[0], MISSING)
        if value is MISSING:
            return
        holder: Any = namespace
        name, *rest = chain
        while rest and isinstance(value, types.ModuleType):
            if value.__name__.partition(".")[0] in sys.stdlib_module_names:
                return
            if value.__name__ == "numpy.random":
                self._refuse("it draws random numbers")
            holder, name = vars(value), rest.pop(0)
            value = holder.get(name, MISSING)
        index = self._reads.read(self._reads.fixed(holder), "key", name)
        # A named field of a settings object or class is guarded by itself, and not all its neighbours too.
        while rest and not isinstance(value, dict | torch.Tensor) and self._is_field(value, rest[0]):
            index = self._reads.read(index, "attr", rest.pop(0))
            self._undo.container(value)
            value = self._reads.values[index]
        self._guard(index)

    @staticmethod
    def _is_field(holder: Any, name: str) -> bool:
        if isinstance(holder, type):
            return any(name in vars(base) for base in holder.__mro__)
        return name in getattr(holder, "__dict__", ())

    def _guard(self, index: int, depth: int = 0) -> None:
        """Guard a value that lives outside the module, and the state inside it."""
        value = unwrapped(self._reads.values[index])
        if isinstance(value, torch.Tensor):
            # The recorder refuses it if an operator takes it, but its shape can be read.
            if value.layout is torch.strided:
                with torch._C.DisableTorchFunction():
                    self._reads.expect_tensor(index)
        elif type(value) in (dict, list, set) or (
            isinstance(value, dict | list) and _is_library(type(value).__module__)
        ):
            self._reads.expect(index, self._snapshot(value, depth))
        elif is_plain(value) or isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            self._reads.expect(index, value)
            self.note(value)
        elif isinstance(value, tuple):
            self._guard(self._reads.read(index, "len"))
            for position in range(len(value)):
                self._guard(self._reads.read(index, "item", position), depth + 1)
        elif isinstance(value, functools.partial):
            for name in ("func", "args", "keywords"):
                self._guard(self._reads.read(index, "attr", name), depth + 1)
        elif isinstance(value, deque | bytearray | Iterator) or type(value).__name__ == "ndarray":
            self._refuse(f"it reads a global {type(value).__name__}, whose changes cannot be seen")
        elif isinstance(value, types.MethodType):
            self._guard(self._reads.read(index, "attr", "__func__"), depth)
            self._guard(self._reads.read(index, "attr", "__self__"), depth)
        elif isinstance(value, functools._lru_cache_wrapper):
            self._reads.expect(index, value)
            self._memoised.add(value.__wrapped__.__code__)
        elif isinstance(value, torch.nn.Module):
            self._refuse("it calls foreign code (a module that is not part of the block)", Code.FOREIGN_CODE, value)
        elif (fields := self._state_of(value)) and depth < _MAX_STATE_DEPTH and id(value) not in self._visited:
            self._visited.add(id(value))
            self.note(type(value))
            for name in fields:
                self._guard(self._reads.read(index, "attr", name), depth + 1)

    @staticmethod
    def _state_of(value: Any) -> list[str]:
        kind = type(value)
        if isinstance(value, logging.Logger) or kind.__module__.partition(".")[0] in ("torch", "typing"):
            return []
        own = (base for base in kind.__mro__ if not _is_library(base.__module__))
        slots = [name for base in own for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType]
        return ["__dict__", *slots] if hasattr(value, "__dict__") else slots

    def _snapshot(self, value: Any, depth: int) -> Any:
        """A copy of nested containers that compares equal for as long as they do not change."""
        if depth > _MAX_STATE_DEPTH or is_plain(value):
            return value
        if not isinstance(value, dict | list | set):
            self.note(value)
            if not isinstance(value, types.FunctionType | types.BuiltinFunctionType | torch.Tensor):
                self._guard(self._reads.fixed(value), depth + 1)
            return value
        self._undo.container(value)
        copy: Any = value.copy()
        if not isinstance(value, set):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                copy[key] = self._snapshot(item, depth + 1)
        return copy

    def note(self, value: Any) -> None:
        """For what the code gets to hold as it is. A function's own state is guarded if and when it runs."""
        if isinstance(value, types.FunctionType):
            if value.__code__ in self._seen:
                self._guard_function(value)
            else:
                self._functions.setdefault(value.__code__, []).append(value)
        elif isinstance(value, types.ModuleType) and not _is_library(value.__name__):
            self._watch([value])
        elif isinstance(value, type) and not _is_library(str(value.__module__)):
            self._watch(value.__mro__[:-1])

    def note_proxy(self, proxy_class: type) -> None:
        """`type(self)` gives the first of these classes, and `self.__class__` the second."""
        self._undo.namespace(proxy_class)
        self._watch(proxy_class.__mro__[1:-1])

    def _watch(self, holders: Iterable[Any]) -> None:
        for holder in holders:
            if holder is not torch.nn.Module:
                self._namespaces[id(holder)] = holder
                self._undo.namespace(holder)

    def _guard_function(self, function: types.FunctionType) -> None:
        if id(function) in self._visited or _is_library(function.__globals__.get("__name__", "")):
            return
        self._visited.add(id(function))
        self._undo.namespace(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._guard(self._reads.read(self._reads.fixed(cell), "attr", "cell_contents"))
                # A substitute is taken out of its cell before the writes are undone.
                if unwrapped(cell.cell_contents) is cell.cell_contents:
                    self._undo.cell(cell)
        if not is_plain(function.__defaults__):
            self._guard(self._reads.read(self._reads.fixed(function), "attr", "__defaults__"))
        if function.__kwdefaults__:
            self._guard(self._reads.read(self._reads.fixed(function), "attr", "__kwdefaults__"))

    def guard_namespaces(self) -> None:
        """What no proxy sees being looked up: through `super()`, an operator, a class or a module in a variable."""
        for name in self._imports:
            self.note(sys.modules.get(name))
        names = {name for name in self._loaded | self.probed if not name.startswith("__")}
        methods = {code.co_name for code in self._seen}
        done: set[int] = set()
        while pending := [holder for key, holder in self._namespaces.items() if key not in done]:
            done.update(map(id, pending))
            for holder in pending:
                own = vars(holder)
                if isinstance(holder, types.ModuleType):
                    for name in sorted(names & own.keys() | self.probed):
                        self._guard(self._reads.read(self._reads.fixed(own), "key", name))
                    continue
                ran = {name for name in methods & own.keys() if isinstance(own[name], types.FunctionType)}
                for name in sorted(names & own.keys() | ran):
                    self._guard(self._reads.read(self._reads.fixed(holder), "attr", name))

    def undo_writes(self) -> bool:
        """Put back the outside state that the trace changed, and say whether there was any."""
        return self._undo.restore(self._stored)
