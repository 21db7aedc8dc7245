"""Follows the code that a trace runs, for what it reads and writes besides the module and its arguments.

Other packs swap the host's functions and flip its globals while a server runs. So all that a line takes from outside is
guarded before the line runs, and code that no guarded way leads to is refused.
"""

import abc
import hashlib
import importlib.util
import logging
import operator
import os
import re
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn

import torch

from .. import leftovers
from ..callouts.candidates import DYNAMO, Candidates
from ..errors import Code, first_line
from ..guard.libraries import Role, home_of, role_of
from ..guard.namespaces import Namespace, Namespaces
from ..guard.outside import CONTAINERS, LOCKS, changes_its_argument, changes_its_owner
from ..guard.plain import is_plain, unwrapped
from ..guard.reads import MISSING, REDIRECTED, Reads
from ..guard.stand_ins import StandIns
from ..private import DisableTorchFunction, FakeTensor
from ..shared import without_collector
from . import reflection
from .bytecode import Line, fingerprint, scan
from .writes import UNKNOWN, Writes

# Torch's functions that may tell of a switch, apart from those that are compared for every graph.
_SWITCH = re.compile(r"_?(is|get)_(?!grad_enabled|autocast|default_dtype|tracing)")
_NAMES_A_PROXY = re.compile(r"'(Foreign|ForeignCallable|FunctionProxy|TrackedDict|(Keys|Values|Items)View)'")
_REPR, _FORMAT = FakeTensor.__repr__.__code__, torch.Tensor.__format__.__code__
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGCHLD") if hasattr(signal, name)]
_HASH, _IS_INSTANCE = torch.Tensor.__hash__.__code__, abc.ABCMeta.__instancecheck__.__code__
_CONTEXT = ("__enter__", "__exit__")
_ENGINE = __name__.rsplit(".", 2)[0]
_TRACING = tuple(f"{_ENGINE}.{folder}." for folder in ("trace", "guard", "callouts"))
_OWN_FOLDER = os.path.join(os.path.dirname(__file__), "")
_READERS = {f"{_TRACING}.{name}" for name in ("proxy_factory", "reads", "plain", "namespaces")}


