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
from ..capture.reads import MISSING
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
    edits: list[tuple[Path, Any, Any]] = field(default_factory=list)
    # The very tensors that the graph gave it and that it made. It may have kept them.
    given: list[torch.Tensor] = field(default_factory=list)
    made: list[torch.Tensor] = field(default_factory=list)
    # The arguments that it may have written into.
    written: dict[Path, torch.Tensor] = field(default_factory=dict)
    # Copies of `made`, once something may write into those. `written` then holds copies too.
    copies: list[torch.Tensor] | None = None
    # These make its other changes again: those to its arguments' lists, and those that were taken back for a new start.
    list_edits: list[Callable[[Any], None]] = field(default_factory=list)
    redo: list[Callable[[], None]] = field(default_factory=list)

    def preserve(self) -> list[torch.Tensor]:
        if self.copies is None:
            self.copies = [copy_like(tensor, tensor) for tensor in self.made]
            self.written = {path: tensor.clone() for path, tensor in self.written.items()}
        return self.copies

    def replay(self, call: Any, change: Change) -> tuple[Any, list[torch.Tensor]]:
        """Gives its result and the tensors in that."""

        def fresh(tensor: torch.Tensor) -> torch.Tensor:
            return copy_like(tensor, change(tensor) if tensor.is_floating_point() else tensor)

        tensors = list(map(fresh, self.preserve()))
        for path, value in self.written.items():
            target = outcomes.follow(call, path)
            target.copy_(fresh(value)) if target.shape == value.shape else target.set_(fresh(value))
        for edit in self.list_edits:
            edit(call)
        while self.redo:
            self.redo.pop(0)()
        if self.error or not self.outcome.is_complete:
            outcomes.edit(call, self.edits)
            return self.result, tensors
        return self.outcome.repeat(tensors, call), tensors


class Tape:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.known = Known()
        self._position = 0
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []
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
            self._passed += [tensor.to("cpu", copy=True) for tensor in outcomes.tensors_in(call).values()]
        return entry.replay(call, self._change)

    @property
    def is_at_end(self) -> bool:
        """Whether a run that is to count has caught up with the last call."""
        return self._position == len(self.entries) and self._passed is None

    def record(self, function: types.FunctionType, call: Any, dicts: list[dict[Any, Any]], is_kernel: bool) -> Entry:
        """Makes the call. What was cut out of this function before the function itself was, is replayed inside it."""
        start, entry = self._position, Entry(function, Outcome(()), is_kernel)
        given, before = outcomes.objects_in(call), [each.copy() for each in dicts]
        inner = [each.function for each in self.entries[start:]]
        try:
            with redirect.redirected(inner, self._answer) if inner else nullcontext():
                entry.result = function(*call[0], **call[1])
        except Exception as error:
            entry.error = error
        for now, old in zip(dicts, before, strict=True):
            changed = (key for key in now | old if now.get(key, MISSING) is not old.get(key, MISSING))
            entry.edits += [(given[id(now)][0], key, now.get(key, MISSING)) for key in changed]
        entry.outcome, entry.made = outcomes.outcome_of(entry.result, entry.error, entry.edits, given)
        self.entries[start : self._position], self._position = [entry], start + 1
        self._overwritten.clear()
        self.note_outcome(entry, entry.outcome)
        return entry

    def note_outcome(self, entry: Entry, outcome: Outcome) -> None:
        entry.outcome = outcome
        self.known.outcomes = [(redirect.own_code(each.function.__code__), each.outcome) for each in self.entries]

    def preserve(self) -> None:
        """Before anything writes into a tensor that a call-out has had."""
        for entry in self.entries:
            entry.preserve()

    def overwrite(self, tensor: torch.Tensor, content: torch.Tensor) -> None:
        self.preserve()
        if self.is_at_end:
            self._overwritten.append((tensor, tensor.clone()))
        tensor.copy_(content)

    def restore(self) -> None:
        """Puts the tensors that the call-outs have had back to what they held after the last one."""
        while self._overwritten:
            tensor, content = self._overwritten.pop()
            tensor.copy_(content)

    def close(self) -> None:
        """An error holds the frames that it has come through, and they hold it and the call's tensors."""
        for entry in self.entries:
            entry.error = None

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
            result = self.replay(entry, (args, kwargs))[0]
            if entry.error:
                raise entry.error
            return result
        if self._passed is not None:
            raise RuntimeError("the block makes other calls than its graph")
        return redirect.PASS

    @contextmanager
    def comparing(self, change: Change | None = None) -> Iterator[list[torch.Tensor]]:
        """Gives a list that fills with the tensors which the call-outs are passed."""
        if not self.entries:
            yield []
            return
        self._change, self._passed = change or _as_it_is, []
        try:
            yield self._passed
        finally:
            self._change, self._passed = _as_it_is, None


def _as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
