"""The call-outs of one block call. Each is made once, and whatever runs the block again gets its result from here."""

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from ..capture import outcomes, redirect
from ..capture.call_outs import CallOut, Known
from ..capture.outcomes import Outcome, Path
from ..ir.execute import copy_like

Change = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Entry:
    function: types.FunctionType
    outcome: Outcome
    # Whether it gets only tensors and numbers, and was cut out for launching a kernel.
    is_kernel: bool
    result: Any = None
    error: Exception | None = None
    tensors: list[torch.Tensor] = field(default_factory=list)
    # The new values of the arguments that it wrote into.
    written: dict[Path, torch.Tensor] = field(default_factory=dict)
    # These make its changes again: those to its arguments' containers, and those that were taken back for a new start.
    edits: list[Callable[[Any], None]] = field(default_factory=list)
    redo: list[Callable[[], None]] = field(default_factory=list)

    def replay(self, call: Any, change: Change) -> tuple[Any, list[torch.Tensor]]:
        def fresh(tensor: torch.Tensor) -> torch.Tensor:
            return copy_like(tensor, change(tensor) if tensor.is_floating_point() else tensor)

        for path, value in self.written.items():
            outcomes.follow(call, path).copy_(fresh(value))
        for edit in self.edits:
            edit(call)
        while self.redo:
            self.redo.pop(0)()
        if self.error:
            raise self.error
        tensors = list(map(fresh, self.tensors))
        if not outcomes.is_complete(self.outcome.form):
            return self.result, tensors
        return outcomes.rebuilt(self.outcome.form, tensors, call, str), tensors


class Tape:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.known = Known()
        self._position = 0
        # While a graph is compared with the host: what is done to each result, and the tensors that were passed.
        self._change: Change = _as_it_is
        self._passed: list[torch.Tensor] | None = None

    def fits(self, call_outs: list[CallOut]) -> bool:
        """Whether a trace expects what the calls so far have given."""
        expected = [(each.cut.code, each.outcome) for each in call_outs if each.cut]
        return len(expected) >= len(self.entries) and all(
            code is known and outcome is not None and outcome.covers(given)
            for (code, outcome), (known, given) in zip(expected, self.known.outcomes, strict=False)
        )

    def rewind(self) -> None:
        self._position = 0

    def next_entry(self, function: types.FunctionType) -> Entry | None:
        entry = self.entries[self._position] if self._position < len(self.entries) else None
        is_same = entry and redirect.own_code(entry.function.__code__) is redirect.own_code(function.__code__)
        return entry if is_same else None

    def replay(self, entry: Entry, call: Any) -> tuple[Any, list[torch.Tensor]]:
        self._position += 1
        if self._passed is not None:
            self._passed += [tensor.to("cpu", copy=True) for tensor in outcomes.tensors_in(call, True).values()]
        return entry.replay(call, self._change)

    def record(self, function: types.FunctionType, call: Any, is_kernel: bool, writes: frozenset[Path]) -> Entry:
        """Makes the call. What was cut out of this function before the function itself was, is replayed inside it."""
        start, entry = self._position, Entry(function, Outcome(()), is_kernel)
        try:
            if start < len(self.entries):
                with redirect.redirected([each.function for each in self.entries[start:]], self._answer):
                    entry.result = function(*call[0], **call[1])
            else:
                entry.result = function(*call[0], **call[1])
        except Exception as error:
            entry.error, entry.outcome = error, Outcome(("raises", type(error), str(error)))
        else:
            entry.outcome, entry.tensors = outcomes.outcome_of(entry.result, call)
        self.entries[start : self._position], self._position = [entry], start + 1
        self.note_writes(entry, call, writes)
        return entry

    def note_writes(self, entry: Entry, call: Any, writes: frozenset[Path]) -> None:
        entry.written |= {path: outcomes.follow(call, path).clone() for path in writes - entry.written.keys()}
        entry.outcome = entry.outcome._replace(writes=frozenset(entry.written))
        self.known.outcomes = [(redirect.own_code(each.function.__code__), each.outcome) for each in self.entries]

    def preserve(self) -> None:
        """Before anything writes into a call-out's result."""
        for entry in self.entries:
            entry.tensors = [copy_like(tensor, tensor) for tensor in entry.tensors]

    def forget_kernels(self) -> None:
        """After a graph has turned out wrong, and with it what they were given. Kernels alone may be called again."""
        if all(entry.is_kernel for entry in self.entries):
            self.entries = []

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """For the host's own code, which makes the calls that are not on the tape as usual."""
        self.rewind()
        functions = [entry.function for entry in self.entries]
        with redirect.redirected(functions, self._answer) if functions else nullcontext():
            yield

    def _answer(self, function: types.FunctionType, args: Any, kwargs: Any) -> Any:
        if entry := self.next_entry(function):
            return self.replay(entry, (args, kwargs))[0]
        if self._passed is not None:
            raise RuntimeError("the block makes other calls than its graph")
        return redirect.PASS

    @contextmanager
    def comparing(self, change: Change) -> Iterator[list[torch.Tensor]]:
        """Gives a list that fills with the tensors which the call-outs are passed."""
        if not self.entries:
            yield []
            return
        self._change, self._passed = change, []
        try:
            yield self._passed
        finally:
            self._change, self._passed = _as_it_is, None


def _as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
