"""Takes over the calls of a Python function, wherever it is held, by swapping its code. Other threads pass through."""

import functools
import inspect
import sys
import threading
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from .. import forks, leftovers
from ..guard.reads import REDIRECTED
from ..private import FrameAction, FrameExecStrategy, set_code_exec_strategy

# What a handler returns to have the function itself run.
PASS = object()
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
Handler = Callable[[types.FunctionType, tuple[Any, ...], dict[str, Any]], Any]

_lock = forks.new_lock(delays_fork=True)
_redirections: dict[types.FunctionType, "_Redirection"] = {}


@functools.cache
def _template(free: int) -> types.CodeType:
    """A function's code has to have as many free variables as its closure."""
    names = ", ".join(f"v{number}" for number in range(free))
    source = (
        f"lambda {names}: lambda *args, **kwargs: (hook := 'hook')(args, kwargs) if args is not None else [{names}]"
    )
    code = compile(source, REDIRECTED, "eval")
    for _ in range(2):
        code = next(each for each in code.co_consts if isinstance(each, types.CodeType))
    return code


def hidden_from_dynamo(function: FunctionT) -> FunctionT:
    """As `torch.compiler.disable`, with no wrapper to cost time or to show up in a trace."""
    vars(function)["_torchdynamo_disable"] = True
    skip = FrameAction.SKIP
    set_code_exec_strategy(function.__code__, FrameExecStrategy(skip, skip))
    return function


class _Redirection:
    def __init__(self, function: types.FunctionType) -> None:
        self._function, self.code = weakref.ref(function), function.__code__
        self.handlers: list[tuple[int, Handler]] = []
        original = types.FunctionType(
            self.code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        original.__kwdefaults__ = function.__kwdefaults__
        self._original: types.FunctionType | None = original
        self._signature: inspect.Signature | None = None

    @property
    def function(self) -> Any:
        return self._function()

    @hidden_from_dynamo
    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread = threading.get_ident()
        for owner, handler in reversed(self.handlers):
            if owner == thread and (result := handler(self.function, args, kwargs)) is not PASS:
                return result
        return (self._original or self.function)(*args, **kwargs)

    def install(self) -> None:
        # Hosts choose what to pass by a function's signature.
        if vars(self.function).keys().isdisjoint(("__signature__", "__wrapped__")):
            with suppress(ValueError):
                self._signature = vars(self.function)["__signature__"] = inspect.signature(self.function)
        template = _template(len(self.code.co_freevars))
        constants = tuple(self if each == "hook" else each for each in template.co_consts)
        self.function.__code__ = template.replace(co_consts=constants, co_name=self.code.co_name)

    def remove(self) -> None:
        if self.function.__code__.co_filename == REDIRECTED:
            self.function.__code__ = self.code
        # A traceback may keep the code that holds this, and the collector does not look into code.
        self._original = None
        if self._signature is not None:
            vars(self.function).pop("__signature__", None)


def is_out_of_sight(hidden: Container[types.CodeType] = ()) -> bool:
    """For a handler: whether the call comes from inside a custom operator or one of `hidden`, where no trace looks."""
    frame = sys._getframe().f_back
    while frame and frame.f_code.co_name != "call_block":
        home = frame.f_globals.get("__name__")
        if frame.f_code in hidden or home == "torch._library.custom_ops":
            return True
        is_operator = home == "torch._ops" and frame.f_code.co_name == "__call__"
        if is_operator and not str(frame.f_locals.get("self")).startswith("aten."):
            return True
        frame = frame.f_back
    return False


@contextmanager
def redirected(functions: Iterable[types.FunctionType], handler: Handler) -> Iterator[None]:
    """Inside, this thread's calls go to the handler first. The innermost handler is asked first."""
    entry, wanted = (threading.get_ident(), handler), set(functions)

    def put_back() -> None:
        with _lock:
            for function in wanted & _redirections.keys():
                redirection = _redirections[function]
                redirection.handlers = [each for each in redirection.handlers if each is not entry]
                if not redirection.handlers:
                    redirection.remove()
                    del _redirections[function]

    with leftovers.undoing(put_back):
        with _lock:
            for function in wanted:
                if function not in _redirections:
                    _redirections[function] = _Redirection(function)
                    _redirections[function].install()
                _redirections[function].handlers = [*_redirections[function].handlers, entry]
        yield
