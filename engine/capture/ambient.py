"""Watches the code that a trace runs, for what it reads besides the module and its arguments.

Other packs swap the host's functions and flip its globals while a server runs. Every global and closure variable that
the traced code names is therefore guarded, and code that reads the clock, chance or free memory is refused.
"""

import dis
import functools
import logging
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import torch

from .guard import MISSING, Reads
from .plain import is_plain, unwrapped

_ENGINE = __name__.rsplit(".", 2)[0] + "."
_LIBRARIES = frozenset({"torch", "einops", "sympy", "numpy", "typing_extensions", *sys.stdlib_module_names})
_UNREPEATABLE = (
    "random.", "_random.", "secrets.", "time.", "datetime.", "os.", "posix.", "nt.", "psutil.", "triton.",
    "numpy.random.", "torch.cuda.memory.", "torch.cuda.streams.", "torch.xpu.memory.", "torch._dynamo.eval_frame.",
)  # fmt: skip
_MAX_STATE_DEPTH = 4


class _Names(NamedTuple):
    """What a function's bytecode mentions. A chain is a global and the attributes taken from it."""

    chains: tuple[tuple[str, ...], ...]
    problem: str | None


@functools.lru_cache(maxsize=2048)
def _scan(code: types.CodeType) -> _Names:
    chains: list[list[str]] = []
    in_chain = takes_type = False
    problem = None
    for instruction in dis.get_instructions(code):
        op = instruction.opname
        if op == "EXTENDED_ARG":
            continue
        takes_type &= not instruction.starts_line
        if in_chain and op in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(instruction.argval)
            continue
        in_chain = op == "LOAD_GLOBAL"
        if in_chain:
            chains.append([instruction.argval])
            takes_type |= instruction.argval == "type"
        elif op in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            problem = f"{code.co_name} sets the global {instruction.argval}"
        elif takes_type and op in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
            # Stand-ins are subclasses, so such a test would go the other way while tracing.
            problem = f"{code.co_name} tests an exact type"
    return _Names(tuple(dict.fromkeys(map(tuple, chains))), problem)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES or module.startswith(_ENGINE)


