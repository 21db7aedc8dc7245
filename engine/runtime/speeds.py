"""Finds the graphs that are clearly slower than the host on this device, from the audit's timings."""

from collections.abc import Callable, Hashable

from ..diagnostics.reasons import Reason
from ..errors import Code

SLOWER = Reason(Code.SLOWER, "its graph was slower than the host's own code on this device, and was set aside")

_RATIO = 1.2
_GAP_S = 2e-4
# The audit's own pair of times is followed by this many more, and the graph has to lose each.
_REPEATS = 5


def _is_clearly_slower(graph: float, host: float) -> bool:
    return graph > max(host * _RATIO, host + _GAP_S)


class Speeds:
    """Of one model. No verdict is taken back, so noise cannot flip one back and forth."""

    def __init__(self) -> None:
        # Replaced and never changed, so a run keeps the one that it began with.
        self.slower: frozenset[Hashable] = frozenset()

    def judge(self, key: Hashable, seconds: tuple[float, float], time_again: Callable[[], tuple[float, float]]) -> bool:
        """Times are the graph's and the host's. Returns whether it has just been set aside."""
        if key in self.slower or not _is_clearly_slower(*seconds):
            return False
        if is_slower := all(_is_clearly_slower(*time_again()) for _ in range(_REPEATS)):
            self.slower |= {key}
        return is_slower
