"""An engine's timings of the host against its graphs, and the latest gain of each model and resolution."""

import statistics
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from .. import forks
from .gain import Gain

_MAX_KINDS = 4096
_MAX_GAINS = 32
_KEPT = 5
# A short call is noisy, and cheap to repeat.
_SHORT_S = 0.05
_SHORT_TIMINGS = 3
# Above this, the host's call may have been the first to load its kernels.
_DOUBTFUL_RATIO = 4


@dataclass(eq=False)
class Timing:
    """Of the host's code on one block call."""

    host: float
    # Call-outs are not made again, so a block that has some is timed against its graph, both without them.
    graph: float | None = None
    # The host's time over Kiln's for the whole call, once the run has shown the latter.
    ratio: float | None = None

    def set_against(self, kiln: float) -> None:
        host = self.host if self.graph is None else self.host + max(kiln - self.graph, 0)
        self.ratio = host / kiln if kiln > 0 else 1


class Timings:
    """A kind of call is a graph at one size, with its weights in one mode. Ratios outlast a machine's drift."""

    def __init__(self) -> None:
        # The meters that add to it share this.
        self.lock = forks.new_lock()
        self._by_kind: dict[Hashable, deque[Timing]] = {}
        self._gains: dict[tuple[str, str], Callable[[], Gain]] = {}

    def add(self, kind: Hashable, timing: Timing) -> None:
        with self.lock:
            if len(self._by_kind) > _MAX_KINDS:
                self._by_kind.clear()
            self._by_kind.setdefault(kind, deque(maxlen=_KEPT)).append(timing)

    def _of(self, kind: Hashable) -> list[Timing]:
        with self.lock:
            return [timing for timing in self._by_kind.get(kind, ()) if timing.ratio is not None]

    def lacks(self, kind: Hashable, pending: int) -> bool:
        """Whether it needs one more timing, beside `pending` ones that have no ratio yet."""
        timings = self._of(kind)
        if not timings:
            return not pending
        is_doubtful = (timings[0].ratio or 0) > _DOUBTFUL_RATIO
        return len(timings) + pending < (_SHORT_TIMINGS if timings[0].host < _SHORT_S else 1 + is_doubtful)

    def ratio(self, kind: Hashable) -> float | None:
        ratios = [timing.ratio for timing in self._of(kind) if timing.ratio is not None]
        return statistics.median_low(ratios) if ratios else None

    def has_run(self, model: str) -> bool:
        return any(name == model for name, _ in list(self._gains))

    def publish(self, model: str, resolution: str, gain: Callable[[], Gain]) -> None:
        """A function, because a run that has no known end is read only when someone asks."""
        with self.lock:
            self._gains.pop((model, resolution), None)
            self._gains[model, resolution] = gain
            if len(self._gains) > _MAX_GAINS:
                del self._gains[next(iter(self._gains))]

    def gains(self) -> list[Gain]:
        return [gain() for gain in list(self._gains.values())]
