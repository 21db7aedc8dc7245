"""Records the calls that leave a graph: of functions that cannot be traced, and of operators that no worker has."""

import types
from collections.abc import Iterator
from typing import Any

from ..callouts import collectives, outcomes, redirect
from ..callouts.callees import Callee, CallOut, Known
from ..callouts.candidates import stack
from ..errors import Code
from ..guard.reads import own_code
from ..ir import execute, flags
from ..ir.fakes import hints
from ..private import FakeTensor
from .proxies import TrackedDict
from .proxy_factory import ProxyFactory
from .results import describe_arguments


class UnknownOutcome(BaseException):
    """The trace ends here, for the function to be called with real tensors."""


def _content(container: Any) -> list[Any]:
    held = container.changes if type(container) is TrackedDict else container
    return [*held, *map(id, held.values())] if type(held) is dict else list(map(id, held))


def _outcome_like(result: Any) -> outcomes.Outcome:
    """A collective keeps its arguments until it has ended."""
    tensors = execute.as_values(result)
    forms = [("tensor", number) for number in range(len(tensors))]
    types = tuple((tuple(hints(each.shape)), tuple(hints(each.stride())), each.dtype, each.device) for each in tensors)
    return outcomes.Outcome(
        forms[0] if type(result) is FakeTensor else ("items", type(result), *forms), types, keeps=True
    )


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

    def function(
        self, function: Any, code: types.CodeType, args: tuple[Any, ...], kwargs: dict[str, Any], expected: Any = None
    ) -> Any:
        """`function` is the trace's own object for the function. `expected` is its result, where that is known."""
        recorder, call = self._recorder, (args, kwargs)
        if self.is_unfinished or recorder.refusal:
            raise UnknownOutcome
        if expected is None:
            recorder.exchanges.finish()
        self.check_shared()
        earlier = self._known.outcomes[sum(each.callee is not None for each in self.made) :][:1]
        outcome = earlier[0][1] if earlier and earlier[0][0] is code else None
        if outcome and expected is not None:
            outcome = outcome._replace(keeps=True)
        first: Any = next(iter(args), None)
        with recorder.paused():
            foreseen = None if expected is None else _outcome_like(expected)
            outcome, shape = (
                outcome or foreseen or self._known.guess(code, first),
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
            is_foreseen = foreseen and outcome and foreseen.types == outcome.types
            new = (
                execute.as_values(expected)
                if is_foreseen
                else [recorder.new_fake(*kind) for kind in outcome.types]
                if outcome
                else []
            )
            made = recorder.call_out(tensors, written, new)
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
        if collectives.works_in_place(function):
            self._recorder.watcher.candidates.note_caller(stack())
        return self.function(function, code, args, kwargs)

    def collective(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        code = self._held(collectives.issue).__code__
        self._known.callees[id(code)] = Callee(code, (), is_native=True)
        return self.function(collectives.issue, code, *collectives.as_call(operator, args, kwargs), result)

    def wait(self, tensors: list[Any]) -> None:
        self.operator(self._held(collectives.wait), tensors, {}, [], None)

    def _held(self, function: Any) -> Any:
        self._recorder.watcher.namespaces.held[id(function)] = function
        return function

    def operator(self, operator: Any, args: Any, kwargs: dict[str, Any], written: list[Any], result: Any) -> None:
        with self._recorder.paused():
            arguments, tensors = describe_arguments(self._proxies, (operator, tuple(args), kwargs))
            self.made.append(CallOut(arguments, None, None))
            self._recorder.call_out(tensors, written, [each for each in execute.as_values(result) if each is not None])