def _module_of(frame: types.FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else "builtins"


def _caller(frame: types.FrameType) -> str:
    """`os.environ.get` gets to `os` through a mixin."""
    caller = frame.f_back
    while caller and _module_of(caller) in ("collections.abc", "_collections_abc"):
        caller = caller.f_back
    return _module_of(caller)


def _handles_a_signal(code: types.CodeType) -> bool:
    return any(getattr(signal.getsignal(number), "__code__", None) is code for number in _SIGNALS)


class Watcher:
    """A profile function, for native calls, and a trace function: see `sys.setprofile` and `sys.settrace`."""

    def __init__(
        self,
        reads: Reads,
        refuse: Callable[..., NoReturn],
        forbidden: Iterable[types.CodeType],
        paused: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._reads, self._refuse = reads, refuse
        self._forbidden = set(map(id, forbidden))
        # The proxies' owner sets these: the object that one stands for, and the type that any value has in a real call.
        self.real: Callable[[Any], Any] = lambda value: value
        self.type_of: Callable[[Any], type] = type
        self._stand_ins = StandIns(lambda: sys.getprofile() is self)
        self.namespaces = Namespaces(reads, refuse, self._stand_ins, paused)
        self.writes = Writes(self.namespaces, refuse, lambda value: self.real(value))
        self.reflection = reflection.Reflection(
            reads, self.namespaces, self.writes, self._stand_ins, lambda value: self.type_of(value)
        )
        self.candidates = Candidates(self.namespaces)
        # Refuses the trace if state has changed that lives in copies.
        self.check_copies: Callable[[], None] = lambda: None
        # Told when a line of followed code is about to run, and when it has.
        self.before_line: Callable[[types.FrameType, Line], None] = lambda *_: None
        self.after_line: Callable[[types.FrameType], None] = lambda _: None
        # Of what the code has asked whether two are one: `Tensor`, `int` for numbers and texts, or else `object`.
        self.compared: set[type] = set()
        self.met_type_error = False
        # All by the id of the code: what has run, its lines if it is followed, and the code that it defines.
        self._entered: dict[int, types.CodeType] = {}
        self._lines: dict[int, dict[int, Line]] = {}
        self._handlers: dict[int, list[Line]] = {}
        self._defined: set[int] = set()
        self._lines_run: set[tuple[int, int]] = set()
        self._switches: dict[tuple[Callable[..., Any], tuple[Any, ...]], None] = {}
        self._has_raised = False
        # The frame whose work is none of the block's arithmetic: a log, a library's import or a signal's handler.
        self._ignored: types.FrameType | None = None
        self._printing: Any = None
        # The libraries' contexts that were entered without `with`, and have yet to be left, by their ids.
        self._open: dict[int, Any] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        profile: Any = sys.getprofile()
        tracer = sys.gettrace()
        # A pack's own method on tensors hides a native one, so the number of the class's members tells of it.
        for kind in (torch.Tensor, torch.nn.Parameter):
            self.namespaces.outside.guard(self._reads.read(self._reads.fixed(vars(kind)), "len"))
        self.namespaces.hold(torch.Tensor)

        # The collector would run anyone's finalisers in the middle of the block.
        with without_collector(), leftovers.undoing(lambda: self._stand_ins.remove()):
            try:
                sys.setprofile(self)
                sys.settrace(self._on_call)
                yield
                # The model's code may have swallowed a hook's error.
                if self._has_raised or sys.getprofile() is not self or sys.gettrace() != self._on_call:
                    self._refuse("its code could not be followed to the end")
                if self._open:
                    self._refuse("it enters a context and does not leave it")
            finally:
                self._has_raised = False
                sys.settrace(tracer)
                # cProfile shows up here as an object that is not a profile function.
                profile.enable() if hasattr(profile, "enable") else sys.setprofile(profile)
                self._ignored = None
                while self._open:
                    self._open.popitem()[1].__exit__(None, None, None)

    def _note_context(self, frame: types.FrameType) -> None:
        """Both hooks call this, since either may have been taken away."""
        code, caller = frame.f_code, frame.f_back
        if not code.co_argcount or not _module_of(frame).startswith(("torch.", "contextlib")):
            return
        context = frame.f_locals[code.co_varnames[0]]
        if code.co_name == "__exit__":
            self._open.pop(id(context), None)
        elif caller and "__enter__" in caller.f_code.co_names:
            user = caller.f_back if caller.f_code is ExitStack.enter_context.__code__ else caller
            if role_of(_module_of(user)) is Role.FOREIGN:
                self._open[id(context)] = context

    def __call__(self, frame: types.FrameType, event: str, arg: Any) -> None:
        if event == "call" and frame.f_code.co_name in _CONTEXT:
            self._note_context(frame)
        if self._has_raised:
            self._restore_hooks(frame)
        if self._ignored is not None:
            # It ends with the frame, or with the native call, such as `print`, that began it.
            if frame is self._ignored and (event == "return" or (event.startswith("c_") and arg is self._printing)):
                self._ignored = self._printing = None
        elif event == "c_call":
            self._noting_errors(self._on_native_call, frame, arg)

    def _noting_errors(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except BaseException:
            self._has_raised = True
            raise

    def _restore_hooks(self, frame: types.FrameType | None) -> None:
        """Python takes away a hook that raises. The other one brings it back, since the block's clean-up may write."""
        if _module_of(frame).startswith(_TRACING):
            return
        sys.setprofile(self)
        sys.settrace(self._on_call)
        while frame and _module_of(frame) != f"{_ENGINE}.trace.tracer":
            if id(frame.f_code) in self._lines:
                frame.f_trace = self._on_event
            frame = frame.f_back

    def _on_native_call(self, frame: types.FrameType, function: Any) -> None:
        module = _module_of(frame)
        role, owner = role_of(module), function.__self__
        if role is Role.ENGINE:
            return
        self.writes.check_method(function)
        if function is torch.get_autocast_dtype:
            self._switches |= {(function, (device,)): None for device in ("cpu", "cuda")}
        if role is not Role.FOREIGN and not (module == "torch" or module.startswith("torch.backends")):
            return
        home, name = home_of(function), function.__name__
        if home.startswith("torch") and _SWITCH.match(name) and not issubclass(type(owner), torch.Tensor):
            if role is Role.FOREIGN or role_of(_caller(frame)) is Role.FOREIGN:
                self._switches[function, ()] = None
        elif home.startswith("torch") and name.startswith("_set_"):
            if role is Role.FOREIGN or role_of(_caller(frame)) is Role.FOREIGN:
                self._refuse(f"it changes one of torch's switches ({name})")
        elif role is not Role.FOREIGN or (type(owner) in LOCKS and name in ("__enter__", "__exit__")):
            return
        elif function in (operator.is_, operator.is_not):
            self.compared.add(object)
        elif function is threading.get_ident:
            # Also where it was not a global that led to it.
            self.namespaces.outside.guard(self._reads.fixed(function))
        elif (called := role_of(home, name)) is Role.UNREPEATABLE:
            self._refuse(f"it calls {home}.{name}, which a graph cannot repeat")
        elif called is Role.OUTPUT:
            self._ignored, self._printing = frame, function
        elif called is Role.FOREIGN and function.__module__:
            self._refuse(f"it calls {home}.{name}, native code that is not a torch operator", Code.NATIVE_CODE, home)

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if frame.f_code.co_filename.startswith(_OWN_FOLDER):
            return None
        if frame.f_code.co_name in _CONTEXT:
            self._note_context(frame)
        if self._ignored is None and frame.f_code.co_filename != REDIRECTED:
            self._noting_errors(self._note_call, frame)
        return self._on_event if self._ignored is None and id(frame.f_code) in self._lines else None

    def _note_call(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, _module_of(frame)
        role = role_of(module, code.co_name)
        if role is Role.UNREPEATABLE and (role_of(_caller(frame)) is Role.FOREIGN or id(code) in self.candidates.given):
            kind = Code.NATIVE_CODE if module.startswith(("triton", DYNAMO)) else Code.UNTRACEABLE
            self._refuse(f"it calls {module}.{code.co_name}, which a graph cannot repeat", kind)
        is_import = code.co_name in ("_find_and_load", "find_spec") and role_of(_caller(frame)) is not Role.FOREIGN
        # The proxies look at the real objects, and the guard repeats what that runs.
        is_lookup = code.co_name in ("__getattribute__", "__getattr__") and _caller(frame) in _READERS
        # From 3.14 on, the first look at a signature computes its annotations.
        if role is Role.OUTPUT or is_import or code.co_name == "__annotate__" or (is_lookup and role is Role.FOREIGN):
            self._ignored = frame
        elif module.startswith("sympy.") and _caller(frame).startswith("torch."):
            # Torch is working out a size, for which sympy may write and run code of its own.
            self._ignored = frame
        elif role is not Role.ENGINE and id(code) not in self._entered:
            self._enter(frame, module, role)
        if code is _HASH:
            self.compared.add(torch.Tensor)
        elif (code is _REPR or code is _FORMAT) and role_of(_caller(frame)) is Role.FOREIGN:
            self._refuse("it turns a tensor's values into text")
        elif (
            code is _IS_INSTANCE
            and role_of(_caller(frame)) is Role.FOREIGN
            and role_of(frame.f_locals["cls"].__module__) is Role.FOREIGN
        ):
            # A class can be registered with an abstract one at any time.
            self._switches[issubclass, (self.type_of(frame.f_locals["instance"]), frame.f_locals["cls"])] = None
        elif code is logging.Logger.isEnabledFor.__code__ and role_of(_caller(frame)) is Role.FOREIGN:
            self._switches[frame.f_locals["self"].isEnabledFor, (frame.f_locals["level"],)] = None

    def _enter(self, frame: types.FrameType, module: str, role: Role) -> None:
        code, caller = frame.f_code, _caller(frame)
        if id(code) in self._forbidden:
            self._refuse(f"it calls {module}.{code.co_name} directly", Code.UNTRACEABLE_CALL, caller)
        # A device's kernels may be written in Python, and run for the real tensors that the block makes from numbers.
        is_kernel = caller == f"{_ENGINE}.trace.recorder" and not code.co_name.startswith("__")
        if role is Role.FOREIGN and not self.namespaces.has_function(code) and (is_kernel or _handles_a_signal(code)):
            self._ignored = frame
            return
        self._entered[id(code)] = code
        self._defined.update(map(id, code.co_consts))
        is_reached = self.namespaces.enter(code) or id(code) in self._defined or id(code) in self.candidates.copied
        if code.co_freevars:
            # Before 3.13, Python writes back the variables as last seen, which would take a stand-in out of its cell.
            _ = frame.f_locals
        if id(code) in self.candidates.patches:
            self.candidates.ran[id(code)] = code
        if role is Role.FOREIGN and code.co_name == "<module>":
            self._refuse("it imports a module for the first time")
        # A host's substitutes call the functions that its contract names.
        is_substitutes = role_of(caller) is Role.ENGINE and not caller.startswith(_TRACING)
        if role is Role.FOREIGN and not is_reached and not is_substitutes:
            self._refuse(
                f"it gets to {module}.{code.co_name} by a way that cannot be guarded", Code.FOREIGN_CODE, module
            )
        if role in (Role.FOREIGN, Role.FOLLOWED):
            self._lines[id(code)] = lines = scan(code)
            self._handlers[id(code)] = [line for line in lines.values() if line.is_handler and role is Role.FOREIGN]
            for line in self._handlers[id(code)]:
                self.writes.check_line(frame, line)

    def _on_event(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if self._has_raised:
            self._restore_hooks(frame)
        self.after_line(frame)
        if event == "line":
            if line := self._lines[id(frame.f_code)].get(frame.f_lineno):
                self._noting_errors(self._before, frame, line)
                # Last, because before Python 3.13 any look at the frame's variables would undo a change.
                self.before_line(frame, line)
        elif event == "return":
            self._noting_errors(self.writes.check_result, frame, arg)
            if id(frame.f_code) in self.candidates.given:
                # Here, so that the refusal is put down to this function.
                self._noting_errors(self.check_copies)
        elif event == "exception" and isinstance(arg[1], AttributeError) and arg[1].name:
            self._noting_errors(self.reflection.note_missing, arg[1].obj, arg[1].name)
        elif event == "exception" and isinstance(arg[1], TypeError):
            self.met_type_error = True
            self._noting_errors(self._check_type_error, arg[1])
        return self._on_event

    def _check_type_error(self, error: TypeError) -> None:
        """The code may catch one that the real object would not have caused, and go another way."""
        if any(type(text) is str and _NAMES_A_PROXY.search(text) for text in error.args):
            self._refuse(f"it cannot be traced ({first_line(error)})")

    def _before(self, frame: types.FrameType, line: Line) -> None:
        is_foreign = role_of(_module_of(frame)) is Role.FOREIGN
        if (key := (id(line), id(frame.f_globals))) not in self._lines_run:
            self._lines_run.add(key)
            with DisableTorchFunction():
                called = [[function.name, *function.attributes] for function, _ in line.writers]
                for chain in line.chains:
                    self._follow(frame, chain, is_foreign, called.count(chain) == line.chains.count(chain))
                if is_foreign:
                    self._note_names(frame, line)
        # No hook could stop a handler in the frame where one has raised, so those are looked at before their `try`.
        for each in (*self._handlers[id(frame.f_code)], line) if not self._has_raised else (line,):
            self.writes.check_line(frame, each)
        for operand in line.classes if is_foreign else ():
            if operand.is_exact and issubclass(type(self.writes.values(frame, operand)[-1]), torch.Tensor):
                self._refuse(f"{frame.f_code.co_name} reads a tensor's __class__")
        for operand in line.opened if is_foreign else ():
            value = self.writes.values(frame, operand)[-1] if operand.is_exact else UNKNOWN
            if value is UNKNOWN or issubclass(type(value), torch.Tensor):
                self._refuse(f"{frame.f_code.co_name} reads all attributes of an object")
            if issubclass(type(value), Namespace):
                self.namespaces.guard_all(value)
        for pair in line.compared:
            values = [self.writes.values(frame, operand)[-1] for operand in pair if operand.is_exact]
            # Plain values are never proxies, but for labels.
            if not (plain := [value for value in values if value is not UNKNOWN and is_plain(value)]):
                self.compared.add(torch.Tensor if any(map(torch.is_tensor, values)) else object)
            elif all(type(value) in (int, str, tuple) for value in plain):
                self.compared.add(int)

    def _note_names(self, frame: types.FrameType, line: Line) -> None:
        if line.problem:
            self._refuse(line.problem)
        self.reflection.stored |= line.stored
        self.namespaces.add_names(line.loaded, through_super="super" in frame.f_code.co_names)
        for name in line.imports:
            parts = importlib.util.resolve_name(name, frame.f_globals.get("__package__")).split(".")
            for module in dict.fromkeys((parts[0], ".".join(parts))):
                self.namespaces.outside.guard(self._reads.read(self._reads.fixed(sys.modules), "key", module))

    def _follow(self, frame: types.FrameType, chain: list[str], is_foreign: bool, is_checked: bool) -> None:
        """`is_checked` says that the line only calls it, and `Writes` looks at what it writes to."""
        reads, (name, *rest) = self._reads, chain
        if unwrapped(frame.f_globals.get(name, MISSING)) is MISSING:
            if not is_foreign:
                return
            reads.expect(reads.read(reads.fixed(frame.f_globals), "key", name), MISSING)
            if name in self.reflection.names or name == "vars":
                return (
                    None if name == "vars" else self.reflection.install(frame.f_globals, name, frame.f_builtins[name])
                )
            index = reads.read(reads.fixed(frame.f_builtins), "key", name)
        else:
            index = reads.read(reads.fixed(frame.f_globals), "key", name)
        # A named field of a module or a settings object is guarded by itself, and not all its neighbours too.
        for name in rest:
            holder = reads.values[index]
            if isinstance(holder, types.ModuleType):
                if role_of(holder.__name__, name) is Role.UNREPEATABLE and holder.__name__.endswith("random"):
                    self._refuse("it draws random numbers")
                reads.expect(index, holder)
                if not is_foreign and name not in vars(holder):
                    return None
                index = self.namespaces.look_up(holder, name)
            elif isinstance(holder, type):
                self.namespaces.outside.guard(index)
                index = self.namespaces.look_up(holder, name)
            elif not isinstance(holder, dict | torch.Tensor | Namespace) and name in getattr(holder, "__dict__", ()):
                index = reads.read(index, "attr", name)
            else:
                if type(holder) in CONTAINERS and changes_its_owner(getattr(holder, name, None)):
                    self.namespaces.outside.guard(index)
                    self._refuse(f"it changes global state ({reads.path(index)})")
                break
        value = reads.values[index]
        if is_checked and changes_its_argument(value):
            return reads.expect(index, value)
        # Torch's own decorators stand between such a function and its caller.
        if is_foreign and type(value) is types.FunctionType and str(value.__module__).startswith("torch"):
            if role_of(value.__module__, value.__name__) is Role.UNREPEATABLE:
                self._refuse(f"it calls {value.__module__}.{value.__name__}, which a graph cannot repeat")
        return self.namespaces.outside.guard(index)

    def ask(self, question: Callable[[], Any]) -> Any:
        """The guard asks again at each call."""
        self._switches[question, ()] = None
        return question()

    def guard_switches(self) -> None:
        """After the trace, when torch's switches are the caller's again."""
        for function, args in self._switches:
            try:
                index = self._reads.read(self._reads.fixed(function), "call", (args, ()))
            except TypeError:
                # It needs arguments.
                continue
            self.namespaces.outside.guard(index)
            if function is torch.is_inference_mode_enabled and not function():
                self._refuse("it asks for inference mode, which a trace is always in")

    def code_hash(self) -> str:
        """Of all the code that was followed."""
        followed = sorted(fingerprint(self._entered[key]) for key in self._lines)
        return hashlib.sha256(b"".join(followed)).hexdigest()
