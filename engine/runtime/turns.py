"""Which block call a model's next audit takes: each graph in turn, and at each of a graph's turns its next block."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .measuring import Measuring
    from .meter import Meter

# Where no image's end is known, this many calls of the model make a run.
CALLS_PER_RUN = 20
_MAX_REMEMBERED = 4096


class Turns:
    """Of one model, whose lock guards it."""

    def __init__(self) -> None:
        self.is_due = False
        self.runs = self.calls = 0
        # For the gain: the run in which each graph first served each size, and who times this step and timed the last.
        self.first_met: dict[Hashable, int] = {}
        self.measuring: Measuring | None = None
        self.last_meter: Meter | None = None
        # The seconds that the graph and the host took at each block's last audit, by graph and block.
        self.timings: dict[tuple[str, str], tuple[float, float]] = {}
        self._met: set[tuple[str, str]] = set()
        self._done_graphs: set[str] = set()
        self._done_blocks: set[tuple[str, str]] = set()

    def begin_run(self) -> None:
        """A round is over when all that the last run met has had its turn. A VAE's halves thus keep a round each."""
        graphs = {graph for graph, _ in self._met}
        # If it found nothing to audit, the model's calls have changed.
        waiting = set() if self.is_due else {graph for graph, _ in self._met - self._done_blocks}
        self._done_blocks -= {call for call in self._met if call[0] not in waiting}
        if self.is_due or graphs <= self._done_graphs:
            self._done_graphs -= graphs
        if len(self._done_blocks) + len(self.timings) > _MAX_REMEMBERED:
            self._done_graphs, self._done_blocks, self.timings = set(), set(), {}
        self._met, self.is_due, self.calls = set(), True, 0
        self.runs += 1

    def takes(self, graph: str, block: str) -> bool:
        """Told of every call that a graph serves. Returns whether this one is to be audited."""
        call = graph, block
        self._met.add(call)
        if not self.is_due or graph in self._done_graphs or call in self._done_blocks:
            return False
        self.is_due = False
        self._done_graphs.add(graph)
        self._done_blocks.add(call)
        return True
