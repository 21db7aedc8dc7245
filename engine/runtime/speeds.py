"""Finds the graphs that are clearly slower than the host on this device, from the audit's timings."""

import time
from collections.abc import Hashable

from ..diagnostics.reasons import Reason
from ..errors import Code
from .compare import Comparison

SLOWER = Reason(Code.SLOWER, "its graph was slower than the host's own code on this device, and was set aside")

_RATIO = 1.2
_GAP_S = 2e-4
# The audit's own pair of times is followed by this many more, and the graph has to lose each.
_REPEATS = 5
# Threads that wait for a core say nothing about a graph. So others may have at most this share of the device.
_BUSY = 0.2


def _is_clearly_slower(graph: float, host: float) -> bool:
    return graph > max(host * _RATIO, host + _GAP_S)


class Speeds:
    """Of one model. No verdict is taken back, so noise cannot flip one back and forth."""

    def __init__(self) -> None:
        # Replaced and never changed, so a run keeps the one that it began with.
        self.slower: frozenset[Hashable] = frozenset()

    def judge(self, comparison: Comparison) -> bool:
        """After an audit. Returns whether its graph has just been set aside."""
        key, backend = comparison.binding.key, comparison.backend
        if key in self.slower or not _is_clearly_slower(*comparison.seconds):
            return False
        start, taken = time.perf_counter(), backend.taken_by_others()
        if not all(_is_clearly_slower(*comparison.time_again()) for _ in range(_REPEATS)):
            return False
        if backend.taken_by_others() - taken > _BUSY * (time.perf_counter() - start):
            return False
        self.slower |= {key}
        return True
