"""What an engine knows of one model, from run to run."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field

from .. import forks
from ..backends.base import Backend
from ..compile.jobs import Job
from ..report.measuring import History

# Where no image's end is known, this many calls of the model make a run.
CALLS_PER_RUN = 20
_MAX_REMEMBERED = 4096


class AuditSchedule:
    """Which block call the next audit takes: each graph in rotation, and each time the next of its blocks."""

    def __init__(self) -> None:
        self.is_due = False
        self._met: set[tuple[str, str]] = set()
        self._done_graphs: set[str] = set()
        self._done_blocks: set[tuple[str, str]] = set()

    def begin_run(self) -> None:
        """A round is over when all that the last run met has been audited. A VAE's halves thus keep a round each."""
        graphs = {graph for graph, _ in self._met}
        # If it found nothing to audit, the model's calls have changed.
        waiting = set() if self.is_due else {graph for graph, _ in self._met - self._done_blocks}
        self._done_blocks -= {call for call in self._met if call[0] not in waiting}
        if self.is_due or graphs <= self._done_graphs:
            self._done_graphs -= graphs
        if len(self._done_blocks) > _MAX_REMEMBERED:
            self._done_graphs, self._done_blocks = set(), set()
        self._met, self.is_due = set(), True

    def takes(self, graph: str, block: str) -> bool:
        """Told of the calls that graphs serve in a run's first steps. Returns whether this one is to be audited."""
        call = graph, block
        self._met.add(call)
        if not self.is_due or graph in self._done_graphs or call in self._done_blocks:
            return False
        self.is_due = False
        self._done_graphs.add(graph)
        self._done_blocks.add(call)
        return True


@dataclass
class ModelState:
    # One call at a time, since the blocks' `forward` is swapped for its length.
    lock: "threading.RLock" = field(default_factory=forks.new_lock)
    # The graphs that have served this model, for saving.
    used: dict[str, Backend] = field(default_factory=dict)
    # What graph files have brought for it.
    saved: dict[str, bytes] = field(default_factory=dict)
    # For `when: background`: the jobs that its runs have asked for, by name.
    awaited: dict[str, Job] = field(default_factory=dict)
    audits: AuditSchedule = field(default_factory=AuditSchedule)
    history: History = field(default_factory=History)
    # The keys of the entries that were slower than the host. No verdict is taken back, so noise cannot flip one back
    # and forth. It is replaced and never changed, so a run keeps the one that it began with.
    slower: frozenset[Hashable] = frozenset()
    # The largest error in eight bits that each block has shown, by its weights. The cache has them too.
    errors: dict[str, float] = field(default_factory=dict)
    int8_steps: int = 0

    def remember_error(self, name: str, error: float) -> None:
        if len(self.errors) > _MAX_REMEMBERED:
            self.errors.clear()
        self.errors[name] = error