def _module_of(frame: types.FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else "builtins"


class Watcher:
    """A profile function: see `sys.setprofile`."""

    def __init__(self, reads: Reads, refuse: Callable[[str], NoReturn], forbidden: Iterable[types.CodeType]) -> None:
        self._reads = reads
        self._refuse = refuse
        self._forbidden = set(forbidden)
        self._seen: set[types.CodeType] = set()
        self._memoised: set[types.CodeType] = set()
        self._visited: set[int] = set()
        self._functions: dict[types.CodeType, list[types.FunctionType]] = {}
        self._containers: list[tuple[Any, Any]] = []

    def __call__(self, frame: types.FrameType, event: str, arg: Any) -> None:
        if event == "call":
            if frame.f_code not in self._seen:
                self._enter(frame)
        elif event == "c_call":
            if not _is_library(_module_of(frame)):
                self._check_native(arg)
        elif event == "return" and frame.f_code in self._memoised and not is_plain(arg):
            # Raising here keeps the stand-in out of the function's cache.
            self._refuse(f"{frame.f_code.co_name} caches its result")

    def _enter(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, _module_of(frame)
        if (module + ".").startswith(_UNREPEATABLE):
            if not _is_library(_module_of(frame.f_back)):
                self._refuse(f"it calls {module}.{code.co_name}, which a graph cannot repeat")
            return
        if code in self._forbidden:
            self._refuse(f"it calls {module}.{code.co_name} directly")
        self._seen.add(code)
        library = _is_library(module)
        if library and not module.startswith("torch.nn.modules."):
            return
        chains, problem = _scan(code)
        if problem and not library:
            self._refuse(problem)
        for chain in chains:
            self._follow(frame.f_globals, chain)
        for function in self._functions.pop(code, ()):
            self._guard_closure(function)

    def _check_native(self, function: Any) -> None:
        module = function.__module__ or type(function.__self__).__module__
        if (module + ".").startswith(_UNREPEATABLE):
            self._refuse(f"it calls {module}.{function.__name__}, which a graph cannot repeat")
        if function.__module__ and not _is_library(module):
            self._refuse(f"it calls {module}.{function.__name__}, native code that is not a torch operator")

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
            self._remember(value)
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
            # The recorder refuses it if it is used.
            return
        if type(value) in (dict, list, set) or (isinstance(value, dict | list) and _is_library(type(value).__module__)):
            self._reads.expect(index, self._snapshot(value, depth))
        elif is_plain(value) or isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            self._reads.expect(index, value)
            self.note_function(value)
        elif isinstance(value, types.MethodType):
            self._guard(self._reads.read(index, "attr", "__func__"), depth)
            self._guard(self._reads.read(index, "attr", "__self__"), depth)
        elif isinstance(value, functools._lru_cache_wrapper):
            self._reads.expect(index, value)
            self._memoised.add(value.__wrapped__.__code__)
        elif isinstance(value, torch.nn.Module):
            self._refuse("it calls foreign code (a module that is not part of the block)")
        elif self._has_state(value) and depth < _MAX_STATE_DEPTH and id(value) not in self._visited:
            self._visited.add(id(value))
            self._guard(self._reads.read(index, "attr", "__dict__"), depth + 1)

    @staticmethod
    def _has_state(value: Any) -> bool:
        if isinstance(value, logging.Logger) or type(value).__module__.partition(".")[0] in ("torch", "typing"):
            return False
        return hasattr(value, "__dict__")

    def _snapshot(self, value: Any, depth: int) -> Any:
        """A copy of nested containers that compares equal for as long as they do not change."""
        if depth > _MAX_STATE_DEPTH or is_plain(value):
            return value
        if not isinstance(value, dict | list | set):
            self.note_function(value)
            if not isinstance(value, types.FunctionType | types.BuiltinFunctionType | torch.Tensor):
                self._guard(self._reads.fixed(value), depth + 1)
            return value
        self._remember(value)
        copy = value.copy()
        if not isinstance(value, set):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                copy[key] = self._snapshot(item, depth + 1)
        return copy

    def _remember(self, holder: Any) -> None:
        container = holder if isinstance(holder, dict | list | set) else getattr(holder, "__dict__", None)
        if isinstance(container, dict | list | set):
            self._containers.append((container, container.copy()))

    def note_function(self, function: Any) -> None:
        """Its closure is guarded if and when it runs."""
        if isinstance(function, types.FunctionType) and function.__closure__:
            if function.__code__ in self._seen:
                self._guard_closure(function)
            else:
                self._functions.setdefault(function.__code__, []).append(function)

    def _guard_closure(self, function: types.FunctionType) -> None:
        if id(function) in self._visited or _is_library(function.__globals__.get("__name__", "")):
            return
        self._visited.add(id(function))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._guard(self._reads.read(self._reads.fixed(cell), "attr", "cell_contents"))

    def guard_methods(self, classes: Iterable[type]) -> None:
        """Methods reached through `super()` or an operator, which no stand-in sees being looked up."""
        names = {code.co_name for code in self._seen}
        for base in {base for kind in classes for base in kind.__mro__} - {object, torch.nn.Module}:
            for name in names & vars(base).keys():
                if isinstance(vars(base)[name], types.FunctionType):
                    self._guard(self._reads.read(self._reads.fixed(base), "attr", name))

    def undo_writes(self) -> bool:
        """Put back the outside state that the trace changed, and say whether there was any."""
        changed = False
        for container, before in reversed(self._containers):
            if _identities(container) != _identities(before):
                changed = True
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)
        return changed


def _identities(container: Any) -> Any:
    if isinstance(container, dict):
        return [(id(key), id(value)) for key, value in container.items()]
    return set(map(id, container)) if isinstance(container, set) else list(map(id, container))
