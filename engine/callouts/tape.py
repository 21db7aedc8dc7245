"""The call-outs of one block call. Each is made once, and whatever runs the block again gets its effects from here."""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, distributed

from .. import ranks
from ..guard.reads import own_code
from ..ir.execute import copy_into, copy_like
from ..ir.fakes import storage_id
from . import collectives, effects, outcomes, redirect
from .callees import CallOut, Known
from .effects import Edit, Twins
from .journal import Content, Journal
from .outcomes import Outcome, Path
from .sketch import sketch

Change = Callable[[Tensor], Tensor]


def as_it_is(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(eq=False)
class Record:
    function: types.FunctionType
    # Whether it gets only tensors and numbers, and was cut out for launching a kernel.
    is_kernel: bool
    outcome: Outcome = field(default_factory=lambda: Outcome(()))
    result: Any = None
    error: Exception | None = None
    # The new tensors in its result.
    made: list[Tensor] = field(default_factory=list)
    # The very objects that it was given, each tensor with its memory, and the graph's tensors that own those.
    given: dict[Path, tuple[Any, Tensor | None]] = field(default_factory=dict)
    owners: list[Tensor | None] = field(default_factory=list)
    # What it wrote into memory that others had before it, and the storages of the rest that it may have written into.
    changes: list[Content] = field(default_factory=list)
    touched: set[int] = field(default_factory=set)
    edits: list[Edit] = field(default_factory=list)
    # These make again its changes to what the guard reads, which were taken back for a new start.
    redo: list[Callable[[], None]] = field(default_factory=list)
    was_taken_back: bool = False
    # Is called in the function's place, with its arguments and keywords.
    stand_in: Callable[[Any], Any] | None = None

    def wait(self) -> None:
        if self.function is collectives.issue:
            collectives.wait(self.result)
        elif ranks.has_others():
            for _, each in outcomes.walk(self.result):
                if isinstance(each, distributed.Work):
                    each.wait()

    def containers(self) -> list[Any]:
        """Those in its result, which it may hold too."""
        return [each for _, each in outcomes.walk(self.result) if type(each) in (dict, list)]


class Tape:
    """`hidden` gives the host's functions that a trace does not go into."""

    def __init__(self, hidden: Callable[[], Iterable[Callable[..., Any]]] = tuple) -> None:
        self.records: list[Record] = []
        self.known, self.journal = Known(), Journal()
        # Whether the host's block has made a call, in a comparison, that the trace has not.
        self.is_incomplete = False
        self._hidden, self._position, self._twins = hidden, 0, Twins()
        # While a graph is compared with the host: what is done to each result, and sketches of what was passed.
        self._change: Change = as_it_is
        self._passed: list[Tensor] | None = None

    @property
    def is_comparing(self) -> bool:
        return self._passed is not None

    @property
    def has_only_kernels(self) -> bool:
        return bool(self.records) and all(record.is_kernel for record in self.records)

    def fits(self, call_outs: list[CallOut]) -> bool:
        """Whether a trace expects what the calls so far have given."""
        expected = [(each.callee.code, each.outcome) for each in call_outs if each.callee]
        return len(expected) >= len(self.records) and all(
            code is known and outcome is not None and outcome.covers(given)
            for (code, outcome), (known, given) in zip(expected, self.known.outcomes, strict=False)
        )

    def rewind(self) -> None:
        """Puts all tensors back to what they held when the block was called."""
        self.journal.undo()
        self._position, self._twins = 0, Twins()

    def next_record(self, code: types.CodeType) -> Record | None:
        record = self.records[self._position] if self._position < len(self.records) else None
        return record if record and own_code(record.function.__code__) is code else None

    def record(self, record: Record, call: Any) -> None:
        """Makes the call. What was cut out of this function before the function itself was, is replayed inside it."""
        start = self._position
        try:
            with self._answering(self.records[start:]):
                record.result = record.stand_in(call) if record.stand_in else record.function(*call[0], **call[1])
        except Exception as error:
            record.error = error
        self.records[start : self._position], self._position = [record], start + 1

    def note_outcome(self, record: Record, outcome: Outcome) -> None:
        record.outcome = outcome
        self.known.outcomes = [(own_code(each.function.__code__), each.outcome) for each in self.records]

    def replay(self, record: Record, call: Any) -> list[Tensor]:
        """Makes the call's writes again. Gives the tensors of its result, which in a comparison are copies."""
        self._position += 1
        record.wait()
        if self._passed is not None:
            self._passed += [each for tensor in outcomes.tensors_in(call).values() for each in sketch(tensor)]
        for each in record.changes:
            self.journal.write(*each)
        if self._passed is None:
            self._twins.meet(record.given, call)
            self._twins.follow_writes(record.touched | {storage_id(memory) for memory, _ in record.changes})
            while record.redo:
                record.redo.pop(0)()
            return record.made

        def changed(tensor: Tensor) -> Tensor:
            return self._change(tensor) if tensor.is_floating_point() else tensor

        for path in record.outcome.writes & record.given.keys():
            copy_into(outcomes.follow(call, path), changed(record.given[path][1]))  # type: ignore[arg-type]
        return [copy_like(tensor, changed(tensor)) for tensor in record.made]

    def take_back(self, edits: list[Edit]) -> None:
        """For those that only the host can go on with. Its run makes them again."""
        for target, key, old, _ in reversed(edits):
            effects.put(target, key, old)

    def close(self) -> None:
        """An error holds the frames that it has come through, and they hold it and the call's tensors."""
        for record in self.records:
            record.error = None

    def forget(self) -> None:
        """The calls are then made again, unless other ranks may have taken part in one."""
        self.rewind()
        self.records = self.records if ranks.has_others() else []

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """For the host's own code, which makes the calls that are not on the tape as usual."""
        self.rewind()
        with self._answering(self.records):
            yield
        self._twins.finish()

    @contextmanager
    def _answering(self, records: list[Record]) -> Iterator[None]:
        functions = {record.function for record in records}
        with ExitStack() as stack:
            if collectives.issue in functions:
                functions.remove(collectives.issue)
                stack.enter_context(collectives.Answered(self._answer_collective, redirect.PASS))
            if functions:
                answer = functools.partial(self._answer_in_sight, [function.__code__ for function in self._hidden()])
                stack.enter_context(redirect.redirected(functions, answer))
            yield

    def _answer_collective(self, call: collectives.Call) -> Any:
        return self._answer(collectives.issue, *call)  # type: ignore[arg-type]

    def _answer_in_sight(self, hidden: list[types.CodeType], function: types.FunctionType, *call: Any) -> Any:
        return redirect.PASS if redirect.is_out_of_sight(hidden) else self._answer(function, *call)

    def _answer(self, function: types.FunctionType, *call: Any) -> Any:
        if (record := self.next_record(own_code(function.__code__))) is None:
            if self._passed is None:
                return redirect.PASS
            self.is_incomplete = True
            raise RuntimeError("the block makes other calls than its graph")
        tensors = self.replay(record, call)
        if self._passed is not None:
            return record.outcome.repeat(tensors, call)
        self._twins.repeat(record.edits)
        if record.outcome.keeps:
            self._twins.replace_kept()
        self._twins.share_memory([*tensors, *(old for old, memory in record.given.values() if memory is not None)])
        if record.error:
            raise record.error
        return record.outcome.result(tensors, call) if record.outcome.returns_given else record.result

    @contextmanager
    def comparing(self, change: Change = as_it_is) -> Iterator[list[Tensor]]:
        """For a run that leaves no trace. Gives a list that fills with sketches of what the call-outs are passed."""
        self.rewind()
        self._change, self._passed = change, []
        try:
            yield self._passed
        finally:
            self._change, self._passed = as_it_is, None
            self.rewind()
