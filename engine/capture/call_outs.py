"""Records the calls that a graph is cut at: of functions that cannot be traced, and of operators that no worker has."""

import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ..errors import Code
from ..ir import execute, flags
from . import outcomes, redirect
from .outcomes import Outcome
from .proxies import TrackedDict
from .proxy_factory import ProxyFactory
from .redirect import own_code
from .results import Arguments, describe_arguments


class Cut(NamedTuple):
    code: types.CodeType
    # Those with this code that the trace holds as they are. It runs copies of any others.
    functions: tuple[types.FunctionType, ...]
    # Whether it was cut for launching a kernel.
    is_native: bool


@dataclass
class Known:
    """What earlier tries at one block call have found: where to cut, and what each call there has given."""

    cuts: dict[int, Cut] = field(default_factory=dict)
    outcomes: list[tuple[types.CodeType, Outcome]] = field(default_factory=list)
    # For a trace that only looks ahead: call-outs of other blocks, from which those of the same code are guessed.
    examples: Sequence["CallOut"] = ()
    # The host's labels, until the block turns out to look at one.
    labels: frozenset[str] = frozenset()
    # Off for the programs of earlier graph files, in which a whole factor is a constant.
    widens: bool = True

    def guess(self, code: types.CodeType, first: Any) -> Outcome | None:
        """Attention kernels give one tensor, shaped like their first argument."""
        for _, cut, outcome, shape, _ in self.examples if type(first) is FakeTensor else ():
            if (
                cut
                and cut.code is code
                and outcome
                and outcome.form == ("tensor", 0)
                and outcome.types[0][0] == shape
                and first.dim() == len(shape)
            ):
                _, strides, dtype, device = outcome.types[0]
                order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
                strides = torch.empty_permuted(first.shape, order, device="meta").stride()
                return outcome._replace(types=((tuple(first.shape), strides, dtype, device),))
        return None


class CallOut(NamedTuple):
    arguments: Arguments
    # None for an operator.
    cut: Cut | None
    # None if the function has yet to be called.
    outcome: Outcome | None
    # Of its first argument, if that is a tensor.
    shape: tuple[int, ...] = ()
    # Those that the block's code has entered around it, if any.
    contexts: tuple[Any, ...] | None = None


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
        earlier = self._known.outcomes[sum(each.cut is not None for each in self.made) :][:1]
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
            self.made.append(CallOut(arguments, self._known.cuts[id(code)], outcome, shape, self._contexts()))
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
