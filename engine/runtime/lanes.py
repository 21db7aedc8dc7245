"""The short way for a block that is as it was at an earlier call of the run: a witness, and then the graph."""

import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..capture import versions
from ..capture.trace import Trace
from ..capture.witness import Witness
from .graphs import Binding
from .shelves import RECENT, Shelf

# A block gets this many witnesses in a run, and one more for every so many calls that go the long way. They are of no
# use where the host writes to a block's layers at every call.
_FREE_WITNESSES = 6
_CALLS_PER_EXTRA_WITNESS = 16


class Lane(NamedTuple):
    witness: Witness
    trace: Trace
    binding: Binding


@dataclass(slots=True)
class Site:
    """The lanes of one block."""

    lanes: list[Lane] = field(default_factory=list)
    _unconfirmed: dict[Trace, Witness] = field(default_factory=dict)
    _credit: int = _FREE_WITNESSES * _CALLS_PER_EXTRA_WITNESS

    def note(self, trace: Trace, binding: Binding, values: list[Any]) -> None:
        """For a call that has matched the full guard and run. The second such call of a trace opens its lane."""
        lanes = [lane for lane in self.lanes if lane.trace is not trace]
        witness = self._unconfirmed.pop(trace, None)
        self._credit += 1
        if witness and witness.confirm(values):
            lanes.insert(0, Lane(witness, trace, binding))
        elif self._credit >= _CALLS_PER_EXTRA_WITNESS and versions.RELIABLE:
            self._credit -= _CALLS_PER_EXTRA_WITNESS
            self._unconfirmed = dict([(trace, Witness(trace.guard, values)), *self._unconfirmed.items()][:RECENT])
        self.lanes = lanes[:RECENT]


class Sites:
    """Lives for one run: kept on a shelf, a witness could keep a model alive. A shelf that goes takes its lanes."""

    def __init__(self) -> None:
        self._by_shelf: weakref.WeakKeyDictionary[Shelf, defaultdict[str, Site]] = weakref.WeakKeyDictionary()

    def on(self, shelf: Shelf) -> defaultdict[str, Site]:
        """By each block's path."""
        return self._by_shelf.setdefault(shelf, defaultdict(Site))
