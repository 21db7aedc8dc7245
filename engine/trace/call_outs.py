"""Records the calls that leave a graph: of functions that cannot be traced, and of operators that no worker has."""

import types
from collections.abc import Iterator
from typing import Any

from ..callouts import outcomes, redirect
from ..callouts.callees import CallOut, Known
from ..errors import Code
from ..guard.reads import own_code
from ..ir import execute, flags
from ..private import FakeTensor
from .proxies import TrackedDict
from .proxy_factory import ProxyFactory
from .results import describe_arguments


class UnknownOutcome(BaseException):
    """The trace ends here, for the function to be called with real tensors."""


def _content(container: Any) -> list[Any]:
    held = container.changes if type(container) is TrackedDict else container
    return [*held, *map(id, held.values())] if type(held) is dict else list(map(id, held))


class CallOuts:
    def __init__(self, proxies: ProxyFactory, known: Known) -> None:
        self._proxies, self._recorder, self._known = proxies, proxies.recorder, known
        self.made: list[CallOut] = []
        self.is_unfinished = False
        self._outer_contexts = flags.contexts()
        # The lists and dicts that foreign code may hold, with what they held then. It has copies of them.
        self._shared: list[tuple[Any, Any]] = []

    def check_shared(self) -> None:
        if any(_content(container) != before for container, before in self._shared):
            self._recorder.refuse("it changes a list or a dict that foreign code may have kept", Code.FOREIGN_CODE)

    def _containers(self, value: Any) -> Iterator[Any]:
        """Those that the trace has made."""
        if self._proxies.origin(value) is not None:
            return
        if hasattr(type(value), "__dataclass_fields__"):
            value = getattr(value, "__dict__", None)
        if type(value) in (dict, list, TrackedDict):
            yield value
        held = value.changes if type(value) is TrackedDict else value
        for item in held.values() if type(held) is dict else held if issubclass(type(held), list | tuple) else ():
            yield from self._containers(item)

    def _contexts(self) -> tuple[Any, ...] | None:
        if (contexts := flags.contexts())[2] != self._outer_contexts[2]:
            self._recorder.refuse("it changes torch's settings around foreign code", Code.FOREIGN_CODE)
        return None if contexts == self._outer_contexts else contexts

    def function(self, function: Any, code: types.CodeType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`function` is the trace's own object for the function."""
        recorder, call = self._recorder, (args, kwargs)
        if self.is_unfinished or recorder.refusal:
            raise UnknownOutcome
        self.check_shared()
        earlier = self._known.outcomes[sum(each.callee is not None for each in self.made) :][:1]
        outcome = earlier[0][1] if earlier and earlier[0][0] is code else None
        first: Any = next(iter(args), None)
        with recorder.paused():
            outcome, shape = (
                outcome or self._known.guess(code, first),
                tuple(first.shape) if type(first) is FakeTensor else (),
            )
        if outcome and not outcome.is_complete:
            recorder.refuse(f"{code.co_name} returns an object that a graph cannot take", Code.FOREIGN_CODE, function)
        written = [outcomes.follow(call, path) for path in sorted(outcome.writes, key=repr)] if outcome else []
        with recorder.paused():
            for tensor in written:
                recorder.note_write(tensor)
            arguments, tensors = describe_arguments(self._proxies, (function, args, kwargs))
            self.made.append(CallOut(arguments, self._known.callees[id(code)], outcome, shape, self._contexts()))
            made = recorder.call_out(
                tensors, written, [recorder.new_fake(*kind) for kind in outcome.types] if outcome else []
            )
        if outcome is None:
            self.is_unfinished = True
            raise UnknownOutcome
        with recorder.paused():
            before = set(map(id, self._containers((args, *kwargs.values()))))
        result, is_kept = None, outcome.keeps or not before.isdisjoint(id(each) for each, _ in self._shared)
        try:
            return (result := outcome.repeat(made, call))
        finally:
            with recorder.paused():
                given = {id(each): each for each in self._containers((args, *kwargs.values()))}
                new = [each for each in self._containers((result, args, *kwargs.values())) if id(each) not in before]
                self._shared = [each for each in self._shared if id(each[0]) not in given]
                self._shared += [(each, _content(each)) for each in (*new, *(given.values() if is_kept else ()))]

    def held_function(self, function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if redirect.is_out_of_sight():
            return redirect.PASS
        code, namespaces = own_code(function.__code__), self._recorder.watcher.namespaces
        with self._recorder.paused():
            namespaces.guard_ways_to(code)
        if id(function) not in namespaces.held:
            self._recorder.refuse(f"it gets to {code.co_name} by a way that cannot be guarded", Code.FOREIGN_CODE)
        return self.function(function, code, args, kwargs)

    def operator(self, operator: Any, args: Any, kwargs: dict[str, Any], written: list[Any], result: Any) -> None:
        with self._recorder.paused():
            arguments, tensors = describe_arguments(self._proxies, (operator, tuple(args), kwargs))
            self.made.append(CallOut(arguments, None, None))
            self._recorder.call_out(tensors, written, [each for each in execute.as_values(result) if each is not None])
